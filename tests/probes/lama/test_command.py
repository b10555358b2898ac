"""`probe lama` as users run it: options, records, resuming and invalid input."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from factlab.core.io.hashing import hash_json
from factlab.core.io.text import read_words
from factlab.core.models.source import ModelSource
from factlab.core.records import load_result
from factlab.probes.lama import LamaConfig, official
from factlab.probes.lama.data import load_benchmark, locate_data
from factlab.probes.lama.items import evaluate_relation
from support.builders import build_fact, build_tiny_model, save_model, write_json_lines


@pytest.fixture
def lama(probe, bert_directory):
    return lambda *arguments: probe("lama", "--model", bert_directory, *arguments)


def list_result_paths(run):
    return sorted(Path("runs", run, "results").glob("*.json"))


def test_record_is_printed_and_saved_with_items(lama):
    printed = json.loads(lama("--data", "sample", "--json").stdout)
    (path,) = list_result_paths("tiny-bert")
    assert json.loads(path.read_text()) == printed
    assert (printed["format"], printed["probe"], printed["run"]) == (1, "lama", "tiny-bert")
    assert printed["partial"] == ["the model-written sample"]
    items = load_result(path).items
    assert len(items) == printed["timing"]["items"]
    assert items["predictions"].map(len).eq(10).all()
    trex = items[items["dataset"] == "TREx"]
    assert (1 / trex["rank"]).groupby(trex["relation"]).mean().mean() == pytest.approx(
        printed["scores"]["TREx"]["mrr"]
    )
    assert sorted(child.name for child in Path("runs/tiny-bert").glob("[!.]*")) == ["results"]


def test_table_shows_scores_skips_and_partial_marker(lama):
    output = lama("--data", "sample", "--name", "[red]a[b]").stdout
    entry = load_result(list_result_paths("[red]a[b]")[0]).scores["TREx/P36"]
    row = next(line.split() for line in output.splitlines() if "P36" in line)
    assert row[:5] == ["P36", "*", str(entry["n"]), str(20 - entry["n"]), f"{entry['mrr']:.3f}"]
    assert output.startswith("[red]a[b]: LAMA")
    assert "skipped (object is not a candidate)" in output
    assert "* Partial" in output


@pytest.mark.slow
def test_results_with_different_settings_coexist(lama, tmp_path):
    templates = write_json_lines(
        tmp_path / "templates", [{"relation": "P19", "template": "[Y] saw [X] born"}]
    )
    settings = [
        [],
        [],
        ["--limit", 3],
        ["--protocol", "paper"],
        ["--vocab", "full"],
        ["--templates", templates],
    ]
    for arguments in settings:
        assert lama("--data", "sample", "--relations", "P19", *arguments).exit_code == 0
    assert len(list_result_paths("tiny-bert")) == 5


def test_templates_file_selects_relations_by_default(lama, tmp_path):
    rows = [{"relation": name, "template": "[X]vik, [Y]."} for name in ("P19", "P1001", "P166")]
    arguments = ["--data", "sample", "--templates", write_json_lines(tmp_path / "templates", rows), "--json"]
    assert json.loads(lama(*arguments).stdout)["settings"]["templates"] == {"TREx/P19": "[X]vik, [Y]."}
    assert json.loads(lama(*arguments, "--relations", "p19, t-rex/P30").stdout)["settings"]["templates"] == {
        "TREx/P19": "[X]vik, [Y].",
        "TREx/P30": "[X] is located in [Y] .",
    }


@pytest.mark.slow
def test_partial_is_empty_only_for_complete_benchmark(lama, data, monkeypatch):
    options = LamaConfig(data=data)
    sample = load_benchmark(*locate_data(options), options)
    release = {
        relation.key: {"rows": len(relation.facts), "facts": relation.facts_hash}
        for relation in sample.relations
    }
    monkeypatch.setattr(official, "RELEASE", release)
    for protocol, (url, _) in official.WORD_LISTS.items():
        words = read_words(data / url.rpartition("/")[2])
        monkeypatch.setitem(official.WORD_LISTS, protocol, (url, hash_json(words)))

    def get_partial(*arguments):
        return json.loads(lama("--data", data, "--json", *arguments).stdout)["partial"]

    assert get_partial() == []
    assert get_partial("--limit", 5) == ["--limit 5"]
    assert get_partial("--relations", "Squad,P19") == [
        "ConceptNet, Google_RE: not probed",
        "TREx: 1 of 6 relations",
    ]
    write_json_lines(data / "TREx/P19.jsonl", [build_fact("A", "Rome")] * 20)
    assert get_partial() == ["TREx: facts that differ from LAMA's"]
    write_json_lines(data / "TREx/P19.jsonl", [build_fact("A", "Rome")])
    assert get_partial() == ["TREx: 101 rows where LAMA has 120"]
    assert "TREx: 1 rows without evidence" in get_partial("--protocol", "paper")
    (data / "common_vocab_cased.txt").write_text("Rome\nParis\n")
    assert "the data directory's word list is not the official one" in get_partial()


def test_truncated_official_word_list_is_refused(lama, data, monkeypatch):
    path = data / "common_vocab_cased.txt"
    monkeypatch.setattr(
        official, "_WORD_LIST_PREFIX_HASHES", [official.compute_short_hash(path.read_text().split()[:100])]
    )
    path.write_text(path.read_text()[:2000].rstrip())
    assert f"{path} is truncated" in lama("--data", data).stderr


@pytest.mark.slow
def test_changed_template_is_reported(lama, report, data):
    assert "not LAMA's" not in lama("--data", data).stdout
    path = data / "relations.jsonl"
    path.write_text(path.read_text().replace("was born in", "is from"))
    for name in ("tiny-bert", "other"):
        assert "Templates are not LAMA's for TREx/P19." in lama("--data", data, "--name", name).stdout
    assert "Templates are not LAMA's for TREx/P19." in report("compare", "runs/other/").stdout
    assert "not LAMA's" in report("compare", "tiny-bert").stdout  # its earlier result is outdated


def test_resaved_copy_has_same_settings(lama, data):
    clean = json.loads(lama("--data", data, "--json").stdout)
    for path in [*data.rglob("*.jsonl"), *data.glob("*.txt")]:
        text = path.read_text(encoding="utf-8").replace("obj_label", "Obj_Label").replace('"1879"', "1879")
        text = text.replace('"Franz Kafka"', '"Franz\xa0Kafka"')
        path.write_text(text.replace("\n", " \r\n\r\n"), encoding="utf-8-sig", newline="")
    (data / "TREx").rename(data / "t-rex")
    resaved = json.loads(lama("--data", data, "--json").stdout)
    assert (resaved["settings"], resaved["scores"]) == (clean["settings"], clean["scores"])


@pytest.mark.slow
def test_run_rejects_another_model(lama, probe, tmp_path):
    other = save_model(tmp_path / "elsewhere/tiny-bert", *build_tiny_model(seed=1))
    lama("--data", "sample", "--limit", 1)
    shutil.copytree(other, "runs/uu/model")
    for refused in (
        probe("lama", "--model", other, "--data", "sample"),
        lama("--data", "sample", "--name", "uu"),
    ):
        assert refused.exit_code == 2
        assert "belongs to another model" in refused.stderr
    assert probe("lama", "--model", "uu", "--data", "sample").exit_code == 0
    assert (len(list_result_paths("tiny-bert")), len(list_result_paths("uu"))) == (1, 1)


@pytest.fixture
def evaluated_relations(monkeypatch):
    """The relations computed so far. Ctrl-C comes once there are `stop_at` of them."""

    class RelationLog(list):
        stop_at = None

    relations = RelationLog()

    def record_relation(encoded, *rest):
        if len(relations) == relations.stop_at:
            relations.stop_at = None
            raise KeyboardInterrupt
        relations.append(encoded.relation_examples.key)
        return evaluate_relation(encoded, *rest)

    monkeypatch.setattr("factlab.probes.lama.probe.evaluate_relation", record_relation)
    return relations


@pytest.mark.slow
def test_lama_resumes_at_next_relation(lama, roberta_directory, evaluated_relations):
    arguments = ["--model", roberta_directory, "--data", "sample"]
    evaluated_relations.stop_at = 11 + 4
    assert lama(*arguments).exit_code == 130
    assert (len(list_result_paths("tiny-bert")), len(list_result_paths("tiny-roberta"))) == (1, 0)
    assert "tiny-roberta: resuming, with 4 of 11" in lama(*arguments).stderr
    assert len(evaluated_relations) == 2 * 11
    lama(*arguments, "--runs", "uninterrupted")
    resumed, uninterrupted = (
        load_result(list_result_paths("tiny-roberta")[0]),
        load_result(next(Path("uninterrupted").glob("*roberta/*/*.json"))),
    )
    assert resumed.scores == uninterrupted.scores
    pd.testing.assert_frame_equal(resumed.items, uninterrupted.items)


@pytest.mark.parametrize("change", ["weights", "data", "damage"])
def test_stale_shards_are_recomputed(probe, data, tmp_path, evaluated_relations, change):
    arguments = ["lama", "--model", save_model(tmp_path / "m", *build_tiny_model()), "--data", data]
    evaluated_relations.stop_at = 3
    probe(*arguments)
    if change == "weights":
        save_model(tmp_path / "m", *build_tiny_model(seed=1))
    elif change == "data":
        write_json_lines(
            data / "ConceptNet/test.jsonl", [build_fact("A", "Rome", masked_sentences=["[MASK]"])]
        )
    else:
        for shard in Path("runs").rglob("*.parquet"):
            shard.write_bytes(shard.read_bytes()[:100])
    assert probe(*arguments).exit_code == 0
    assert len(evaluated_relations) == 3 + 11


def test_invalid_second_model_fails_before_evaluation(lama, tmp_path, evaluated_relations):
    model, tokenizer = build_tiny_model()
    assert (
        lama(
            "--model", save_model(tmp_path / "headless", model.bert, tokenizer), "--data", "sample"
        ).exit_code
        == 2
    )
    assert evaluated_relations == []


def format_template_row(text, relation="P19"):
    return json.dumps({"relation": relation, "template": text}) + "\n"


INVALID_INPUTS = [
    ({}, "--data nowhere", "no directory nowhere"),
    ({}, "--data lama/TREx", "no .jsonl files in a directory named"),
    ({"relations.jsonl": None}, "", "relations.jsonl: No such file"),
    ({"Squad/test.jsonl": None}, "", "test.jsonl: No such file"),
    ({"TREx/P19.jsonl": None}, "--relations P19", "TREx/P19.jsonl is missing"),
    ({"TREx/P19.jsonl": ""}, "", "P19.jsonl is empty"),
    ({"TREx/P19.jsonl": '\n{"sub_label": "A", "obj_l'}, "", "P19.jsonl, line 2: "),
    ({"TREx/P19.jsonl": '{"subject": "A"}'}, "", '"sub_label" is missing or empty. The keys there: subject'),
    ({"TREx/P19.jsonl": json.dumps(build_fact("A", ["B"]))}, "", 'line 1: "obj_label" must be text'),
    ({"TREx/P19.jsonl": json.dumps(build_fact("A" * 100_001, "B"))}, "", "over 100,000 characters"),
    ({"TREx/P19.jsonl": json.dumps(build_fact("A", "B", evidences="C"))}, "", "must be a list of objects"),
    ({"TREx/P9.jsonl": json.dumps(build_fact("A", "B"))}, "", "no template for TREx/P9"),
    (
        {"Squad/test.jsonl": json.dumps(build_fact("A", "B", masked_sentences=["C"]))},
        "",
        'line 1: "masked_sentences" has no [MASK]',
    ),
    ({}, "--relations place_of_brith", "Did you mean place_of_birth"),
    ({}, "--relations P91", "Did you mean P19?"),
    ({}, "--relations ConceptNet/IsA", "Did you mean ConceptNet?"),
    ({}, "--relations P166", "has no facts for it"),
    ({}, "--relations ,", "names no relation"),
    (
        {"t": format_template_row("[X] was born")},
        "--templates lama/t",
        "line 1: the template '[X] was born' needs",
    ),
    ({"t": format_template_row("Born in [Y]")}, "--templates lama/t", "needs [X]"),
    ({"t": format_template_row("[X] [Y] [Y]")}, "--templates lama/t", "one [Y]"),
    (
        {"t": format_template_row("[X] [Y]") + format_template_row("[Y] [X]")},
        "--templates lama/t",
        "line 2: a second template",
    ),
    (
        {"t": format_template_row("[X] [Y]", "P119")},
        "--templates lama/t",
        "line 1: Unknown relation 'P119'. Did you mean P19",
    ),
    ({"t": format_template_row("[X] [Y]", "Squad")}, "--templates lama/t", "takes no template"),
    ({"t": format_template_row("[X] [Y]")}, "--templates lama/t --protocol paper", "takes no --templates"),
    ({"v": "My words\nRome"}, "--vocab lama/v", "line 1: 'My words' is not one word"),
    ({"v": "\n"}, "--vocab lama/v", "is empty"),
    ({}, "--limit 0", "at least 1"),
    ({}, "--name ../up", "cannot name a run"),
    ({}, "--name a --name b", "one --name for each --model"),
    ({}, "--model ./nothing", "no model at ./nothing"),
    ({}, "--model lama", "with a config.json"),
    ({}, "--device abacus", "Cannot use the device"),
]


@pytest.mark.parametrize(
    ("files", "arguments", "message"), INVALID_INPUTS, ids=[case[2] for case in INVALID_INPUTS]
)
def test_invalid_input_exits_2_before_model_load(lama, data, monkeypatch, files, arguments, message):
    monkeypatch.setattr(ModelSource, "load_model", lambda source: pytest.fail("loaded a model"))
    for name, content in files.items():
        (data / name).unlink() if content is None else (data / name).write_text(content)
    result = lama("--data", data, *arguments.split())
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
    assert not Path("runs").exists()


def test_unknown_model_suggests_run_name(probe, bert_directory, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    shutil.copytree(bert_directory, "runs/my-first-run/model")
    result = probe("lama", "--model", "my-frist-run", "--data", "sample")
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert "Did you mean my-first-run" in result.stderr


@pytest.mark.slow
def test_help_and_reports_skip_heavy_imports(lama):
    lama("--data", "sample")
    script = """
import sys
from factlab.probes.cli import app as probe
from factlab.reports.cli import app as report
probe(["lama", "--help"], standalone_mode=False)
report(["list"], standalone_mode=False)
heavy = {"pandas"} & set(sys.modules)
report(["compare", "tiny-bert"], standalone_mode=False)
print("heavy:", sorted(heavy | {"torch", "transformers", "numba", "matplotlib"} & set(sys.modules)))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "| tiny-bert" in output
    assert output.endswith("heavy: []\n")
