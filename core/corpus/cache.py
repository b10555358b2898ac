"""The on-disk cache of tokenized corpora, keyed by their content and the tokenizer."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
import orjson
from filelock import FileLock, Timeout

from ..errors import InputError
from ..io.atomic import atomic_directory, scratch_directory
from ..io.downloads import get_cache_directory, handle_cache_errors
from ..io.hashing import hash_json
from ..logs import get_logger
from ..system import prefetch
from ..terminal import progress_bar
from ..tokenization.text_tokenizer import TextTokenizer
from .sources import Corpus, validate_documents
from .versions import LEGACY_TEXT_VERSION, get_text_version
lazy from .encoder import PieceEncoder

logger = get_logger(__name__)

_CACHE_VERSION = 1  # of the file format and the corpus readers; incrementing it invalidates all entries
_TOKENS_FILE = "tokens.bin"
_OFFSETS_FILE = "offsets.bin"
_SUMMARY_FILE = "summary.json"
_BATCH_BYTES = 2**22
_DOCUMENT_OVERHEAD_BYTES = 64  # of a Python bytes object

type _DocumentBatch = tuple[list[bytes], int]  # documents as UTF-8, and the number of blank ones skipped


@dataclass(frozen=True, kw_only=True)
class CorpusSummary:
    """The content of summary.json. The field names are its keys."""

    documents: int
    blank_documents: int
    tokens: int
    dtype: str
    sha256: str | None  # of the sources, in any order; None for documents that came from memory
    text_version: int = LEGACY_TEXT_VERSION  # for a stored summary that lacks it


@dataclass(frozen=True)
class TokenizedCorpus:
    """A corpus as token ids on disk. Document i is `tokens[offsets[i] : offsets[i + 1]]`.

    Each access to `tokens` or `offsets` creates a new memory map, so that its pages are released with it.
    """

    directory: Path
    summary: CorpusSummary
    languages: Mapping[str, TokenizedCorpus] = field(default_factory=dict)  # sub-corpora, in corpus order

    @property
    def tokens(self) -> np.ndarray:
        return np.memmap(self.directory / _TOKENS_FILE, self.summary.dtype, "r")

    @property
    def offsets(self) -> np.ndarray:
        return np.memmap(self.directory / _OFFSETS_FILE, np.int64, "r")

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return a writable copy of `tokens[start:stop]`."""
        dtype = np.dtype(self.summary.dtype)
        return np.fromfile(
            self.directory / _TOKENS_FILE, dtype, count=stop - start, offset=start * dtype.itemsize
        )


@contextmanager
def tokenize_corpus(
    corpus: Corpus | Iterable[str], tokenizer: TextTokenizer, *, progress: bool
) -> Iterator[TokenizedCorpus]:
    """Yield the tokenized corpus, from the cache if possible.

    Documents in memory have no cache key, so their files are removed when the block exits.
    """
    cache_directory = get_cache_directory() / "corpora"
    cache_directory.mkdir(parents=True, exist_ok=True)
    if not isinstance(corpus, Corpus):
        with scratch_directory(cache_directory) as directory:
            with progress_bar("Tokenizing", None, show=progress):
                # Not prefetched: a caller's iterator, such as a database cursor, may be tied to its thread.
                batches = _batch_documents(validate_documents(corpus))
                summary = _write_tokens(
                    batches, tokenizer, directory, None, "The corpus", get_text_version(corpus)
                )
            yield TokenizedCorpus(directory, summary)
    elif corpus.languages:
        languages = {
            language: _load_or_tokenize(language_corpus, tokenizer, cache_directory, progress)
            for language, language_corpus in corpus.languages.items()
        }
        yield _concatenate_languages(languages, cache_directory, progress)
    else:
        yield _load_or_tokenize(corpus, tokenizer, cache_directory, progress)


def merge_summaries(summaries: Iterable[CorpusSummary]) -> CorpusSummary:
    """Return the summary of the concatenation of several corpora."""
    summaries = list(summaries)
    return replace(
        summaries[0],
        documents=sum(summary.documents for summary in summaries),
        blank_documents=sum(summary.blank_documents for summary in summaries),
        tokens=sum(summary.tokens for summary in summaries),
        sha256=summaries[0].sha256 and hash_json(sorted(str(summary.sha256) for summary in summaries)),
    )


def write_offsets(directory: Path, offsets: np.ndarray) -> None:
    # Not `tofile`, which raises no error when its last block does not fit on the disk.
    (directory / _OFFSETS_FILE).write_bytes(offsets.data)


def _load_or_tokenize(
    corpus: Corpus, tokenizer: TextTokenizer, cache_directory: Path, progress: bool
) -> TokenizedCorpus:
    with progress_bar("Hashing", corpus.size, show=progress) as on_progress:
        hashes = corpus.compute_hashes(on_progress)
    directory = cache_directory / hash_json([_CACHE_VERSION, hashes, tokenizer.fingerprint])[:24]
    logger.debug(f"The token cache of this corpus is {directory}.")
    if cached_corpus := _open_entry(directory):
        return cached_corpus
    with _lock_entry(directory, progress):
        if cached_corpus := _open_entry(directory):
            return cached_corpus
        with (
            _create_entry(directory) as temporary_directory,
            progress_bar("Tokenizing", corpus.size, show=progress) as on_progress,
        ):
            summary = _write_tokens(
                prefetch(_batch_documents(corpus.read_documents(on_progress))),
                tokenizer,
                temporary_directory,
                hash_json(sorted(hashes)),
                ", ".join(corpus.sources),
                corpus.text_version,
            )
            corpus.check_unchanged()
            _write_summary(temporary_directory, summary)
    return TokenizedCorpus(directory, summary)


def _concatenate_languages(
    languages: Mapping[str, TokenizedCorpus], cache_directory: Path, progress: bool
) -> TokenizedCorpus:
    parts = list(languages.values())
    directory = cache_directory / hash_json([_CACHE_VERSION, [part.directory.name for part in parts]])[:24]
    summary = merge_summaries(part.summary for part in parts)
    with _lock_entry(directory, progress):
        if not _open_entry(directory):
            with _create_entry(directory) as temporary_directory:
                with (temporary_directory / _TOKENS_FILE).open("wb") as file:
                    file.writelines(part.tokens.data for part in parts)
                lengths = np.concatenate([[0], *(np.diff(part.offsets) for part in parts)])
                write_offsets(temporary_directory, lengths.cumsum(dtype=np.int64))
                _write_summary(temporary_directory, summary)
    return TokenizedCorpus(directory, summary, languages)


@contextmanager
def _create_entry(directory: Path) -> Iterator[Path]:
    shutil.rmtree(directory, ignore_errors=True)  # if it exists, it is corrupt
    with handle_cache_errors(), atomic_directory(directory) as temporary_directory:
        yield temporary_directory


@contextmanager
def _lock_entry(directory: Path, progress: bool) -> Iterator[None]:
    lock = FileLock(directory.with_suffix(".lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        if progress:
            logger.info("Waiting for another process that is tokenizing this corpus.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _open_entry(directory: Path) -> TokenizedCorpus | None:
    """Return the cached corpus, or None if it is missing or corrupt."""
    try:
        summary = CorpusSummary(**orjson.loads((directory / _SUMMARY_FILE).read_bytes()))
        corpus = TokenizedCorpus(directory, summary)
        lengths = len(corpus.tokens), corpus.offsets[-1], len(corpus.offsets) - 1
    except (OSError, ValueError, TypeError) as error:
        logger.debug(f"No usable token cache: {error!r}")
        return None
    return corpus if lengths == (summary.tokens, summary.tokens, summary.documents) else None


def _write_summary(directory: Path, summary: CorpusSummary) -> None:
    (directory / _SUMMARY_FILE).write_bytes(orjson.dumps(asdict(summary)))


def _write_tokens(
    batches: Iterable[_DocumentBatch],
    tokenizer: TextTokenizer,
    directory: Path,
    sha256: str | None,
    label: str,
    text_version: int,
) -> CorpusSummary:
    encoder = PieceEncoder(tokenizer)
    document_count = blank_count = token_count = 0
    with (
        (directory / _TOKENS_FILE).open("wb") as token_file,
        (directory / _OFFSETS_FILE).open("wb") as offset_file,
    ):
        offset_file.write(np.zeros(1, np.int64).data)
        for documents, skipped_count in batches:
            document_count += len(documents)
            blank_count += skipped_count
            for tokens, document_ends in encoder.encode(documents):
                token_file.write(tokens.data)
                offset_file.write((token_count + document_ends).data)
                token_count += len(tokens)
    if not token_count:
        raise InputError(
            f"{label} has no text: {document_count + blank_count:,} documents were found, and none has a "
            "token."
        )
    return CorpusSummary(
        documents=document_count,
        blank_documents=blank_count,
        tokens=token_count,
        dtype=encoder.dtype.name,
        sha256=sha256,
        text_version=text_version,
    )


def _batch_documents(documents: Iterable[str]) -> Iterator[_DocumentBatch]:
    batch: list[bytes] = []
    byte_count = blank_count = 0
    for document in documents:
        if not document or document.isspace():
            blank_count += 1
            continue
        batch.append(document.encode())
        byte_count += len(batch[-1]) + _DOCUMENT_OVERHEAD_BYTES
        if byte_count >= _BATCH_BYTES:
            yield batch, blank_count
            batch = []
            byte_count = blank_count = 0
    yield batch, blank_count
