"""The log of a training run: JSON Lines, and optionally TensorBoard events."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import orjson
lazy import pandas as pd
lazy from pandas import DataFrame
lazy from torch.utils.tensorboard import SummaryWriter

from ..errors import InputError
from ..io.atomic import handle_write_errors
from ..io.text import read_json_lines
from ..models.layout import LOG_FILE
from ..schema import Count, validate_schema


class LogLine(TypedDict):
    """The keys of a line that readers depend on. A line may have any other metrics too."""

    step: Count
    loss: NotRequired[float | None]
    held_out_loss: NotRequired[float | None]


def check_tensorboard() -> None:
    if not find_spec("tensorboard"):
        raise InputError("--tensorboard needs the tensorboard package: pip install tensorboard.")


def read_log(run_directory: Path) -> DataFrame:
    """Return a row for each logged step, indexed by step. Nested keys are joined with dots."""
    path = run_directory / LOG_FILE
    # The first line gives even an empty log these columns.
    lines: list[Mapping[str, Any]] = [LogLine(step=0, loss=math.nan, held_out_loss=math.nan)]
    for line_number, line in read_json_lines(path):
        try:
            validate_schema(line, LogLine)
        except ValueError as error:
            raise InputError(f"{path}, line {line_number} is damaged ({error}).") from error
        lines.append(line)
    return pd.json_normalize(lines).groupby("step").last()


class TrainingLog:
    """Appends metrics to a run's log."""

    def __init__(self, run_directory: Path, *, tensorboard: bool) -> None:
        self._path = run_directory / LOG_FILE
        self._uses_tensorboard = tensorboard
        self._summary_writer: SummaryWriter | None = None

    @property
    def size(self) -> int:
        """The length of the log in bytes."""
        return self._path.stat().st_size

    @contextmanager
    def open(self, step: int, checkpoint_bytes: int) -> Iterator[None]:
        """Continue the log after `step`, at which it was `checkpoint_bytes` long.

        Later lines are truncated, because their steps will run again. The log of an attempt that left no
        checkpoint is renamed instead.
        """
        if not checkpoint_bytes and self._path.exists() and self.size:
            backup_paths = (self._path.with_name(f"log-earlier-{number}.jsonl") for number in count(1))
            self._path.rename(next(path for path in backup_paths if not path.exists()))
        self._path.touch()
        os.truncate(self._path, min(checkpoint_bytes, self.size))
        if self._uses_tensorboard:
            purge_step = step + 1 if checkpoint_bytes else 0
            event_directory = self._path.with_name("tensorboard")
            self._summary_writer = SummaryWriter(str(event_directory), purge_step=purge_step)
        try:
            yield
        finally:
            if self._summary_writer:
                self._summary_writer.close()

    def write(self, step: int, metrics: Mapping[str, Any]) -> None:
        with handle_write_errors(self._path):
            with self._path.open("ab") as file:
                file.write(orjson.dumps({**LogLine(step=step), **metrics}) + b"\n")
            if self._summary_writer:
                for tag, value in _flatten_scalars(metrics):
                    self._summary_writer.add_scalar(tag, value, step)
                self._summary_writer.flush()


def _flatten_scalars(metrics: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in metrics.items():
        if isinstance(value, dict):
            yield from _flatten_scalars(value, f"{prefix}{key}/")
        elif isinstance(value, int | float):
            yield prefix + key, value
