"""Access to the Hugging Face Hub that reports the root cause of a failed request.

transformers treats a file that it could not download as absent, and `datasets` replaces the exception.
"""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Any

lazy import datasets
lazy from huggingface_hub import (
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    is_offline_mode,
    try_to_load_from_cache,
)
lazy from huggingface_hub.utils import httpx
lazy from transformers.utils import resolve_revision

from ..errors import iterate_causes, summarize_error
from ..logs import get_logger

logger = get_logger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@(?!.*\.\.)\w[^\s\\:?*\[]*)?")
_NAMED_REVISION_PATH = re.compile(r"(?!/datasets/).*/resolve/(?!main/|[0-9a-f]{40}/)")
_OFFLINE_HINT = "HF_HUB_OFFLINE=1 uses only the files that are already cached."
_REMEDIES = {
    401: "Check the name. For a private repository or an expired token, run `hf auth login`.",
    403: "Check the name, and run `hf auth login` with a token that may read the repository.",
    404: "Check the name. For a private repository, run `hf auth login`.",
    429: f"Wait and run again; `hf auth login` raises the rate limit. {_OFFLINE_HINT}",
}


def is_hub_id(text: str) -> bool:
    """Return whether `text` has the form ID or ID@REVISION."""
    return _HUB_ID.fullmatch(text) is not None


def get_http_status(error: BaseException) -> int | None:
    """Return the status of the Hub's response that caused `error`, if one did."""
    http_error = _find_cause(error, errors.HfHubHTTPError)
    return None if http_error is None else http_error.response.status_code


def describe_hub_failure(error: BaseException) -> str | None:
    """Return the root cause and its remedy, or None if `error` was not caused by access to the Hub."""
    if (http_error := _find_cause(error, errors.HfHubHTTPError)) is not None:
        return _describe_http_error(http_error)
    if is_offline_mode() and _find_cause(error, errors.LocalEntryNotFoundError, ConnectionError):
        return "it is not in the cache, and HF_HUB_OFFLINE is set. Check the name, or unset HF_HUB_OFFLINE."
    if cause := _find_cause(error, httpx.TransportError) or _find_cause(error, ConnectionError):
        return (
            f"the connection to {constants.ENDPOINT} failed ({summarize_error(cause)}). "
            f"Check the network and run again. {_OFFLINE_HINT}"
        )
    return None


def _find_cause(error: BaseException, *error_types: type[BaseException]) -> Any:
    return next((cause for cause in iterate_causes(error) if isinstance(cause, error_types)), None)


def _describe_http_error(error: Any) -> str:
    status = error.response.status_code
    remedy = _REMEDIES.get(status, f"Run again later. {_OFFLINE_HINT}")
    if isinstance(error, errors.GatedRepoError):
        remedy = "The repository is gated: accept its terms on its Hub page, then run `hf auth login`."
    elif isinstance(error, errors.RevisionNotFoundError):
        remedy = "The repository has no such revision. Check the branch, tag or commit after the @."
    elif status == HTTPStatus.NOT_FOUND and _NAMED_REVISION_PATH.match(error.response.url.path):
        remedy = "Check the name, and the branch or tag after the @."  # a mirror sends no error code
    phrase = f" {HTTPStatus(status).phrase}" if status in HTTPStatus else ""
    url = str(error.response.url).partition("?")[0]  # a signed URL's query is a credential
    if status != HTTPStatus.NOT_FOUND or isinstance(error, errors.RepositoryNotFoundError):
        url = url.partition("/resolve/")[0]  # the file may be an optional one, which would mislead
    return f"the Hub answered HTTP {status}{phrase} for {url}. {remedy}"


@contextmanager
def summarize_hub_retries() -> Iterator[None]:
    """Replace huggingface_hub's two warnings for each retry with one notice and the debug log."""
    is_first_retry = True

    def redirect_record(record: logging.LogRecord) -> bool:
        nonlocal is_first_retry
        message = record.getMessage()
        if not any(phrase in message for phrase in ("thrown while requesting", "[Retry ")):
            return True
        logger.debug(message)
        if is_first_retry and "[Retry " in message:
            logger.info(f"A request to the Hub failed. {message}")
            is_first_retry = False
        return False

    hub_logger = logging.getLogger("huggingface_hub.utils._http")
    hub_logger.addFilter(redirect_record)
    try:
        yield
    finally:
        hub_logger.removeFilter(redirect_record)


class ModelRepository:
    """The files of a model, in a local directory or at one commit of a Hub repository.

    Attributes:
        location: A directory, a Hub id, or ID@REVISION.
        name_or_path: The directory or the Hub id, as `from_pretrained` takes it.
    """

    def __init__(self, location: str) -> None:
        self.location = location
        self.is_local = Path(location).is_absolute() or Path(location).is_dir()
        self._is_cache_only = False
        self.name_or_path, _, revision = (location, "", "") if self.is_local else location.partition("@")
        self.requested_revision = revision or None

    @cached_property
    def _revision(self) -> str | None:
        revision = None if self.is_local else resolve_revision(self.name_or_path, self.requested_revision)
        logger.debug(f"Reading {self.location} at revision {revision}.")
        return revision

    @property
    def download_options(self) -> dict[str, Any]:
        """Keyword arguments for `from_pretrained`."""
        return {"revision": self._revision, "local_files_only": self._is_cache_only}

    def fetch_file(self, *names: str) -> Path | None:
        """Return the first of `names` that exists. A failed request raises; it never counts as absence."""
        for name in names:
            if isinstance(cached_path := self._look_up_locally(name), str):
                return Path(cached_path)
            if cached_path is not None or self.is_local or self._is_cache_only or is_offline_mode():
                continue
            try:
                return self.download_file(name)
            except OSError as error:
                if get_http_status(error) != HTTPStatus.NOT_FOUND:
                    raise
                logger.debug(f"{self.location} has no {name}.")
        return None

    def download_file(self, name: str) -> Path:
        """Return a file of a Hub repository, from the cache if it is there."""
        return Path(hf_hub_download(self.name_or_path, name, **self.download_options))

    def fetch_optional_file(self, name: str, main_files: Sequence[str]) -> Path | None:
        """Call `fetch_file`, but use only the cache if the request fails and one of `main_files` is cached.

        Optional files are fetched before the main one, so the cache is then complete.
        """
        try:
            return self.fetch_file(name)
        except (OSError, httpx.TransportError) as error:
            if not self.has_local_file(*main_files):
                raise
            logger.debug(f"The request for {name} failed.", exc_info=error)
            logger.warning(f"The Hub request for {self.location} failed, so its cached files are used.")
            self._is_cache_only = True
            return None

    def has_local_file(self, *names: str) -> bool:
        """Return whether one of `names` is in the directory or the cache."""
        return any(isinstance(self._look_up_locally(name), str) for name in names)

    def _look_up_locally(self, name: str) -> object:
        """Return a path, None if unknown, or the cache's marker for a file that does not exist."""
        if self.is_local:
            path = Path(self.location, name)
            return str(path) if path.is_file() else None
        revision = getattr(self._revision, "resolved", self.requested_revision)
        return try_to_load_from_cache(self.name_or_path, name, revision=revision)


def load_hub_dataset(name: str, config: str | None, split: str, **options: Any) -> Any:
    """Call `datasets.load_dataset`, and restore the cause that it removes from a refused request."""
    logger.debug(f"Loading dataset {name}, config {config}, split {split}, with options {options}.")
    with summarize_hub_retries():
        try:
            return datasets.load_dataset(name, config, split=split, **options)
        except datasets.exceptions.DatasetNotFoundError:
            # The same two requests that `datasets` makes. A gated repository refuses only the second.
            for filename in ("README.md", f"{Path(name).name}.py"):
                url = hf_hub_url(name, filename, repo_type="dataset", revision=options.get("revision"))
                with suppress(errors.RemoteEntryNotFoundError):
                    get_hf_file_metadata(url)
            raise
