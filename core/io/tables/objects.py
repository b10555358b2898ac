"""Tables whose rows are mappings: JSON, JSON Lines, Parquet, DataFrames and Datasets."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

lazy from pyarrow import parquet

from ...errors import InputError, summarize_error
from ..parquet import PARQUET_BATCH_ROWS, get_parquet_error_types, read_class_names
from ..strings import fold_name
from ..text import read_json, read_json_objects, read_lines
from .columns import ColumnMatcher
from .grid import RawRow

_MAX_KEY_DEPTH = 3


def is_json_array(path: Path, encoding: str) -> bool:
    return next(read_lines(path, encoding=encoding), (0, ""))[1].startswith("[")


def read_json_array(path: Path, encoding: str) -> Iterator[RawRow]:
    return _read_mappings(f"{path}, item", read_json(path, encoding))


def read_json_rows(path: Path, encoding: str) -> Iterator[RawRow]:
    return (_flatten_row(line, fields) for line, fields in read_json_objects(path, encoding=encoding))


def read_parquet(
    path: Path, matcher: ColumnMatcher, *, keep_unused: bool, keep_cells: bool
) -> Iterator[RawRow]:
    """Read the requested columns; with `keep_unused`, also strings and integers; with `keep_cells`, all."""
    requested = {fold_name(name) for column in matcher.columns for name in column.names}
    requested |= {name.partition(".")[0] for name in requested}
    try:
        with parquet.ParquetFile(path) as file:
            schema = file.schema_arrow
            names = [
                field.name
                for field in schema
                if keep_cells
                or fold_name(field.name) in requested
                or (
                    keep_unused
                    and str(field.type).startswith(("string", "large_string", "int", "dictionary"))
                )
            ]
            batches = file.iter_batches(PARQUET_BATCH_ROWS, columns=names or schema.names[:1])
            rows = (dict.fromkeys(schema.names) | row for batch in batches for row in batch.to_pylist())
            yield from _read_mappings("", _decode_classes(rows, read_class_names(path), matcher))
    except get_parquet_error_types() as error:
        raise InputError(f"Cannot read {path} as Parquet ({summarize_error(error)}).") from error


def read_in_memory(table: Any, name: str, matcher: ColumnMatcher) -> Iterator[RawRow]:
    """Read a pandas DataFrame, a `datasets.Dataset`, or an iterable of mappings."""
    if isinstance(table, Mapping):
        raise InputError(f"{name} is not a table. Pass one of its splits or a DataFrame.")
    if hasattr(table, "itertuples"):
        named_levels = [level for level in table.index.names if level and level not in table.columns]
        table = table.reset_index(named_levels) if named_levels else table
        header = tuple(map(str, table.columns))
        float32_columns = {
            name: str for name, dtype in table.dtypes.items() if str(dtype).lower() == "float32"
        }
        # Converting through text gives 3.1, not 3.0999999.
        table = table.astype(float32_columns).astype(dict.fromkeys(float32_columns, float))
        rows = table.astype(object).where(table.notna(), None).itertuples(index=False)
        return (_flatten_cells(number, header, cells) for number, cells in enumerate(rows, start=1))
    if hasattr(table, "features"):
        features = (table.features or {}).items()
        elements = {key: getattr(feature, "feature", feature) for key, feature in features}
        class_names = {key: element.names for key, element in elements.items() if hasattr(element, "names")}
        table = _decode_classes(table.with_format(None), class_names, matcher)
    if not isinstance(table, Iterable):
        raise InputError(f"{name} is not a table. Pass a path, a DataFrame, a Dataset or a list of dicts.")
    return _read_mappings(f"{name}, row", table)


def _decode_classes(
    rows: Iterable[dict[str, Any]], class_names: Mapping[str, list[str]], matcher: ColumnMatcher
) -> Iterator[dict[str, Any]]:
    """Replace ClassLabel indices with their names. `datasets` stores -1 for a missing label."""
    undecoded = {
        fold_name(name) for column in matcher.columns if column.content == "value" for name in column.names
    }

    def decode(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [decode(key, item) for item in value]
        if value not in range(len(class_names[key])):
            return None
        return value if fold_name(key) in undecoded else class_names[key][value]

    return (row | {key: decode(key, row[key]) for key in class_names} for row in rows)


def _read_mappings(location: str, rows: Iterable[Any]) -> Iterator[RawRow]:
    for number, row in enumerate(rows, start=1):
        if not isinstance(row, Mapping):
            raise InputError(f"{location} {number}: each row must be an object with named fields.")
        yield _flatten_row(number, row)


def _flatten_row(line: int, fields: Mapping[Any, Any]) -> RawRow:
    return _flatten_cells(line, tuple(map(str, fields)), list(fields.values()))


def _flatten_cells(line: int, header: tuple[str, ...], cells: Iterable[Any]) -> RawRow:
    """Add a column `parent.child` for each field of a nested object."""
    names, values = list(header), list(cells)
    for name, value in zip(names, values, strict=True):  # also visits what it appends
        if isinstance(value, dict) and name.count(".") < _MAX_KEY_DEPTH:
            names += [f"{name}.{key}" for key in value]
            values += value.values()
    return RawRow(line, tuple(names), values)
