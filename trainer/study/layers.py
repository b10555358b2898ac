"""Reads, validates and merges the layers of a study's options: a preset, a TOML file and arguments."""

import reprlib
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

lazy from pydantic import TypeAdapter, ValidationError

from ...core.config import OptionSpec
from ...core.corpus.hub_dataset import HUB_PREFIX
from ...core.corpus.sources import split_language
from ...core.errors import InputError, suggest_names, summarize_error
from ...core.io.text import read_all_lines
from ...probes.lama.config import FULL_VOCABULARY, SAMPLE
from .tables import COMMAND_TABLES, SWEEP_TABLE, get_table_specs, get_top_level_specs

# The values by field name of the options that one source sets. A table is a nested dictionary.
type ConfigLayer = dict[str, Any]

_FIELD_NAMES_BY_KEY = {"from": "start_from"}
_KEYS_BY_FIELD_NAME = {name: key for key, name in _FIELD_NAMES_BY_KEY.items()}
# A single value of these keys stands for a list of one.
_LIST_KEYS = {"corpus", "arms", "seeds", "probes", "tasks"}
# A layer that sets a key removes its alternatives from the layers below.
_ALTERNATIVE_KEYS = {
    "start_from": ["size", "vocab_size", "tokenizer"],
    "size": ["start_from"],
    "tokenizer": ["vocab_size"],
    "vocab_size": ["tokenizer"],
    "steps": ["epochs"],
    "epochs": ["steps"],
}


def merge_layer(merged: ConfigLayer, layer: ConfigLayer) -> None:
    """Override `merged` with `layer`, in place. A command's table is merged by key; `[vary]` is replaced."""
    for key in [*layer, *layer.get("pretrain", {})]:
        for alternative in _ALTERNATIVE_KEYS.get(key, []):
            merged.pop(alternative, None)
            merged.get("pretrain", {}).pop(alternative, None)
    for key, value in layer.items():
        if key in COMMAND_TABLES:
            merge_layer(merged.setdefault(key, {}), value)
        else:
            merged[key] = value


def read_layer(path: Path) -> ConfigLayer:
    """Return the validated options of a TOML file, with relative paths resolved against its directory."""
    try:
        content = tomllib.loads("".join(read_all_lines(path)))
    except (ValueError, RecursionError) as error:
        message = f"Cannot read {path} as UTF-8 TOML ({summarize_error(error)})."
        if "Unescaped" in str(error) or "hex value" in str(error):
            message += " Write a Windows path in 'single quotes', or with forward slashes."
        raise InputError(message) from error
    layer = parse_layer(content, f"{path}: ")
    try:
        _resolve_paths(layer, path.parent)
    except (OSError, RuntimeError, ValueError) as error:  # a name that is too long, or an unknown ~user
        raise InputError(f"{path} has an invalid path ({summarize_error(error)}).") from error
    return layer


def parse_layer(content: Mapping[str, Any], error_prefix: str = "") -> ConfigLayer:
    """Return `content` with its keys normalized to field names.

    Raises:
        InputError: If a key is unknown or repeated, or a value has the wrong type or is out of range.
    """
    layer = _parse_table(content, get_top_level_specs(), error_prefix)
    for name in [*COMMAND_TABLES, SWEEP_TABLE]:
        if name in layer:
            layer[name] = _parse_table(
                layer[name], get_table_specs(name), f"{error_prefix}[{name}] ", is_sweep=name == SWEEP_TABLE
            )
    return layer


def _parse_table(
    table: Mapping[str, Any], specs: Mapping[str, OptionSpec], error_prefix: str, *, is_sweep: bool = False
) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in table.items():
        normalized_key = key.lower().replace("-", "_")
        name = _FIELD_NAMES_BY_KEY.get(normalized_key, normalized_key)
        if name not in specs:
            hint = suggest_names(key, [_KEYS_BY_FIELD_NAME.get(known, known) for known in specs])
            raise InputError(f"{error_prefix}{key!r} is not a setting that a study takes here.{hint}")
        if name in values:
            raise InputError(f"{error_prefix}{key!r} is set twice. Remove one of its spellings.")
        if is_sweep:
            values[name] = [_parse_value(key, item, specs[name], error_prefix) for item in _to_list(value)]
        else:
            value = _to_list(value) if name in _LIST_KEYS else value
            values[name] = _parse_value(key, value, specs[name], error_prefix)
    return values


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def _parse_value(key: str, value: Any, spec: OptionSpec, error_prefix: str) -> Any:
    """Return `value` after checking its type and bounds. The only coercion is from `int` to `float`."""
    try:
        parsed_value = TypeAdapter(spec.annotation).validate_python(value, strict=True)
        spec.parse(parsed_value)
    except ValidationError as error:
        problem = error.errors()[0]["msg"]
        raise InputError(f"{error_prefix}{key} = {reprlib.repr(value)}: {problem}.") from error
    except InputError as error:
        raise InputError(f"{error_prefix}{error}") from error
    return parsed_value


def _resolve_paths(layer: ConfigLayer, base_directory: Path) -> None:
    """Resolve the paths in `layer` in place, so that they do not depend on the working directory."""
    for table_name, key in [("lama", "templates"), ("lama", "vocab"), ("pretrain", "phrases")]:
        table = layer.get(table_name, {})
        if isinstance(table.get(key), str):
            table[key] = _resolve_source(table[key], base_directory)
    for key in ("start_from", "tokenizer"):
        if key in layer:
            path = _resolve_source(layer[key], base_directory)
            if Path(path).exists():  # otherwise it is a Hub id
                layer[key] = path
    if "data" in layer:
        layer["data"] = _resolve_source(layer["data"], base_directory)
    if "corpus" in layer:
        layer["corpus"] = [_resolve_source(source, base_directory) for source in layer["corpus"]]
    if "runs" in layer:
        layer["runs"] = base_directory / Path(layer["runs"]).expanduser()


def _resolve_source(source: str, base_directory: Path) -> str:
    """Resolve the path in `source`. A language prefix, a built-in name and a Hub dataset are unchanged."""
    language, location = ("", source) if (base_directory / source).exists() else split_language(source)
    if location not in (SAMPLE, FULL_VOCABULARY) and not location.startswith(HUB_PREFIX):
        location = str(base_directory / Path(location).expanduser())
    return f"{language}={location}" if language else location
