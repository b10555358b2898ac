"""The validation of stored results, and which of them are outdated."""

import json
from pathlib import Path

import pytest

from factlab.core.errors import InputError
from factlab.probes import finetune
from factlab.probes.choice import probe_facts
from factlab.probes.finetune import probe_glue
from factlab.probes.lama import probe_lama
from factlab.reports import build_report, compare
from support.reports import write_facts

RUN_OPTIONS = {"runs": "runs", "name": "mine", "progress": False}


def probe_new_facts(model, file_name, count, **options):
    return probe_facts(
        write_facts(file_name, count), model, templates="[X] is in [Y] .", **RUN_OPTIONS | options
    )


def get_item_counts(key):
    scores = build_report(["mine"]).scores
    return set(scores.loc[scores["key"] == key, "n"])


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda text: text[:200], "not a valid factlab result"),
        (lambda text: "[]", "not a valid factlab result"),
        (lambda text: json.dumps(json.loads(text) | {"settings": {}}), "not a valid factlab result"),
        (lambda text: json.dumps(json.loads(text) | {"format": 2}), "newer factlab"),
    ],
)
def test_corrupt_or_newer_record_is_named(report, bert_directory, mutate, message):
    path = Path(
        f"runs/tiny-bert/results/{probe_lama(bert_directory, data='sample', runs='runs', limit=1).key}.json"
    )
    path.write_text(mutate(path.read_text()))
    cli_result = report("compare", "tiny-bert")
    assert cli_result.exit_code == 2
    assert f"{path} " in cli_result.stderr
    assert message in cli_result.stderr


@pytest.mark.parametrize("corrupt", [lambda path: path.unlink(), lambda path: path.write_bytes(b"PAR1")])
def test_corrupt_items_file_is_named(make_run, corrupt):
    corrupt(path := Path(f"runs/a/results/{make_run('a').key}.parquet"))
    with pytest.raises(InputError, match=f"{path} is not a valid"):
        compare("a")


@pytest.mark.parametrize(
    ("mutate", "field"),
    [
        (lambda record: record["timing"].clear(), "timing.seconds"),
        (lambda record: record["provenance"].update(vocab=None), "provenance.vocab"),
        (lambda record: record["provenance"].update(compared=["mrr"]), "settings.relations"),
        (lambda record: record["scores"].pop("TREx/P19"), "scores.TREx/P19"),
        (lambda record: record["scores"].pop("TREx"), "scores.TREx"),
    ],
)
def test_invalid_field_is_named(make_run, mutate, field):
    path = Path(f"runs/a/results/{make_run('a').key}.json")
    record = json.loads(path.read_text(encoding="utf-8"))
    mutate(record)
    path.write_text(json.dumps(record))
    with pytest.raises(InputError, match=f"{path} .*{field}"):
        compare("a")


def test_edited_facts_outdate_result_but_limit_does_not(bert_directory):
    probe_new_facts(bert_directory, "facts.csv", 8)
    probe_new_facts(bert_directory, "facts.csv", 8, limit=3)
    assert get_item_counts("facts") == {8}
    probe_new_facts(bert_directory, "facts.csv", 7)
    assert get_item_counts("facts") == {7}


@pytest.mark.slow
def test_edited_lama_rows_outdate_result(bert_directory, data):
    for _ in range(2):
        path = data / "TREx/P19.jsonl"
        path.write_text("".join(path.read_text(encoding="utf-8").splitlines(True)[1:]), encoding="utf-8")
        result = probe_lama(bert_directory, data=data, **RUN_OPTIONS)
    probe_lama(bert_directory, data=data, relations="P19", limit=2, **RUN_OPTIONS)
    assert get_item_counts("TREx/P19") == {result.scores["TREx/P19"]["n"]}


@pytest.mark.slow
def test_edited_glue_rows_outdate_result(bert_directory):
    lines = (
        (Path(finetune.__file__).parent / "sample/SST-2/dev.tsv").read_text(encoding="utf-8").splitlines(True)
    )
    for count, limit in [(9, None), (8, None), (8, 3)]:
        for name in ("train.tsv", "dev.tsv"):
            Path(name).write_text("".join(lines[: 1 + count]), encoding="utf-8")
        probe_glue("sst2", bert_directory, data=".", steps=1, limit=limit, **RUN_OPTIONS)
    assert get_item_counts("sst2") == {8}
    assert [
        "| CoLA" in str(build_report(["mine"], intervals=intervals)).replace("  ", "")
        for intervals in (False, True)
    ] == [True, False]


def test_partial_probe_of_edited_facts_outdates_full_result(bert_directory):
    probe_new_facts(bert_directory, "facts.csv", 8)
    probe_new_facts(bert_directory, "facts.csv", 9, limit=3)
    assert get_item_counts("facts") == {3}
    assert "their input has changed: 1." in str(build_report(["mine"]))


def test_partial_probe_of_edited_template_outdates_full_lama_result(bert_directory, data):
    probe_lama(bert_directory, data=data, **RUN_OPTIONS)
    path = data / "relations.jsonl"
    path.write_text(path.read_text(encoding="utf-8").replace("[Y]", "the [Y]"), encoding="utf-8")
    result = probe_lama(bert_directory, data=data, relations="P19", **RUN_OPTIONS)
    assert get_item_counts("TREx") == {result.scores["TREx"]["n"]}
