"""Reading text, JSON and JSON Lines files, compressed or not, with errors that name the line."""

import bz2
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from pathlib import Path
from typing import Any

import orjson

from ..errors import InputError, summarize_error
from ..terminal import ProgressCallback
from .limits import enforce_limits
from .strings import normalize_nfc

MAX_LINE_CHARACTERS = 256_000_000
BYTE_ORDER_MARK = "\ufeff"
DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}
_PROGRESS_INTERVAL_LINES = 256


def enumerate_lines(
    path: Path,
    on_progress: ProgressCallback | None = None,
    newline: str | None = None,
    encoding: str | None = None,
) -> Iterator[tuple[int, str]]:
    """Yield each line of a text file, compressed or not, with its number and line end.

    Args:
        on_progress: Called with the number of bytes read since its last call.
        encoding: The value of `--encoding`, which is "" if unset, or None if the command has no such option.
            The default is UTF-8, or UTF-16 with a byte-order mark.
    """
    number = reported_bytes = 0
    try:
        with path.open("rb") as raw_file:
            stream = DECOMPRESSORS.get(path.suffix.lower(), lambda file: file)(raw_file)
            codec = encoding or json.detect_encoding(stream.peek(4)[:4])
            # Undecodable bytes are escaped so that the error can name their line.
            file = io.TextIOWrapper(stream, encoding=codec, errors="surrogateescape", newline=newline)
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), start=1):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise InputError(f"{path}, line {number}: over {MAX_LINE_CHARACTERS:,} characters long.")
                if not _is_valid_text(line):
                    raise _build_decode_error(f"{path}, line {number}", encoding)
                if on_progress and number % _PROGRESS_INTERVAL_LINES == 0:
                    on_progress(raw_file.tell() - reported_bytes)
                    reported_bytes = raw_file.tell()
                yield number, line.removeprefix(BYTE_ORDER_MARK) if number == 1 else line
    except UnicodeError as error:
        raise _build_decode_error(str(path), encoding) from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if cause := getattr(error, "strerror", None):
            raise InputError(f"Cannot read {path}: {cause}.") from error
        raise InputError(
            f"{path}, line {number + 1}: the archive is cut off or damaged ({summarize_error(error)})."
        ) from error
    if on_progress:
        on_progress(path.stat().st_size - reported_bytes)


def _is_valid_text(line: str) -> bool:
    try:
        return b"\0" not in line.encode()
    except UnicodeEncodeError:
        return False


def _build_decode_error(location: str, encoding: str | None) -> InputError:
    option = "" if encoding is None else ", or name its encoding, as in --encoding cp1252"
    return InputError(f"{location}: not {encoding or 'UTF-8'} text. Save the file as UTF-8{option}.")


def read_lines(
    path: Path, on_progress: ProgressCallback | None = None, encoding: str | None = None
) -> Iterator[tuple[int, str]]:
    """Yield the number and stripped text of each line that is not blank."""
    lines = enumerate_lines(path, on_progress, encoding=encoding)
    return ((number, text) for number, line in lines if (text := line.strip()))


def read_all_lines(path: Path, newline: str | None = None, encoding: str | None = None) -> list[str]:
    """Return the lines of a text file, with their line ends."""
    lines = enumerate_lines(path, newline=newline, encoding=encoding)
    return list(enforce_limits(path, (text for _, text in lines), len))


def read_words(path: Path) -> list[str]:
    """Return the sorted distinct words of a file that has one word per line."""
    words = set()
    for number, line in read_lines(path):
        if len(line.split()) > 1:
            raise InputError(f"{path}, line {number}: {line[:40]!r} is not one word. Put one word per line.")
        words.add(normalize_nfc(line))
    if not words:
        raise InputError(f"{path} is empty. It needs one word per line.")
    return sorted(words)


def read_json(path: Path, encoding: str | None = None) -> Any:
    try:
        return orjson.loads("".join(read_all_lines(path, encoding=encoding)))
    except orjson.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}: broken or cut-off JSON ({error.msg}, column {error.colno})."
        ) from error


def read_json_lines(
    path: Path, on_progress: ProgressCallback | None = None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the number and object of each line of a JSON Lines file, with its keys in lower case."""
    for number, row in read_json_objects(path, on_progress):
        yield number, {key.strip().lower(): value for key, value in row.items()}


def read_json_objects(
    path: Path, on_progress: ProgressCallback | None = None, encoding: str | None = None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the number and object of each line of a JSON Lines file, with its keys as written."""
    for number, line in read_lines(path, on_progress, encoding):
        try:
            row = orjson.loads(line)
        except orjson.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {number}: broken or cut-off JSON ({error.msg}, column {error.colno}). "
                "Each line must be one complete JSON object; multi-line objects are not supported."
            ) from error
        if not isinstance(row, dict):
            raise InputError(f"{path}, line {number}: each line must be one JSON object, in braces.")
        yield number, row
