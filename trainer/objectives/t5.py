"""T5 (Raffel et al. 2020): a sentinel replaces each span, and the decoder predicts the spans."""

from typing import Any

import numpy as np
lazy from transformers import T5Config, T5ForConditionalGeneration

from ...core.data.ragged import RaggedArray
from ...core.data.samplers import RandomStream, create_rng
from ...core.data.sequences import Sequences
from ...core.errors import InputError
from ...core.tokenization.encoding import get_special_token_ids
from ...core.tokenization.prompt_encoders import find_sentinels, get_sentinel_name
from ...core.training.bundle import ModelBundle
from ..config import HEAD_SIZE, ModelDimensions
from ..masking_config import MaskingConfig
from .base import build_vocabulary_config, check_special_tokens, sample_sequences
from .batch import TOKEN_LOSS, Batch, TextBatch
from .context import ObjectiveContext
from .seq2seq import Seq2SeqObjective

_MIN_SENTINEL_COUNT = 100


class SpanCorruption(Seq2SeqObjective):
    description = "A sentinel replaces each run of selected tokens, and the decoder writes the runs."
    architecture_name = "T5"
    supported_models = "T5"
    default_masking = MaskingConfig(masking="span", span_length=2.5)  # words; T5's spans have three tokens
    learning_rate_factor = 5  # its embeddings start 50 times as large as BERT's, for Adafactor
    relative_cost = (1.5, 0.3)

    def prepare_tokenizer(self, tokenizer: Any, length: int, *, from_scratch: bool) -> None:
        check_special_tokens(tokenizer, "t5", needs_prefix=False)
        if from_scratch and not find_sentinels(tokenizer):
            names = [get_sentinel_name(index) for index in range(max(_MIN_SENTINEL_COUNT, length // 2 + 2))]
            tokenizer.add_special_tokens({"extra_special_tokens": names}, replace_extra_special_tokens=False)

    def init_model(self, dimensions: ModelDimensions, tokenizer: Any, dropout: float) -> ModelBundle:
        _, suffix_ids = get_special_token_ids(tokenizer)
        arguments: dict[str, Any] = build_vocabulary_config(tokenizer) | {
            "d_model": dimensions.width,
            "d_kv": HEAD_SIZE,
            "d_ff": 4 * dimensions.width,
            "num_layers": dimensions.layers,
            "num_heads": dimensions.heads,
            "dropout_rate": dropout,
            "eos_token_id": suffix_ids[-1],
            "decoder_start_token_id": tokenizer.pad_token_id or 0,
        }
        return ModelBundle(T5ForConditionalGeneration(T5Config(**arguments)), tokenizer)

    def supports_model(self, config: Any) -> bool:
        return config.model_type == "t5"

    def check_corpus(self, context: ObjectiveContext, corpus: Sequences) -> None:
        sample = sample_sequences(corpus)
        rows = context.select_text(sample, np.arange(len(sample))).rows
        is_selected = context.masker.select(rows, create_rng(0, RandomStream.SUBSET)).is_selected
        _, span_indices = _find_spans(rows, is_selected)
        required_count = max(1, span_indices.max() + 1) + 1
        if required_count > len(context.sentinel_ids):
            raise InputError(
                f"These settings need about {required_count} sentinels ({get_sentinel_name(0)} and so on), "
                f"and the tokenizer has {len(context.sentinel_ids)}. Use a lower --length or --mask-rate, "
                "or a greater --span-length."
            )

    def build_batch(self, context: ObjectiveContext, text: TextBatch, rng: np.random.Generator) -> Batch:
        rows, sentinel_ids = text.rows, context.sentinel_ids
        is_selected = context.masker.select(rows, rng).is_selected
        is_span_start, span_indices = _find_spans(rows, is_selected)
        # The last sentinel is reserved to end the target. After `check_corpus`, spans rarely exceed the rest.
        is_selected &= span_indices < len(sentinel_ids) - 1
        is_span_start &= is_selected
        span_sentinel_ids = sentinel_ids[span_indices[is_span_start]]

        input_ids = rows.values.copy()
        input_ids[is_span_start] = span_sentinel_ids
        inputs = rows.with_values(input_ids).repeat(is_span_start | ~is_selected)

        # A span's first token is repeated, and its first copy becomes the sentinel.
        repeats = is_selected.astype(np.int64) + is_span_start
        targets = rows.repeat(repeats)
        targets.values[(repeats.cumsum() - repeats)[is_span_start]] = span_sentinel_ids
        span_counts = rows.repeat(is_span_start).lengths
        targets = targets.append(sentinel_ids[span_counts]).append(context.suffix_ids[-1])
        return Batch(
            inputs=inputs,
            targets=targets,
            weights={TOKEN_LOSS: context.get_loss_weights(targets)},
            counts=context.masker.count_selection(rows, is_selected),
        )


def _find_spans(rows: RaggedArray, is_selected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each token, whether it starts a selected span, and its row's latest span index."""
    # A row ends in a special token, so no span crosses into the next row.
    is_span_start = is_selected & ~np.roll(is_selected, 1)
    return is_span_start, rows.row_cumsum(is_span_start) - 1
