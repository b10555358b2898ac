"""Requests to a server: authentication, bounded concurrency, retries, and errors that name their cause."""

import json
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import CancelledError, as_completed
from typing import Any, cast
from urllib.parse import quote

import httpx2
import openai

from ..errors import iterate_causes, summarize_error, truncate_words
from ..logs import get_logger
from ..schema import validate_schema
from ..system import start_daemon
from .config import EndpointConfig
from .errors import EndpointError
from .urls import API_KEY_VARIABLE, OPENAI_KEY_VARIABLE, is_loopback, read_api_key, select_key_variable

logger = get_logger(__name__)

_CONNECT_TIMEOUT = 10.0
# A key such as "x" or "local" also occurs inside URLs and model names, so it is redacted only as a word.
_MAX_PLACEHOLDER_KEY_LENGTH = 6
# The library adds other headers from OPENAI_* variables, which are not meant for this server.
_SENT_HEADERS = frozenset(
    ["host", "accept", "accept-encoding", "connection", "content-type", "content-length", "user-agent"]
)
_RESUME_REMEDY = "A saved run keeps its finished shards, and the same command resumes it."

_worker_state = threading.local()  # `cancelled`: the event of the `map_requests` call that owns the thread


class EndpointClient:
    """A thread-safe client. The `openai` package retries with backoff, and respects `Retry-After`."""

    def __init__(self, config: EndpointConfig) -> None:
        assert config.endpoint
        self.base_url = config.endpoint
        self.root_url = self.base_url.removesuffix("/v1")  # of routes outside OpenAI's API
        self._config = config
        self._key_variable = select_key_variable(self.base_url)
        self._key = read_api_key(self._key_variable) if self._key_variable else ""
        self._has_logged_retry = False
        # An idle connection occupies one of llama.cpp's few threads, but saves a TLS handshake.
        idle_count = config.concurrency if self.base_url.startswith("https") else 0
        self._client = openai.OpenAI(
            base_url=self.base_url,
            api_key="unused",  # `_prepare_request` adds the key, so that the library cannot log it
            max_retries=config.max_retries,
            timeout=httpx2.Timeout(config.timeout, connect=min(config.timeout, _CONNECT_TIMEOUT)),
            http_client=httpx2.Client(
                follow_redirects=False,  # a redirect would take the key and the data to another server
                trust_env=not is_loopback(self.base_url),  # as would a proxy
                limits=httpx2.Limits(
                    max_connections=config.concurrency, max_keepalive_connections=idle_count
                ),
                event_hooks={"request": [self._prepare_request]},
            ),
        )

    def request[Response](
        self, route: str, schema: type[Response], body: Mapping[str, Any] | None = None
    ) -> Response:
        """POST `body` to `route`, or GET it without one. `route` is a URL, or relative to the base URL.

        Raises:
            EndpointError: If the retries are exhausted, or the response does not match `schema`.
        """
        url = route if "://" in route else f"{self.base_url}/{route}"
        try:
            if body is None:
                response = self._client.get(url, cast_to=httpx2.Response)
            else:
                response = self._client.post(url, cast_to=httpx2.Response, body=body)
            content = json.loads(response.content)  # unlike orjson, it reads NaN and -Infinity
            validate_schema(content, schema)
            return cast(Response, content)
        except openai.APIStatusError as error:
            failure = EndpointError(self._describe_status(url, error.response), error.status_code)
        except openai.APIConnectionError as error:
            failure = EndpointError(self._describe_connection_error(error))
        except (ValueError, httpx2.InvalidURL) as error:
            failure = EndpointError(
                f"{url} did not answer as an OpenAI-compatible server does ({self._quote(str(error))}). "
                "Check --endpoint."
            )
        # Outside the handlers, so that no traceback has the library's error, which may quote the key.
        raise failure

    def map_requests[Item, Return](
        self, function: Callable[[Item], Return], items: Iterable[Item], *, max_concurrency: int | None = None
    ) -> list[Return]:
        """Return `function` of each item, with `concurrency` calls at a time.

        An error or Ctrl-C cancels the remaining calls, and abandons the open requests.
        """
        pending = deque(enumerate(items))
        results: dict[int, Return] = {}
        cancelled = threading.Event()

        def run_worker() -> None:
            _worker_state.cancelled = cancelled
            while not cancelled.is_set():
                try:
                    index, item = pending.popleft()
                except IndexError:
                    return
                results[index] = function(item)

        worker_count = min(self._config.concurrency, max_concurrency or len(pending), len(pending))
        try:
            for future in as_completed([start_daemon(run_worker) for _ in range(worker_count)]):
                future.result()
        finally:
            cancelled.set()
        return [results[index] for index in range(len(results))]

    def redact(self, text: str) -> str:
        """Return a server's `text` without the API key."""
        if not self._key:
            return text
        escaped_key = json.dumps(self._key)[1:-1]
        spellings = [self._key, escaped_key, escaped_key.replace("/", r"\/"), quote(self._key, safe="")]
        pattern = "|".join(map(re.escape, spellings))
        if len(self._key) <= _MAX_PLACEHOLDER_KEY_LENGTH:
            pattern = rf"(?<![\w.])(?:{pattern})(?!\w)"
        return re.sub(pattern, "[API key]", text)

    def _quote(self, text: str) -> str:
        return truncate_words(" ".join(self.redact(text).split())).rstrip(".")

    def _prepare_request(self, request: httpx2.Request) -> None:
        if (cancelled := getattr(_worker_state, "cancelled", None)) and cancelled.is_set():
            raise CancelledError
        if request.headers.get("x-stainless-retry-count", "0") != "0" and not self._has_logged_retry:
            self._has_logged_retry = True
            logger.info(
                f"A request to {self.base_url} failed. Retrying up to {self._config.max_retries} times."
            )
        for name in request.headers.keys() - _SENT_HEADERS:
            del request.headers[name]
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def _describe_connection_error(self, error: Exception) -> str:
        causes, config = list(iterate_causes(error)), self._config
        attempts = f"with --max-retries {config.max_retries}"
        if isinstance(error, openai.APITimeoutError) and not isinstance(causes[1], httpx2.ConnectTimeout):
            return (
                f"The server at {self.base_url} timed out after {config.timeout:g} s, {attempts}. "
                f"Increase --timeout, or decrease --concurrency. {_RESUME_REMEDY}"
            )
        return (
            f"Cannot connect to the server at {self.base_url} ({self._quote(summarize_error(causes[-1]))}), "
            f"{attempts}. Check that it is running. {_RESUME_REMEDY}"
        )

    def _describe_status(self, url: str, response: httpx2.Response) -> str:
        status_code = response.status_code
        summary = f"{url} answered HTTP {status_code}"
        if status_code in (401, 403):  # its text is omitted, since servers quote a part of the key
            if self._key_variable:
                remedy = f"It rejected the API key in {self._key_variable}."
            else:
                remedy = (
                    f"Set {API_KEY_VARIABLE} to its API key. {OPENAI_KEY_VARIABLE} is sent only to this "
                    "machine, and to OpenAI or OPENAI_BASE_URL."
                )
            return f"{summary} (unauthorized). {remedy}"
        if response.is_redirect:
            return f"{summary}, a redirect, which is not followed. Pass the final URL to --endpoint."
        summary += f" ({self._quote(_read_error_text(response)) or 'no message'})"
        if status_code == 429:
            delay = self._quote(response.headers.get("retry-after", ""))
            return (
                f"{summary}: the rate limit is exceeded{delay and f', with Retry-After {delay}'}. "
                f"Decrease --concurrency, or increase --max-retries. {_RESUME_REMEDY}"
            )
        if status_code >= 500:
            return f"{summary}, with --max-retries {self._config.max_retries}. {_RESUME_REMEDY}"
        if status_code == 404:
            return f"{summary}. Check --model, and --endpoint, which usually ends in /v1."
        return f"{summary}."


def _read_error_text(response: httpx2.Response) -> str:
    try:
        content = response.json()
    except ValueError:
        return response.text
    for key in ("error", "message", "detail"):  # servers nest these in different ways
        if isinstance(content, dict):
            content = content.get(key, content)
    return content if isinstance(content, str) else response.text
