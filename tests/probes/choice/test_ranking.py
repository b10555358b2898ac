import itertools
import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from factlab.core.errors import InputError
from factlab.probes.choice import probe_bear, probe_facts, probe_mlama, probe_pararel
from factlab.probes.choice.custom_facts import CustomFactsConfig, CustomFactsProbe
from factlab.probes.choice.items import OptionRanker
from factlab.reports import build_report
from support import reference
from support.builders import (
    build_fact,
    build_tiny_decoder,
    build_tiny_model,
    fix_logits,
    save_model,
    write_json_lines,
)

TEMPLATE = "[X] is in [Y] ."
TEMPLATES = [TEMPLATE, "[Y] has [X].", "see [X] near [Y]"]
CITIES = ["Paris", "New York", "Rome", "Oslo"]
ROWS = [build_fact(f"thing {number}", CITIES[number % 4]) for number in range(10)]


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("models") / "tiny-gpt2", *build_tiny_decoder("gpt2"))


@pytest.fixture
def bear():
    metadata = {"templates": TEMPLATES, "answer_space_labels": [*CITIES, "Lima"]}
    write_json_lines(Path("bear/P1.jsonl"), ROWS)
    write_json_lines(Path("bear/P2.jsonl"), ROWS[:3])
    Path("bear/metadata_relations.json").write_text(json.dumps({"P1": metadata, "P2": metadata}))
    return "bear"


def write_table(text, name="facts.csv"):
    Path(name).write_text(text, encoding="utf-8")
    return name


def read_relations(path, **options):
    return CustomFactsProbe(CustomFactsConfig(path, **options)).read_benchmark().relations


def test_bear_accuracy_is_mean_over_facts_and_templates(bear, monkeypatch):
    monkeypatch.setattr("factlab.probes.choice.probe.SHARD_STATEMENTS", 40)
    model, tokenizer = build_tiny_decoder("gpt2")

    def predict_option(template, subject):
        texts = [template.replace("[X]", subject).replace("[Y]", option) for option in [*CITIES, "Lima"]]
        texts = [text[0].upper() + text[1:] for text in texts]
        return np.argmax(
            [reference.score_statement(model, tokenizer, text, "", "", "log-likelihood") for text in texts]
        )

    is_correct = np.array(
        [
            [predict_option(template, row["sub_label"]) == index % 4 for template in TEMPLATES]
            for index, row in enumerate(ROWS)
        ]
    )
    is_correct = np.vstack([is_correct, is_correct[:3]])
    entry = probe_bear(model, tokenizer, data=bear).scores["BEAR"]
    assert (entry["n"], entry["accuracy"], entry["chance"]) == pytest.approx((13, is_correct.mean(), 0.2))
    assert entry["by_template"] == pytest.approx(is_correct.mean(0))
    assert entry["template_sd"] == pytest.approx(is_correct.mean(0).std(ddof=1))
    assert (
        probe_bear(model, tokenizer, data=bear, template_index=1).scores["BEAR"]["accuracy"]
        == is_correct[:, 1].mean()
    )


def test_pararel_metrics_match_definitions():
    write_json_lines(
        Path("p/pattern_data/graphs_json/P1.jsonl"), [{"pattern": template} for template in TEMPLATES]
    )
    write_json_lines(Path("p/pattern_data/graphs_json/P2.jsonl"), [{"pattern": TEMPLATE}])
    for name in ("P1", "P2"):
        write_json_lines(Path(f"p/trex_lms_vocab/{name}.jsonl"), ROWS)
    result = probe_pararel(*build_tiny_decoder("llama"), data="p")
    predictions = result.items["predictions"].str[0].to_numpy().reshape(10, 3)
    is_correct = predictions == np.array([row["obj_label"] for row in ROWS])[:, None]
    agree = np.mean([predictions[:, a] == predictions[:, b] for a, b in itertools.combinations(range(3), 2)])
    names = ["accuracy", "first_accuracy", "consistent_accuracy", "consistency"]
    entry = result.scores["ParaRel"]
    assert [entry[name] for name in names] == pytest.approx(
        [is_correct.mean(), is_correct[:, 0].mean(), is_correct.all(1).mean(), agree]
    )
    assert 0 < agree < 1
    assert entry["skipped"] == {"its relation has one pattern": 10}


def test_mlama_command_matches_api(probe, bert_directory):
    write_json_lines(
        Path("m/de/templates.jsonl"),
        [{"relation": "P1", "template": TEMPLATE}, {"relation": "P2", "template": "[X]"}],
    )
    write_json_lines(Path("m/de/P1.jsonl"), ROWS)
    write_json_lines(Path("m/de/P2.jsonl"), ROWS)
    printed = json.loads(
        probe("lama", "--language=DE", "--data=m", "--model", bert_directory, "--json").stdout
    )
    assert printed["scores"] == probe_mlama("de", bert_directory, data="m").scores
    assert (printed["task"], printed["settings"]["scoring"], printed["scores"]["mLAMA"]["n"]) == (
        "mlama-de",
        "masks",
        10,
    )
    assert printed["scores"]["mLAMA/P2"]["p@1"] is None
    assert "It has de." in probe("lama", "--language=fr", "--data=m", "--model", bert_directory).stderr


def test_ranking_handles_multiple_answers_aliases_and_ties():
    model, tokenizer = fix_logits(*build_tiny_model(), {"Paris": 3, "Rome": 2, "Oslo": 2, "Lima": 1})
    path = write_table(
        "subject,object,aliases\na,Rome,\nb,Lima,\nb,Paris,\nc,Oslo|Rome,\nd,Cairo,Paris\ne,Rome,\n"
    )
    result = probe_facts(path, model, tokenizer, templates=TEMPLATE, scoring="masks")
    assert result.items["rank"].tolist() == [3, 1, 2, 5, 3]  # the spelling Paris stays with the option Paris
    assert result.items["tied"].tolist() == [True, False, False, False, True]
    entry = result.scores["facts"]
    assert (entry["n"], entry["p@1"], entry["majority"], entry["chance"]) == pytest.approx(
        (5, 0.2, 0.6, 7 / 25)
    )


def test_ranking_counts_skipped_facts(gpt2):
    rows = ["one,a,Rome", "one,b,Rome", "two,c,", "two,d,Oslo", f"two,{'e ' * 70},Rome", "two,f,Lima"]
    path = write_table("\n".join(["relation,subject,object", *rows]))
    scores = probe_facts(path, gpt2, templates=TEMPLATE).scores
    assert (scores["facts/one"]["p@1"], scores["facts"]["n"]) == (None, 2)
    reasons = {
        "its relation has one option": 2,
        "empty subject or object": 1,
        "a statement is too long for the model": 1,
    }
    assert scores["facts"]["skipped"] == reasons
    with_options = probe_facts(path, gpt2, templates=TEMPLATE, options=["Rome", "Oslo"]).scores["facts/two"]
    assert with_options["skipped"]["the answer is not among the options"] == 1
    with pytest.raises(InputError, match="not among the options"):
        probe_facts(path, gpt2, templates=TEMPLATE, options=["x", "y"])
    with pytest.raises(InputError, match="can be asked no fact: a statement is too long"):
        probe_facts(path, gpt2, templates="a " * 70 + TEMPLATE)


def test_ranking_counts_unknown_options():
    def score_objects(*objects):
        path = write_table(
            "subject,object\n" + "".join(f"{index},{name}\n" for index, name in enumerate(objects))
        )
        return probe_facts(path, *build_tiny_model(), templates=TEMPLATE).scores["facts"]

    entry = score_objects("東", "京", "Rome")
    assert (entry["n"], entry["unknown"], entry["tied"]) == (3, 2, 2)
    for objects, message in [("東京", "cannot tell any options apart"), ("a\u200b", "has 0 tokens")]:
        with pytest.raises(InputError, match=message):
            score_objects(*objects)


def test_facts_reader_accepts_column_and_value_variants():
    rows = [
        {"subject": "a", "object": 1879.0, "relations": "r", "alias": "x"},
        {"subject": "b", "object": 1879, "relations": "R."},
    ]
    (relation,) = read_relations(write_json_lines(Path("facts.jsonl"), rows), templates=TEMPLATE)
    assert (relation.name, relation.spellings) == ("r", [["1879", "x"]])
    assert read_relations(write_table("subject,object,aliases\na,b\nc,d,e"), templates=TEMPLATE)[
        0
    ].options == ["b", "d"]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet", "xlsx"])
def test_facts_reader_preserves_answer_text(suffix):
    answers = ["NA", "None", "007", "1879", "a, b"]
    table = pd.DataFrame(
        {"Subject ": list("abcde"), "OBJECT": answers, "template": [TEMPLATE, *[None] * 4], "relation": "r"}
    )
    path = f"facts.{suffix}"
    {
        "csv": lambda: table.to_csv(path, sep=";", index=False, encoding="utf-8-sig"),
        "tsv": lambda: table.to_csv(path, sep="\t", index=False),
        "jsonl": lambda: table.to_json(path, orient="records", lines=True),
        "parquet": lambda: table.to_parquet(path),
        "xlsx": lambda: table.astype(object).replace({"1879": 1879}).to_excel(path, startrow=2, index=False),
    }[suffix]()
    (relation,) = read_relations(path)
    assert relation.options == answers
    assert {question.templates[0].text for question in relation.questions} == {TEMPLATE}


def test_facts_reader_parses_lists_and_templates():
    rows = [
        {"subject": "a", "object": ["x", "y"], "template": TEMPLATES[0]},
        {"subject": "b", "object": "z", "aliases": ["zed", "zee"], "template": TEMPLATES[0]},
        {"subject": "a", "object": 7, "template": TEMPLATES[1]},
    ]
    first, second = read_relations(write_json_lines(Path("facts.jsonl"), rows))
    assert (first.spellings, first.questions[0].answers) == ([["x"], ["y"], ["z", "zed", "zee"]], ("x", "y"))
    assert second.options == ["7"]


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("name,object\na,b", [], "no column 'subject'. Its columns: name, object."),
        ("subject,object\na,['b'] c", [], "line 2: 'object' is a list that is"),
        ("relation,subject,object,template\nr,a,b,[X] in [Y]\nr,a,c,[X] at [Y]", [], "other answers under"),
        ("subject,object\na,b", [], "line 2: there is no template"),
        ("subject,object,template\na,b,[X] is", [], "line 2: the template '[X] is' needs"),
        ("subject,object,relation\na,b,r\nc,d,", ["--template", TEMPLATE], "line 3: the relation is empty"),
        ("subject,object\na,b", ["--template", TEMPLATE], "one option"),
        ("subject,object\na,b\nc,d", ["--template", TEMPLATE, "--wrong=facts.csv"], "is not a list of wrong"),
    ],
)
def test_facts_invalid_input_exits_2_before_model_load(probe, text, arguments, message):
    result = probe("facts", write_table(text), "--model=none", *arguments)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


def test_facts_command_writes_wrong_answers(probe, gpt2):
    path = write_table(
        "subject,object\n" + "".join(f"={index},{name}\n" for index, name in enumerate(CITIES))
    )
    for _ in range(2):
        result = probe("facts", path, "--model", gpt2, "--template", TEMPLATE, "--wrong=wrong.csv")
    wrong = pd.read_csv("wrong.csv")
    assert f"Wrong in {len(wrong)} of 4" in result.stdout
    assert set(wrong["answer"] == wrong["prediction"]) == {False}
    assert wrong["subject"].str.startswith("'=").all()


def test_ranking_resumes_after_interrupt(bear, gpt2, monkeypatch):
    calls, rank_options = [], OptionRanker.rank_options

    def fail_second_call(*arguments):
        calls.append(arguments[0]._key)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return rank_options(*arguments)

    uninterrupted = probe_bear(gpt2, data=bear)
    monkeypatch.setattr(OptionRanker, "rank_options", fail_second_call)
    with pytest.raises(KeyboardInterrupt):
        probe_bear(gpt2, data=bear, runs="runs")
    assert probe_bear(gpt2, data=bear, runs="runs").scores == uninterrupted.scores
    assert calls == ["BEAR/P1", "BEAR/P2", "BEAR/P2"]


@pytest.mark.slow
def test_report_pairs_shared_items(bear, gpt2, bert_directory, probe):
    causal = probe_bear(gpt2, data=bear, runs="runs")
    masked = probe_bear(bert_directory, data=bear, runs="runs", template_index=2, relations="P1")
    report = build_report(["tiny-gpt2", "tiny-bert"])
    shared = causal.scores["BEAR/P1"]["by_template"][2]
    assert report.table("bear").to_numpy()[0] == pytest.approx([shared, masked.scores["BEAR"]["accuracy"]])
    assert "scoring (tiny-gpt2 log-likelihood, tiny-bert within-word)" in str(report)
    assert probe(*shlex.split(str(report).partition("all: `probe ")[2].partition("`")[0])).exit_code == 0
    scores = build_report(["tiny-gpt2", "tiny-bert"]).scores.query("measure == 'accuracy'")
    assert scores["key"].tolist() == np.repeat(["BEAR", "BEAR/P1", "BEAR/P2"], 2).tolist()
    assert scores["value"][0] == pytest.approx(causal.scores["BEAR"]["accuracy"])
    assert scores["low"][1] < scores["difference"][1] < scores["high"][1]


def test_report_separates_results_with_other_options(gpt2):
    path = write_table("subject,object\n" + "".join(f"{index},{name}\n" for index, name in enumerate(CITIES)))
    for name, options in [("a", None), ("b", [*CITIES, "Lima"])]:
        probe_facts(path, gpt2, templates=TEMPLATE, options=options, name=name, runs="runs")
    report = build_report(["a", "b"])
    assert report.scores["run"].nunique() == 1
    assert "had other facts, templates or options" in str(report)


@pytest.mark.slow
def test_report_prefers_equal_scoring(bear, bert_directory):
    for name, scoring in [("a", "within-word"), ("b", "within-word"), ("a", "masks")]:
        probe_bear(bert_directory, data=bear, name=name, scoring=scoring, runs="runs")
    assert set(build_report(["a", "b"]).scores["difference"].dropna()) == {0}


@pytest.mark.parametrize(
    "change", [{"templates": []}, {"answer_space_labels": []}, {"answer_space_labels": "Rome, Oslo"}]
)
def test_bear_metadata_requires_templates_and_answers(bear, change):
    metadata = {"templates": TEMPLATES, "answer_space_labels": CITIES} | change
    Path("bear/metadata_relations.json").write_text(json.dumps({"P1": metadata}))
    with pytest.raises(InputError, match="is not BEAR's list"):
        probe_bear("none", data=bear)
