import copy
import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from factlab.core.endpoint.errors import EndpointError
from factlab.core.errors import InputError
from factlab.core.runs import Run
from factlab.probes.choice import probe_bear, probe_facts
from factlab.reports import build_report
from factlab.reports.rerun_commands import build_ranking_command
from factlab.reports.results import StoredRankingResult
from support.builders import build_fact, build_tiny_decoder, save_model, write_json_lines
from support.completion_server import MODEL_NAME, serve_completions

KEY = "sk-secret"
TEMPLATE = "[X] is in [Y]."
CITIES = {"Italy": "Rome", "France": "Paris", "Norway": "Oslo"}


@pytest.fixture(scope="module")
def llama():
    return build_tiny_decoder("llama")


@pytest.fixture
def server(llama, monkeypatch):
    monkeypatch.setenv("FACTLAB_API_KEY", KEY)
    monkeypatch.setattr("factlab.probes.choice.probe.SERVED_SHARD_STATEMENTS", 3)
    write_json_lines(Path("facts.jsonl"), [{"subject": key, "object": city} for key, city in CITIES.items()])
    with serve_completions(*llama) as server:
        yield server


def list_arguments(server):
    return ["facts", "facts.jsonl", "--template", TEMPLATE, "--model", MODEL_NAME, "--endpoint", server.url]


def probe_served(server, **options):
    options |= {"endpoint": server.url, "runs": "runs", "max_retries": 0}
    return probe_facts("facts.jsonl", MODEL_NAME, templates=TEMPLATE, **options)


def interrupt_last_shard(server):
    server.intercept = lambda path, body: "Norway" in body.get("prompt", "") and (503, "unavailable")
    with pytest.raises(EndpointError, match=r"HTTP 503.*finished shards"):
        probe_served(server)
    server.intercept = lambda path, body: None
    server.requests.clear()


def list_scored_subjects(server):
    return [subject for subject in CITIES if subject in str([body for _, _, body in server.requests])]


def replace_weights(server):
    server.model = copy.deepcopy(server.model)
    server.model.lm_head.weight.data *= 1.1


def test_served_bear_matches_local_and_compares_in_report(server, llama):
    write_json_lines(Path("bear/P1.jsonl"), [build_fact(*fact) for fact in CITIES.items()])
    metadata = {"templates": [TEMPLATE, "[Y] has [X]"], "answer_space_labels": [*CITIES.values(), "lima"]}
    Path("bear/metadata_relations.json").write_text(json.dumps({"P1": metadata}))
    local = probe_bear(*llama, data="bear", precision="fp32", runs="runs", name="local")
    served = probe_bear(MODEL_NAME, llama[1], data="bear", endpoint=server.url, runs="runs")
    np.testing.assert_allclose(served.items["score"], local.items["score"], atol=1e-3)
    pd.testing.assert_frame_equal(served.table, local.table, atol=1e-4)
    assert served.key != local.key
    build_report(["local", MODEL_NAME], runs="runs").save("report.md")
    assert "Scored through a server, in its own precision: served." in Path("report.md").read_text()
    with pytest.raises(InputError, match="belongs to another model"):
        probe_bear(MODEL_NAME, data="bear", endpoint=server.url, runs="runs", name="local")


def test_served_run_resumes_despite_noise(server):
    interrupt_last_shard(server)

    def add_noise(completion):
        completion["choices"][0]["logprobs"]["token_logprobs"][1] -= 0.01

    server.rewrite = add_noise
    resumed = probe_served(server)
    assert list_scored_subjects(server) == ["Norway"]
    assert resumed.items["subject"].tolist() == list(CITIES)
    assert probe_served(server).key == resumed.key


def test_served_run_separates_models_with_one_name(server, llama):
    interrupt_last_shard(server)
    replace_weights(server)
    second = probe_served(server)
    assert list_scored_subjects(server) == list(CITIES)
    server.model = llama[0]
    with pytest.raises(InputError, match="belongs to another model"):
        probe_served(server)
    assert probe_served(server, name="first").key != second.key


def test_api_key_is_neither_stored_nor_printed(server, probe):
    server.card["owned_by"] = KEY
    succeeded = probe(*list_arguments(server), "--verbose", "--json")
    server.intercept = lambda path, body: (400, {"error": {"message": f"Bad header: Bearer {KEY}"}})
    failed = probe(*list_arguments(server), "--verbose")
    assert (succeeded.exit_code, failed.exit_code) == (0, 2)
    assert "Bad header: Bearer [API key]" in failed.output
    assert {headers["Authorization"] for _, headers, _ in server.requests} == {f"Bearer {KEY}"}
    stored = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert KEY not in succeeded.output + failed.output + stored.decode(errors="replace")


@pytest.mark.slow
def test_rerun_command_repeats_served_and_local_results(server, llama, probe):
    directory = save_model(Path("local").absolute(), *llama)
    keys = {
        MODEL_NAME: probe_served(server, endpoint_tokenizer="local").key,
        "local": probe_facts("facts.jsonl", directory, templates=TEMPLATE, runs="runs").key,
    }
    records = [item for name in keys for item in Run(Path("runs"), name).read_records().items()]
    results = [StoredRankingResult(record, path, 0) for path, record in records]
    for command in build_ranking_command(results[0], results, Path("new")).split(" && "):
        assert probe(*shlex.split(command)[1:]).exit_code == 0
    assert {path.parent.parent.name: path.stem for path in Path("new").glob("*/results/*.json")} == keys


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp32"}, "--precision fp32 applies to a local model"),
        ({"scoring": "masks"}, "--scoring masks applies to a local model"),
        ({"endpoint": None, "concurrency": 2}, "--concurrency applies to a server"),
        ({"model": object()}, "model in memory"),
    ],
)
def test_conflicting_options_are_refused_before_any_request(server, options, message):
    with pytest.raises(InputError, match=message):
        probe_facts("facts.jsonl", **{"model": MODEL_NAME, "endpoint": server.url} | options)
    assert server.requests == []


def test_endpoint_is_refused_only_under_torchrun(server, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")  # as a cluster's scheduler sets it
    assert probe_served(server).settings["precision"] == "server"
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    with pytest.raises(InputError, match="Omit torchrun"):
        probe_served(server)


@pytest.mark.slow
def test_served_run_imports_no_torch(server):
    script = f"""
import sys
from factlab.probes.cli import app
app({list_arguments(server)!r}, standalone_mode=False)
print(sorted({{"torch", "transformers"}} & set(sys.modules)))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "log-likelihood scoring, server" in output
    assert output.endswith("[]\n")
