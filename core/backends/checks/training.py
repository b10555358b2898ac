"""The self-check of training: the loss and the gradients of a few sequences, on both paths."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...distributed import DistributedContext
from ...logs import get_logger
from ...nn.kernels import MAX_TRITON_LENGTH
from ...training.state import TrainingState
from ..trainable import BackendMode, TrainingBackend
from .cache import sample_values
from .inputs import MAX_CHECK_LENGTH, MIN_CHECK_TOKENS
from .self_check import MismatchError, SelfCheck

logger = get_logger(__name__)

# Keys of `TrainingState.metadata`, present only after a fallback.
FALLBACK = "fallback"
FALLBACK_STEP = "fallback_step"

_COMPARED_VALUES_PER_GRADIENT = 2**14
# Fractions of the total gradient norm that are added to each gradient's norm to give its error's scale.
_GRADIENT_FLOOR = 0.003  # a key bias's gradient is only rounding error
_BF16_VECTOR_FLOOR = 0.3  # so is that of GPT-2's LayerNorm weights in bf16, at its outlier features
_SMALL_LOSS = 0.5  # below it, the model nearly fits the sample, and rounding dominates its gradients
_MAX_RETRIES = 7
_EMBEDDING_NOISE = 0.1  # relative to the embeddings' standard deviation
_MAX_REASON_BYTES = 1024


@dataclass(frozen=True, kw_only=True)
class LossSample:
    """A few sequences of a step. `compute_loss` returns their mean loss in the current mode of `backends`."""

    description: Any  # of the loss function, for the cache key
    lengths: np.ndarray
    backends: Sequence[TrainingBackend]
    compute_loss: Callable[[], Tensor]


class _GradientSummary(NamedTuple):
    loss: Tensor  # [1]
    values: Tensor  # [weights, sampled values], scaled so that a row's norm estimates the gradient's
    norms: Tensor  # [weights]


def select_sample_rows(lengths: np.ndarray, *, compiled: bool = False) -> list[np.ndarray]:
    """Return the row indices of each sample to check: longest first, across the range of `lengths`."""
    order = np.argsort(-lengths, kind="stable")
    candidates = order[lengths[order] <= max(MAX_CHECK_LENGTH, lengths.min())]
    samples = [_select_evenly_spaced_rows(candidates, lengths)]
    if compiled and lengths.min() <= MAX_TRITON_LENGTH < lengths[candidates[0]]:  # else Triton would not run
        samples.append(_select_evenly_spaced_rows(order[lengths[order] <= MAX_TRITON_LENGTH], lengths))
    return samples


def _select_evenly_spaced_rows(candidates: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the fewest evenly spaced `candidates` that have `MIN_CHECK_TOKENS` tokens, or else all."""
    for count in range(1, len(candidates)):
        rows = candidates[np.linspace(0, len(candidates) - 1, count).round().astype(int)]
        if lengths[rows].sum() >= MIN_CHECK_TOKENS:
            return rows
    return candidates


def get_saved_fallback(saved_state: TrainingState | None) -> dict[str, Any]:
    """Return the entries of `saved_state.metadata` that a resumed run inherits."""
    metadata = saved_state.metadata if saved_state else {}
    return {key: metadata[key] for key in (FALLBACK, FALLBACK_STEP) if key in metadata}


def select_training_path(
    samples: Iterable[LossSample],
    backends: Sequence[TrainingBackend],
    weights: Iterable[Tensor],
    state: TrainingState,
    distributed: DistributedContext,
) -> None:
    """Check `samples`. If one fails on any rank, all `backends` fall back on every rank.

    The reason, and the hardware of `backends[0]`, are recorded in `state`.
    """
    # A run stays on the reference path: late in training, a fault in the gradients may be too small to see.
    if reason := state.metadata.get(FALLBACK):
        if distributed.is_rank_zero:
            logger.warning(f"This run stays on the reference path after a failed self-check ({reason}).")
    elif reason := _gather_failure_reason(check_samples(samples, weights), distributed):
        state.metadata.update({FALLBACK: reason, FALLBACK_STEP: state.progress.step})
    if reason:
        for backend in backends:
            backend.fall_back(reason)
    state.progress.record_hardware(backends[0].describe_hardware(distributed.world_size))


def check_samples(samples: Iterable[LossSample], weights: Iterable[Tensor]) -> str | None:
    """Return the failure reason of the first failing sample, or None. Clear the gradients of `weights`."""
    trainable_weights = [weight for weight in weights if weight.requires_grad]
    for sample in samples:
        is_optimized = any(backend.is_optimized for backend in sample.backends)
        if is_optimized and (reason := _check_sample(sample, trainable_weights)):
            return reason
    return None


def _check_sample(sample: LossSample, weights: Sequence[Tensor]) -> str | None:
    backend = sample.backends[0]
    check = SelfCheck(
        ["training", sample.description, sample.lengths.tolist(), backend.is_compiled],
        [backend.model for backend in sample.backends],
        backend.device,
        backend.precision,
    )

    def compute_expected() -> _GradientSummary:
        return _compute_gradients(sample, weights, "check reference")

    def compare_outputs(_sample: LossSample, expected: _GradientSummary) -> None:
        actual = _compute_gradients(sample, weights, "check optimized")
        check.require_close("loss", actual.loss, expected.loss, expected.loss.abs().clamp(min=1))
        try:
            _compare_gradients(check, sample, weights, expected, actual)
        except MismatchError:
            # In a trained T5, some inputs amplify bf16's rounding beyond any useful tolerance. That depends
            # on their exact values, whereas a wrong kernel fails again on other values of the same shape.
            for seed in range(_MAX_RETRIES):
                with _perturb_embeddings(backend.model, seed), suppress(MismatchError):
                    expected = compute_expected()
                    actual = _compute_gradients(sample, weights, "check optimized")
                    _compare_gradients(check, sample, weights, expected, actual)
                    return
            raise

    try:
        check.build_verified(lambda: sample, compute_expected, compare_outputs)
    finally:
        _set_mode(sample, "optimized")
        # torch.compile specializes on what it has seen, so training would depend on whether the check ran.
        if backend.is_compiled:
            torch.compiler.reset()
    return check.fallback_reason


def _compare_gradients(
    check: SelfCheck,
    sample: LossSample,
    weights: Sequence[Tensor],
    expected: _GradientSummary,
    actual: _GradientSummary,
) -> None:
    """Compare the gradients, and the hidden states that the backends recorded while computing `actual`."""
    if expected.loss.isfinite():
        is_bf16 = sample.backends[0].precision == "bf16"
        floors = [
            _BF16_VECTOR_FLOOR if is_bf16 and weight.ndim < 2 else _GRADIENT_FLOOR for weight in weights
        ]
        scales = expected.norms + torch.tensor(floors) * expected.norms.norm()
        scales /= (expected.loss / _SMALL_LOSS).clamp(min=1e-9, max=1)
        check.require_close("gradients", actual.values, expected.values, scales)
    for backend in sample.backends:
        for evaluation_states, training_states in backend.state_pairs:
            check.require_states_close(evaluation_states, training_states)


@contextmanager
def _perturb_embeddings(model: Any, seed: int) -> Iterator[None]:
    """Replace the word embeddings with a noisy copy, and restore the original tensor on exit."""
    weight = model.get_input_embeddings().weight
    original = weight.data
    noise = torch.randn(original.shape, generator=torch.Generator().manual_seed(seed)).to(original.device)
    weight.data = noise.mul_(_EMBEDDING_NOISE * original.std()).add_(original)
    try:
        yield
    finally:
        weight.data = original


def _set_mode(sample: LossSample, mode: BackendMode) -> None:
    for backend in sample.backends:
        backend.set_mode(mode)


@torch.enable_grad()
def _compute_gradients(sample: LossSample, weights: Sequence[Tensor], mode: BackendMode) -> _GradientSummary:
    _set_mode(sample, mode)
    try:
        _clear_gradients(weights)
        loss = sample.compute_loss()
        loss.backward()
        values, norms = zip(*map(_summarize_gradient, weights), strict=True)
    finally:
        _clear_gradients(weights)
    padded_values = nn.utils.rnn.pad_sequence(list(values), batch_first=True)
    return _GradientSummary(loss.detach().cpu()[None], padded_values.cpu(), torch.stack(norms).cpu())


def _summarize_gradient(weight: Tensor) -> tuple[Tensor, Tensor]:
    gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
    values = sample_values(gradient, _COMPARED_VALUES_PER_GRADIENT)
    return values * math.sqrt(gradient.numel() / max(1, len(values))), gradient.norm()


def _clear_gradients(weights: Sequence[Tensor]) -> None:
    for weight in weights:
        weight.grad = None


def _gather_failure_reason(reason: str | None, distributed: DistributedContext) -> str | None:
    """Return the reason of the lowest rank that has one, on every rank."""
    encoded = (reason or "").encode(errors="replace")[:_MAX_REASON_BYTES]
    reason_bytes = np.zeros((distributed.world_size, _MAX_REASON_BYTES), np.uint8)
    reason_bytes[distributed.rank, : len(encoded)] = np.frombuffer(encoded, np.uint8)
    distributed.all_reduce_sum(reason_bytes)
    return next(
        (row.tobytes().rstrip(b"\0").decode(errors="replace") for row in reason_bytes if row.any()), None
    )
