"""Results and their files: a JSON record, and a Parquet table of per-item rows."""

import html
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import orjson
lazy import pandas as pd
lazy from pandas import DataFrame
lazy from pyarrow import Schema, Table, parquet

from .errors import InputError, summarize_error
from .identity import compute_result_key
from .io.atomic import atomic_write
from .io.parquet import get_parquet_error_types
from .schema import check_format_version, validate_schema

FORMAT = 1

type LazyDataFrame = DataFrame  # an alias is evaluated lazily, so a dataclass field does not import pandas


@dataclass(frozen=True, kw_only=True)
class Record:
    """A result without its items, as stored in KEY.json. `result_schemas` has the types of its dicts."""

    probe: str
    task: str
    run: str
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="milliseconds"))
    partial: list[str]  # why the result does not cover the whole benchmark; empty if it does
    settings: dict[str, Any]
    provenance: dict[str, Any]
    timing: dict[str, Any]
    scores: dict[str, dict[str, Any]]

    @property
    def key(self) -> str:
        return compute_result_key(self.probe, self.task, self.settings)

    @property
    def table(self) -> DataFrame:
        """The scores, with a row for each key. Nested names are joined with dots, as in `filtered.mrr`."""
        return pd.json_normalize(list(self.scores.values())).set_axis(pd.Index(list(self.scores), name="key"))

    def _repr_html_(self) -> str:
        partial_note = f" Partial: {'; '.join(self.partial)}." if self.partial else ""
        heading = html.escape(f"{self.run}: {self.probe}, {self.task}.{partial_note}")
        return f"<p>{heading}</p>{self.table.to_html(max_rows=60, classes='tex2jax_ignore mathjax_ignore')}"

    def to_json(self, *, indent: bool = False) -> str:
        content = {"format": FORMAT} | {name: getattr(self, name) for name in _RECORD_FIELDS}
        options = orjson.OPT_SERIALIZE_NUMPY | (orjson.OPT_INDENT_2 if indent else 0)
        return orjson.dumps(content, option=options).decode()


_RECORD_FIELDS = [record_field.name for record_field in fields(Record)]


@dataclass(frozen=True, kw_only=True)
class Result(Record):
    items: LazyDataFrame = field(repr=False, compare=False)

    def write(self, directory: Path) -> Path:
        """Write KEY.parquet, then KEY.json, so that a record always has its items. Return the JSON path."""
        path = directory / f"{self.key}.json"
        with atomic_write(path) as record_path, atomic_write(path.with_suffix(".parquet")) as items_path:
            record_path.write_text(self.to_json(indent=True) + "\n", encoding="utf-8")
            self.items.to_parquet(items_path, index=False, write_page_checksum=True)
        return path


def read_record(path: Path) -> Record:
    """Return the record in a JSON file, or raise `InputError` if it is corrupt or has a newer format."""
    try:
        content = orjson.loads(path.read_text(encoding="utf-8-sig"))
        check_format_version(content, FORMAT, path)
        validate_schema(content, Record)
        return Record(**{name: content[name] for name in _RECORD_FIELDS})
    except FileNotFoundError as error:
        raise InputError(f"There is no result file {path}.") from error
    except (OSError, ValueError, KeyError) as error:
        raise build_corrupt_result_error(path, error) from error


def read_items(path: Path, columns: list[str] | None = None) -> Table:
    """Return a result's items, after verifying the page checksums if the Parquet file has them."""
    try:
        with parquet.ParquetFile(path, page_checksum_verification=True) as file:
            items = file.read(columns)
        items.validate(full=True)
        items.slice(0, 0).to_pandas()  # parses the pandas metadata, which has no checksum
        return items if columns is None else items.select(columns)
    except get_parquet_error_types(KeyError, TypeError, AttributeError) as error:
        raise build_corrupt_result_error(path, error) from error


def read_item_schema(path: Path) -> Schema:
    try:
        return parquet.read_schema(path)
    except get_parquet_error_types() as error:
        raise build_corrupt_result_error(path, error) from error


def load_result(path: str | Path) -> Result:
    """Return a saved result with its items. `path` is that of its JSON file."""
    record = read_record(Path(path))
    return Result(**vars(record), items=read_items(Path(path).with_suffix(".parquet")).to_pandas())


def build_corrupt_result_error(path: Path, error: Exception) -> InputError:
    cause = f"missing: {error}" if isinstance(error, KeyError) else summarize_error(error)
    return InputError(f"{path} is not a valid factlab result ({cause}). Remove it, or run the probe again.")
