"""Masked language modeling on pairs, with BERT's next-sentence task or ALBERT's sentence-order task.

A sequence is split at the start of a sentence, so a pair holds the text that `mlm` would train on. A
sequence with too few sentences is not split, and has only the masked-LM loss.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
lazy from transformers import AutoModelForMaskedLM

from ...core.data.mixing import get_language_indices
from ...core.data.ragged import RaggedArray
from ...core.data.sequences import Sequences
from ...core.errors import InputError, ModelError
from ...core.models.precision import Precision
from ...core.models.source import ModelSource
from ...core.nn.kernels.dropout import dropout
from ...core.training.bundle import ModelBundle
from ..config import Arm
from ..loss import compute_weighted_cross_entropy
from ..masking_config import MaskingConfig
from ..sharing import share_weights
from .base import check_special_tokens, check_usable_fraction, sample_sequences
from .batch import TOKEN_LOSS, Batch, TextBatch
from .context import ObjectiveContext
from .mlm import TOKEN_TYPES, MaskedLM, MaskedLMCriterion

SENTENCE_LOSS = "sentences"
PAIR_LABELS = "pair_labels"  # a key of `Batch.extra`: true for a negative pair

_MIN_POOL_SIZE = 64  # sequences from which the second segments of negative pairs are taken


class SentencePair(NamedTuple):
    first_ids: np.ndarray
    second_ids: np.ndarray
    is_negative: bool


# Takes a sequence's row index, its token ids and its split points.
type PairSampler = Callable[[int, np.ndarray, np.ndarray], SentencePair]


class SentencePairCriterion(MaskedLMCriterion):
    def __init__(self, bundle: ModelBundle, precision: Precision, *, compiled: bool = False) -> None:
        super().__init__(bundle, precision, compiled=compiled)
        if not self.backend.output_head:
            raise ModelError("A sentence task needs an unmodified model, without adapters or hooks.")

    def compute_losses(self, batch: Batch, *, training: bool) -> dict[str, Tensor]:
        model, row_count = self.backend.model, len(batch.inputs)
        token_loss, states = self.compute_loss_and_states(batch, batch.inputs.offsets[:-1], training=training)
        cls_states = states[:row_count]
        if model.config.model_type == "bert":
            logits = model.cls.seq_relationship(model.bert.pooler.dense(cls_states).tanh())
        else:
            head, pooled = model.sop_classifier, model.albert.pooler(cls_states).tanh()
            logits = head.classifier(dropout(pooled, head.dropout.p if training else 0.0))
        labels = self.to_padded_tensor(batch.extra[PAIR_LABELS].values, row_count)
        weights = self.to_padded_tensor(batch.weights[SENTENCE_LOSS].values, row_count)
        return {
            TOKEN_LOSS: token_loss,
            SENTENCE_LOSS: compute_weighted_cross_entropy(logits, labels, weights),
        }


class SentencePairObjective(MaskedLM):
    """The base of the two sentence tasks.

    Attributes:
        requirement: What a sequence needs to become a pair, for messages.
        label_descriptions: The preview's remarks on a positive pair and on a negative pair.
    """

    criterion_class = SentencePairCriterion
    supported_models = "BERT or ALBERT"
    auto_class = "AutoModelForPreTraining"
    requirement: ClassVar[str]
    label_descriptions: ClassVar[tuple[str, str]]

    @abstractmethod
    def find_split_points(
        self, sentence_starts: np.ndarray, length: int, *, starts_sentence: bool, ends_sentence: bool
    ) -> np.ndarray:
        """Return the positions at which a sequence may be split. It becomes a pair only if there are any.

        `sentence_starts` excludes position 0. The flags say whether each end is a sentence boundary.
        """

    @abstractmethod
    def create_pair_sampler(
        self, context: ObjectiveContext, text: TextBatch, rng: np.random.Generator
    ) -> PairSampler:
        """Return the function that turns each sequence of `text` into a pair."""

    def resolve_masking(self, arm: Arm, masking: MaskingConfig) -> MaskingConfig:
        if masking.pack:
            raise InputError("A sentence task needs each sequence to be of one document. Omit --pack.")
        return super().resolve_masking(arm, masking)

    def prepare_tokenizer(self, tokenizer: Any, length: int, *, from_scratch: bool) -> None:
        super().prepare_tokenizer(tokenizer, length, from_scratch=from_scratch)
        check_special_tokens(tokenizer, "A sentence task", needs_prefix=True)

    def supports_model(self, config: Any) -> bool:
        return config.model_type in ("bert", "albert") and config.type_vocab_size > 1

    def adapt_model(self, source: ModelSource, model: Any, tokenizer: Any) -> ModelBundle:
        """Add the pooler and the sentence head, randomly initialized if the checkpoint lacks them."""
        pretraining_model, _ = source.load_with_head("ForPreTraining", num_labels=2)
        return ModelBundle(share_weights(pretraining_model, model), tokenizer)

    def get_language_model(self, bundle: ModelBundle) -> Any:
        with torch.random.fork_rng([]):
            masked_lm = AutoModelForMaskedLM.from_config(bundle.model.config)
        return share_weights(masked_lm.to(bundle.model.device), bundle.model)

    def check_corpus(self, context: ObjectiveContext, corpus: Sequences) -> None:
        segmented = self._segment_sequences(context, sample_sequences(corpus))
        check_usable_fraction([len(split_points) > 0 for _, split_points in segmented], self.requirement)

    def build_batch(self, context: ObjectiveContext, text: TextBatch, rng: np.random.Generator) -> Batch:
        sample_pair = self.create_pair_sampler(context, text, rng)
        prefix_ids, suffix_ids = context.prefix_ids, context.suffix_ids
        row_ids = text.rows.split()
        second_lengths, labels = np.zeros(len(row_ids), np.int64), np.zeros(len(row_ids), bool)
        for index, (ids, split_points) in enumerate(self._segment_sequences(context, text.sequences)):
            if len(split_points):
                first_ids, second_ids, labels[index] = sample_pair(index, ids, split_points)
                row_ids[index] = np.concatenate([prefix_ids, first_ids, suffix_ids, second_ids, suffix_ids])
                second_lengths[index] = len(second_ids) + len(suffix_ids)

        rows, is_pair = _stack_rows(row_ids), second_lengths > 0
        is_second = rows.positions >= (rows.lengths - second_lengths)[rows.row_indices]
        batch = self.mask_rows(context, rows, rng)
        return replace(
            batch,
            weights=batch.weights | {SENTENCE_LOSS: RaggedArray.from_scalars(is_pair.astype(float))},
            extra={
                TOKEN_TYPES: rows.with_values(is_second.astype(np.int64)),
                PAIR_LABELS: RaggedArray.from_scalars(labels),
            },
            counts=batch.counts | {"pairs": int(is_pair.sum())},
        )

    def describe_example(self, example: Batch) -> str:
        if not example.weights[SENTENCE_LOSS].values[0]:
            return f"It lacks {self.requirement}, so it has the masked loss alone."
        return self.label_descriptions[int(example.extra[PAIR_LABELS].values[0])]

    def _segment_sequences(
        self, context: ObjectiveContext, sequences: Sequences
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each sequence's token ids, truncated to a pair's token budget, and its split points."""
        boundaries = context.get_boundaries()
        rows = RaggedArray(sequences.concatenate_tokens().astype(np.int64), sequences.lengths)
        rows = rows.repeat(rows.positions < max(1, _get_token_budget(context)))
        # A sentence that starts with any other token would reveal its original position.
        is_movable = boundaries.can_follow_space[rows.values]
        sentence_starts = rows.with_values(rows.positions).repeat(
            boundaries.find_sentence_starts(rows) & is_movable
        )
        start_flags = sequences.is_first & is_movable[rows.offsets[:-1]]
        end_flags = boundaries.is_sentence_end(rows.values[rows.offsets[1:] - 1])
        return [
            (ids, self.find_split_points(starts, len(ids), starts_sentence=is_start, ends_sentence=is_end))
            for ids, starts, is_start, is_end in zip(
                rows.split(), sentence_starts.split(), start_flags, end_flags, strict=True
            )
        ]


class NextSentence(SentencePairObjective):
    description = f"{MaskedLM.description} It also tells whether a pair's second text follows its first."
    requirement = "a second sentence"
    label_descriptions = ("The second text follows the first.", "The second text is from another document.")

    def check_corpus(self, context: ObjectiveContext, corpus: Sequences) -> None:
        super().check_corpus(context, corpus)
        if corpus.documents[0] == corpus.documents[-1]:
            raise InputError(
                "mlm+nsp takes sentences from other documents, and there is only one. See --document."
            )

    def find_split_points(
        self, sentence_starts: np.ndarray, length: int, *, starts_sentence: bool, ends_sentence: bool
    ) -> np.ndarray:
        return sentence_starts

    def create_pair_sampler(
        self, context: ObjectiveContext, text: TextBatch, rng: np.random.Generator
    ) -> PairSampler:
        """Return a sampler whose negatives match the true segment in language, length and ending.

        Any of those would otherwise reveal the label.
        """
        row_languages = get_language_indices(text.sequences, context.languages)
        pool_languages = np.resize(row_languages, max(_MIN_POOL_SIZE, len(row_languages)))
        pool = _sample_by_language(context, text.corpus, pool_languages, rng)
        pool_rows, pool_split_points = map(
            _stack_rows, zip(*self._segment_sequences(context, pool), strict=True)
        )
        # Each split point of the pool starts a candidate segment, which runs to the end of its row.
        candidate_rows = pool_split_points.row_indices
        candidate_starts = pool_rows.flatten_positions(pool_split_points)
        candidate_lengths = pool_rows.lengths[candidate_rows] - pool_split_points.values
        candidate_languages = pool_languages[candidate_rows]
        candidate_documents = pool.documents[candidate_rows]
        ends_sentence, token_budget = context.get_boundaries().is_sentence_end, _get_token_budget(context)

        def sample_pair(row_index: int, ids: np.ndarray, split_points: np.ndarray) -> SentencePair:
            first_ids, second_ids = np.split(ids, [rng.choice(split_points)])
            eligible = np.flatnonzero(
                (candidate_languages == row_languages[row_index])
                & (candidate_documents != text.sequences.documents[row_index])
            )
            if rng.random() < 0.5 or not len(eligible):
                return SentencePair(first_ids, second_ids, False)
            is_complete = ends_sentence(second_ids[-1])
            max_length = token_budget - len(first_ids) if is_complete else len(second_ids)
            starts, lengths = candidate_starts[eligible], candidate_lengths[eligible].clip(max=max_length)
            has_other_ending = ends_sentence(pool_rows.values[starts + lengths - 1]) != is_complete
            costs = np.abs(lengths - len(second_ids)) + token_budget * has_other_ending
            best = rng.choice(np.flatnonzero(costs == costs.min()))
            return SentencePair(first_ids, pool_rows.values[starts[best] :][: lengths[best]], True)

        return sample_pair


class SentenceOrder(SentencePairObjective):
    description = f"{MaskedLM.description} It also tells whether a pair's texts have been swapped."
    requirement = "two whole sentences"
    label_descriptions = ("The texts are in order.", "The texts are swapped.")

    def find_split_points(
        self, sentence_starts: np.ndarray, length: int, *, starts_sentence: bool, ends_sentence: bool
    ) -> np.ndarray:
        """Return all sentence boundaries, if they enclose at least two complete sentences."""
        positions = sentence_starts.tolist()
        if starts_sentence:
            positions.insert(0, 0)
        if ends_sentence:
            positions.append(length)
        return np.array(positions if len(positions) > 2 else [], np.int64)

    def create_pair_sampler(
        self, context: ObjectiveContext, text: TextBatch, rng: np.random.Generator
    ) -> PairSampler:
        def sample_pair(_row_index: int, ids: np.ndarray, split_points: np.ndarray) -> SentencePair:
            # A truncated sentence stays at its end of the row, because it would reveal a swap.
            positions = [split_points[0], rng.choice(split_points[1:-1]), split_points[-1]]
            head_ids, first_ids, second_ids, tail_ids = np.split(ids, positions)
            is_swapped = rng.random() < 0.5
            if is_swapped:
                first_ids, second_ids = second_ids, first_ids
            return SentencePair(np.append(head_ids, first_ids), np.append(second_ids, tail_ids), is_swapped)

        return sample_pair


def _get_token_budget(context: ObjectiveContext) -> int:
    """Return the maximum number of text tokens in a pair, which has the suffix twice."""
    return context.length - context.special_token_count - len(context.suffix_ids)


def _stack_rows(rows: Sequence[np.ndarray]) -> RaggedArray:
    return RaggedArray(np.concatenate(rows), np.array([len(row) for row in rows]))


def _sample_by_language(
    context: ObjectiveContext, corpus: Sequences, language_indices: np.ndarray, rng: np.random.Generator
) -> Sequences:
    """Return a random sequence of `corpus` for each entry of `language_indices`."""
    first_documents = np.cumsum([0, *context.languages.values()])
    offsets = np.append(np.searchsorted(corpus.documents, first_documents), len(corpus))
    return corpus.select(rng.integers(offsets[language_indices], offsets[language_indices + 1]))
