import pytest

from factlab.core.endpoint.urls import normalize_base_url, read_api_key, select_key_variable
from factlab.core.errors import InputError


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/", "/v1/completions", "/v1/chat/completions"])
def test_normalize_base_url_gives_api_root(path):
    assert normalize_base_url(f"http://localhost:80{path}") == "http://localhost:80/v1"


@pytest.mark.parametrize(
    "url",
    [
        "http://user:secret@localhost/v1",
        "http://localhost/v1?key=secret",
        "http://localhost:secret",
        "localhost/secret",
        "ftp://localhost/secret",
        "http://[secret",
    ],
)
def test_normalize_base_url_refuses_without_quoting(url):
    with pytest.raises(InputError, match="--endpoint must") as error:
        normalize_base_url(url)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("url", "paired_url", "expected"),
    [
        ("http://127.0.0.1:1/v1", "", "OPENAI_API_KEY"),
        ("https://api.openai.com/v1", "", "OPENAI_API_KEY"),
        ("http://api.openai.com/v1", "", None),
        ("https://gpu.invalid/v1", "", None),
        ("https://localhost.invalid/v1", "", None),
        ("https://gpu.invalid/v1", "https://gpu.invalid:443", "OPENAI_API_KEY"),
        ("https://api.openai.com/v1", "https://gpu.invalid", None),
    ],
)
def test_select_key_variable_restricts_openai_key(monkeypatch, url, paired_url, expected):
    monkeypatch.setenv("OPENAI_BASE_URL", paired_url)
    monkeypatch.setenv("OPENAI_API_KEY", "first")
    monkeypatch.setenv("FACTLAB_API_KEY", "")
    assert select_key_variable(url) == expected
    monkeypatch.setenv("FACTLAB_API_KEY", "second")
    assert select_key_variable(url) == "FACTLAB_API_KEY"


def test_read_api_key_refuses_control_character(monkeypatch):
    monkeypatch.setenv("FACTLAB_API_KEY", "sec\nret")
    with pytest.raises(InputError, match="FACTLAB_API_KEY has a control"):
        read_api_key("FACTLAB_API_KEY")
