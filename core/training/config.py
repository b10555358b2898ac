"""The settings of the optimizer, and the intervals at which the training loop logs and saves."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Gt

from ..config import Config, Flag
from ..errors import InputError

Truncation = Literal["first", "whole"]
Schedule = Literal["linear", "constant"]

MAX_STEPS = 10**9
DEFAULT_SMOOTHING = 0.7


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Config):
    """AdamW and its learning rate schedule. The field names are keys of a run's stored settings."""

    help_group = "Optimizer"

    learning_rate: Annotated[float, Flag("The peak learning rate.", "X"), Gt(0)]
    warmup: Annotated[float, Flag("Warmup steps; below 1, a fraction of all steps.", "X"), Ge(0)]
    schedule: Annotated[Schedule, Flag("The learning rate after the warmup.")]
    weight_decay: Annotated[float, Flag("Weight decay of matrices; biases and norms have none.", "X"), Ge(0)]
    clip: Annotated[float, Flag("The maximum gradient norm; 0 disables clipping.", "X"), Ge(0)]

    def validate(self) -> None:
        super().validate()
        if self.warmup >= 1 and not float(self.warmup).is_integer():
            raise InputError(
                f"--warmup must be an integer number of steps or a fraction such as 0.06, not {self.warmup}."
            )

    def resolve_step_count(self, requested_steps: int | None, epochs: float, steps_per_epoch: int) -> int:
        """Return `requested_steps` or, if it is None, the number of steps in `epochs`, rounded up.

        Raises:
            InputError: If the result exceeds `MAX_STEPS`, or is positive and shorter than the warmup.
        """
        exact_count = round(epochs * steps_per_epoch, 6) if requested_steps is None else requested_steps
        if exact_count > MAX_STEPS:
            raise InputError(f"--epochs {epochs:g} is over {MAX_STEPS:,} steps.")
        step_count = math.ceil(exact_count)
        if 0 < step_count < self.warmup:
            raise InputError(f"--warmup {self.warmup:,.0f} is longer than the run's {step_count:,} steps.")
        return step_count

    def count_warmup_steps(self, step_count: int) -> int:
        return math.ceil(round(self.warmup * step_count, 6)) if self.warmup < 1 else int(self.warmup)

    def get_learning_rate(self, step_index: int, step_count: int) -> float:
        """Return the learning rate of the 0-based `step_index`. It is positive at every step."""
        warmup_steps = self.count_warmup_steps(step_count)
        if step_index < warmup_steps:
            return self.learning_rate * (step_index + 1) / warmup_steps
        if self.schedule == "constant":
            return self.learning_rate
        return self.learning_rate * ((step_count - step_index) / (step_count - warmup_steps))


@dataclass(frozen=True, kw_only=True)
class MonitoringConfig(Config):
    """Logging and checkpointing. No field affects the trained weights."""

    help_group = "Logging and checkpoints"

    log_every: Annotated[int, Flag("Steps between lines of the log.", "N"), Ge(1)] = 10
    save_every: Annotated[
        int | None, Flag("Steps between checkpoints. Default: every 1 to 10 minutes.", "N"), Ge(1)
    ] = None
    keep_checkpoints: Annotated[bool, Flag("Keep every checkpoint, not only the latest.")] = False
    tensorboard: Annotated[bool, Flag("Write TensorBoard events too.")] = False
    progress: bool = True
