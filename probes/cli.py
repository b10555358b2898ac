"""The command `probe`."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import typer

from ..core.cli import create_app
from ..core.commands import add_command
from ..core.options import JsonOption
from .base import Probe
from .config import MultiModelArguments
from .registry import COMMANDS
from .runner import run_and_print


def _build_command(probe_class: type[Probe[Any, Any]]) -> Callable[..., None]:
    def run_command(
        models: MultiModelArguments,
        config: probe_class.config_class,  # type: ignore[name-defined]
        as_json: JsonOption = False,
    ) -> None:
        run_and_print(probe_class(config), models, as_json=as_json)

    run_command.__doc__ = probe_class.__doc__
    return run_command


def build_app() -> typer.Typer:
    app = create_app("Measure what a language model knows.")
    for name, target_name in COMMANDS.items():
        target = resolve_name(target_name)
        add_command(app, name, _build_command(target) if isinstance(target, type) else target)
    return app


app = build_app()
