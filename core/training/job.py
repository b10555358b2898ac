"""The input of the training loop: a model, and a function from step index to losses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

lazy from torch import Tensor

from .bundle import ModelBundle
from .config import OptimizerConfig
from .state import TrainingState


@dataclass(frozen=True, kw_only=True)
class TrainStep:
    """The work of one optimizer update.

    Attributes:
        micro_batches: This rank's forward passes. Their losses, summed over all ranks, are the step's loss.
        counts: Totals over all ranks, which accumulate in `TrainingProgress.counts`. "tokens" is required.
        has_loss: Whether any rank has a target. If none has, the update is skipped.
    """

    micro_batches: Sequence[Callable[[], Tensor]]
    counts: dict[str, int]
    has_loss: bool = True


@dataclass(frozen=True)
class PeriodicEvaluation:
    """Runs on rank 0 before the first step, at every multiple of `every`, and after the last step."""

    every: int
    run: Callable[[], dict[str, Any]]  # returns the metrics to log


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """A model bundle with its steps, optimizer settings and evaluations.

    Attributes:
        build_step: A pure function of the 0-based step index. It is prefetched on another thread.
        seed: Determines dropout, together with the step index and the rank.
        build_model_card: Returns the final model's README.md.
        prepare: Called after the weights are restored, and before any step or evaluation.
        label: The label of the progress bar. Default: the name of the run's directory.
    """

    bundle: ModelBundle
    step_count: int
    build_step: Callable[[int], TrainStep]
    seed: int
    optimizer_config: OptimizerConfig
    build_model_card: Callable[[TrainingState], str]
    prepare: Callable[[], None]
    evaluations: Sequence[PeriodicEvaluation] = field(default_factory=list)
    label: str | None = None
