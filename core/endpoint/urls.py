"""A server's base URL, and the API key that may be sent to it."""

import ipaddress
import os
from urllib.parse import urlsplit

from ..errors import InputError

API_KEY_VARIABLE = "FACTLAB_API_KEY"
OPENAI_KEY_VARIABLE = "OPENAI_API_KEY"
_OPENAI_URL = "https://api.openai.com"
_DEFAULT_PORTS = {"http": 80, "https": 443}


def normalize_base_url(url: str) -> str:
    """Return `url` without a route or a final slash, and with `/v1` if it has no path.

    Raises:
        InputError: If it is invalid or may hold a credential. The message therefore does not quote it.
    """
    url = str(url).strip()
    if set(url) & set("@?#"):
        raise InputError(
            "--endpoint must have no user name, password, query or fragment, because results record it. "
            f"Put the API key in the environment variable {API_KEY_VARIABLE}."
        )
    if _get_origin(url) is None or not url.isprintable() or " " in url:
        raise InputError("--endpoint must be an HTTP or HTTPS URL, such as http://localhost:8000/v1.")
    parts = urlsplit(url)
    path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/completions")
    return parts._replace(path=path or "/v1").geturl()


def _get_origin(url: str) -> tuple[str, str, int] | None:
    try:
        parts = urlsplit(url)
        port = parts.port or _DEFAULT_PORTS.get(parts.scheme, 0)
    except ValueError:
        return None
    return (parts.scheme, parts.hostname, port) if parts.hostname and parts.scheme in _DEFAULT_PORTS else None


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def select_key_variable(base_url: str) -> str | None:
    """Return the environment variable whose key is sent to `base_url`, or None to send no key.

    `OPENAI_API_KEY` is often set for other programs, so it goes only to this machine, to OpenAI, and to the
    server that `OPENAI_BASE_URL` pairs it with.
    """
    names = [API_KEY_VARIABLE]
    openai_origin = _get_origin(os.environ.get("OPENAI_BASE_URL") or _OPENAI_URL)
    if is_loopback(base_url) or _get_origin(base_url) == openai_origin:
        names.append(OPENAI_KEY_VARIABLE)
    return next((name for name in names if os.environ.get(name, "").strip()), None)


def read_api_key(variable: str) -> str:
    key = os.environ[variable].strip()
    if not (key.isascii() and key.isprintable()):  # the HTTP library's error would quote the header
        raise InputError(f"{variable} has a control or non-ASCII character. Set it to the key alone.")
    return key
