"""Downloads of official files into a cache. A file gets its final name only after it is validated."""

import gzip
import hashlib
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import platformdirs
from filelock import FileLock
lazy import requests
lazy from requests.adapters import HTTPAdapter
lazy from urllib3.exceptions import ProtocolError
lazy from urllib3.util import Retry

from ..errors import DownloadError, InputError, iterate_causes, summarize_error
from ..logs import get_logger
from ..terminal import progress_bar
from .atomic import WriteError, atomic_directory, atomic_write
from .hub import describe_hub_failure, load_hub_dataset
from .text import read_json_lines

logger = get_logger(__name__)

MAX_BYTES = 4 * 2**30  # for a download, and for an archive's contents
_TIMEOUT_SECONDS = (15, 60)  # to connect, and between two reads
MAX_RETRIES = 5  # for each file
BACKOFF_FACTOR = 0.5  # without Retry-After, the waits are 0, 1, 2, 4 and 8 seconds
_MAX_CONNECT_RETRIES = 2  # so that a machine with no network fails quickly
_MAX_RETRY_AFTER_SECONDS = 300
_RETRY_STATUSES = (408, 429, 500, 502, 503, 504)
_CHUNK_BYTES = 2**20
_ARCHIVE_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    gzip.BadGzipFile,
    zlib.error,
    EOFError,
    NotImplementedError,
)

_ArchiveMember = tuple[PurePosixPath, int, Any]  # a name, a size and an open file


def get_cache_directory() -> Path:
    return Path(os.environ.get("FACTLAB_CACHE") or platformdirs.user_cache_dir("factlab")).expanduser()


@contextmanager
def handle_cache_errors() -> Iterator[None]:
    try:
        yield
    except WriteError as error:
        raise WriteError(f"{error} Set FACTLAB_CACHE to use another cache directory.") from error


def fetch_file(
    url: str, path: Path, is_valid: Callable[[Path], bool], mirror_name: str | None = None
) -> Path:
    """Return `path`, after downloading it if it does not exist. An existing file is validated too.

    Args:
        mirror_name: The file's path under `FACTLAB_MIRROR`. Default: the name of `path`.

    Raises:
        DownloadError: If the download fails, or `is_valid` rejects the file.
    """
    if path.exists():
        if not _run_validator(is_valid, path):
            raise DownloadError(f"{path} is damaged or is not {url}. Delete it and run again.")
        logger.debug(f"Using the cached {path}.")
        return path
    if mirror := os.environ.get("FACTLAB_MIRROR"):
        url = f"{mirror.rstrip('/')}/{mirror_name or path.name}"
    remedy = f"Fetch {url} yourself and save it as {path}"
    with handle_cache_errors(), atomic_write(path) as temporary_path:
        try:
            _download(url, temporary_path)
        except requests.RequestException as error:
            cause = _describe_request_error(error)
            raise DownloadError(f"Could not download {path.name} ({cause}). {remedy}") from error
        if not _run_validator(is_valid, temporary_path):
            raise DownloadError(f"The download of {path.name} is damaged or is another file. {remedy}")
    return path


def create_sha256_validator(expected: str) -> Callable[[Path], bool]:
    def is_valid(path: Path) -> bool:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == expected

    return is_valid


def fetch_json_lines(url: str, directory: Path, row_counts: Mapping[str, int]) -> Path:
    """Download files under `url` into `directory`. `row_counts` has each relative path's expected count."""
    for name, row_count in row_counts.items():
        fetch_file(
            f"{url}/{name}", directory / name, partial(_has_row_count, row_count), f"{directory.name}/{name}"
        )
    return directory


def _has_row_count(row_count: int, path: Path) -> bool:
    return sum(1 for _ in read_json_lines(path)) == row_count


def fetch_archive(
    url: str, archive_path: Path, subdirectory: str, members: Iterable[str], sha256: str | None = None
) -> Path:
    """Download a .zip or .tar.gz archive, extract `subdirectory` next to it, and return that directory.

    Args:
        subdirectory: With ".", the whole archive is extracted into a directory named `all`.
        members: The files that `subdirectory` must contain.
    """
    output_directory = archive_path.parent / ("all" if subdirectory == "." else subdirectory)
    if output_directory.is_dir():
        return output_directory
    required_names = {str(PurePosixPath(subdirectory, member)) for member in members}
    is_zip = archive_path.suffix == ".zip"

    def is_valid(path: Path) -> bool:
        if sha256 and not create_sha256_validator(sha256)(path):
            return False
        return _is_valid_archive(_iterate_members(path, is_zip), required_names)

    archive_path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(archive_path.with_suffix(".lock")):
        if not output_directory.is_dir():  # the lock's previous holder may have extracted it
            fetch_file(url, archive_path, is_valid)
            with handle_cache_errors(), atomic_directory(output_directory) as temporary_directory:
                _extract_members(_iterate_members(archive_path, is_zip), subdirectory, temporary_directory)
    return output_directory


def _extract_members(members: Iterable[_ArchiveMember], subdirectory: str, output_directory: Path) -> None:
    for name, _, content in members:
        if name.is_relative_to(subdirectory):
            path = output_directory / name.relative_to(subdirectory)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                shutil.copyfileobj(content, file)


def load_hub_rows(dataset: str, config: str | None, split: str) -> list[dict[str, Any]]:
    """Return the rows of a Hub dataset's split, which `datasets` caches."""
    try:
        return load_hub_dataset(dataset, config, split).to_list()
    except Exception as error:  # `datasets` raises many types
        cause = describe_hub_failure(error) or f"{summarize_error(error)}."
        raise DownloadError(
            f"Could not download {dataset}: {cause} To use a local copy, pass its directory to --data."
        ) from error


def _iterate_members(archive_path: Path, is_zip: bool) -> Iterator[_ArchiveMember]:
    """Yield the regular files of an archive. Links are skipped."""
    if is_zip:
        with zipfile.ZipFile(archive_path) as zip_file:
            for entry in zip_file.infolist():
                if not entry.is_dir():
                    yield PurePosixPath(entry.filename), entry.file_size, zip_file.open(entry)
        return
    with gzip.open(archive_path) as stream, tarfile.open(fileobj=stream, mode="r|") as tar_file:
        for member in tar_file:
            if member.isfile():
                yield PurePosixPath(member.name), member.size, tar_file.extractfile(member)
        stream.read(_CHUNK_BYTES)  # tar stops before the end, where gzip verifies its checksum


def _download(url: str, path: Path) -> None:
    logger.info(f"Downloading {url}")
    retry = Retry(
        total=MAX_RETRIES,
        connect=_MAX_CONNECT_RETRIES,
        other=0,  # such as a bad certificate, which no retry fixes
        status_forcelist=_RETRY_STATUSES,
        backoff_factor=BACKOFF_FACTOR,
        retry_after_max=_MAX_RETRY_AFTER_SECONDS,
        raise_on_status=False,
    )
    while True:
        with requests.Session() as session:
            for scheme in ("http://", "https://"):
                session.mount(scheme, HTTPAdapter(max_retries=retry))
            with session.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as response:
                retry = response.raw.retries
                logger.debug(f"HTTP {response.status_code} for {url}; failed attempts: {retry.history}")
                response.raise_for_status()
                try:
                    _save_body(response, url, path)
                    return
                except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError) as error:
                    # urllib3 retries only until the headers arrive, so its policy is applied here too.
                    if not retry.total:
                        raise
                    retry = retry.increment("GET", url, error=ProtocolError(str(error)))
        retry.sleep()


def _save_body(response: Any, url: str, path: Path) -> None:
    size = int(response.headers.get("Content-Length", 0)) or None
    with path.open("wb") as file, progress_bar(PurePosixPath(url).name, size) as on_progress:
        for chunk in response.iter_content(2**16):
            on_progress(file.write(chunk))
            if file.tell() > MAX_BYTES:
                raise DownloadError(
                    f"{url} is larger than {MAX_BYTES:,} bytes, so it is not the expected file."
                )


def _describe_request_error(error: Any) -> str:
    if error.response is None:
        *_, root_cause = iterate_causes(error)
        return f"{type(error).__name__}: {summarize_error(root_cause)}"
    status = error.response.status_code
    hint = ", also on retries; try again later" if status in _RETRY_STATUSES else ""
    return f"HTTP {status} {error.response.reason}{hint}"


def _run_validator(is_valid: Callable[[Path], bool], path: Path) -> bool:
    try:
        return is_valid(path)
    except (InputError, *_ARCHIVE_ERRORS) as error:
        logger.debug(f"Validation of {path} failed.", exc_info=error)
        return False


def _is_valid_archive(members: Iterable[_ArchiveMember], required_names: set[str]) -> bool:
    names, total_bytes = set(), 0
    for name, size, content in members:
        names.add(str(name))
        total_bytes += size
        if name.is_absolute() or ".." in name.parts or total_bytes > MAX_BYTES:
            return False
        while content.read(_CHUNK_BYTES):  # reading to the end verifies the checksum
            pass
    return required_names <= names
