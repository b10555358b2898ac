"""The value of one cell: text, or a list that may have been saved as text."""

import ast
import re
import reprlib
import warnings
from contextlib import suppress
from datetime import datetime, time
from typing import Any

import orjson

from ..strings import normalize_nfc
from ..text import BYTE_ORDER_MARK

# A spreadsheet reads a failed formula as an empty cell, and exports it as one of these.
FORMULA_ERRORS = frozenset(
    ["#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"]
)

_MAX_LIST_DEPTH = 4
_MAX_LITERAL_CHARACTERS = 100_000
_STRING_LITERAL = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")(\s+(?=['"]))?""")
_QUOTED_LIST = re.compile(r"""[\[({][\s\[({]*+['"].*['"]\s*[,\])}]""", re.DOTALL)


def clean_text(text: str) -> str:
    return normalize_nfc(text).replace("\N{NO-BREAK SPACE}", " ").strip()


def clean_list_entry(line: str) -> str:
    """Return a line of a one-column list, without the quotes and empty columns of a spreadsheet's export."""
    cell = clean_text(line.removeprefix(BYTE_ORDER_MARK)).strip(",;\t ")
    return cell[1:-1].replace('""', '"').strip() if cell[:1] == cell[-1:] == '"' else cell


def convert_to_text(value: Any) -> str:
    """Return a scalar as it was typed: pandas stores the year 1879 as 1879.0 in a column with gaps.

    Raises:
        ValueError: If `value` is a list or a mapping.
    """
    if isinstance(value, str):
        return clean_text(value)
    value = _convert_from_numpy(value)
    if isinstance(value, list | tuple | set | dict):
        raise ValueError(f"must be text, not {reprlib.repr(value)}")
    if value is None or (value != value) is not False:  # NaN, NaT and pandas' NA
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    elif isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return clean_text(value.decode(errors="replace") if isinstance(value, bytes) else str(value))


def convert_to_nested(value: Any) -> Any:
    """Return text, or lists and dicts of text. A list that was saved as JSON or by `str` is parsed.

    Raises:
        ValueError: If the text starts a list that cannot be parsed, or the nesting is too deep.
    """
    return _convert_leaves(_parse_list(value.strip()) if isinstance(value, str) else value, _MAX_LIST_DEPTH)


def _convert_from_numpy(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _convert_leaves(value: Any, remaining_depth: int) -> Any:
    value = _convert_from_numpy(value)
    if not isinstance(value, list | tuple | set | dict):
        return convert_to_text(value)
    if not remaining_depth:
        raise ValueError(f"has lists that are nested over {_MAX_LIST_DEPTH} deep")
    if isinstance(value, dict):
        return {str(key): _convert_leaves(item, remaining_depth - 1) for key, item in value.items()}
    items = sorted(value, key=str) if isinstance(value, set) else value
    return [_convert_leaves(item, remaining_depth - 1) for item in items]


def _parse_list(text: str) -> Any:
    """Return the list that `text` spells, or `text` itself if it is a title such as `[untitled]`."""
    if text.startswith("["):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(text)
    if not _QUOTED_LIST.match(text) or (text.startswith("(") and not text.endswith(")")):
        return text
    # NumPy prints no commas, and Python would join the adjacent strings.
    literal = _STRING_LITERAL.sub(lambda match: match[1] + ("," if match[2] else ""), text)
    if len(text) <= _MAX_LITERAL_CHARACTERS and "..." not in _STRING_LITERAL.sub("", text):
        with suppress(ValueError, SyntaxError, TypeError), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(literal)
    raise ValueError(f"is a list that is cut off or malformed: {text[:60]!r}. Write it as JSON")
