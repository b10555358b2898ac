"""Terminal output: tables on standard output, and progress on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Protocol

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table

from .logs import escape_unprintable, get_logger

logger = get_logger(__name__)

_LOG_INTERVAL_SECONDS = 30
_SPEED_WINDOW_SECONDS = 300  # a training step on a CPU can take a minute
_UNLIMITED_WIDTH = 10_000

ProgressCallback = Callable[[float], None]  # takes the amount of work since its last call


def create_console(*, stderr: bool = False, width: int | None = None) -> Console:
    """Return a console that does not interpret markup or emoji codes, which users' text may contain."""
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def create_table(*headers: str, **options: Any) -> Table:
    return Table(*headers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, **options)


def fits_terminal(table: Table) -> bool:
    console = create_console()
    return (
        not console.is_terminal
        or create_console(width=_UNLIMITED_WIDTH).measure(table).maximum <= console.width
    )


def print_table(table: Table) -> None:
    """Print `table` at its full width, because Rich would truncate numbers to fit the terminal."""
    create_console(width=_UNLIMITED_WIDTH).print(table)


def print_key_values(rows: list[list[str]]) -> None:
    """Print `[label, value]` rows as a table without a header."""
    table = create_table(show_header=False)
    for row in rows:
        table.add_row(*map(escape_unprintable, row))
    print_table(table)


def print_wrapped(text: str) -> None:
    """Print `text` word-wrapped on a terminal, or on one line if the output is redirected."""
    console = create_console()
    console.print(escape_unprintable(text), soft_wrap=not console.is_terminal)


class ProgressUpdater(Protocol):
    """A `ProgressCallback` that also takes a status text to show after the remaining time."""

    def __call__(self, amount: float, status: str = "", /) -> None: ...


@contextmanager
def progress_bar(
    label: str, total: float | None, *, show: bool = True, completed: float = 0
) -> Iterator[ProgressUpdater]:
    """Show a progress bar, and yield a function that advances it.

    If standard error is redirected, a line is logged periodically instead.
    """
    console = create_console(stderr=True)
    is_interactive = console.is_terminal or console.is_jupyter
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("left{task.fields[status]}", markup=False),
    )
    with Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (show and is_interactive),
        speed_estimate_period=_SPEED_WINDOW_SECONDS,
    ) as progress:
        task_id = progress.add_task(
            escape_unprintable(label), total=total, completed=int(completed), status=""
        )
        task = progress.tasks[0]
        last_log_time = time.monotonic()

        def update_progress(amount: float, status: str = "", /) -> None:
            nonlocal last_log_time
            status = status and f"; {escape_unprintable(status)}"
            progress.update(task_id, advance=amount, status=status)
            is_log_due = time.monotonic() > last_log_time + _LOG_INTERVAL_SECONDS
            if show and not is_interactive and is_log_due and task.time_remaining:
                logger.info(
                    f"{label}: {task.percentage:.0f}%, {timedelta(seconds=task.time_remaining)} left{status}"
                )
                last_log_time = time.monotonic()

        yield update_progress
