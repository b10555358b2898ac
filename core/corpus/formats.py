"""Detecting a corpus file's format, and reading its documents."""

import html
import re
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any, Literal

lazy from pyarrow import parquet

from ..errors import InputError, summarize_error, truncate_words
from ..io.limits import enforce_limits
from ..io.parquet import PARQUET_BATCH_ROWS, get_parquet_error_types, read_parquet_metadata_keys
from ..io.text import DECOMPRESSORS, enumerate_lines, read_json_lines, read_lines
from ..terminal import ProgressCallback
from .versions import LEGACY_TEXT_VERSION
from .wrapping import unwrap_lines

DocumentUnit = Literal["auto", "line", "paragraph", "file"]
CorpusFormat = Literal["text", "json", "parquet", "wikiextractor"]

_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_CORPUS_SUFFIXES = {*_JSON_SUFFIXES, ".txt", ".text", ".md", ".parquet"}
# Read as plain text, these would be counted with their markup and other columns.
_UNSUPPORTED_SUFFIXES = {
    ".csv",
    ".tsv",
    ".html",
    ".htm",
    ".xml",
    ".zip",
    ".tar",
    ".tgz",
    ".arrow",
    ".pdf",
    ".docx",
    ".xlsx",
}
_WIKIEXTRACTOR_NAME = re.compile(r"wiki_\d+")
_METADATA_NAME = re.compile(r"readme|licen[sc]e|dataset_infos?\.json|tokenizer(_config)?\.json")
_MARKUP = re.compile(r"<\?xml|<mediawiki|<!doctype|<html|\{\\rtf|version https://git-lfs", re.IGNORECASE)
_JSON_OBJECT = re.compile(r'\{\s*".*\}')
_TITLE = re.compile(r'<doc id=(?>.*? title=")(.*)">')


def _get_uncompressed_name(path: Path) -> Path:
    name = Path(path.name.lower())
    return name.with_suffix("") if name.suffix in DECOMPRESSORS else name


def is_corpus_file(path: Path) -> bool:
    """Return whether to read a file found in a directory. A file that the user names is always read."""
    name = _get_uncompressed_name(path)
    if name.suffix not in _CORPUS_SUFFIXES and not _WIKIEXTRACTOR_NAME.fullmatch(name.name):
        return False
    return not _METADATA_NAME.match(name.name) and not _is_factlab_table(path)


def _is_factlab_table(path: Path) -> bool:
    """Return whether factlab wrote this file. A relevance table may be saved next to its corpus."""
    keys = read_parquet_metadata_keys(path) if path.suffix.lower() == ".parquet" else set()
    return any(key.startswith(b"factlab.") for key in keys)


def is_compressed_copy(path: Path) -> bool:
    """Return whether the decompressed file is next to `path`, as after `gunzip --keep`."""
    uncompressed_path = path.with_suffix("")
    return (
        path.suffix.lower() in DECOMPRESSORS
        and uncompressed_path.is_file()
        and _read_head(path) == _read_head(uncompressed_path)
    )


def _read_head(path: Path) -> list[str]:
    return [line[:200] for _, line in islice(read_lines(path), 200)]


def detect_format(path: Path) -> CorpusFormat:
    suffix = _get_uncompressed_name(path).suffix
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise InputError(f"{path}: a corpus cannot be {suffix}. Save it as text, JSON Lines or Parquet.")
    if suffix == ".parquet":
        return "parquet"
    if suffix in _JSON_SUFFIXES:
        return "json"
    _, first_line = next(read_lines(path), (0, ""))
    if first_line.startswith("<doc id="):
        return "wikiextractor"
    if _MARKUP.match(first_line):
        raise InputError(
            f"{path} starts with {first_line[:30]!r}, so it is not plain text. Extract its text first."
        )
    # WikiExtractor's --json output has no suffix.
    return "json" if _JSON_OBJECT.fullmatch(first_line) else "text"


def read_documents(
    path: Path,
    file_format: CorpusFormat,
    column: str,
    unit: DocumentUnit,
    on_progress: ProgressCallback,
    text_version: int,
) -> Iterator[str]:
    """Yield the documents of a file. Blank ones are included, so that they can be counted."""
    if file_format == "text":
        lines: Iterator[str] = (line.removesuffix("\n") for _, line in enumerate_lines(path, on_progress))
        is_wrapped = False
        if unit != "line" and text_version != LEGACY_TEXT_VERSION:
            lines, is_wrapped = unwrap_lines(lines, path, is_unit_automatic=unit == "auto")
        if unit == "auto":
            unit = "paragraph" if is_wrapped else "line"
        return _group_lines(lines, unit, path)
    if file_format == "wikiextractor":
        # WikiExtractor writes one paragraph per line.
        return regroup_rows(_read_articles(path, on_progress), "line" if unit == "paragraph" else unit, path)
    read_texts = _read_json_texts if file_format == "json" else _read_parquet_texts
    return regroup_rows(read_texts(path, column, on_progress), unit, path)


def regroup_rows(rows: Iterable[str], unit: DocumentUnit, location: object) -> Iterator[str]:
    """Yield the documents of a source whose rows are texts, split or joined according to `unit`."""
    if unit in ("auto", "file"):
        return _group_lines(rows, "file" if unit == "file" else "line", location)
    return (document for row in rows for document in _group_lines(re.split(r"\r?\n", row), unit, location))


def _group_lines(lines: Iterable[str], unit: DocumentUnit, location: object) -> Iterator[str]:
    if unit == "line":
        yield from lines
    elif unit == "file":
        yield "\n".join(_limit_document_size(lines, location)).strip("\n")
    else:
        yield from (
            "\n".join(_limit_document_size(group, location))
            for is_blank, group in groupby(lines, lambda line: not line.strip())
            if not is_blank
        )


def _limit_document_size(lines: Iterable[str], location: object) -> Iterator[str]:
    return enforce_limits(f"A document of {location}", lines, len)


def find_column(column: str, column_names: Iterable[str], location: str) -> str:
    """Return the entry of `column_names` that matches `column` ignoring case, or raise `InputError`."""
    names = dict.fromkeys(column_names)
    for name in [column, *names]:
        if name in names and name.strip().lower() == column.strip().lower():
            return name
    joined_names = truncate_words(", ".join(names)) or "none"
    raise InputError(
        f"{location}: no column {column!r}. Those found: {joined_names}. Name one with --text-column."
    )


def validate_text(value: Any, column: str, location: object, row_unit: str, number: int) -> str:
    """Return `value`, or "" for a null. Raise `InputError` if it is not text."""
    if value is None or isinstance(value, str):
        return value or ""
    raise InputError(f"{location}, {row_unit} {number}: {column!r} holds {type(value).__name__}, not text.")


def _read_json_texts(path: Path, column: str, on_progress: ProgressCallback) -> Iterator[str]:
    key = column.strip().lower()
    for line, row in read_json_lines(path, on_progress):
        if key not in row:
            find_column(column, row, f"{path}, line {line}")  # raises
        yield validate_text(row[key], column, path, "line", line)


def _read_parquet_texts(path: Path, column: str, on_progress: ProgressCallback) -> Iterator[str]:
    row_count = 0
    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            name = find_column(column, file.schema_arrow.names, str(path))
            for batch in file.iter_batches(PARQUET_BATCH_ROWS, columns=[name], use_threads=False):
                for value in batch.column(0).to_pylist():
                    row_count += 1
                    yield validate_text(value, column, path, "row", row_count)
                on_progress(path.stat().st_size * len(batch) / file.metadata.num_rows)
    except get_parquet_error_types() as error:
        raise InputError(
            f"{path}, row {row_count + 1}: cut off, damaged or not Parquet ({summarize_error(error)})."
        ) from error


def _read_articles(path: Path, on_progress: ProgressCallback) -> Iterator[str]:
    """Yield WikiExtractor's <doc> elements, without the title that it repeats as their first line."""
    numbered_lines = enumerate_lines(path, on_progress)

    def read_body(start_line: int) -> Iterator[str]:
        for _, line in numbered_lines:
            if line.startswith("<doc id="):
                break
            if line.rstrip() == "</doc>":
                return
            yield line
        raise InputError(f"{path}, line {start_line}: this <doc> is never closed, so the file is truncated.")

    for number, line in numbered_lines:
        if line.startswith("<doc id="):
            lines = list(_limit_document_size(read_body(number), path))
            match = _TITLE.match(line)
            title = html.unescape(match[1]) if match else ""
            if lines and html.unescape(lines[0].strip()) == title:
                del lines[0]
            yield "".join(lines).strip()
        elif line.strip():
            raise InputError(f"{path}, line {number}: text outside any <doc> of this WikiExtractor file.")
