"""Validation of stored JSON against the `TypedDict` or dataclass that its writer uses."""

from functools import cache
from typing import Annotated, Any, TypedDict

import orjson
from annotated_types import Interval
lazy from pydantic import TypeAdapter, ValidationError

from .errors import InputError, summarize_error

Count = Annotated[int, Interval(ge=0, lt=2**63)]


class _Versioned(TypedDict):
    format: int


@cache
def _get_adapter(schema: Any) -> TypeAdapter[Any]:
    return TypeAdapter(schema)


def validate_schema(content: Any, schema: Any, location: str = "") -> None:
    """Check parsed JSON against `schema`, without coercion. Keys that `schema` lacks are allowed.

    Raises:
        ValueError: Names the first invalid field, as a dotted path that starts with `location`.
    """
    try:
        _get_adapter(schema).validate_json(orjson.dumps(content), strict=True)
    except orjson.JSONEncodeError as error:  # orjson parses deeper nesting than it serializes
        raise ValueError(summarize_error(error)) from error
    except ValidationError as error:
        first_error = error.errors()[0]
        field = ".".join(map(str, [*filter(None, [location]), *first_error["loc"]]))[:80] or "the content"
        problem = "missing" if first_error["type"] == "missing" else first_error["msg"]
        raise ValueError(f"{field}: {problem}") from error


def check_format_version(content: Any, max_version: int, path: object) -> int:
    """Return `content["format"]`. Call this first, since a newer format may have another schema."""
    validate_schema(content, _Versioned)
    if (version := content["format"]) > max_version:
        raise InputError(f"{path} was written by a newer factlab (format {version}). Upgrade factlab.")
    return version
