"""Models and datasets from a local Hub."""

import json
import multiprocessing
import shutil
import threading
import uuid
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from peft import LoraConfig, get_peft_model

from support.builders import build_tiny_model, generate_documents, save_model
from support.hub_server import DROP_CONNECTION, HubServer, configure_worker, invoke_command

pytestmark = pytest.mark.slow

FAILURES = {
    "401": ((401, ""), ["HTTP 401", "hf auth login"]),
    "403": ((403, ""), ["HTTP 403", "hf auth login"]),
    "gated": ((403, "GatedRepo"), ["HTTP 403", "accept its terms"]),
    "429": ((429, ""), ["HTTP 429", "Wait", "HF_HUB_OFFLINE"]),
    "503": ((503, ""), ["HTTP 503", "later"]),
    "dropped": ((DROP_CONNECTION, ""), ["connection", "HF_HUB_OFFLINE"]),
}


@pytest.fixture(scope="module")
def hub_worker(tmp_path_factory):
    with HubServer() as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        arguments = server.endpoint, tmp_path_factory.mktemp("hub-cache")
        with ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), configure_worker, arguments
        ) as worker:
            yield server, worker
        server.shutdown()


@pytest.fixture
def server(hub_worker):
    hub_worker[0].failures.clear()
    return hub_worker[0]


@pytest.fixture
def run_command(hub_worker, tmp_path):
    def run(package, *arguments, is_offline=False):
        job = hub_worker[1].submit(invoke_command, package, list(map(str, arguments)), tmp_path, is_offline)
        return SimpleNamespace(**dict(zip(["exit_code", "stdout", "stderr"], job.result(), strict=True)))

    return run


@pytest.fixture
def repository():
    """A name that the worker has not cached."""
    return f"lab/r{uuid.uuid4().hex}"


@pytest.fixture
def fill(run_command):
    return lambda model, *arguments, **options: run_command(
        "probes", "fill", "Paris is [MASK].", "--model", model, *arguments, **options
    )


def assert_error_message(result, phrases):
    assert result.exit_code == 2
    *notices, message = result.stderr.splitlines()
    assert len(notices) <= 1
    assert [phrase for phrase in phrases if phrase not in message] == [], message


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize(
    "pattern",
    [".", "/config.json", "tokenizer_config.json", "tokenizer.json", "adapter_config", "safetensors"],
)
def test_model_error_names_cause_and_remedy(server, fill, repository, bert_directory, pattern, failure):
    server.commit_directory(repository, bert_directory)
    server.failures[pattern], phrases = FAILURES[failure]
    assert_error_message(fill(repository), phrases)


@pytest.mark.parametrize("error_code", ["", "RepoNotFound", "EntryNotFound"])
def test_missing_model_error_names_404_and_similar_run(server, fill, error_code):
    Path("runs/baseline/model").mkdir(parents=True)
    server.failures["."] = 404, error_code
    assert_error_message(fill("baselin"), ["HTTP 404", "Check the name", "Did you mean baseline?"])


def test_missing_revision_error_names_revision_without_error_code(server, fill, repository):
    server.failures["."] = 404, ""  # as a mirror answers
    assert_error_message(fill(f"{repository}@step7"), ["@step7", "HTTP 404", "tag after the @"])


def test_verbose_prints_hub_exception(server, fill, repository):
    server.failures["."] = 401, "GatedRepo"
    assert "GatedRepoError" in fill(repository, "--verbose").stderr


def test_finetuning_reports_weights_error(server, run_command, repository, bert_directory):
    server.commit_directory(repository, bert_directory)
    server.failures["safetensors"], phrases = FAILURES["429"]
    server.requested_paths.clear()
    assert_error_message(
        run_command("probes", "glue", "rte", "--model", repository, "--data=sample"), phrases
    )
    assert sum("safetensors" in path for path in server.requested_paths) <= 7  # one round of retries


@pytest.mark.parametrize("failure", ["429", "503"])
def test_cached_model_loads_when_hub_fails(server, fill, repository, bert_directory, failure):
    server.commit_directory(repository, bert_directory)
    assert_error_message(fill(repository, is_offline=True), ["not in the cache", "HF_HUB_OFFLINE"])
    server.failures["adapter_config"] = 404, ""  # as a mirror answers, which the cache does not record
    expected = fill(repository).stdout
    server.failures.clear()
    server.failures["."] = FAILURES[failure][0]
    assert fill(repository).stdout == fill(repository, is_offline=True).stdout == expected != ""


def test_hub_adapter_is_applied_to_its_base(server, run_command, repository, bert_directory):
    base_commit = server.commit_directory(f"{repository}-base", bert_directory)
    model = build_tiny_model()[0]
    model.name_or_path = f"{repository}-base"
    adapted = get_peft_model(model, LoraConfig(init_lora_weights=False))
    adapted.save_pretrained("adapter", save_embedding_layers=False)
    commit = server.commit_directory(repository, Path("adapter"))
    arguments = ["lama", "--data=sample", "--limit=1", "--json"]
    results = run_command("probes", *arguments, "--model", repository, "--model", f"{repository}-base")
    adapter, base = (json.loads(line)["provenance"] for line in results.stdout.splitlines())
    assert (adapter["revision"], base["revision"]) == (commit, base_commit)
    assert adapter["fingerprint"] != base["fingerprint"]


@pytest.fixture
def probe_revisions(server, run_command, repository):
    """Commit `step1` and then main. Return their commits, and a function that probes models."""
    commits = [
        server.commit_directory(repository, save_model(Path(ref), *build_tiny_model(seed=seed)), ref)
        for seed, ref in enumerate(["step1", "main"])
    ]

    def probe(*models, **options):
        arguments = [
            "lama",
            "--data=sample",
            "--limit=1",
            "--json",
            *(f"--model={model}" for model in models),
        ]
        result = run_command("probes", *arguments, **options)
        assert result.exit_code == 0, result.stderr
        return list(map(json.loads, result.stdout.splitlines()))

    return commits, probe


def test_revisions_load_distinct_weights(probe_revisions, run_command, repository):
    (old_commit, new_commit), probe = probe_revisions
    models = [repository, f"{repository}@step1", f"{repository}@{old_commit}"]
    results = probe(*models)
    provenances = [result["provenance"] for result in results]
    assert [result["run"] for result in results] == [model.removeprefix("lab/") for model in models]
    assert [provenance["model"] for provenance in provenances] == models
    assert [provenance["revision"] for provenance in provenances] == [new_commit, old_commit, old_commit]
    main, branch, commit = (provenance["fingerprint"] for provenance in provenances)
    assert main != branch == commit == probe(models[1], is_offline=True)[0]["provenance"]["fingerprint"]

    Path("corpus.txt").write_text("\n\n".join(generate_documents(0)))
    arguments = ["run", "uu", "--corpus=corpus.txt", "--steps=1", "--batch-size=2", "--length=16"]
    assert run_command("trainer", *arguments, "--precision=fp32", "--from", models[1]).exit_code == 0
    about = json.loads(Path("runs/uu/model/training.json").read_text())["about"]
    assert (about["start"], about["start_revision"]) == (models[1], old_commit)


def test_missing_revision_does_not_use_cached_main(probe_revisions, fill, repository):
    assert fill(repository).exit_code == 0
    assert_error_message(fill(f"{repository}@step2"), [f"{repository}@step2", "no such revision"])
    assert_error_message(fill(f"{repository}@step1", is_offline=True), ["@step1", "not in the cache"])


def test_adapter_uses_its_base_revision(probe_revisions, fill, repository):
    (old_commit, _), probe = probe_revisions

    def save_adapter(base, revision):
        model = build_tiny_model()[0]
        model.name_or_path = base
        adapted = get_peft_model(model, LoraConfig(), revision=revision)  # it changes no weight yet
        adapted.save_pretrained("adapter", save_embedding_layers=False)

    save_adapter(repository, "step1")
    adapter, base = (result["provenance"] for result in probe("adapter", "step1"))
    assert adapter["base_model"] == f"{repository}@{old_commit}"
    assert adapter["fingerprint"] == base["fingerprint"]
    save_adapter(repository, "step2")
    assert_error_message(fill("adapter"), [f"{repository}@step2", "base model", "no such revision"])
    save_adapter("lab/absent", None)
    assert_error_message(fill("adapter"), ["'lab/absent'", "base model", "HTTP 404"])


def commit_dataset(server, repository, seed):
    rows = "".join(json.dumps({"text": text}) + "\n" for text in generate_documents(seed))
    return server.commit_files(repository, {"README.md": b"# Texts", "train.jsonl": rows.encode()})


@pytest.mark.parametrize("failure", [*FAILURES, "404"])
@pytest.mark.parametrize("pattern", [".", "train.jsonl"])
def test_corpus_error_names_cause_and_remedy(server, run_command, repository, pattern, failure):
    commit_dataset(server, repository, 0)
    server.failures[pattern], phrases = FAILURES.get(failure, ((404, "RepoNotFound"), ["HTTP 404"]))
    assert_error_message(run_command("trainer", "tokenizer", f"hf:{repository}", "--out=tokenizer"), phrases)


def test_benchmark_error_names_cause_and_remedy(server, run_command, bert_directory):
    server.failures["."], phrases = FAILURES["gated"]
    assert_error_message(
        run_command("probes", "glue", "rte", "--model", bert_directory), [*phrases, "--data"]
    )


def test_run_resumes_at_recorded_commit(server, run_command, repository, bert_directory):
    def train(*arguments, source=f"en=hf:{repository}", **options):
        recipe = [
            "--steps=4",
            "--batch-size=4",
            "--length=16",
            "--save-every=2",
            "--keep-checkpoints",
            "--json",
        ]
        return run_command(
            "trainer",
            "run",
            "uu",
            "--corpus",
            source,
            "--from",
            bert_directory,
            *recipe,
            *arguments,
            **options,
        )

    commit = commit_dataset(server, repository, 0)
    expected = json.loads(train().stdout)
    for directory in Path("runs/uu").iterdir():
        if directory.name in ("model", "checkpoint-4"):
            shutil.rmtree(directory)
    commit_dataset(server, repository, 1)
    assert json.loads(train().stdout)["loss"] == expected["loss"]
    assert json.loads(train(is_offline=True).stdout)["settings"] == expected["settings"]
    assert json.loads(train("--name=newer").stdout)["settings"]["corpus"] != expected["settings"]["corpus"]
    assert (
        json.loads(train("--name=pinned", source=f"en=hf:{repository}@{commit}").stdout)["loss"]
        == expected["loss"]
    )
    assert run_command("probes", "exposure", "--model=uu", "--data=sample").exit_code == 0
    assert_error_message(train(is_offline=True), [commit, "online"])


def test_study_resumes_at_recorded_commit(server, run_command, repository, bert_directory):
    Path("study.toml").write_text("probes = []\n[pretrain]\nsteps = 2\nlength = 16\n")
    arguments = ["study", "--preset=laptop", "--config=study.toml", "--from", bert_directory, "--device=cpu"]
    arguments += ["--corpus", f"hf:{repository}", "--arm=uu"]
    commit = commit_dataset(server, repository, 0)
    assert run_command("trainer", *arguments).exit_code == 0
    commit_dataset(server, repository, 1)
    result = run_command("trainer", *arguments, "--arm=vw")
    assert (result.exit_code, "Stage 1 of 1: pretrain vw" in result.stderr) == (0, True)
    record = json.loads(Path("runs-laptop/study/corpus.json").read_text())
    assert record["commits"] == {f"hf:{repository}": commit}
