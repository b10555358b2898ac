"""Helpers for reading Parquet files."""

from pathlib import Path

import orjson
lazy from pyarrow import ArrowException, parquet

PARQUET_BATCH_ROWS = 512


def get_parquet_error_types(*other_types: type[Exception]) -> tuple[type[Exception], ...]:
    """Return the exception types for a corrupt file or a value that Python cannot represent."""
    return ArrowException, OSError, ValueError, OverflowError, *other_types


def read_class_names(path: Path) -> dict[str, list[str]]:
    """Return the names of each ClassLabel column, if this is a Parquet file that `datasets` wrote."""
    if path.suffix.lower() != ".parquet":
        return {}
    try:
        features = orjson.loads(parquet.read_schema(path).metadata[b"huggingface"])["info"]["features"]
        return {key: list(feature["names"]) for key, feature in features.items() if "names" in feature}
    except get_parquet_error_types(KeyError, TypeError, AttributeError):
        return {}


def read_parquet_metadata_keys(path: Path) -> set[bytes]:
    """Return the keys of the schema's metadata, or an empty set if `path` is not readable as Parquet."""
    try:
        return set(parquet.read_schema(path).metadata or {})
    except ArrowException, OSError:
        return set()
