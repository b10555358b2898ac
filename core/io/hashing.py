"""Content hashes. Stored results and cache keys contain them, so the algorithms must not change."""

import hashlib
from pathlib import Path
from typing import Any

import orjson
import xxhash


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def hash_arrays(*arrays: Any) -> str:
    hasher = xxhash.xxh3_64()
    for array in arrays:
        hasher.update(array.ravel().data)
    return hasher.hexdigest()


def hash_json(content: Any) -> str:
    """Return the SHA-256 of any JSON-serializable value, including dataclasses with their field names."""
    return hashlib.sha256(orjson.dumps(content, option=orjson.OPT_SORT_KEYS)).hexdigest()
