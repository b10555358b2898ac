"""A data collator that applies factlab's masking in other training loops."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.data.ragged import RaggedArray
from ...core.errors import InputError
from ...core.models.tokenizer_validation import check_mask_token
from ...core.relevance.matching import load_matching_table
from ..loss import IGNORE_INDEX
from ..masking.boundaries import TextBoundaries
from ..masking.masker import Masker
from ..masking.phrases import read_phrases, tokenize_phrases
from ..masking.schemes import create_segmenter
from ..masking_config import UNIFORM_RATE, MaskingConfig, MaskingScheme
lazy from ...core.relevance.matching import RelevanceSpec


class MaskingCollator:
    """Pads tokenized examples and masks them, at the rates of a `relevance` table or at a uniform `rate`.

    Each batch is seeded from torch's generator, so the workers of a DataLoader draw different masks.
    `masking`, `span_length`, `max_span` and `phrases` are the options of `pretrain run`.
    """

    def __init__(
        self,
        tokenizer: Any,
        relevance: RelevanceSpec | None = None,
        *,
        rate: float | None = None,
        masking: MaskingScheme | None = None,
        span_length: float | None = None,
        max_span: int | None = None,
        phrases: str | Path | Sequence[str] | None = None,
    ) -> None:
        if rate is not None and relevance is not None:
            raise InputError("Pass `relevance` or `rate`, not both.")
        if rate is not None and not 0 < rate <= 1:
            raise InputError(f"`rate` must be above 0 and at most 1, not {rate}.")
        check_mask_token(tokenizer, tokenizer.name_or_path)
        if tokenizer.pad_token_id is None:
            raise InputError("The tokenizer has no padding token.")
        config = MaskingConfig(masking=masking, span_length=span_length, max_span=max_span, phrases=phrases)
        if masking == "phrase" and phrases is None:
            raise InputError("A collator has no corpus to mine, so it needs `phrases`.")

        phrase_ids = None if phrases is None else tokenize_phrases(read_phrases(phrases), tokenizer)
        config = config.with_defaults(MaskingConfig())
        segmenter = create_segmenter(config, partial(TextBoundaries, tokenizer), phrase_ids)
        rates: float | np.ndarray = rate or UNIFORM_RATE
        if relevance is not None:
            rates = load_matching_table(relevance, tokenizer).tokens["rate"].to_numpy()
        self._tokenizer = tokenizer
        self._masker = Masker(tokenizer, rates, segmenter)

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        """Return `input_ids`, `attention_mask`, `labels` and any `token_type_ids`, as [batch, length]."""
        batch = self._pad_examples(examples)
        batch_size, length = batch["input_ids"].shape
        rows = RaggedArray(batch["input_ids"].ravel(), np.full(batch_size, length))
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        batch["input_ids"], is_selected = self._masker.corrupt(rows, rng)
        batch["labels"] = np.where(is_selected, rows.values, IGNORE_INDEX)
        return {key: torch.from_numpy(array).view(batch_size, length) for key, array in batch.items()}

    def _pad_examples(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
        """Pad as `tokenizer.pad` does, which would take several times as long as the masking."""
        tokenizer = self._tokenizer
        lengths = np.array([len(example["input_ids"]) for example in examples])
        is_token = np.arange(lengths.max()) < lengths[:, None]
        if tokenizer.padding_side == "left":
            is_token = is_token[:, ::-1]
        pad_values = {
            "input_ids": tokenizer.pad_token_id,
            "attention_mask": 0,
            "token_type_ids": tokenizer.pad_token_type_id,
        }
        batch = {"attention_mask": is_token.astype(np.int64)}
        for key in pad_values.keys() & examples[0].keys():
            rows = [example[key] for example in examples]
            batch[key] = np.full(is_token.shape, pad_values[key], np.int64)
            batch[key][is_token] = _concatenate_rows(rows, fits_uint8=key != "input_ids")
        return batch


def _concatenate_rows(rows: list[Any], *, fits_uint8: bool) -> np.ndarray:
    if not all(isinstance(row, list) for row in rows):
        return np.concatenate(rows)
    if fits_uint8:  # converting Python integers dominates the collator's time, and `bytes` does it fastest
        return np.frombuffer(b"".join(map(bytes, rows)), np.uint8)
    return np.fromiter(chain.from_iterable(rows), np.int64)
