"""Probes and pretraining under torchrun, on two nodes with no shared disk, against a single process."""

import json
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from factlab.core.records import load_result
from factlab.probes.lama.data import SAMPLE_DIRECTORY
from support.builders import build_tiny_model, disable_dropout, generate_documents, save_model
from support.cluster import create_cluster
from support.rank_driver import SHARD_SIZES

pytestmark = pytest.mark.slow

MODEL = "--model bert --device cpu --json"
LAMA = f"probes lama --data lama {MODEL}"
SEARCH = f"--iterations 3 --candidates 10 --batch-size 4 --batches 2 {MODEL}"
EXACT_PROBES = {
    "lama": LAMA,
    "variant": f"{LAMA} --variant bias",
    "facts": f"probes facts facts.csv {MODEL} --wrong wrong.csv",
    "exposure": "probes exposure --data lama --corpus corpus.txt --model bert --json",
    "search": f"probes autoprompt sst2 --data sample --out prompt.json {SEARCH}",
    "fact_search": f"probes autoprompt facts --data sample --relations P30 {SEARCH}",
    "zero_shot": f"probes glue rte --data sample --zero-shot {MODEL}",
    "squad": "probes squad v2 --data sample --eval-only --model reader --device cpu --json",
}
PRINTING_PROBES = {
    "apply": f"probes apply copied-prompt.json texts.csv {MODEL}",
    "fill": f"probes fill 'Paris is in [MASK].' {MODEL}",
}
# With a batch size of 23, each epoch's last batch has one example, so one rank gets none.
FINETUNE = (
    f"probes glue mrpc stsb --data sample --batch-size 23 --learning-rate 1e-3 --precision fp32 {MODEL} "
    "--keep-model"
)
DOCUMENTS = [document for document in generate_documents(2, 40, 12) if len(document) > 30]
# Each epoch ends with a batch of one sequence here too.
PRETRAIN = (
    f"trainer run vw --corpus corpus.txt --from bert --steps 6 --batch-size {len(DOCUMENTS) - 1} --length 32 "
    "--learning-rate 1e-3 --cut first --dropout 0 --precision fp32 --save-every 2 --device cpu --json"
)
MISMATCHES = {
    "weights": ({"line": f"{LAMA} --model node-model"}, "the hash of model 2's weights and vocabulary is"),
    "data": ({"line": LAMA, "rank_1": "--data edited-lama"}, "data_sha256 is"),
    "option": ({"line": LAMA, "rank_1": "--limit 3"}, "--limit is None on rank 0 and 3 on rank 1"),
    "precision": ({"line": LAMA, "fault": "other_cpu"}, "precision is fp32 on rank 0 and bf16 on rank 1"),
    "seeds": (
        {"line": f"probes autoprompt sst2 --data sample {SEARCH} --seed 3", "rank_1": "--seed 4"},
        "The ranks run different commands",
    ),
}
FAILURE_CAUSES = {
    "invalid_option": "--limit must be",
    "missing_corpus": "missing.txt",
    "input_error": "Bad row.",
    "out_of_memory": "CUDA out of memory",
    "killed_probe": "it was killed",
    "killed_pretraining": "it was killed",
}
# A job starts with a failure, after which the default process group stays initialized for all commands.
FIRST_JOB = {
    "invalid_option": {"line": LAMA, "rank_1": "--limit 0"},
    **{name: {"line": line} for name, line in EXACT_PROBES.items()},
    "user": {"line": f"probes user {MODEL}"},
    "finetune": {"line": FINETUNE},
    **{name: command for name, (command, _) in MISMATCHES.items()},
    "out_of_memory": {"line": f"{LAMA} --name memory", "fault": "out_of_memory"},
    "input_error": {"line": f"{LAMA} --name failed", "fault": "input_error"},
    "killed_pretraining": {"line": PRETRAIN, "fault": "kill_update"},
}
SECOND_JOB = {
    "missing_corpus": {"line": PRETRAIN, "rank_1": "--corpus missing.txt"},
    **{name: {"line": line} for name, line in PRINTING_PROBES.items()},
    "resumed_pretraining": {"line": PRETRAIN},
    "resumed_probe": {"line": f"{LAMA} --name failed"},
    "killed_probe": {"line": f"{LAMA} --name killed", "fault": "kill_shard"},
}


def write_inputs(directory):
    model, tokenizer = build_tiny_model()
    disable_dropout(model)
    save_model(directory / "bert", model, tokenizer)
    save_model(directory / "reader", *build_tiny_model(head="ForQuestionAnswering"))
    for name in ("lama", "edited-lama"):
        shutil.copytree(SAMPLE_DIRECTORY, directory / name)
    path = directory / "edited-lama/TREx/P19.jsonl"
    path.write_text(path.read_text(encoding="utf-8").replace('"sub_label": "', '"sub_label": "Old '), "utf-8")
    (directory / "corpus.txt").write_text("\n".join(DOCUMENTS), encoding="utf-8")
    pd.DataFrame({"sentence": DOCUMENTS}).to_csv(directory / "texts.csv", index=False)
    facts = [
        (f"Thing {index}", city, relation, f"[X] {relation} in [Y] .")
        for relation in ("is", "was", "lives")
        for index, city in enumerate(["Paris", "Rome", "Oslo"])
    ]
    columns = ["subject", "object", "relation", "template"]
    pd.DataFrame(facts, columns=columns).to_csv(directory / "facts.csv", index=False)
    return directory


@pytest.fixture
def nodes(tmp_path_factory):
    """Each node's directory. The working directory has the same inputs, for a single process."""
    inputs = write_inputs(Path.cwd())
    directories = [shutil.copytree(inputs, tmp_path_factory.mktemp("node") / "work") for _ in range(2)]
    for rank, directory in enumerate(directories):
        save_model(directory / "node-model", *build_tiny_model(seed=rank + 1))
    (directories[1] / "runs/bert/model").mkdir(parents=True)  # rank 0 would refuse a run that has a model
    return directories


@pytest.fixture
def run_single_process(probe, pretrain, monkeypatch):
    """Return a function that runs a command in this process, on one thread as the ranks do."""
    for target_name, size in SHARD_SIZES.items():
        monkeypatch.setattr(target_name, size)

    def run_command(line):
        package, *arguments = shlex.split(line)
        result = {"probes": probe, "trainer": pretrain}[package](*arguments)
        assert result.exit_code == 0, result.stderr
        return result

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield run_command
    torch.set_num_threads(thread_count)


def parse_output(rank_results):
    """Return the JSON objects of a command that succeeded, and that only rank 0 printed."""
    assert [result.exit_code for result in rank_results] == [0, 0], rank_results
    assert rank_results[1].stdout == ""
    return list(map(json.loads, rank_results[0].stdout.splitlines()))


def load_saved_result(directory, record):
    results = map(load_result, (directory / "runs" / record["run"] / "results").glob("*.json"))
    return next(result for result in results if result.created == record["created"])


def assert_same_result(directory, record, expected_stdout):
    actual = load_saved_result(directory, record)
    expected = load_saved_result(Path(), json.loads(expected_stdout))
    assert (actual.key, actual.scores) == (expected.key, expected.scores)
    pd.testing.assert_frame_equal(actual.items, expected.items, check_exact=True)


def assert_weights_close(actual_directory, expected_directory):
    actual = load_file(Path(actual_directory, "model.safetensors"))
    for name, expected in load_file(Path(expected_directory, "model.safetensors")).items():
        # The key bias has no effect on attention, so its gradient is rounding noise that Adam amplifies.
        assert name.endswith("key.bias") or (actual[name] - expected).abs().mean() < 1e-5, name


def test_two_nodes_match_single_process_and_resume_after_failures(nodes, run_single_process, subtests):
    """One test, because xdist would otherwise launch the jobs on each of its workers."""
    with create_cluster(nodes) as cluster:
        outputs = cluster.run_commands(FIRST_JOB)
        for directory in [*nodes, Path()]:
            shutil.copy(nodes[0] / "prompt.json", directory / "copied-prompt.json")
        outputs |= cluster.run_commands(SECOND_JOB)

    for name, line in EXACT_PROBES.items():
        with subtests.test(f"{name} gives the single-process result"):
            (record,) = parse_output(outputs[name])
            assert_same_result(nodes[0], record, run_single_process(line).stdout)

    for name, line in PRINTING_PROBES.items():
        with subtests.test(f"{name} prints the single-process output once"):
            expected_lines = run_single_process(line).stdout.splitlines()
            assert parse_output(outputs[name]) == list(map(json.loads, expected_lines))

    with subtests.test("a user's probe runs on all ranks, and keeps its dtypes"):
        (record,) = parse_output(outputs["user"])
        assert record["scores"]["all"]["progress"] == 12
        processes = load_saved_result(nodes[0], record).items["process"].tolist()
        assert (processes[3], processes[0]) == (0, 1)  # the largest shard, and the next

    with subtests.test("only rank 0 writes files"):
        assert [path.name for path in (nodes[1] / "runs").rglob("*")] == ["bert", "model"]
        for name in ("prompt.json", "wrong.csv"):
            assert [(directory / name).exists() for directory in nodes] == [True, False]

    with subtests.test("fine-tuning gives the single-process weights"):
        expected_records = map(json.loads, run_single_process(FINETUNE).stdout.splitlines())
        for actual, expected in zip(parse_output(outputs["finetune"]), expected_records, strict=True):
            assert actual["settings"] == expected["settings"]
            assert actual["timing"]["items"] == expected["timing"]["items"]
            assert actual["provenance"]["training"]["hardware"][0].startswith("2 x CPU")
            assert_weights_close(actual["provenance"]["kept_model"], expected["provenance"]["kept_model"])

    for name, (_, cause) in MISMATCHES.items():
        with subtests.test(f"ranks with different {name} are refused"):
            for result in outputs[name]:
                assert result.exit_code == 2, result.stderr
                assert cause in result.stderr

    for name, cause in FAILURE_CAUSES.items():
        with subtests.test(f"{name} on rank 1 stops rank 0"):
            result = outputs[name][0]
            assert (result.exit_code, result.stdout) == (2, ""), result.stderr
            assert result.stderr.splitlines()[-1].startswith("Error: Rank 1 on ")
            assert cause in result.stderr

    expected_stdout = run_single_process(LAMA).stdout
    with subtests.test("a failed probe resumes on two nodes"):
        (record,) = parse_output(outputs["resumed_probe"])
        assert "resuming, with" in outputs["resumed_probe"][0].stderr
        assert_same_result(nodes[0], record, expected_stdout)
        assert not (nodes[0] / "runs/failed/unfinished").exists()

    with subtests.test("a killed probe resumes in a single process"):
        shutil.copytree(nodes[0] / "runs/killed", "runs/killed")
        result = run_single_process(f"{LAMA} --name killed")
        assert "resuming, with" in result.stderr
        assert_same_result(Path(), json.loads(result.stdout), expected_stdout)

    with subtests.test("killed pretraining resumes, and gives the single-process weights"):
        (summary,) = parse_output(outputs["resumed_pretraining"])
        assert "after step 2" in outputs["resumed_pretraining"][0].stderr
        expected = json.loads(run_single_process(PRETRAIN).stdout)
        assert summary["hardware"][0].startswith("2 x CPU")
        assert summary["settings"] == expected["settings"]
        assert summary["loss"] == pytest.approx(expected["loss"], rel=1e-5)
        assert_weights_close(nodes[0] / "runs/vw/model", "runs/vw/model")
