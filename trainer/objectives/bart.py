"""BART (Lewis et al. 2020): the decoder reconstructs the text from a corrupted copy."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
lazy from transformers import BartConfig, BartForConditionalGeneration

from ...core.data.ragged import RaggedArray
from ...core.data.samplers import compute_row_positions
from ...core.data.sequences import Sequences
from ...core.errors import InputError
from ...core.models.tokenizer_validation import check_mask_token
from ...core.tokenization.encoding import get_special_token_ids
from ...core.training.bundle import ModelBundle
from ..config import MAX_POSITIONS, Arm, ModelDimensions
from ..masking.span_lengths import compute_poisson_probabilities
from ..masking_config import MaskingConfig
from .base import build_vocabulary_config, check_special_tokens, check_usable_fraction, sample_sequences
from .batch import TOKEN_LOSS, Batch, TextBatch
from .context import ObjectiveContext
from .seq2seq import Seq2SeqObjective

_REMOVING_NOISES = ("mask", "delete", "infill")
_UNIT_NOISES = (*_REMOVING_NOISES, "insert")  # each selected unit gets one of these


class Denoising(Seq2SeqObjective):
    description = "The decoder writes the whole text from a copy with the `noise` of the settings."
    architecture_name = "BART"
    supported_models = "BART"
    default_masking = MaskingConfig(masking="span", span_length=3, mask_rate=0.3)
    relative_cost = (1.1, 1)

    def resolve_masking(self, arm: Arm, masking: MaskingConfig) -> MaskingConfig:
        noises = masking.noises or ["infill", "shuffle"]
        noise_names = " and ".join(noises)
        if arm not in ("uu", "uw") and set(noises).isdisjoint(_REMOVING_NOISES):
            raise InputError(
                f"{arm} sets how often a token is hidden, and --noise {noise_names} hides none. Use uu or uw."
            )
        masking = masking.select(MaskingConfig, noise=None)
        if set(noises).isdisjoint(_UNIT_NOISES):
            if masking.has_masking_options:
                raise InputError(f"--noise {noise_names} selects no tokens, so omit the masking options.")
            return replace(masking, noise=noises)
        if "infill" not in noises and not (masking.masking or masking.span_length or masking.phrases):
            masking = replace(masking, masking="token")
        return replace(super().resolve_masking(arm, masking), noise=noises)

    def compute_span_probabilities(self, mean_length: float, max_length: int) -> np.ndarray:
        return compute_poisson_probabilities(mean_length, max_length)

    def prepare_tokenizer(self, tokenizer: Any, length: int, *, from_scratch: bool) -> None:
        check_mask_token(tokenizer, tokenizer.name_or_path)
        check_special_tokens(tokenizer, "bart", needs_prefix=True)

    def init_model(self, dimensions: ModelDimensions, tokenizer: Any, dropout: float) -> ModelBundle:
        prefix_ids, suffix_ids = get_special_token_ids(tokenizer)
        arguments: dict[str, Any] = build_vocabulary_config(tokenizer) | {
            "d_model": dimensions.width,
            "max_position_embeddings": MAX_POSITIONS,
            "bos_token_id": prefix_ids[0],
            **dict.fromkeys(
                ["eos_token_id", "decoder_start_token_id", "forced_eos_token_id"], suffix_ids[-1]
            ),
            **dict.fromkeys(["dropout", "attention_dropout", "activation_dropout"], dropout),
        }
        for stack in ("encoder", "decoder"):
            arguments[f"{stack}_layers"] = dimensions.layers // 2
            arguments[f"{stack}_attention_heads"] = dimensions.heads
            arguments[f"{stack}_ffn_dim"] = 4 * dimensions.width
        return ModelBundle(BartForConditionalGeneration(BartConfig(**arguments)), tokenizer)

    def supports_model(self, config: Any) -> bool:
        return config.model_type == "bart"

    def check_corpus(self, context: ObjectiveContext, corpus: Sequences) -> None:
        if context.masking.noises == ["shuffle"]:  # on single sentences, the model would only learn to copy
            rows = sample_sequences(corpus).add_special_tokens()
            later_sentence_counts = rows.repeat(context.get_boundaries().find_sentence_starts(rows)).lengths
            check_usable_fraction(later_sentence_counts > 0, "a second sentence")

    def build_batch(self, context: ObjectiveContext, text: TextBatch, rng: np.random.Generator) -> Batch:
        inputs, noises = text.rows, context.masking.noises
        counts: dict[str, int] = {}
        if "shuffle" in noises:
            inputs = _shuffle_sentences(context, inputs, rng)
        if "rotate" in noises:
            inputs = _rotate_rows(context, inputs, rng)
        if unit_noises := [noise for noise in noises if noise in _UNIT_NOISES]:
            inputs, counts = _corrupt_units(context, inputs, np.array(unit_noises), rng)
        weights = {TOKEN_LOSS: context.get_loss_weights(text.rows)}
        return Batch(inputs=inputs, targets=text.rows, weights=weights, counts=counts)


def _shuffle_sentences(context: ObjectiveContext, rows: RaggedArray, rng: np.random.Generator) -> RaggedArray:
    sentence_indices = (context.get_boundaries().find_sentence_starts(rows) | (rows.positions == 0)).cumsum()
    return _sort_tokens(context, rows, rng.random(sentence_indices[-1] + 1)[sentence_indices])


def _rotate_rows(context: ObjectiveContext, rows: RaggedArray, rng: np.random.Generator) -> RaggedArray:
    """Rotate each row to start at a random word."""
    is_word_start = context.get_boundaries().find_word_starts(rows) & context.find_text_tokens(rows)
    word_starts = rows.with_values(rows.positions).repeat(is_word_start)
    new_starts = word_starts.values[word_starts.offsets[:-1] + rng.integers(word_starts.lengths)]
    return _sort_tokens(context, rows, rows.positions < new_starts[rows.row_indices])


def _sort_tokens(context: ObjectiveContext, rows: RaggedArray, keys: np.ndarray) -> RaggedArray:
    """Stably sort each row by `keys`, which are from 0 to 1. The special tokens around it do not move."""
    special_keys = np.where(rows.positions < len(context.prefix_ids), -1, 2)
    keys = np.where(context.find_text_tokens(rows), keys, special_keys)
    return rows.with_values(rows.values[np.lexsort((keys, rows.row_indices))])


def _corrupt_units(
    context: ObjectiveContext, rows: RaggedArray, noises: np.ndarray, rng: np.random.Generator
) -> tuple[RaggedArray, dict[str, int]]:
    """Apply a random one of `noises` to each selected unit. Return the inputs and the masking counts."""
    token_count, mask_id = len(rows.values), context.tokenizer.mask_token_id
    is_selected, unit_starts = context.masker.select(rows, rng)
    is_unit_start = unit_starts == np.arange(token_count)
    token_noises = noises[rng.integers(len(noises), size=token_count)[unit_starts]]
    is_masked, is_deleted, is_infilled, has_insertion = (
        (token_noises == noise) & is_selected for noise in _UNIT_NOISES
    )

    # How many random tokens and mask tokens are inserted before each token.
    random_counts = np.bincount(unit_starts[has_insertion], minlength=token_count)
    mask_counts = np.zeros(token_count, np.int64)
    if mean_length := context.masking.span_length:  # an empty span is a mask between two unselected units
        is_gap = is_unit_start & ~is_selected & ~np.roll(is_selected, 1) & context.find_text_tokens(rows)
        gap_indices = np.flatnonzero(is_gap)
        empty_span_count = rng.poisson((is_infilled & is_unit_start).sum() / math.expm1(mean_length))
        mask_counts[rng.choice(gap_indices, min(empty_span_count, len(gap_indices)), replace=False)] = 1
    insertion_counts = random_counts + mask_counts
    token_budgets = (context.max_positions - rows.lengths)[rows.row_indices]
    insertion_counts *= rows.row_cumsum(insertion_counts) <= token_budgets

    is_retained = ~(is_deleted | (is_infilled & ~is_unit_start))
    repeats = insertion_counts + is_retained
    inputs = rows.with_values(np.where(is_masked | is_infilled, mask_id, rows.values)).repeat(repeats)
    is_inserted = compute_row_positions(repeats) < insertion_counts.repeat(repeats)
    random_ids = context.masker.sample_random_tokens(int(is_inserted.sum()), rng)
    inputs.values[is_inserted] = np.where(mask_counts.repeat(repeats)[is_inserted], mask_id, random_ids)
    return inputs, context.masker.count_selection(rows, is_selected & ~has_insertion)
