"""Builds a Typer command from a function whose parameters are config classes and annotated options."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import is_dataclass
from types import GenericAlias
from typing import Annotated, Any, TypeAliasType, get_args, get_origin

import typer
from typer.core import TyperCommand

from .cli import handle_cli_errors
from .config import OUTPUT_GROUP, RUNTIME_GROUP, OptionSpec, get_option_specs, split_union

_GENERAL_GROUP = "General"


class _GroupedCommand(TyperCommand):
    """Lists its options under their groups' headings."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {"Arguments": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                is_argument = parameter.param_type_name == "argument"
                group = "Arguments" if is_argument else getattr(parameter, "rich_help_panel", None)
                groups.setdefault(group or _GENERAL_GROUP, []).append(record)
        last_groups = {RUNTIME_GROUP: 1, OUTPUT_GROUP: 2, _GENERAL_GROUP: 3}
        for group in sorted(filter(groups.get, groups), key=lambda group: last_groups.get(group, 0)):
            with formatter.section(group):
                formatter.write_dl(groups[group])


def add_command(app: typer.Typer, name: str, function: Callable[..., None]) -> None:
    """Add the command `name`, whose help is the docstring of `function`.

    Each parameter of `function` is annotated with a `Flag`, or is a dataclass whose fields are, at any depth.
    """

    def run_command(**values: Any) -> None:
        with handle_cli_errors():
            _call_with_values(function, values)

    parameters = list({spec.name: _build_parameter(spec) for spec in _list_flags(function)}.values())
    vars(run_command)["__signature__"] = inspect.Signature(parameters)
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(name, cls=_GroupedCommand, help=function.__doc__)(run_command)


def _list_flags(target: Any) -> Iterator[OptionSpec]:
    for spec in get_option_specs(target):
        if spec.flag:
            yield spec
        elif is_dataclass(spec.annotation):
            yield from _list_flags(spec.annotation)


def _call_with_values(target: Any, values: dict[str, Any]) -> Any:
    """Call `target` with the parsed `values`. A flag that was not given leaves its parameter's default."""
    arguments = {}
    for spec in get_option_specs(target):
        if spec.flag and (value := values[spec.name]) is not None:
            arguments[spec.name] = spec.parse(spec.flag.parse(value) if spec.flag.parse else value)
        elif not spec.flag and is_dataclass(spec.annotation):
            arguments[spec.name] = _call_with_values(spec.annotation, values)
    return target(**arguments)


def _build_parameter(spec: OptionSpec) -> inspect.Parameter:
    assert spec.flag
    flag, cli_type = spec.flag, spec.flag.cli_type or _get_cli_type(spec.annotation)
    default = spec.default if flag.cli_default is None else flag.cli_default
    if get_origin(cli_type) is list and default is not inspect.Parameter.empty:
        default = None
    if flag.positional:
        info = typer.Argument(metavar=flag.metavar, help=flag.help, show_default=default is not None)
    else:
        is_negatable = cli_type is bool and default is not False
        info = typer.Option(
            f"{spec.label}/--no-{spec.label[2:]}" if is_negatable else spec.label,
            metavar=flag.metavar,
            help=flag.help,
            rich_help_panel=spec.group,
            show_default=default is not None and default is not False,
        )
    annotation = Annotated[cli_type | None if default is None else cli_type, info]  # type: ignore[valid-type]
    return inspect.Parameter(
        spec.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _get_cli_type(annotation: Any) -> Any:
    """Return the member of a union that the command line can parse. A sequence is a repeatable flag."""
    members = split_union(annotation)
    for member in members:
        if get_origin(member) in (list, Sequence):
            return GenericAlias(list, _get_cli_type(get_args(member)[0]))
    if len(members) == 1 and not isinstance(members[0], TypeAliasType):
        return members[0]
    return str
