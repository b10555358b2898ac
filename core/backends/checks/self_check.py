"""Runs a comparison of an optimized backend with the model's forward pass, and decides on a fallback."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

from ...errors import FactlabError, ModelError, summarize_error
from ...logs import get_logger
from ...models.precision import Precision, disable_mixed_precision
from .cache import CheckResult, get_result_path, read_result, write_result

logger = get_logger(__name__)

Quantity = Literal["logits", "log-probabilities", "hidden states", "loss", "gradients"]

# Bounds on relative errors. See docs/measurements.md#self-check-errors-and-run-time for the measurements.
TOLERANCES: dict[Quantity, dict[Precision, float]] = {
    "logits": {"fp32": 1e-3, "int16": 0.05, "bf16": 0.25},
    "log-probabilities": {"fp32": 1e-3, "int16": 0.05, "bf16": 0.25},
    "hidden states": {"fp32": 1e-3, "int16": 0.05, "bf16": 0.25},
    "loss": {"fp32": 1e-4, "int16": 0.005, "bf16": 0.1},
    "gradients": {"fp32": 0.05, "int16": 0.25, "bf16": 0.5},  # rounding can flip a ReLU at any precision
}
_MEMORY_MESSAGES = ("out of memory", "can't allocate memory", "ALLOC_FAILED")


class MismatchError(Exception):
    """An optimized backend's output differs from the reference by more than its tolerance."""


class SelfCheck:
    """One backend's check on `models` and `device`. `description` identifies it in the cache."""

    def __init__(
        self, description: Any, models: Sequence[Any], device: torch.device, precision: Precision
    ) -> None:
        self._device = device
        self._precision = precision
        self._label = f"{type(models[0]).__name__} on {device} in {precision}"
        self._cache_path = get_result_path([description, precision], models, device)
        self._is_conclusive = True
        self.fallback_reason: str | None = None

    def build_verified[Backend, Expected](
        self,
        build_backend: Callable[[], Backend],
        compute_expected: Callable[[], Expected],
        compare_outputs: Callable[[Backend, Expected], None],
    ) -> Backend | None:
        """Return the backend, or set `fallback_reason` and return None.

        `compare_outputs` runs the backend and calls `require_close`. With a cached result, only
        `build_backend` runs, and after a cached failure not even that.
        """
        start_time = time.perf_counter()
        cached_result = read_result(self._cache_path)
        if cached_result and cached_result.fallback_reason:
            self._fall_back(cached_result.fallback_reason, is_cached=True)
            return None
        # The reference runs first, because a faulty kernel can leave a GPU unusable.
        expected = None if cached_result else self._compute_reference(compute_expected)
        try:
            backend = build_backend()
            if expected is not None:
                self._run_comparison(lambda: compare_outputs(backend, expected))
        except torch.OutOfMemoryError, FactlabError:
            raise
        except Exception as error:
            self._handle_failure(error)
            return None
        if not cached_result and self._is_conclusive:
            write_result(self._cache_path, CheckResult(None))
        status = "passed" if self._is_conclusive else "was inconclusive"
        if cached_result:
            status = "passed (cached)"
        logger.debug(f"The self-check of {self._label} {status} in {time.perf_counter() - start_time:.2f} s.")
        return backend

    def require_close(self, quantity: Quantity, actual: Tensor, expected: Tensor, scale: Tensor) -> None:
        """Raise `MismatchError` if the norm of any row's error, divided by `scale`, exceeds the tolerance."""
        actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
        if actual.shape != expected.shape:
            raise MismatchError(f"{quantity} of shape {list(actual.shape)}, expected {list(expected.shape)}")
        # Where the model itself gives NaN, the backend must too, and the caller reports the model.
        self._is_conclusive &= bool(expected.isfinite().all())
        errors = (actual - expected).where(actual.isfinite() | expected.isfinite(), 0).norm(dim=-1)
        error = float((errors / scale).where(errors != 0, 0).nan_to_num(math.inf, math.inf).max())
        tolerance = TOLERANCES[quantity][self._precision]
        summary = f"relative error of {error:.2g} in the {quantity}, with a tolerance of {tolerance:g}"
        logger.debug(f"{self._label}: {summary}.", extra={"quantity": quantity, "relative_error": error})
        if error > tolerance:
            raise MismatchError(summary)

    def require_states_close(self, actual: Tensor, expected: Tensor) -> None:
        self.require_close("hidden states", actual, expected, compute_mean_norm(expected))

    def _compute_reference[Expected](self, compute_expected: Callable[[], Expected]) -> Expected | None:
        try:
            with self._isolate_state():
                return compute_expected()
        except Exception as error:  # the reference path cannot serve as a fallback either
            self._skip_check(error)
            return None

    def _run_comparison(self, compare_outputs: Callable[[], None]) -> None:
        try:
            with self._isolate_state():
                compare_outputs()
        except torch.OutOfMemoryError as error:  # the real inputs may be shorter
            self._skip_check(error)

    @contextmanager
    def _isolate_state(self) -> Iterator[None]:
        """Keep the caller's random state, and ignore its autocast and TF32 settings."""
        with (
            torch.random.fork_rng([self._device] if self._device.type == "cuda" else []),
            disable_mixed_precision(self._device),
            disable_mixed_precision(torch.device("cpu")),
        ):
            yield

    def _skip_check(self, error: Exception) -> None:
        self._is_conclusive = False
        logger.debug("The self-check could not run:", exc_info=error)
        reason = _describe_error(error)
        logger.warning(f"The optimized path of {self._label} runs without its self-check ({reason}).")

    def _handle_failure(self, error: Exception) -> None:
        reason = _describe_error(error)
        is_cached = self._is_conclusive and not _is_transient(error)
        logger.debug("The self-check failed:", exc_info=error)
        if is_cached:
            write_result(self._cache_path, CheckResult(reason))
        self._fall_back(reason, is_cached=is_cached)
        if self._device.type == "cuda":
            try:
                torch.cuda.synchronize(self._device)
            except RuntimeError:
                raise ModelError(
                    f"The failed self-check left {self._device} unusable in this process. "
                    "Run the command again: it will take the reference path."
                ) from error

    def _fall_back(self, reason: str, *, is_cached: bool) -> None:
        self.fallback_reason = reason
        remedy = f" To repeat the check, delete {self._cache_path}." if is_cached else ""
        logger.warning(
            f"The optimized path of {self._label} failed its self-check ({reason}), so the slower "
            f"reference path runs in fp32.{remedy}"
        )


class InferenceCheck[Backend, Expected](SelfCheck, ABC):
    """A self-check with fixed inputs, as `select_backend` runs it."""

    @abstractmethod
    def compute_expected(self) -> Expected:
        """Return the reference outputs."""

    @abstractmethod
    def compare_outputs(self, backend: Backend, expected: Expected) -> None:
        """Run `backend`, and raise `MismatchError` unless its outputs are close to `expected`."""


def compute_mean_norm(rows: Tensor) -> Tensor:
    """Return the root mean square of the rows' norms, counting non-finite values as 0."""
    return rows.detach().cpu().nan_to_num(0, 0, 0).double().square().sum(-1).mean().sqrt()


def _describe_error(error: Exception) -> str:
    if isinstance(error, MismatchError):
        return str(error)
    return f"{type(error).__name__}: {summarize_error(error)}"


def _is_transient(error: BaseException | None) -> bool:
    """Return whether `error` or one of its causes comes from the machine's state, and may not recur."""
    if error is None:
        return False
    is_memory_error = isinstance(error, MemoryError) or any(text in str(error) for text in _MEMORY_MESSAGES)
    return (
        is_memory_error or isinstance(error, OSError) or _is_transient(error.__cause__ or error.__context__)
    )
