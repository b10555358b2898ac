"""A corpus: the files, directories and Hub datasets that a user names."""

import copy
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from ..errors import InputError
from ..io.hashing import hash_json
from ..io.strings import is_encodable
from ..logs import get_logger
from ..terminal import ProgressCallback
from . import formats
from .formats import DocumentUnit
from .hub_dataset import HUB_PREFIX, HubDataset
from .versions import TEXT_VERSION, VersionedTexts, build_version_record, get_text_version, normalize_texts

logger = get_logger(__name__)

_LANGUAGE_SOURCE = re.compile(r"([A-Za-z][\w-]{0,30})=(.+)")


def split_language(source: str | Path) -> tuple[str, str]:
    """Split `de=texts/` into its language and path. An existing path, or one without a prefix, has ""."""
    match = None if Path(source).exists() else _LANGUAGE_SOURCE.fullmatch(str(source))
    return (match[1].lower(), match[2]) if match else ("", str(source))


class Corpus:
    """A re-iterable sequence of NFC-normalized documents from files, directories and Hub datasets.

    Args:
        sources: Paths, or Hub datasets as `hf:NAME`. Either all or none have a language, as in `de=texts/`.
            The sources of one language are read consecutively.
        text_column: The column that holds the text, in JSON Lines, Parquet and Hub datasets.
        document: The unit of text that makes one document.
    """

    def __init__(
        self, *sources: str | Path, text_column: str = "text", document: DocumentUnit = "auto"
    ) -> None:
        if document not in get_args(DocumentUnit):
            raise InputError(
                f"document must be one of {', '.join(get_args(DocumentUnit))}, not {document!r}."
            )
        self.sources = [str(source) for source in sources]
        self.text_column = text_column
        self.document = document
        self.text_version = TEXT_VERSION
        self.languages: dict[str, Corpus] = {
            language: Corpus(*paths, text_column=text_column, document=document)
            for language, paths in _group_by_language(sources).items()
        }
        self._parts = self._get_language_parts() if self.languages else _find_parts(sources, text_column)

    def _get_language_parts(self) -> list[_CorpusPart]:
        return [part for corpus in self.languages.values() for part in corpus._parts]

    @property
    def commits(self) -> dict[str, str]:
        """The commit of each Hub dataset, by its source."""
        return {
            part.location: part.commit for part in self._parts if isinstance(part, HubDataset) and part.commit
        }

    @property
    def size(self) -> int:
        """The total size in bytes, which is the unit of `on_progress`."""
        return sum(part.size for part in self._parts)

    def with_read_options(self, text_version: int, commits: Mapping[str, str]) -> Corpus:
        """Return a copy that is read with this `text_version`, and its Hub datasets at these `commits`."""
        corpus = copy.copy(self)
        corpus.text_version = text_version
        corpus.languages = {
            language: language_corpus.with_read_options(text_version, commits)
            for language, language_corpus in self.languages.items()
        }
        corpus._parts = corpus._get_language_parts() or [
            part.with_commit(commits[part.location])
            if isinstance(part, HubDataset) and part.location in commits
            else part
            for part in self._parts
        ]
        return corpus

    def read_documents(self, on_progress: ProgressCallback = lambda _: None) -> Iterator[str]:
        """Yield every document, including the blank ones that iteration skips."""
        for part in self._parts:
            logger.debug(f"Reading {part.location} with text version {self.text_version}.")
            texts = part.read_documents(self.text_column, self.document, on_progress, self.text_version)
            yield from normalize_texts(texts, self.text_version)

    def __iter__(self) -> Iterator[str]:
        return (document for document in self.read_documents() if document.strip())

    def compute_hashes(self, on_progress: ProgressCallback = lambda _: None) -> list[str]:
        """Return a hash of each part's content and read options. File names and times do not affect it."""
        if self.languages:
            return [
                hash_json([language, corpus.compute_hashes(on_progress)])
                for language, corpus in self.languages.items()
            ]
        options = [self.text_column.lower(), self.document, *build_version_record(self.text_version).values()]
        return [hash_json([part.compute_hash(on_progress), *options]) for part in self._parts]

    def check_unchanged(self) -> None:
        """Raise `InputError` if a file was modified after this corpus was constructed."""
        for part in self._parts:
            if isinstance(part, _CorpusFile) and part.is_modified():
                raise InputError(
                    f"{part.path} changed while it was being read. Run again once it is finished."
                )


def to_corpus(source: Corpus | str | Path | Iterable[str], **read_options: Any) -> Corpus | Iterable[str]:
    """Return a `Corpus` for a string or path. Any other iterable holds documents, and is returned as is."""
    if isinstance(source, str | Path):
        return Corpus(source, **read_options)
    if isinstance(source, Mapping) or hasattr(source, "columns"):
        raise InputError(f"A {type(source).__name__} yields its keys when iterated. Pass its text column.")
    if isinstance(source, list | tuple) and source and all(map(_is_existing_path, source)):
        raise InputError("These are file names, which would be read as the text. Pass Corpus(*paths).")
    return source


def _is_existing_path(item: object) -> bool:
    # Unlike `Path.exists`, this returns False for a text that cannot be a path.
    return isinstance(item, str) and os.path.exists(item) and len(item) > 2  # noqa: PTH110


def with_text_version(corpus: Corpus | Iterable[str], text_version: int) -> Corpus | Iterable[str]:
    if text_version == get_text_version(corpus):
        return corpus
    if isinstance(corpus, Corpus):
        return corpus.with_read_options(text_version, {})
    return VersionedTexts(corpus, text_version)


def validate_documents(documents: Iterable[Any]) -> Iterator[str]:
    """Yield documents from memory, checked and normalized as a `Corpus` does for those from files."""
    return normalize_texts(_check_documents(documents), get_text_version(documents))


def _check_documents(documents: Iterable[Any]) -> Iterator[str]:
    for number, document in enumerate(documents, start=1):
        if not isinstance(document, str):
            type_name = type(document).__name__
            raise InputError(f"Document {number} is {type_name}, not text. For files, pass Corpus(*paths).")
        if not is_encodable(document):
            raise InputError(f"Document {number} is not text: it has a lone Unicode surrogate.")
        yield document


class _CorpusFile:
    def __init__(self, path: Path) -> None:
        status = path.stat()
        self.path = path
        self.location = str(path.resolve())
        self.size = status.st_size
        self._mtime_ns = status.st_mtime_ns
        self.format = formats.detect_format(path)

    def is_modified(self) -> bool:
        status = self.path.stat()
        return (status.st_size, status.st_mtime_ns) != (self.size, self._mtime_ns)

    def read_documents(
        self, column: str, unit: DocumentUnit, on_progress: ProgressCallback, text_version: int
    ) -> Iterator[str]:
        return formats.read_documents(self.path, self.format, column, unit, on_progress, text_version)

    def compute_hash(self, on_progress: ProgressCallback) -> str:
        with self.path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        on_progress(self.size)
        return f"{self.format}:{sha256}"


type _CorpusPart = _CorpusFile | HubDataset


def _group_by_language(sources: Iterable[str | Path]) -> dict[str, list[str]]:
    """Return the paths of each language, or an empty dict if no source has a language."""
    paths: dict[str, list[str]] = {}
    for language, path in map(split_language, sources):
        paths.setdefault(language, []).append(path)
    unlabeled_paths = paths.pop("", [])
    if paths and unlabeled_paths:
        path = unlabeled_paths[0]
        raise InputError(f"{path} has no language prefix, but other sources do. Add one, as in en={path}.")
    return paths


def _find_parts(sources: Iterable[str | Path], text_column: str) -> list[_CorpusPart]:
    """Return the files and datasets of `sources`. One that is named twice is read once."""
    parts = {part.location: part for source in sources for part in _expand_source(source)}.values()
    text_paths = [
        part.path
        for part in parts
        if isinstance(part, _CorpusFile) and part.format in ("text", "wikiextractor")
    ]
    if text_column.lower() != "text" and len(text_paths) == len(parts) > 0:
        raise InputError(f"{text_paths[0]} is plain text, so it has no column {text_column!r}.")
    return list(parts)


def _expand_source(source: str | Path) -> list[_CorpusPart]:
    if isinstance(source, str) and source.startswith(HUB_PREFIX):
        return [HubDataset(source)]
    path = Path(source).expanduser()
    if path.is_file():
        return [_CorpusFile(path)]
    if path.exists() and not path.is_dir():
        raise InputError(
            f"{source} is a pipe or a device, and a corpus is read more than once. Save it to a file."
        )
    if not path.is_dir():
        raise InputError(
            f"There is no file or directory {source}. "
            f"Write a Hub dataset as {HUB_PREFIX}NAME[:CONFIG[:SPLIT]]."
        )
    all_files = _list_files(path)
    files = [
        file for file in all_files if formats.is_corpus_file(file) and not formats.is_compressed_copy(file)
    ]
    if not files:
        raise InputError(
            f"{source} has no .txt, .md, .jsonl, .parquet or WikiExtractor files. Pass other files by name."
        )
    if skipped_files := sorted({*all_files} - {*files}):
        logger.debug(f"Skipped files: {', '.join(map(str, skipped_files))}")
        logger.warning(
            f"Left out {len(skipped_files):,} of the files in {source}, such as {skipped_files[0].name}; "
            "pass a file by name to read it."
        )
    return [_CorpusFile(file) for file in files]


def _list_files(directory: Path) -> list[Path]:
    """Return the sorted files under `directory`, without hidden ones. Symlinks are followed once."""

    def raise_read_error(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")

    files: list[Path] = []
    visited = {directory.resolve()}
    for parent, directory_names, file_names in os.walk(directory, onerror=raise_read_error, followlinks=True):
        directory_names[:] = [
            name
            for name in sorted(directory_names)
            if not name.startswith(".") and Path(parent, name).resolve() not in visited
        ]
        visited.update(Path(parent, name).resolve() for name in directory_names)
        files += [Path(parent, name) for name in file_names if not name.startswith(".")]
    return sorted(files)
