"""The reference inference backend of causal and seq2seq models."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.ragged import RaggedArray
from ..errors import ModelError
from ..nn.packing import to_device
from ..tokenization.cloze import Prompt
from .base import InferenceBackend
from .memory import create_reference_batch_limit
from .padding import build_attention_mask, pad_rows
from .reference import get_input_device, prepare_reference_model, use_training_mode


class ReferenceDecoderBackend(InferenceBackend):
    """Runs the model's forward pass. A prompt that is a prefix of the next one shares its sequence."""

    def __init__(self, model: Any, tokenizer: Any, token_ids: Tensor | None, device: torch.device) -> None:
        self._model, self._input_device = prepare_reference_model(model, device)
        self._token_ids = token_ids
        self._device = device
        self.batch_limit = create_reference_batch_limit(len(tokenizer), device)
        if not getattr(model.config, "is_encoder_decoder", False):
            check_causal(self._model)

    def compute_logits(self, prompts: Sequence[Prompt], max_rows: int) -> Iterator[Tensor]:
        threshold = get_longrope_threshold(self._model.config) or math.inf
        for _, group in groupby(prompts, key=lambda prompt: len(prompt.ids) > threshold):
            yield from self._compute_group_logits(list(group), max_rows)

    def _compute_group_logits(self, prompts: Sequence[Prompt], max_rows: int) -> Iterator[Tensor]:
        batch: list[Prompt] = []
        output_indices: list[tuple[int, int]] = []  # (row of the batch, position) for each prompt
        max_length = 0
        for prompt, next_prompt in zip(prompts, [*prompts[1:], None], strict=True):
            output_indices.append((len(batch), len(_get_decoder_input_ids(prompt)) - 1))
            if next_prompt and _is_prefix(prompt, next_prompt):
                continue
            batch.append(prompt)
            max_length = max(max_length, len(prompt.ids), len(prompt.decoder_ids))
            if next_prompt is None or (len(batch) + 1) * max_length > self.batch_limit.max_tokens:
                rows, positions = to_device(np.array(output_indices), self._input_device).T
                logits = self._compute_all_logits(batch)[rows, positions].to(self._device, torch.float32)
                yield from (logits if self._token_ids is None else logits[:, self._token_ids]).split(max_rows)
                batch, output_indices, max_length = [], [], 0

    def _compute_all_logits(self, prompts: Sequence[Prompt]) -> Tensor:
        """Return [prompts, decoder length, vocabulary]. No token attends to the padding on its right."""
        ids = pad_rows(_to_ragged_array(list(map(_get_decoder_input_ids, prompts))), self._input_device)
        with use_training_mode(self._model, training=False):
            if not prompts[0].decoder_ids:
                return _run_model(self._model, input_ids=ids, attention_mask=torch.ones_like(ids))
            unique_sources = list(dict.fromkeys(prompt.ids for prompt in prompts))
            row_by_source = {source: row for row, source in enumerate(unique_sources)}
            rows = to_device(np.array([row_by_source[prompt.ids] for prompt in prompts]), self._input_device)
            sources = _to_ragged_array(unique_sources)
            source_ids = pad_rows(sources, self._input_device)
            source_mask = build_attention_mask(sources, self._input_device)
            states = self._model.get_encoder()(input_ids=source_ids, attention_mask=source_mask)[0]
            return _run_model(
                self._model,
                encoder_outputs=(states[rows],),
                attention_mask=source_mask[rows],
                decoder_input_ids=ids,
            )


def get_longrope_threshold(config: Any) -> int | None:
    """Return the length above which LongRoPE changes the frequencies of an entire batch, or None."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


@torch.no_grad()
def check_causal(model: Any) -> None:
    """Raise `ModelError` if the logits at a position depend on a later token."""
    ids = torch.tensor([[5, 6, 7], [5, 6, 8]], device=get_input_device(model))
    with use_training_mode(model, training=False):
        first, second = _run_model(model, input_ids=ids, attention_mask=torch.ones_like(ids))[:, :2]
    if not torch.allclose(first, second, atol=1e-3, equal_nan=True):
        raise ModelError(
            f"This {model.config.model_type} model attends to later tokens, so it is not causal."
        )


def _run_model(model: Any, **inputs: Any) -> Tensor:
    return model(**inputs, use_cache=False, return_dict=True).logits


def _to_ragged_array(sequences: Sequence[Sequence[int]]) -> RaggedArray:
    return RaggedArray(np.concatenate(sequences), np.array(list(map(len, sequences))))


def _get_decoder_input_ids(prompt: Prompt) -> tuple[int, ...]:
    return prompt.decoder_ids or prompt.ids


def _is_prefix(prompt: Prompt, longer_prompt: Prompt) -> bool:
    if prompt.decoder_ids and prompt.ids != longer_prompt.ids:  # their encoder inputs differ
        return False
    prefix = _get_decoder_input_ids(prompt)
    return _get_decoder_input_ids(longer_prompt)[: len(prefix)] == prefix
