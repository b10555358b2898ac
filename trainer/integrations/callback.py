"""Runs a probe during training with transformers' `Trainer`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd
from transformers import TrainerCallback
lazy from matplotlib.figure import Figure

from ...core.errors import InputError
from ...core.records import Result
lazy from ...reports.progress import plot_progress

_SCORE_COLUMNS = ["step", "key", "measure", "value", "low", "high", "n", "partial"]


class ProbeCallback(TrainerCallback):
    """Runs a probe before the first step, at every multiple of `every`, and after the last step.

    `ProbeCallback(probe_facts, "facts.csv", every=100)` calls `probe(*arguments, model, tokenizer,
    **options)`. The scores are appended to the Trainer's `log_history`, so its checkpoints keep them.

    Attributes:
        results: The probe's result by step, with its items. After resuming, it has only the new steps.
    """

    def __init__(self, probe: Callable[..., Result], *arguments: Any, every: int, **options: Any) -> None:
        if every < 1:
            raise InputError(f"every is a number of steps, and must be at least 1, not {every}.")
        if options.get("runs") and not options.get("name"):
            raise InputError("To save the results in `runs`, pass a `name` too.")
        self._run_name = options.pop("name", None)
        self._interval = every
        self._probe = partial(probe, *arguments, **{"progress": False} | options)
        self._log_entries: list[dict[str, Any]] = []
        self.results: dict[int, Result] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.results = {}
        self._run_probe(state, kwargs["model"], kwargs["processing_class"])

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step % self._interval == 0 or state.global_step == state.max_steps:
            self._run_probe(state, kwargs["model"], kwargs["processing_class"])

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Covers early stopping. If the best model has been loaded, the weights are no longer this step's.
        if state.global_step not in self.results and not args.load_best_model_at_end:
            self._run_probe(state, kwargs["model"], kwargs["processing_class"])

    @property
    def scores(self) -> pd.DataFrame:
        """A row for each step, dataset and metric, with its 95% confidence interval."""
        rows = [{"step": entry["step"], **row} for entry in self._log_entries for row in entry["scores"]]
        return pd.DataFrame(rows, columns=_SCORE_COLUMNS)

    def plot(self, measure: str | None = None) -> Figure:
        """Plot each dataset's score against the step. `measure` defaults to the probe's first metric."""
        return plot_progress(self.scores, measure)

    def _run_probe(self, state: Any, model: Any, tokenizer: Any) -> None:
        if tokenizer is None:
            raise InputError("The probe needs the tokenizer. Pass it to the Trainer as processing_class.")
        if not state.is_world_process_zero:
            return
        step = state.global_step
        result = self._probe(model, tokenizer, name=self._run_name and f"{self._run_name}-step-{step}")
        self.results[step] = result
        # A resumed Trainer has the log of its checkpoint, and other callbacks write to it too.
        self._log_entries = [entry for entry in state.log_history if entry.get("probe") == result.key]
        if all(entry["step"] != step for entry in self._log_entries):
            new_entry = {"step": step, "probe": result.key, "scores": _build_score_rows(result)}
            self._log_entries.append(new_entry)
            state.log_history.append(new_entry)


def _build_score_rows(result: Result) -> list[dict[str, Any]]:
    """Return a row for each dataset's metrics that have a confidence interval."""
    rows = []
    for key, entry in result.scores.items():
        if "/" in key:  # one relation of a dataset
            continue
        rows += [
            {
                "key": key,
                "measure": metric,
                "value": entry[metric],
                "low": interval[0],
                "high": interval[1],
                "n": entry["n"],
                "partial": bool(entry.get("partial", result.partial)),
            }
            for metric, interval in entry.get("ci95", {}).items()
            if interval
        ]
    return rows
