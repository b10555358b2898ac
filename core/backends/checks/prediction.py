"""The self-check of `Predictor`'s optimized backends."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models.kinds import get_model_kind
from ...models.precision import Precision
from ...tokenization.cloze import Prompt
from ..base import InferenceBackend, StateBackend
from ..reference import get_reference_model, use_training_mode
from .cache import get_architecture_path, has_architecture_passed, write_architecture_result
from .inputs import CheckSequences, build_check_sequences
from .self_check import InferenceCheck, compute_mean_norm

_POSITIONS_PER_SEQUENCE = 4
_MAX_CHUNK_ROWS = 128


class PredictionCheck(InferenceCheck[InferenceBackend, Tensor]):
    """Compares logits. Once an architecture has passed, other weights are checked on one short sequence.

    The kernels and the packing are then known to be right, and only the rounding error depends on weights.
    A backend that is built `for_scoring` runs other kernels, so it has a separate cached result.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        token_ids: Sequence[int] | None,
        device: torch.device,
        precision: Precision,
        *,
        for_scoring: bool = False,
        checks_log_softmax: bool = False,
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._token_ids = None if token_ids is None else list(map(int, token_ids))
        self._is_causal = get_model_kind(model.config) == "causal"
        self._checks_log_softmax = checks_log_softmax
        description = ["prediction", self._token_ids, for_scoring]
        super().__init__(description, [model], device, precision)
        self._architecture_path = get_architecture_path([description, precision], model, device)
        self._is_full = not has_architecture_passed(self._architecture_path)

    def compute_expected(self) -> Tensor:
        """Return the reference logits: [compared prompts, vocabulary]."""
        model = get_reference_model(self._model)
        rows = []
        with use_training_mode(model, training=False):
            for ids in self._compared_sequences:
                input_ids = torch.tensor([ids], device=model.device)
                outputs = model(
                    input_ids=input_ids, attention_mask=torch.ones_like(input_ids), return_dict=True
                )
                rows.append(outputs.logits[0].reshape(len(ids), -1)[_select_positions(ids)].cpu())
        return torch.cat(rows)

    def compare_outputs(self, backend: InferenceBackend, expected: Tensor) -> None:
        prompts = [prompt for ids in self._inputs.sequences for prompt in self._build_prompts(ids)]
        prompts = sorted(set(prompts)) if self._is_causal else prompts
        logits = torch.cat(list(backend.compute_logits(prompts, _MAX_CHUNK_ROWS)))
        compared_prompts = [prompt for ids in self._compared_sequences for prompt in self._build_prompts(ids)]
        actual = logits[list(map(prompts.index, compared_prompts))]
        expected_columns = expected if self._token_ids is None else expected[:, self._token_ids]
        # Also compare without each row's mean, which is about -100 in GPT-2 and would hide a large error.
        for transform in (torch.clone, _subtract_row_means):
            # The scale comes from the entire vocabulary, since a few logits can be near 0 by chance.
            logit_scale = compute_mean_norm(transform(expected)) / expected.shape[1] ** 0.5
            row_scale = logit_scale.clamp(min=1) * expected_columns.shape[1] ** 0.5
            self.require_close("logits", transform(actual), transform(expected_columns), row_scale)
        if self._checks_log_softmax and isinstance(backend, StateBackend):
            self._compare_log_softmax(backend, prompts, logits)
        if self._is_full:
            write_architecture_result(self._architecture_path, self._cache_path)

    def _compare_log_softmax(self, backend: StateBackend, prompts: Sequence[Prompt], logits: Tensor) -> None:
        """Compare with the fp32 log-softmax of the verified `logits`, at each row's top and another token."""
        row_count, column_count = logits.shape
        rows = np.tile(np.arange(row_count), 2)
        spread_columns = np.linspace(0, column_count - 1, row_count).astype(int)
        columns = np.concatenate([logits.argmax(1).cpu().numpy(), spread_columns])
        states = torch.cat(list(backend.compute_states(prompts, _MAX_CHUNK_ROWS)))
        actual = backend.log_softmax(states, rows, columns)
        expected = logits.log_softmax(1).cpu()[rows, columns]
        scale = compute_mean_norm(_subtract_row_means(logits)) / column_count**0.5
        self.require_close("log-probabilities", actual[:, None], expected[:, None], scale.clamp(min=1))

    @cached_property
    def _inputs(self) -> CheckSequences:
        inputs = build_check_sequences(self._model, self._tokenizer)
        if self._is_full:
            return inputs
        return CheckSequences([inputs.sequences[inputs.compared_indices[1]]], [0])

    @property
    def _compared_sequences(self) -> list[tuple[int, ...]]:
        return [self._inputs.sequences[index] for index in self._inputs.compared_indices]

    def _build_prompts(self, ids: tuple[int, ...]) -> list[Prompt]:
        return [
            Prompt(ids[: position + 1] if self._is_causal else ids, position)
            for position in _select_positions(ids)
        ]


def _select_positions(ids: tuple[int, ...]) -> list[int]:
    return np.linspace(1, len(ids) - 1, _POSITIONS_PER_SEQUENCE).astype(int).tolist()


def _subtract_row_means(logits: Tensor) -> Tensor:
    return logits - logits.nan_to_num(0, 0, 0).mean(1, keepdim=True)
