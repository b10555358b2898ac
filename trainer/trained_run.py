"""A finished run and its summary."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy from pandas import DataFrame

from ..core.training.log import read_log
from ..core.training.state import STEP_COUNT_PREFIX, TOKEN_COUNT_PREFIX, TrainingState

# By key of the summary: the label and the number format.
_STATISTIC_FORMATS = {
    "steps": ("Steps", ","),
    "tokens": ("Tokens seen", ","),
    "mask_rate": ("Fraction of tokens selected", ".4f"),
    "loss": ("Last training loss (of this arm only)", ".3f"),
    "held_out_loss": ("Held-out loss (comparable within an objective)", ".3f"),
    "tokens_per_second": ("Tokens per second", ",.0f"),
}
_FRACTION_LABELS = {"language_shares": "Fraction of tokens in", "step_shares": "Fraction of steps on"}


@dataclass(frozen=True)
class TrainedRun:
    """A finished run.

    Attributes:
        folder: The run's directory, `runs/NAME`.
        state: Its settings and progress, as stored in `training.json`.
    """

    folder: Path
    state: TrainingState

    @property
    def model_folder(self) -> Path:
        """The directory of the model and its tokenizer, which transformers can load."""
        return self.folder / "model"

    @property
    def summary(self) -> dict[str, Any]:
        """The object that `pretrain run --json` prints."""
        return {"run": self.folder.name, "model": str(self.model_folder)} | _collect_statistics(self.state)

    @property
    def log(self) -> DataFrame:
        """The training log, with a row for each logged step. Nested keys are joined with dots."""
        return read_log(self.folder)


def format_statistics(state: TrainingState) -> list[list[str]]:
    """Return the rows of (label, value) that the terminal and the model card show."""
    statistics = _collect_statistics(state)
    rows = [
        [label, format(statistics[key], number_format)]
        for key, (label, number_format) in _STATISTIC_FORMATS.items()
        if statistics[key] is not None
    ]
    for key, label in _FRACTION_LABELS.items():
        rows += [[f"{label} {name}", f"{fraction:.4f}"] for name, fraction in statistics[key].items()]
    return rows


def _collect_statistics(state: TrainingState) -> dict[str, Any]:
    progress = state.progress
    return {
        "arm": state.settings.get("arm"),
        "steps": progress.step,
        "loss": progress.latest.get("loss"),
        "held_out_loss": progress.latest.get("held_out_loss"),
        "mask_rate": progress.mask_rate,
        "tokens": progress.counts.get("tokens", 0),
        "tokens_per_second": progress.tokens_per_second,
        "seconds": round(progress.seconds, 3),
        "peak_gpu_bytes": progress.peak_gpu_bytes,
        "hardware": progress.hardware,
        "language_shares": progress.compute_fractions(TOKEN_COUNT_PREFIX),
        "step_shares": progress.compute_fractions(STEP_COUNT_PREFIX),
        "settings": state.settings,
    }
