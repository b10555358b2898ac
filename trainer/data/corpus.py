"""A run's corpus: what is recorded about it, and its training steps."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...core.backends.checks.inputs import MAX_CHECK_LENGTH
from ...core.backends.checks.training import LossSample, select_sample_rows
from ...core.corpus import Corpus
from ...core.corpus.sources import split_language
from ...core.data.mixing import get_language_indices
from ...core.distributed import DistributedContext
from ...core.io.atomic import atomic_write
from ...core.io.hashing import hash_json
from ...core.relevance.table import RELEVANCE_FILE, RelevanceTable
from ...core.training.corpus_reference import save_corpus_reference
from ...core.training.job import TrainStep
from ...core.training.state import CORPUS_SOURCE, PAPER_MASKING_SETTINGS, TOKEN_COUNT_PREFIX
from ..masking.phrases import PhraseSegmenter, read_phrases
from ..masking_config import MaskingConfig
from ..objectives import Criterion
from ..objectives.base import sample_sequences
from .batch_builder import BatchBuilder
from .dataset import PretrainingDataset

PHRASES_FILE = "phrases.txt"

_MAX_LISTED_SOURCES = 5


@dataclass(frozen=True, kw_only=True)
class CorpusData:
    """The `SourceData` of a run's corpus."""

    corpus: Corpus | Iterable[str]
    dataset: PretrainingDataset
    table: RelevanceTable | None
    has_user_table: bool

    @property
    def name(self) -> str:
        return CORPUS_SOURCE

    @property
    def size(self) -> int:
        return len(self.dataset.training)

    @property
    def identity(self) -> str:
        return self.dataset.settings["corpus"]

    def build_settings(self, masking: MaskingConfig, smoothing: float) -> dict[str, Any]:
        """Return the corpus's part of a run's settings. `masking` has its defaults filled in."""
        phrases = "mined" if masking.masking == "phrase" else None
        if masking.phrases is not None:
            phrases = hash_json(read_phrases(masking.phrases))[:16]
        return {
            **PAPER_MASKING_SETTINGS,  # fixes the order of the keys
            **vars(masking),
            "objective": masking.objective_name,
            "phrases": phrases,
            "noise": "+".join(masking.noises) or None,
            **({"smoothing": smoothing} if self.dataset.languages else {}),
            **self.dataset.settings,
            "relevance": self.table.content_hash if self.table else None,
        }

    def build_metadata(self, batch_builder: BatchBuilder, step_count: int) -> dict[str, Any]:
        """Return the descriptions for the model card of a run with `step_count` steps on the corpus."""
        epochs = step_count / batch_builder.sampler.steps_per_epoch
        return {
            "treatment": f"{batch_builder.weighting.description} {batch_builder.objective.description}",
            "text": self._describe_text(epochs) + _describe_phrase_coverage(batch_builder),
            "relevance": self._describe_table(),
        }

    def save_artifacts(self, batch_builder: BatchBuilder, run_directory: Path) -> None:
        """Save the reference to the corpus, any mined phrases and the relevance table."""
        save_corpus_reference(run_directory, self.corpus)
        context, phrases = batch_builder.context, batch_builder.phrases
        if phrases is not None and context.masking.phrases is None:
            texts = context.tokenizer.batch_decode([ids.tolist() for ids in phrases.split()])
            with atomic_write(run_directory / PHRASES_FILE) as temporary:
                temporary.write_text("".join(f"{text.strip()}\n" for text in texts), encoding="utf-8")
        if self.table:
            self.table.save(run_directory / RELEVANCE_FILE)

    def _describe_text(self, epochs: float) -> str:
        dataset = self.dataset
        usage = (
            "cut to its first" if dataset.settings["cut"] == "first" else "used whole, in sequences of up to"
        )
        return (
            f"The corpus{self._describe_sources()} has {dataset.summary.tokens:,} tokens in "
            f"{dataset.summary.documents:,} documents, each {usage} {dataset.settings['length']} tokens. "
            f"Training makes {epochs:.3g} epochs of {dataset.training.lengths.sum():,} tokens in "
            f"{self.size:,} sequences; {len(dataset.held_out):,} more are held out."
        )

    def _describe_sources(self) -> str:
        # A model card may be published, so it has file names and no paths.
        locations = [split_language(source)[1] for source in getattr(self.corpus, "sources", [])]
        names = [Path(location).name if Path(location).exists() else location for location in locations]
        joined_names = ", ".join(names[:_MAX_LISTED_SOURCES])
        if len(names) > _MAX_LISTED_SOURCES:
            joined_names += f" and {len(names) - _MAX_LISTED_SOURCES:,} more"
        return f" ({joined_names})" if joined_names else ""

    def _describe_table(self) -> str | None:
        if not self.table:
            return None
        origin = "was given" if self.has_user_table else "was built from the training text"
        return (
            f"The relevance table {origin}. It has a mean rate of {self.table.mean_rate:.4f} over its "
            f"{self.table.corpus['tokens']:,} tokens."
        )


class CorpusSource:
    """The `StepSource` of a run's corpus."""

    def __init__(
        self,
        batch_builder: BatchBuilder,
        criterion: Criterion[Any],
        ranks: DistributedContext,
        micro_batch_count: int | None,
    ) -> None:
        self.backends = criterion.backends
        self._batch_builder = batch_builder
        self._criterion = criterion
        self._ranks = ranks
        self._micro_batch_count = micro_batch_count

    def build_step(self, step_index: int) -> TrainStep:
        context = self._batch_builder.context
        text = self._batch_builder.select_text(step_index)
        batch = self._batch_builder.corrupt_text(text, step_index)
        lengths = text.sequences.lengths
        token_count = int(lengths.sum()) + len(lengths) * context.special_token_count
        step = self._criterion.build_step(batch, token_count, self._ranks, self._micro_batch_count)
        if not context.languages:
            return step
        language_indices = get_language_indices(text.sequences, context.languages)
        token_counts = np.bincount(language_indices, lengths, len(context.languages))
        language_counts = {
            TOKEN_COUNT_PREFIX + language: int(count)
            for language, count in zip(context.languages, token_counts, strict=True)
        }
        return replace(step, counts=step.counts | language_counts)

    def build_loss_samples(self, step_index: int) -> list[LossSample]:
        context, objective = self._batch_builder.context, self._batch_builder.objective
        text = self._batch_builder.select_text(step_index)
        rng = self._batch_builder.create_step_rng(step_index)
        lengths = text.sequences.lengths.clip(max=MAX_CHECK_LENGTH - context.special_token_count)
        sequences = replace(text.sequences, lengths=lengths)
        compiled = self._criterion.backend.is_compiled
        samples = []
        for row_indices in select_sample_rows(lengths + context.special_token_count, compiled=compiled):
            sample_text = replace(context.select_text(sequences, row_indices), corpus=text.corpus)
            if sample := self._criterion.build_loss_sample(objective.build_batch(context, sample_text, rng)):
                samples.append(sample)
        return samples


def _describe_phrase_coverage(batch_builder: BatchBuilder) -> str:
    if batch_builder.phrases is None:
        return ""
    rows = sample_sequences(batch_builder.dataset.training).add_special_tokens()
    boundaries = batch_builder.context.get_boundaries()
    word_count = int((boundaries.find_word_starts(rows) & ~boundaries.is_special[rows.values]).sum())
    coverage = PhraseSegmenter(boundaries, batch_builder.phrases).count_covered_words(rows) / max(
        1, word_count
    )
    return f" Phrases cover {coverage:.1%} of a sample's words."
