"""Rows of a JSON Lines file, whose errors name the file and the line."""

import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...core.errors import InputError
from ...core.io.strings import normalize_nfc
from ...core.io.text import read_json_objects

MAX_TEXT_CHARACTERS = 100_000


class JsonRow:
    """One JSON object. Its keys are matched ignoring case and surrounding spaces."""

    def __init__(self, fields: dict[str, Any], path: Path, line: int) -> None:
        self.line = line
        self._path = path
        self._raw_keys = fields.keys()
        self._fields = {key.strip().lower(): value for key, value in fields.items()}

    @property
    def location(self) -> str:
        return f"{self._path}, line {self.line}"

    def get_field(self, key: str) -> Any:
        return self._fields.get(key)

    def get_text(self, *keys: str, required: bool = True) -> str:
        """Return the first non-empty value of `keys`, with ordinary spaces for no-break ones."""
        for key in keys:
            if text := self._to_text(key, self._fields.get(key)):
                return text.replace("\N{NO-BREAK SPACE}", " ")
        if required:
            row_keys = ", ".join(self._raw_keys)[:200] or "none"
            raise InputError(f'{self.location}: "{keys[0]}" is missing or empty. The keys there: {row_keys}.')
        return ""

    def get_texts(self, key: str) -> tuple[str, ...]:
        """Return a field that holds a list of texts, or a single one."""
        value = self._fields.get(key) or []
        return tuple(self._to_text(key, entry) for entry in (value if isinstance(value, list) else [value]))

    def get_rows(self, key: str, limit: int | None = None) -> list[JsonRow]:
        """Return the first `limit` entries of a field that holds a list of objects."""
        value = self._fields.get(key) or []
        if not isinstance(value, list) or not all(isinstance(entry, dict) for entry in value[:limit]):
            raise InputError(f'{self.location}: "{key}" must be a list of objects.')
        return [JsonRow(fields, self._path, self.line) for fields in value[:limit]]

    def _to_text(self, key: str, value: Any) -> str:
        if value is None:
            return ""
        if type(value) not in (str, int):  # a year is often saved as a number
            raise InputError(f'{self.location}: "{key}" must be text, not {reprlib.repr(value)}.')
        if len(str(value)) > MAX_TEXT_CHARACTERS:
            raise InputError(f'{self.location}: "{key}" is over {MAX_TEXT_CHARACTERS:,} characters long.')
        return normalize_nfc(str(value).strip())


def read_json_rows(path: Path) -> Iterator[JsonRow]:
    return (JsonRow(fields, path, line) for line, fields in read_json_objects(path))
