"""Runs llama.cpp's `llama-server` on loopback."""

import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

_STARTUP_TIMEOUT = 120


@contextmanager
def run_llama_server(model_path: Path, *arguments: str) -> Iterator[str]:
    """Yield the base URL of a server of the GGUF file `model_path`. Its log is written beside the file."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = ["llama-server", "--model", str(model_path), "--host", "127.0.0.1", "--port", str(port)]
    log_path = model_path.with_suffix(".log")
    with (
        log_path.open("wb") as log,
        subprocess.Popen([*command, *arguments], stdout=log, stderr=subprocess.STDOUT) as process,
    ):
        try:
            deadline = time.monotonic() + _STARTUP_TIMEOUT
            while not _is_ready(f"http://127.0.0.1:{port}/health"):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"llama-server did not start:\n{log_path.read_text(errors='replace')}")
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def _is_ready(url: str) -> bool:
    with suppress(httpx2.TransportError):
        return httpx2.get(url, trust_env=False).is_success
    return False
