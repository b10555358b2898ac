"""Tokenized batches that the checkpoints of a sweep reuse."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import orjson

from ..io.hashing import hash_json

_MAX_CACHE_BYTES = 2**28  # about two million short statements
_MIN_BATCH_SIZE = 16  # a smaller batch is not worth an entry


class _CachedEncoding(dict[str, Any]):
    """The parts of transformers' `BatchEncoding` that are cached."""

    def word_ids(self, row: int) -> list[int | None]:
        return self["word_ids"][row]


class _EncodingCache:
    """Nothing is evicted: each checkpoint repeats the same batches in order, so LRU would never hit."""

    def __init__(self) -> None:
        self.entries: dict[str, bytes] = {}
        self.byte_count = 0


_CACHES: WeakKeyDictionary[Any, _EncodingCache] = WeakKeyDictionary()


def enable_encoding_cache(tokenizer: Any) -> None:
    """Cache the batches of `tokenizer` for as long as it exists. It must not be modified afterwards."""
    _CACHES.setdefault(tokenizer, _EncodingCache())


def encode_with_cache(
    tokenizer: Any, texts: Sequence[str], options: Mapping[str, bool], encode: Callable[[], Any]
) -> Any:
    """Return `encode()`, or its earlier result for these arguments if the tokenizer's cache is enabled."""
    cache = _CACHES.get(tokenizer) if len(texts) >= _MIN_BATCH_SIZE else None
    if cache is None:
        return encode()
    key = hash_json([list(texts), options])
    if key in cache.entries:
        return _CachedEncoding(orjson.loads(cache.entries[key]))
    encoded = encode()
    if cache.byte_count < _MAX_CACHE_BYTES and encoded.is_fast:
        word_ids = [encoded.word_ids(row) for row in range(len(texts))]
        cache.entries[key] = orjson.dumps({**encoded, "word_ids": word_ids})
        cache.byte_count += len(cache.entries[key])
    return encoded
