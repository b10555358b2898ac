"""The training loop. Only rank 0 reads and writes the run's directory."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..data.samplers import RandomStream, create_rng
from ..distributed import DistributedContext
from ..errors import TrainingError
from ..logs import get_logger
from ..system import prefetch, retain_freed_memory
from ..terminal import progress_bar
from .checkpoint_timer import CheckpointTimer
from .config import MonitoringConfig
from .directory import TrainingDirectory
from .job import PeriodicEvaluation, TrainingJob, TrainStep
from .log import TrainingLog
from .optimizer import Optimizer
from .signals import StopSignalHandler
from .state import TrainingState
from .tracker import DivergenceError, ProgressTracker

logger = get_logger(__name__)


def train(
    job: TrainingJob,
    state: TrainingState,
    directory: TrainingDirectory,
    monitoring: MonitoringConfig,
    distributed: DistributedContext,
) -> None:
    """Run `job` to its last step, and save the final model. See `Trainer`."""
    Trainer(job, state, directory, monitoring, distributed).fit()


@contextmanager
def handle_out_of_memory(directory: TrainingDirectory) -> Iterator[None]:
    """Convert a GPU's out-of-memory error to a `TrainingError` that names the latest checkpoint."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise TrainingError(
            "The GPU ran out of memory. If the model itself fits, a higher --accumulate computes the same "
            f"step in less memory. {directory.describe_checkpoint()}"
        ) from error


class Trainer:
    """Trains `job.bundle` and advances `state.progress`, both in place.

    The caller holds the lock of `directory`. If `state.progress.step` is above 0, it must be the step of the
    latest checkpoint there. Batches and dropout depend only on the seed and the step index, so a resumed run
    ends with the same weights as an uninterrupted one.
    """

    def __init__(
        self,
        job: TrainingJob,
        state: TrainingState,
        directory: TrainingDirectory,
        monitoring: MonitoringConfig,
        distributed: DistributedContext,
    ) -> None:
        self._job = job
        self._state = state
        self._progress = state.progress
        self._directory = directory
        self._monitoring = monitoring
        self._distributed = distributed
        self._device = job.bundle.model.device
        self._parameters = job.bundle.get_named_parameters()
        self._optimizer = Optimizer(self._parameters, job.optimizer_config, distributed)
        self._tracker = ProgressTracker(state.progress, job.step_count)
        self._checkpoint_timer = CheckpointTimer()
        self._signals = StopSignalHandler()
        self._log = (
            TrainingLog(directory.path, tensorboard=monitoring.tensorboard)
            if distributed.is_rank_zero
            else None
        )
        self._checkpoint_step = state.progress.step
        self._unchecked_step: TrainStep | None = None  # the last update since `_check_finite`

    def fit(self) -> None:
        """Resume or start, run the remaining steps, and save the final model.

        Raises:
            TrainingError: If training diverges or a checkpoint cannot be written.
            KeyboardInterrupt, SystemExit: On a stop signal, once the completed steps are saved.
        """
        cuda_devices = [self._device] if self._device.type == "cuda" else []
        with torch.random.fork_rng(cuda_devices), torch.enable_grad(), retain_freed_memory():
            self._restore_checkpoint()
            self._job.prepare()
            if cuda_devices:
                torch.cuda.reset_peak_memory_stats(self._device)
            self._tracker.restart_timers()
            self._checkpoint_timer.restart()
            try:
                self._run_steps()
            except DivergenceError as error:
                raise TrainingError(
                    f"{error}, so training has stopped. {self._directory.describe_checkpoint()} "
                    "A lower --learning-rate or a longer --warmup may help."
                ) from error

    def train_step(self, step: TrainStep) -> None:
        """Accumulate the gradients of `step` and update the weights, then log, evaluate and save if due."""
        loss = self._accumulate_gradients(step)
        is_stop_requested, is_timer_expired = self._all_reduce_any(
            self._signals.is_stop_requested,
            self._distributed.is_rank_zero and self._checkpoint_timer.is_expired(),
        )
        if is_stop_requested:  # the gradients may be incomplete, so the step runs again on resumption
            self._optimizer.zero_grad()
            self._save_and_exit()

        learning_rate = self._job.optimizer_config.get_learning_rate(
            self._progress.step, self._job.step_count
        )
        result = None
        if step.has_loss:
            result = self._optimizer.update(loss, learning_rate)
            self._unchecked_step = step
        self._tracker.record_step(step.counts, result)
        # Synchronizing is free on a CPU. On a GPU it separates the slow first step from the timed ones.
        if self._device.type == "cpu" or self._tracker.is_first_step:
            self._tracker.synchronize()

        if self._is_due(self._monitoring.log_every):
            self._log_metrics(self._tracker.pop_metrics(learning_rate))
        self._evaluate_if_due()
        save_every = self._monitoring.save_every
        is_checkpoint_due = self._is_due(save_every) if save_every else is_timer_expired
        if is_checkpoint_due and self._progress.step < self._job.step_count:
            self._save_checkpoint()

    def _run_steps(self) -> None:
        job, progress = self._job, self._progress
        label = job.label or self._directory.path.name
        show_progress = self._monitoring.progress and self._distributed.is_rank_zero
        with (
            self._log.open(progress.step, progress.log_bytes) if self._log else nullcontext(),
            self._signals,
            progress_bar(label, job.step_count, show=show_progress, completed=progress.step) as on_progress,
            closing(prefetch(map(job.build_step, range(progress.step, job.step_count)))) as steps,
        ):
            self._evaluate_if_due()
            for step in steps:
                self.train_step(step)
                on_progress(1, self._tracker.format_status())
            self._save_final_model()
            if self._signals.is_stop_requested:
                self._signals.exit_process()

    def _accumulate_gradients(self, step: TrainStep) -> Tensor:
        """Backpropagate this rank's micro-batches until a stop signal, and return the sum of their losses."""
        self._seed_dropout()
        total_loss = torch.zeros((), device=self._device)
        for compute_loss in step.micro_batches:
            if self._signals.is_stop_requested:
                break
            loss = compute_loss()
            loss.backward()
            total_loss += loss.detach()
        return total_loss

    def _seed_dropout(self) -> None:
        rng = create_rng(self._job.seed, RandomStream.DROPOUT, self._progress.step, self._distributed.rank)
        seed = int(rng.integers(2**63))
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.default_generators[self._device.index].manual_seed(seed)

    def _check_finite(self) -> None:
        """Raise `DivergenceError` on every rank if the weights or their loss are not finite.

        A step's loss precedes its update, so one of its micro-batches is computed again.
        """
        micro_batches = self._unchecked_step.micro_batches[:1] if self._unchecked_step else []
        is_finite = self._optimizer.has_finite_parameters() and all(
            compute_loss().isfinite() for compute_loss in micro_batches
        )
        (has_diverged,) = self._all_reduce_any(not is_finite)
        if has_diverged:
            raise DivergenceError(f"The loss after step {self._progress.step:,} is not finite")
        self._unchecked_step = None

    def _all_reduce_any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether it is true on any rank."""
        counts = np.array(flags, np.int64)
        self._distributed.all_reduce_sum(counts)
        return (counts > 0).tolist()

    def _is_due(self, interval: int) -> bool:
        return self._progress.step % interval == 0 or self._progress.step == self._job.step_count

    def _log_metrics(self, metrics: dict[str, Any]) -> None:
        self._progress.latest |= {key: value for key, value in metrics.items() if value is not None}
        if self._log:
            self._log.write(self._progress.step, metrics)

    def _evaluate_if_due(self) -> None:
        progress = self._progress
        evaluations = [evaluation for evaluation in self._job.evaluations if self._is_due(evaluation.every)]
        if not evaluations or progress.evaluated_step == progress.step:
            return
        self._tracker.synchronize()
        if progress.step:
            self._check_finite()
        evaluate = partial(_run_evaluations, evaluations)
        metrics = self._distributed.run_on_rank_zero(lambda: self._signals.run_interruptibly(evaluate))
        if metrics is None:
            self._save_and_exit()
        progress.evaluated_step = progress.step
        self._log_metrics(metrics)
        self._tracker.restart_throughput_timer()

    def _restore_checkpoint(self) -> None:
        """Load the latest checkpoint if the run resumes, and give every rank the tensors of rank 0."""
        if self._progress.step:
            self._distributed.run_on_rank_zero(
                lambda: self._directory.restore(self._job.bundle, self._optimizer.state)
            )
            if self._monitoring.keep_checkpoints:
                self._distributed.run_on_rank_zero(self._directory.pin_latest_checkpoint)
        self._distributed.broadcast([*self._parameters.values(), *self._optimizer.state.values()])

    def _save_checkpoint(self) -> None:
        self._tracker.synchronize()
        start_time = time.perf_counter()
        self._check_finite()
        self._progress.log_bytes = self._log.size if self._log else 0
        state = replace(self._state, is_pinned=self._monitoring.keep_checkpoints)
        self._distributed.run_on_rank_zero(
            lambda: self._directory.save_checkpoint(self._job.bundle, self._optimizer.state, state)
        )
        self._checkpoint_step = self._progress.step
        self._checkpoint_timer.restart(time.perf_counter() - start_time)
        self._tracker.restart_throughput_timer()

    def _save_and_exit(self) -> NoReturn:
        if self._progress.step > self._checkpoint_step:
            self._save_checkpoint()
        if self._distributed.is_rank_zero:
            logger.info(f"Stopped after step {self._progress.step:,}. Run the same command to resume.")
        self._signals.exit_process()

    def _save_final_model(self) -> None:
        self._tracker.synchronize()
        self._check_finite()
        if self._device.type == "cuda":
            self._progress.peak_gpu_bytes = torch.cuda.max_memory_allocated(self._device)
        job, state = self._job, self._state
        self._distributed.run_on_rank_zero(
            lambda: self._directory.save_model(job.bundle, state, job.build_model_card(state))
        )


def _run_evaluations(evaluations: Sequence[PeriodicEvaluation]) -> dict[str, Any]:
    metrics: dict[str, Any] = {}
    for evaluation in evaluations:
        metrics |= evaluation.run()
    return metrics
