"""A relevance table, and the Parquet file that holds it with its settings and its tokenizer."""

import base64
import math
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import orjson
lazy import pyarrow
lazy from pandas import DataFrame
lazy from pyarrow import parquet

from ..errors import InputError, summarize_error
from ..io.atomic import atomic_write
from ..io.hashing import hash_arrays
from ..io.parquet import read_parquet_metadata_keys
from ..io.strings import is_encodable, normalize_nfc
from ..records import LazyDataFrame
from ..schema import Count, check_format_version, validate_schema
from ..tokenization.text_tokenizer import TextTokenizer
from .settings import RelevanceSettings

FORMAT = 1
RELEVANCE_FILE = "relevance-used.parquet"  # in the directory of a run that was trained with a table
COLUMNS = ["token", "count", "relevance", "rate", "weight", "whole_word"]
VALID_VALUES_DESCRIPTION = "rates from 0 to 1, and finite weights of 0 or more"
MAX_TOKENIZER_BYTES = 2**30

_METADATA_KEY = b"factlab.relevance"
_TOKENIZER_KEY = b"factlab.tokenizer"
_DTYPE_KINDS = {"count": "iu", "relevance": "iuf", "rate": "iuf", "weight": "iuf", "whole_word": "b"}


class LanguageMetadata(TypedDict):
    tokens: NotRequired[Count]
    mean_rate: float
    ceiling: NotRequired[float | None]


class CorpusMetadata(TypedDict):
    """Describes the corpus that a table was built from."""

    tokens: Count
    documents: Count
    blank_documents: Count
    sha256: NotRequired[str | None]
    text_version: NotRequired[int]
    sources: NotRequired[list[str]]
    text_column: NotRequired[str]
    document: NotRequired[str]
    languages: NotRequired[dict[str, LanguageMetadata]]


class TokenizerMetadata(TypedDict):
    name: str
    fingerprint: NotRequired[str]


class RelevanceMetadata(TypedDict):
    """The JSON that a table's file holds under the Parquet metadata key `factlab.relevance`."""

    format: int
    settings: dict[str, Any]  # the fields of `RelevanceSettings`, which validates them
    ceiling: float | None
    mean_rate: NotRequired[float]
    corpus: CorpusMetadata
    tokenizer: TokenizerMetadata


@dataclass(frozen=True, kw_only=True, eq=False)
class RelevanceTable:
    """Each token's count, relevance, masking rate and loss weight."""

    tokens: LazyDataFrame = field(repr=False)  # `COLUMNS`, indexed by token id
    settings: RelevanceSettings
    ceiling: float | None  # None if no token is above the lowest rate, or if each language has one
    corpus: CorpusMetadata
    tokenizer: TextTokenizer = field(repr=False)

    @property
    def mean_rate(self) -> float:
        """The masking rate, averaged over all token occurrences in the corpus."""
        return float((self.tokens["count"] * self.tokens["rate"]).sum() / self.tokens["count"].sum())

    @property
    def content_hash(self) -> str:
        """A hash of the rates and weights."""
        return hash_arrays(self.tokens[["rate", "weight"]].to_numpy().round(6))

    @property
    def read_options(self) -> dict[str, Any]:
        """The keywords of `Corpus` that its corpus was read with."""
        return {key: value for key, value in self.corpus.items() if key in ("text_column", "document")}

    @property
    def metadata(self) -> RelevanceMetadata:
        return {
            "format": FORMAT,
            "settings": asdict(self.settings),
            "ceiling": self.ceiling,
            "mean_rate": self.mean_rate,
            "corpus": self.corpus,
            "tokenizer": {"name": self.tokenizer.name, "fingerprint": self.tokenizer.fingerprint},
        }

    @property
    def has_valid_values(self) -> bool:
        rates, weights = self.tokens["rate"], self.tokens["weight"]
        return bool(rates.between(0, 1).all() and weights.between(0, math.inf, inclusive="left").all())

    def ranked(self) -> DataFrame:
        """Return the whole words with at least `settings.min_count` occurrences, by descending relevance."""
        is_eligible = self.tokens["whole_word"] & (self.tokens["count"] >= self.settings.min_count)
        return self.tokens[is_eligible].sort_values("relevance", ascending=False, kind="stable")

    def explain(self, sentence: str) -> DataFrame:
        """Return the rows of the tokens of `sentence`, in order and indexed by id."""
        ids = self.tokenizer.encode(normalize_nfc(sentence)) if is_encodable(sentence) else []
        if not ids:
            raise InputError(f"The sentence {sentence[:80]!r} is blank, or is not UTF-8 text.")
        return self.tokens.iloc[ids]

    def save(self, path: str | Path) -> None:
        """Write the table atomically. An existing file is replaced only if it is a relevance table."""
        check_replaceable(Path(path))
        metadata = {
            _METADATA_KEY: orjson.dumps(self.metadata, option=orjson.OPT_SERIALIZE_NUMPY),
            _TOKENIZER_KEY: base64.b64encode(zlib.compress(self.tokenizer.serialized.encode(), 1)),
        }
        table = pyarrow.Table.from_pandas(self.tokens, preserve_index=False).replace_schema_metadata(metadata)
        with atomic_write(Path(path)) as temporary_path:
            parquet.write_table(table, temporary_path, write_page_checksum=True)


def load_relevance(path: str | Path) -> RelevanceTable:
    """Return the table that `relevance build` or `RelevanceTable.save` wrote to `path`.

    Raises:
        InputError: If the file is missing, is corrupt, or is not a relevance table.
    """
    if not Path(path).is_file():
        raise InputError(f"There is no file {path}. Create a table with relevance build.")
    try:
        table = _read_table(path)
        _validate_table(table)
    except Exception as error:  # the tokenizers library raises nothing narrower
        is_incomplete = isinstance(error, KeyError)
        cause = "its metadata or a column is missing" if is_incomplete else summarize_error(error)
        raise InputError(f"{path} is not a valid relevance table ({cause}).") from error
    return table


def check_replaceable(path: Path) -> None:
    """Raise `InputError` if `path` holds anything but a relevance table, such as a Parquet corpus."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    if _METADATA_KEY not in read_parquet_metadata_keys(path):
        raise InputError(
            f"{path} exists and is not a relevance table, so it is not replaced. Choose another name."
        )


def _read_table(path: str | Path) -> RelevanceTable:
    with parquet.ParquetFile(path, page_checksum_verification=True) as file:
        parquet_metadata = file.schema_arrow.metadata or {}
        content = orjson.loads(parquet_metadata[_METADATA_KEY])
        check_format_version(content, FORMAT, "it")
        validate_schema(content, RelevanceMetadata)
        columns = file.read().replace_schema_metadata().select(COLUMNS)
    columns.validate(full=True)
    metadata = cast(RelevanceMetadata, content)
    settings: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in metadata["settings"].items()
    }
    serialized_tokenizer = _decompress_tokenizer(parquet_metadata[_TOKENIZER_KEY])
    return RelevanceTable(
        tokens=columns.to_pandas().rename_axis("id"),
        settings=RelevanceSettings(**settings),
        ceiling=metadata["ceiling"],
        corpus=metadata["corpus"],
        tokenizer=TextTokenizer(serialized_tokenizer, metadata["tokenizer"]["name"]),
    )


def _decompress_tokenizer(compressed: bytes) -> str:
    decompressor = zlib.decompressobj()
    serialized = decompressor.decompress(base64.b64decode(compressed), MAX_TOKENIZER_BYTES)
    if not decompressor.eof:
        raise ValueError(f"its tokenizer is truncated, or is over {MAX_TOKENIZER_BYTES:,} bytes")
    return serialized.decode()


def _validate_table(table: RelevanceTable) -> None:
    tokens, tokenizer = table.tokens, table.tokenizer
    # The length is compared first, since `tokenizer.tokens` allocates an entry for every id.
    max_id = max(tokenizer.backend.get_vocab().values())
    if len(tokens) != max_id + 1 or tokens["token"].tolist() != tokenizer.tokens:
        raise ValueError("its rows are not its tokenizer's tokens, in order")
    for column, dtype_kinds in _DTYPE_KINDS.items():
        if tokens[column].dtype.kind not in dtype_kinds:
            raise ValueError(f"its column {column!r} has missing values or the wrong type")
    if not table.has_valid_values:
        raise ValueError(f"it needs {VALID_VALUES_DESCRIPTION}")
    if tokens["count"].min() < 0 or not (tokens["count"].any() and table.corpus["tokens"]):
        raise ValueError("its counts are all 0, or one is negative")
