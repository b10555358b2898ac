import pytest

from support.builders import build_tiny_decoder
from support.completion_server import serve_completions


@pytest.fixture(scope="session")
def llama():
    return build_tiny_decoder("llama")


@pytest.fixture
def server(llama, monkeypatch):
    for name in ("FACTLAB_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.001)
    with serve_completions(*llama) as server:
        yield server
