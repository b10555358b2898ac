"""The self-check of `Generator`'s optimized backends."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..backends.checks.inputs import build_check_sequences
from ..backends.checks.self_check import InferenceCheck, compute_mean_norm
from ..backends.reference import get_reference_model, use_training_mode
from ..models.precision import Precision
from .continuation import Continuation, GenerationBackend, StopCriteria
from .outputs import Generation
from .reference import get_decoder_start_id

_FORCED_TOKEN_COUNT = 4


class _ForcedContinuation(Continuation):
    """Records the backend's predictions, and continues with the last tokens of `ids` instead."""

    def __init__(self, ids: tuple[int, ...], criteria: StopCriteria) -> None:
        super().__init__(ids[:-_FORCED_TOKEN_COUNT], criteria, lambda: None)
        self._forced_ids = ids[-_FORCED_TOKEN_COUNT:]
        self.predictions: dict[int, tuple[int, float]] = {}  # by step, since a backend may restart

    def append(self, token_id: int, log_probability: float) -> None:
        step = len(self.token_ids)
        self.predictions[step] = token_id, log_probability
        self.token_ids.append(self._forced_ids[step])
        if step + 1 == _FORCED_TOKEN_COUNT:
            self.generation = Generation("", "length", None)


class GenerationCheck(InferenceCheck[GenerationBackend, Tensor]):
    """Compares each predicted token's log-probability with the reference's for it, and for its own best."""

    def __init__(self, model: Any, tokenizer: Any, device: torch.device, precision: Precision) -> None:
        super().__init__("generation", [model], device, precision)
        self._model = model
        self._tokenizer = tokenizer

    def compute_expected(self) -> Tensor:
        """Return the reference's log-probabilities: [compared sequences, steps, vocabulary]."""
        model = get_reference_model(self._model)
        sequences, compared_indices = self._inputs
        rows = []
        for index in compared_indices:
            ids = sequences[index]
            inputs = {"input_ids": ids[:-1]}
            if getattr(model.config, "is_encoder_decoder", False):
                decoder_ids = (get_decoder_start_id(model), *ids[-_FORCED_TOKEN_COUNT:-1])
                inputs = {"input_ids": ids[:-_FORCED_TOKEN_COUNT], "decoder_input_ids": decoder_ids}
            tensors = {name: torch.tensor([values], device=model.device) for name, values in inputs.items()}
            with use_training_mode(model, training=False):
                logits = model(**tensors, attention_mask=torch.ones_like(tensors["input_ids"])).logits
            rows.append(logits[0, -_FORCED_TOKEN_COUNT:].log_softmax(1).cpu())
        return torch.stack(rows)

    def compare_outputs(self, backend: GenerationBackend, expected: Tensor) -> None:
        sequences, compared_indices = self._inputs
        criteria = StopCriteria(
            self._tokenizer, frozenset(), max_new_tokens=_FORCED_TOKEN_COUNT, stop=(), continues_prompt=False
        )
        continuations = [_ForcedContinuation(ids, criteria) for ids in sequences]
        backend.complete(continuations)
        predictions = [list(continuations[index].predictions.values()) for index in compared_indices]
        token_ids, actual = torch.tensor(predictions, dtype=torch.float64, device="cpu").unbind(2)
        logit_scale = compute_mean_norm(expected - expected.mean(2, keepdim=True)) / expected.shape[2] ** 0.5
        row_scale = logit_scale.clamp(min=1) * _FORCED_TOKEN_COUNT**0.5
        for values in (expected.gather(2, token_ids.long()[..., None])[..., 0], expected.amax(2)):
            self.require_close("logits", actual, values, row_scale)

    @cached_property
    def _inputs(self) -> tuple[list[tuple[int, ...]], list[int]]:
        return build_check_sequences(self._model, self._tokenizer)
