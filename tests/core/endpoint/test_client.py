import threading

import pytest

from factlab.core.endpoint.client import EndpointClient
from factlab.core.endpoint.config import EndpointConfig
from factlab.core.endpoint.errors import EndpointError
from factlab.core.endpoint.responses import ModelList
from factlab.core.endpoint.served_model import ServedModel
from factlab.core.errors import iterate_causes

KEY = 'sk-se/cr"et'


def create_client(server, **options):
    return EndpointClient(EndpointConfig(endpoint=server.url, **options))


def test_client_retries_after_requested_delay(server, monkeypatch):
    delays, failures = [], [(503, "loading"), (429, "slow down", {"Retry-After": "7"})]
    monkeypatch.setattr("time.sleep", delays.append)
    server.intercept = lambda path, body: failures and failures.pop()
    assert create_client(server).request("models", ModelList) == {"data": [server.card]}
    assert len(server.requests) == 3
    assert delays[0] == pytest.approx(7, abs=1)


@pytest.mark.parametrize(
    ("response", "message", "request_count"),
    [
        ((429, {"error": {"message": f"no quota for {KEY}"}}), "no quota.*rate limit.*--concurrency", 3),
        ((429, "", {"Retry-After": "3600"}), "Retry-After 3600", 1),
        ((500, {"error": {"header": KEY}}), "HTTP 500", 3),
        ((401, f"Incorrect key {KEY[:8]}***"), "unauthorized.*key in FACTLAB_API_KEY", 1),
        ((400, "x " * 117 + KEY), "HTTP 400", 1),
        ((404, {"detail": "Not Found"}), r"\(Not Found\). Check --model", 1),
        ((307, "", {"Location": "/elsewhere"}), "redirect", 1),
        ((200, f"<html>{KEY}"), "did not answer as an OpenAI-compatible server", 1),
        ((200, {"data": [{"id": [KEY]}]}), "data.0.id", 1),
    ],
)
def test_client_error_names_cause_without_key(server, monkeypatch, response, message, request_count):
    monkeypatch.setenv("FACTLAB_API_KEY", KEY)
    server.intercept = lambda path, body: response
    with pytest.raises(EndpointError, match=message) as error:
        create_client(server, max_retries=2).request("models", ModelList)
    assert len(server.requests) == request_count
    assert "sk-se" not in repr(list(iterate_causes(error.value)))


def test_client_reports_timeout(server):
    finished = threading.Event()
    server.intercept = lambda path, body: not finished.wait()
    with pytest.raises(EndpointError, match=r"timed out after 0\.1 s, with --max-retries 1"):
        create_client(server, timeout=0.1, max_retries=1).request("models", ModelList)
    finished.set()


def test_client_reports_stopped_server(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(EndpointError, match=r"Cannot connect .*refused.*running"):
        create_client(server).request("models", ModelList)


def test_client_sends_only_selected_credentials(server, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "private")
    create_client(server).request("models", ModelList)
    monkeypatch.setenv("FACTLAB_API_KEY", f"{KEY}\n")
    create_client(server).request("models", ModelList)
    assert [headers["Authorization"] for _, headers, _ in server.requests] == [None, f"Bearer {KEY}"]
    assert "private" not in str(server.requests[0][1])


def test_map_requests_bounds_concurrency_and_keeps_order(server):
    barrier, threads = threading.Barrier(3, timeout=30), set()

    def square_number(number):
        barrier.wait()
        threads.add(threading.get_ident())
        return number**2

    squares = create_client(server, concurrency=3).map_requests(square_number, range(12))
    assert squares == [number**2 for number in range(12)]
    assert len(threads) == 3


def test_map_requests_abandons_open_requests_after_error(server):
    has_started, is_released, blocked_threads = threading.Event(), threading.Event(), []

    def block_or_fail(should_block):
        if should_block:
            blocked_threads.append(threading.current_thread())
            has_started.set()
            return is_released.wait(30)
        has_started.wait(30)
        raise EndpointError("rejected")

    with pytest.raises(EndpointError, match="rejected"):
        create_client(server, concurrency=2).map_requests(block_or_fail, [True, False, True])
    (thread,) = blocked_threads
    assert thread.is_alive()
    assert thread.daemon  # Python would otherwise join it on exit
    is_released.set()


@pytest.mark.parametrize("key", ["x", "local", "1"])
def test_redact_keeps_words_that_contain_short_key(server, monkeypatch, key):
    monkeypatch.setenv("FACTLAB_API_KEY", key)
    text = "Mixtral at http://localhost:8001/v1 or 127.0.0.1"
    assert create_client(server).redact(f"{text}: Bearer {key}.") == f"{text}: Bearer [API key]."


@pytest.mark.parametrize(
    ("name", "is_found"),
    [
        *((name, True) for name in ("org/Tiny-1B", "alias", "tiny-1b-Q4_K_M", "tiny-1b-Q4_K_M.gguf")),
        *((name, False) for name in ("Tiny", "Tiny-1B-Instruct", "tiny-1b-Q8_0.gguf")),
    ],
)
def test_served_model_matches_only_its_names(server, name, is_found):
    server.card |= {"id": "models/tiny-1b-Q4_K_M.gguf", "aliases": ["alias"]}
    if is_found:
        assert ServedModel(create_client(server), name).card == server.card
    else:
        with pytest.raises(EndpointError, match=f"has no model '{name}'.*tiny-1b-Q4_K_M.gguf"):
            ServedModel(create_client(server), name)
