"""Tracks the loss, the gradient norm and the throughput of training steps."""

import math
import time
from collections import Counter
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from .state import TrainingProgress


class DivergenceError(Exception):
    """A loss, a gradient or a weight is NaN or infinite. The message says which, and at which step."""


class ProgressTracker:
    """Accumulates the results of steps in a `TrainingProgress`.

    Results stay on the device until `synchronize`, because reading one drains the GPU's queue.
    """

    def __init__(self, progress: TrainingProgress, step_count: int) -> None:
        self._progress = progress
        self._step_count = step_count
        self._first_step = progress.step + 1
        self._pending_results: dict[int, Tensor] = {}  # by step
        self._pending_tokens = 0
        self._smoothed_loss = math.nan
        self._tokens_per_second = 0.0
        self._last_sync_time = time.perf_counter()
        self._throughput_start_time = self._last_sync_time

    @property
    def is_first_step(self) -> bool:
        """Whether exactly one step has been recorded in this invocation."""
        return self._progress.step == self._first_step

    def restart_timers(self) -> None:
        """Exclude the time since the last synchronization from the total time and from the throughput."""
        self._last_sync_time = time.perf_counter()
        self._throughput_start_time = self._last_sync_time

    def restart_throughput_timer(self) -> None:
        """Exclude the time since the last synchronization from the throughput only."""
        self._throughput_start_time = time.perf_counter()

    def record_step(self, counts: dict[str, int], result: Tensor | None) -> None:
        """Count one step. `result` is that of `Optimizer.update`, or None if the update was skipped."""
        progress = self._progress
        progress.step += 1
        progress.counts = dict(Counter(progress.counts) + Counter(counts))
        self._pending_tokens += counts["tokens"]
        if result is not None:
            self._pending_results[progress.step] = result

    def synchronize(self) -> None:
        """Wait for the device, and add the pending steps' results and duration to the progress.

        Raises:
            DivergenceError: If a loss or a gradient norm is not finite.
        """
        self._read_pending_results()
        self._update_timing()

    def pop_metrics(self, learning_rate: float) -> dict[str, Any]:
        """Return the metrics of a log line, averaged over the steps since the previous call."""
        self.synchronize()
        progress = self._progress
        results, progress.unlogged = progress.unlogged, []
        return {
            "loss": fmean(loss for loss, _ in results) if results else None,
            "gradient_norm": fmean(norm for _, norm in results) if results else None,
            "learning_rate": learning_rate,
            "tokens": progress.counts["tokens"],
            "tokens_per_second": round(self._tokens_per_second, 1),
            "seconds": round(progress.seconds, 3),
        }

    def format_status(self) -> str:
        """Return the text beside the progress bar."""
        parts = [f"step {self._progress.step:,}", f"loss {self._smoothed_loss:.3f}"]
        if (held_out_loss := self._progress.latest.get("held_out_loss")) is not None:
            parts.append(f"held out {held_out_loss:.3f}")
        parts.append(f"{self._tokens_per_second:,.0f} tokens/s")
        return ", ".join(parts)

    def _read_pending_results(self) -> None:
        if not self._pending_results:
            return
        pending, self._pending_results = self._pending_results, {}
        results = torch.stack(list(pending.values())).tolist()
        for step, (loss, gradient_norm) in zip(pending, results, strict=True):
            if not math.isfinite(loss):
                raise DivergenceError(f"The loss at step {step:,} is not finite")
            if not math.isfinite(gradient_norm):
                raise DivergenceError(f"The gradient at step {step:,} is not finite")
            self._progress.unlogged.append([loss, gradient_norm])
            is_first_loss = math.isnan(self._smoothed_loss)
            self._smoothed_loss = loss if is_first_loss else 0.9 * self._smoothed_loss + 0.1 * loss

    def _update_timing(self) -> None:
        progress = self._progress
        now = time.perf_counter()
        if self._pending_tokens:
            seconds = now - self._throughput_start_time
            self._tokens_per_second = self._pending_tokens / seconds
            # The first step warms up caches and kernels, so it counts only if there is no other.
            if not self.is_first_step or self._step_count == 1:
                progress.timed_tokens += self._pending_tokens
                progress.timed_seconds += seconds
        progress.seconds += now - self._last_sync_time
        self._pending_tokens = 0
        self._last_sync_time = now
        self._throughput_start_time = now
