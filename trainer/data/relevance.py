"""The relevance table of a run that is not given one, built from its training sequences."""

from pathlib import Path

import numpy as np

from ...core.corpus.cache import CorpusSummary, TokenizedCorpus, merge_summaries, write_offsets
from ...core.corpus.versions import read_text_version
from ...core.data.mixing import get_language_indices
from ...core.data.sequences import Sequences
from ...core.distributed import DistributedContext
from ...core.errors import InputError
from ...core.io.atomic import handle_write_errors, scratch_directory
from ...core.io.downloads import get_cache_directory, handle_cache_errors
from ...core.io.hashing import hash_json
from ...core.logs import get_logger
from ...core.relevance.settings import DEFAULT_MEAN_RATE, RelevanceSettings
from ...core.relevance.table import RelevanceTable, load_relevance
from ...relevance.api import compute_relevance
from ..config import Arm
from .dataset import PretrainingDataset

logger = get_logger(__name__)


def resolve_relevance_table(
    arm: Arm,
    user_table: RelevanceTable | None,
    dataset: PretrainingDataset,
    ranks: DistributedContext,
    *,
    progress: bool,
) -> RelevanceTable | None:
    """Return `user_table`, or else the table of `dataset`. The arm uu uses none."""
    if arm == "uu":
        return None
    return user_table or build_relevance_table(dataset, ranks, progress=progress)


def build_relevance_table(
    dataset: PretrainingDataset, ranks: DistributedContext, *, progress: bool
) -> RelevanceTable:
    """Return the table of the training sequences. It is cached, so all arms and seeds share one."""
    settings = RelevanceSettings()
    cache_key = hash_json([dataset.settings, dataset.tokenizer.fingerprint, repr(settings)])
    path = get_cache_directory() / "relevance" / f"{cache_key[:24]}.parquet"
    table = ranks.run_on_rank_zero(lambda: _load_cached_table(path))
    if table is None:
        if progress:
            logger.info("Building a relevance table from the text to be trained on.")
        with handle_cache_errors(), handle_write_errors(path), scratch_directory(path.parent) as scratch:
            corpus = _write_training_corpus(dataset, scratch)
            table = compute_relevance(
                corpus,
                dataset.tokenizer,
                settings,
                progress=progress,
                distributed=ranks,
                clamp_mean_rate=True,
            )
        table.corpus["text_version"] = read_text_version(dataset.settings)
        if ranks.is_rank_zero:
            with handle_cache_errors():
                table.save(path)
    if table.mean_rate < DEFAULT_MEAN_RATE - 1e-6 and ranks.is_rank_zero:
        logger.warning(
            f"This text repeats too few words for a mean rate of {DEFAULT_MEAN_RATE}; its table reaches "
            f"{table.mean_rate:.3f}. A table from more text can be given with --relevance."
        )
    return table


def _load_cached_table(path: Path) -> RelevanceTable | None:
    try:
        return load_relevance(path)
    except InputError as error:
        logger.debug(f"No usable relevance table in the cache: {error}")
    path.unlink(missing_ok=True)  # saving would not replace a corrupt file
    return None


def _write_training_corpus(dataset: PretrainingDataset, directory: Path) -> TokenizedCorpus:
    """Write the training sequences as a tokenized corpus, with a subdirectory for each language."""
    if not dataset.languages:
        return _write_sequences(dataset.training, directory)
    language_indices = get_language_indices(dataset.training, dataset.languages)
    subsets = {}
    for index, language in enumerate(dataset.languages):
        subdirectory = directory / str(index)
        subdirectory.mkdir()
        subsets[language] = _write_sequences(dataset.training.select(language_indices == index), subdirectory)
    return TokenizedCorpus(directory, merge_summaries(subset.summary for subset in subsets.values()), subsets)


def _write_sequences(sequences: Sequences, directory: Path) -> TokenizedCorpus:
    """Write `sequences` as a tokenized corpus. Consecutive sequences of a document are joined again."""
    with (directory / "tokens.bin").open("wb") as file:
        for block in sequences.iterate_blocks():
            file.write(sequences.select(block).concatenate_tokens().data)
    ends_document = np.append(~sequences.find_continuations()[1:], True)
    offsets = np.concatenate([[0], sequences.lengths.cumsum()[ends_document]], dtype=np.int64)
    write_offsets(directory, offsets)
    summary = CorpusSummary(
        documents=len(offsets) - 1,
        blank_documents=0,
        tokens=int(offsets[-1]),
        dtype=sequences.tokens.dtype.name,
        sha256=None,
    )
    return TokenizedCorpus(directory, summary)
