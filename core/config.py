"""Config classes, in which each option is declared once, as an annotated dataclass field.

The command line (`core/commands.py`), the keywords of the Python function and a study's TOML derive from it:

    limit: Annotated[int | None, Flag("Rows of each relation.", "N"), Ge(1)] = None
"""

import inspect
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cache, wraps
from types import NoneType
from typing import Annotated, Any, ClassVar, Literal, Union, get_args, get_origin, get_type_hints

from annotated_types import Ge, GroupedMetadata, Gt, Le, Lt

from .errors import InputError, suggest_names

DEFAULT_GROUP, RUNTIME_GROUP, OUTPUT_GROUP = "Options", "Runtime", "Output"

# By constraint: the field that holds its bound, its comparison, and its wording in an error.
_BOUNDS: dict[type, tuple[str, Callable[[Any, Any], bool], str]] = {
    Ge: ("ge", operator.ge, "at least"),
    Gt: ("gt", operator.gt, "above"),
    Le: ("le", operator.le, "at most"),
    Lt: ("lt", operator.lt, "below"),
}


@dataclass(frozen=True)
class Flag:
    """Puts an option on the command line. A field without one exists only in the Python API.

    Attributes:
        name: The flag, if it is not the field's name with dashes.
        group: Its heading in `--help`. Default: the `help_group` of the class that declares it.
        cli_type: Its type on the command line. Default: the field's, without Python-only union members.
        cli_default: Its default on the command line, if that is not the field's.
        parse: Converts the command line's value to the field's.
    """

    help: str
    metavar: str | None = None
    name: str | None = None
    group: str | None = None
    positional: bool = False
    cli_type: Any = None
    cli_default: Any = None
    parse: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class OptionSpec:
    """A field of a config class, or a parameter of a command's function."""

    name: str
    annotation: Any  # without its metadata
    default: Any  # `inspect.Parameter.empty` if it is required
    flag: Flag | None
    constraints: Sequence[Any]
    group: str

    @property
    def label(self) -> str:
        """The option's name in error messages."""
        if self.flag is None or self.flag.positional:
            return self.name
        return self.flag.name or f"--{self.name.replace('_', '-')}"

    def parse(self, value: Any) -> Any:
        """Return `value` as a Python value of the option's type.

        Raises:
            InputError: If a number, a boolean or a choice has another type, or is out of bounds.
        """
        value = _convert_numpy(value)
        types = split_union(self.annotation)
        item_types = [get_args(member)[0] for member in types if get_origin(member) is Sequence]
        if value is None and NoneType in get_args(self.annotation):
            return None
        if len(item_types) == len(types) and isinstance(value, str | int):
            value = [value]
        if all(get_origin(member) is Literal for member in types):
            self._check_choice(value, [choice for member in types for choice in get_args(member)])
        elif types == [bool]:
            self._check_choice(value, [True, False])
        elif item_types == [int] and isinstance(value, Sequence) and not isinstance(value, str):
            return [self._parse_number(number, is_integer=True) for number in value]
        elif types == [tuple[float, float]]:
            if not isinstance(value, list | tuple) or len(value) != 2:
                raise InputError(f"{self.label} must be two numbers, not {value!r}.")
            return tuple(self._parse_number(number, is_integer=False) for number in value)
        elif item_types == [int] or set(types) <= {int, float}:
            return self._parse_number(value, is_integer=float not in types)
        return value

    def _check_choice(self, value: Any, choices: list[Any]) -> None:
        if value not in choices:
            names = list(map(str, choices))
            hint = suggest_names(str(value), names)
            raise InputError(f"{self.label} is one of {', '.join(names)}, not {value!r}.{hint}")

    def _parse_number(self, number: Any, *, is_integer: bool) -> int | float:
        is_finite = type(number) in (int, float) and abs(number) < math.inf
        if not is_finite or (is_integer and number % 1):
            raise InputError(
                f"{self.label} must be {'an integer' if is_integer else 'a finite number'}, not {number!r}."
            )
        bounds = [
            (getattr(constraint, field), compare, wording)
            for constraint in self.constraints
            for field, compare, wording in [_BOUNDS[type(constraint)]]
        ]
        if not all(compare(number, bound) for bound, compare, _ in bounds):
            expected = " and ".join(f"{wording} {bound:,}" for bound, _, wording in bounds)
            raise InputError(f"{self.label} must be {expected}, not {number}.")
        return int(number) if is_integer else number


@dataclass(frozen=True, kw_only=True)
class Config:
    """The base of every config class. Construction checks each field's type, choices and bounds."""

    help_group: ClassVar[str] = DEFAULT_GROUP

    def __post_init__(self) -> None:
        for spec in get_option_specs(type(self)):
            object.__setattr__(self, spec.name, spec.parse(getattr(self, spec.name)))
        self.validate()

    def validate(self) -> None:
        """Raise `InputError` if fields conflict. An override must call `super().validate()`."""

    def select[Target](self, target_class: Callable[..., Target], **overrides: object) -> Target:
        """Return an instance of the dataclass `target_class`, built from the fields that both have."""
        names = {field.name for field in fields(self)} & inspect.signature(target_class).parameters.keys()
        return target_class(**{name: getattr(self, name) for name in names} | overrides)


def _convert_numpy(value: Any) -> Any:
    """Convert NumPy values to Python's. Parameter sweeps produce them, and JSON rejects them."""
    if type(value).__module__ == "numpy":
        return value.tolist()
    if isinstance(value, list | tuple) and any(type(item).__module__ == "numpy" for item in value):
        return type(value)(map(_convert_numpy, value))
    return value


def split_union(annotation: Any) -> list[Any]:
    """Return the members of a union, without None. A `type` alias stays unevaluated, and imports nothing."""
    members = get_args(annotation) if get_origin(annotation) is Union else [annotation]
    return [member for member in members if member is not NoneType]


def get_option_specs(target: Any) -> list[OptionSpec]:
    """Return the fields of a dataclass, or the parameters of a function."""
    return _build_option_specs(target)


@cache
def _build_option_specs(target: Any) -> list[OptionSpec]:
    if isinstance(target, type) and inspect.get_annotations(target) and "__init__" not in vars(target):
        raise TypeError(
            f"{target.__name__} declares options, so it needs @dataclass(frozen=True, kw_only=True)."
        )
    hints, specs = get_type_hints(target, include_extras=True), []
    for name, parameter in inspect.signature(target).parameters.items():
        annotation, *metadata = (
            get_args(hints[name]) if get_origin(hints[name]) is Annotated else [hints[name]]
        )
        flags = [item for item in metadata if isinstance(item, Flag)]
        flag = flags[-1] if flags else None  # the last, so that an alias can be annotated again
        group = (flag and flag.group) or _get_declared_group(target, name)
        specs.append(OptionSpec(name, annotation, parameter.default, flag, [*_get_bounds(metadata)], group))
    return specs


def _get_bounds(metadata: Sequence[Any]) -> Iterator[Any]:
    for item in metadata:
        if not isinstance(item, Flag):
            yield from item if isinstance(item, GroupedMetadata) else [item]


def _get_declared_group(target: Any, name: str) -> str:
    owners = [base for base in getattr(target, "__mro__", ()) if name in inspect.get_annotations(base)]
    return vars(owners[0]).get("help_group", DEFAULT_GROUP) if owners else DEFAULT_GROUP


def expand_arguments[**Parameters, Arguments, Return](
    arguments_class: Callable[Parameters, Arguments],
) -> Callable[[Callable[[Arguments], Return]], Callable[Parameters, Return]]:
    """Turn a function of one dataclass into a public function of that dataclass's fields.

    Type checkers, editors and `help()` all see the fields as its parameters. The annotations are evaluated
    on import, so a type from a heavy library needs a `type` alias.
    """

    def decorate(function: Callable[[Arguments], Return]) -> Callable[Parameters, Return]:
        @wraps(function)
        def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Return:
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:  # Python's message would name the dataclass
                raise TypeError(f"{function.__name__}(): {error}") from None
            return function(arguments_class(*args, **kwargs))

        specs, parameters = get_option_specs(arguments_class), inspect.signature(arguments_class).parameters
        vars(call)["__signature__"] = signature = inspect.Signature(
            [parameters[spec.name].replace(annotation=spec.annotation) for spec in specs],
            return_annotation=get_type_hints(function)["return"],
        )
        lines = [f"    {spec.name}: {spec.flag.help}" for spec in specs if spec.flag]
        call.__doc__ = "\n".join(
            [
                (function.__doc__ or "").strip(),
                "",
                "Options, as in the command's --help (a repeatable one takes a list):",
                *lines,
            ]
        )
        return call

    return decorate


def format_flags(values: dict[str, Any]) -> list[str]:
    """Return command-line arguments for these values by flag name. A list repeats its flag."""
    arguments = []
    for name, value in values.items():
        flag = f"--{name.replace('_', '-')}"
        for element in value if isinstance(value, list | tuple) else [value]:
            if element is True:
                arguments.append(flag)
            elif element is not None and element is not False:
                arguments += [flag, str(element)]
    return arguments
