"""Behavior common to all commands: `--verbose`, `--version`, and exit code 2 for invalid input."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Annotated, Any

import orjson
import typer
from typer.core import TyperGroup

from .errors import FactlabError, summarize_error
from .logs import get_logger, set_verbose
from .models.precision import OUT_OF_MEMORY_REMEDY

logger = get_logger(__name__)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"factlab {version('factlab')}")
        raise typer.Exit


def _enable_verbose_log(context: typer.Context, requested: bool) -> None:
    if requested:
        set_verbose(True)
        context.call_on_close(partial(set_verbose, False))


def _configure_command(
    _verbose: Annotated[
        bool,
        typer.Option(
            "--verbose",
            callback=_enable_verbose_log,
            expose_value=False,
            help="Print the debug log, and the full traceback of an error.",
        ),
    ] = False,
    _version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, expose_value=False, help="Print the version."
        ),
    ] = False,
) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")


class _CommandGroup(TyperGroup):
    """Adds the group's options to each subcommand, so that they are accepted anywhere in the arguments."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        for command in self.commands.values():
            command.params += self.params


def create_app(help_text: str) -> typer.Typer:
    # No Rich markup: help texts contain [MASK], [X] and [Y].
    app = typer.Typer(
        cls=_CommandGroup,
        help=help_text,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    app.callback()(_configure_command)
    return app


def print_json(content: dict[str, Any]) -> None:
    print(orjson.dumps(content).decode())


@contextmanager
def handle_cli_errors() -> Iterator[None]:
    """Turn an error that the user can fix into one line on standard error and exit code 2."""
    try:
        yield
    except BrokenPipeError:
        raise  # Typer exits silently when its output pipe is closed
    except Exception as error:
        if isinstance(error, FactlabError | OSError):
            message = str(error)
        elif (torch := sys.modules.get("torch")) and isinstance(error, torch.OutOfMemoryError):
            message = f"The GPU ran out of memory ({summarize_error(error)}). {OUT_OF_MEMORY_REMEDY}"
        else:
            raise
        logger.debug("The error and its causes:", exc_info=error)
        logger.error(f"Error: {message}")
        raise typer.Exit(2) from error


@contextmanager
def block_torch_import() -> Iterator[None]:
    """Keep transformers from importing torch, which costs 1.5 s and 190 MB, if only a tokenizer is needed.

    transformers cannot load a model afterwards, so use this in commands only, not in the Python API.
    """
    if "torch" in sys.modules or "transformers" in sys.modules:
        yield
        return
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]
