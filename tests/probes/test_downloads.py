"""The official files, from a local server that has the same layout."""

import hashlib
import io
import json
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from factlab.core.errors import DownloadError
from factlab.core.io import downloads
from factlab.core.io.hashing import hash_json
from factlab.core.io.text import read_words
from factlab.probes.choice import mlama
from factlab.probes.choice.files import OFFICIAL_ROW_COUNTS
from factlab.probes.lama import official
from factlab.probes.lama.data import SAMPLE_DIRECTORY
from factlab.probes.lama.variants import misprimed, negated


def build_archive(extra=None, without=None):
    members = {
        f"data/{path.relative_to(SAMPLE_DIRECTORY).as_posix()}": path.read_bytes()
        for path in SAMPLE_DIRECTORY.rglob("*.jsonl")
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for name, content in (members | (extra or {})).items():
            if name != without:
                zipped.writestr(name, content)
    return buffer.getvalue()


class MirrorHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path[1:])
        content = self.server.files.get(self.path[1:])
        failure = self.server.failures.pop(0) if self.server.failures else None
        if failure == "no response":
            return
        if isinstance(failure, int):
            self.send_response(failure)
            self.send_header("Retry-After", "7")
            self.end_headers()
            return
        if content is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: 3 if failure == "partial body" else self.server.disconnect_after])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def sleep_seconds(monkeypatch):
    """The waits between retries, which are recorded and skipped."""
    waits = []
    monkeypatch.setattr("urllib3.util.retry.time", SimpleNamespace(sleep=waits.append))
    return waits


@pytest.fixture
def server(monkeypatch, sleep_seconds):
    """Serves the sample as if it were the official release."""
    files = {"data.zip": build_archive()}
    for protocol, (url, _) in official.WORD_LISTS.items():
        path = SAMPLE_DIRECTORY / url.rpartition("/")[2]
        files[path.name] = path.read_bytes()
        monkeypatch.setitem(official.WORD_LISTS, protocol, (url, hash_json(read_words(path))))
    rows = {
        key: entry
        for key, entry in official.RELEASE.items()
        if (SAMPLE_DIRECTORY / official.get_relative_path(key)).exists()
    }
    monkeypatch.setattr(official, "RELEASE", rows)
    with ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        server.files, server.requested_paths, server.disconnect_after = files, [], None
        server.failures = []  # one for each of the next requests
        monkeypatch.setenv("FACTLAB_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


def list_cached_files():
    paths = [path for path in Path("cache").rglob("*") if path.parent.name != "self-checks"]
    return [path.name for path in paths if path.is_file() and path.suffix != ".lock"]


@pytest.mark.slow
def test_lama_files_are_downloaded_once(server, probe, bert_directory):
    command = ["lama", "--model", bert_directory, "--json"]
    sample = json.loads(probe(*command, "--data", "sample").stdout)
    assert server.requested_paths == []
    for _ in range(2):
        result = json.loads(probe(*command).stdout)
        assert (result["provenance"]["data"], result["settings"]) == ("official", sample["settings"])
        assert probe(*command, "--protocol", "paper").exit_code == 0
    assert server.requested_paths == ["data.zip", "common_vocab_cased.txt", "vocab_merged.txt"]


def test_missing_word_list_is_downloaded(server, probe, bert_directory, data):
    (data / "common_vocab_cased.txt").unlink()
    assert probe("lama", "--model", bert_directory, "--data", data).exit_code == 0
    assert server.requested_paths == list_cached_files() == ["common_vocab_cased.txt"]
    assert not (data / "common_vocab_cased.txt").exists()


BAD_ARCHIVES = {
    "absent": None,
    "a web page": b"<html>Please log in</html>",
    "truncated": build_archive()[:-300],
    "one byte changed": build_archive().replace(b"Florence", b"Flerence", 1),
    "a relation missing": build_archive(without="data/TREx/P19.jsonl"),
    "a path that leaves the directory": build_archive({"data/../../escaped": b"x"}),
}


@pytest.mark.parametrize("fault", [*BAD_ARCHIVES, "disconnects", "too large"])
def test_invalid_archive_leaves_no_files(server, monkeypatch, fault):
    with monkeypatch.context() as patch:
        patch.setitem(server.files, "data.zip", BAD_ARCHIVES.get(fault, build_archive()))
        patch.setattr(server, "disconnect_after", 500 if fault == "disconnects" else None)
        patch.setattr(downloads, "MAX_BYTES", 500 if fault == "too large" else downloads.MAX_BYTES)
        with pytest.raises(DownloadError, match=r"data\.zip"):
            official.fetch_data()
    assert list_cached_files() == []
    assert (official.fetch_data() / "TREx/P19.jsonl").read_bytes() == (
        SAMPLE_DIRECTORY / "TREx/P19.jsonl"
    ).read_bytes()


def test_modified_word_list_is_refused(server, tmp_path):
    server.files["vocab_merged.txt"] = server.files["vocab_merged.txt"][:-20]
    with pytest.raises(DownloadError, match="damaged"):
        official.find_word_list("paper", tmp_path)
    assert list_cached_files() == []


def test_offline_error_names_url_and_path(server, probe, bert_directory, tmp_path):
    server.shutdown()
    server.server_close()
    for name in ("data.zip", "common_vocab_cased.txt"):
        result, path = probe("lama", "--model", bert_directory), tmp_path / "cache/lama" / name
        assert result.exit_code == 2
        assert f"/{name} yourself and save it as {path}\n" in result.stderr
        path.write_bytes(server.files[name])
    assert probe("lama", "--model", bert_directory).exit_code == 0


def encode_json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


FACTS = encode_json_lines({"sub_label": "a", "obj_label": "Paris"}, {"sub_label": "b", "obj_label": "Rome"})


def fetch_facts(server):
    server.files |= {f"facts/P{number}.jsonl": FACTS for number in range(3)}
    row_counts = {f"P{number}.jsonl": 2 for number in range(3)}
    return downloads.fetch_json_lines("unused", Path("cache/facts"), row_counts)


@pytest.mark.parametrize("failure", [429, 503, "no response", "partial body"])
def test_download_retries_transient_failure(server, sleep_seconds, failure):
    server.failures = [None, failure, failure]
    assert [path.read_bytes() for path in fetch_facts(server).iterdir()] == [FACTS] * 3
    assert server.requested_paths.count("facts/P1.jsonl") == 3
    assert sleep_seconds == ([7, 7] if isinstance(failure, int) else [1])


@pytest.mark.parametrize(
    ("failures", "message", "request_count"),
    [
        ([429], "HTTP 429 Too Many Requests", 6),
        (["no response"], "closed connection without response", 6),
        ([503, "partial body"], "IncompleteRead", 6),
        ([403], "HTTP 403 Forbidden", 1),
    ],
)
def test_download_retries_are_bounded(server, failures, message, request_count):
    server.failures = failures * 20
    with pytest.raises(DownloadError, match=message):
        fetch_facts(server)
    assert (len(server.requested_paths), list_cached_files()) == (request_count, [])


def test_bear_and_pararel_are_downloaded_once(server, probe, bert_directory, monkeypatch):
    patterns, facts = "pattern_data/graphs_json/P1.jsonl", "trex_lms_vocab/P1.jsonl"
    monkeypatch.setitem(OFFICIAL_ROW_COUNTS, "bear", {"P1.jsonl": 2})
    monkeypatch.setitem(OFFICIAL_ROW_COUNTS, "pararel", {patterns: 2, facts: 2})
    metadata = {"templates": ["[X] is in [Y]."], "answer_space_labels": ["Paris", "Rome"]}
    server.files |= {
        "bear/P1.jsonl": FACTS.splitlines()[0],
        "bear/metadata_relations.json": encode_json_lines({"P1": metadata}),
        f"pararel/{patterns}": encode_json_lines({"pattern": "[X] is in [Y]."}, {"pattern": "[Y] has [X]."}),
        f"pararel/{facts}": FACTS,
    }
    assert "P1.jsonl is damaged" in probe("bear", "--model", bert_directory).stderr
    server.files["bear/P1.jsonl"] = FACTS
    for command in ("bear", "pararel") * 2:
        result = json.loads(probe(command, "--model", bert_directory, "--json").stdout)
        assert (result["partial"], result["provenance"]["data"]) == ([], "official")
    assert len(server.requested_paths) == 5


def test_archives_are_verified_by_hash(server, probe, bert_directory, monkeypatch):
    template = {"relation": "P19", "template": "[X] is in [Y].", "template_negated": "[X] is not in [Y]."}
    server.files["mlama1.1.zip"] = build_archive(
        {"mlama1.1/de/P19.jsonl": FACTS, "mlama1.1/de/templates.jsonl": encode_json_lines(template)}
    )
    server.files["relations.jsonl"] = encode_json_lines(template)
    with tarfile.open("negated.tar.gz", "w:gz") as tarred:
        for dataset in official.DATASETS:
            tarred.add(SAMPLE_DIRECTORY / dataset, dataset)
    server.files["negated_data.tar.gz"] = Path("negated.tar.gz").read_bytes()
    commands = [["--language=de"], ["--variant=negated", "--relations=P19"]]
    for command in commands:
        assert "is damaged or is another file" in probe("lama", *command, "--model", bert_directory).stderr
    for module, name, file in [
        (mlama, "_SHA256", "mlama1.1.zip"),
        (negated, "_DATA_SHA256", "negated_data.tar.gz"),
        (negated, "_TEMPLATES_SHA256", "relations.jsonl"),
    ]:
        monkeypatch.setattr(module, name, hashlib.sha256(server.files[file]).hexdigest())
    for command in commands:
        assert "  P19" in probe("lama", *command, "--model", bert_directory).stdout


@pytest.mark.slow
def test_misprimed_lama_is_downloaded(server, probe, bert_directory):
    row = {
        "sub_label": "a",
        "obj_label": "Paris",
        "masked_sentences": ["a [MASK]"],
        "masked_misprimed": ["b? a [MASK]"],
    }
    counts = json.loads(Path(misprimed.__file__).with_name("misprimed.json").read_text())
    server.files |= {f"misprimed/{name}": encode_json_lines(row) * count for name, count in counts.items()}
    result = json.loads(probe("lama", "--variant=misprimed", "--model", bert_directory, "--json").stdout)
    assert (result["partial"], result["scores"]["TREx"]["relations"]) == ([], 40)
