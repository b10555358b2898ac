"""The tables of `probe qa`, and the calibration and `--by` tables, which ranking results share."""

import csv
import io
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from factlab.core.errors import InputError
from factlab.core.records import Result
from factlab.probes.choice import probe_facts
from factlab.probes.facts.aggregation import aggregate_metrics
from factlab.probes.qa.evaluation import METRIC_LABELS
from factlab.reports import build_report

COUNT = 200
MARKUP = "=<b>$x$</b> | \\input{a}\x1b"


def write_qa_result(run, *, rows=slice(None), columns=None, partial=(), kind="causal", **settings):
    rng = np.random.default_rng(list(run.encode()))
    confidences = rng.random(COUNT)
    is_correct = rng.random(COUNT) < confidences
    inputs = {"s_pop": np.arange(1, COUNT + 1) ** 2, MARKUP: [MARKUP, "plain"] * (COUNT // 2)}
    items = pd.DataFrame(
        {
            "relation": "PopQA",
            "row": range(COUNT),
            "template": 0,
            "question": [f"question {index}" for index in range(COUNT)],
            "answers": [["a"]] * COUNT,
            "prompt": f"the prompt of {run}",
            "confidence": confidences,
            **dict.fromkeys(METRIC_LABELS, is_correct.astype(float)),
            "echo": 0.03,
            "majority": 0.085,
        }
        | inputs
        | (columns or {})
    )[rows]
    defaults = {"scoring": "generation", "num_fewshot": 5, "examples": "abc", "chat_template": False}
    defaults |= {"protocol": "PopQA", "relations": {"PopQA": "hash"}, "max_new_tokens": 15, "limit": None}
    result = Result(
        probe="qa",
        task="popqa",
        run=run,
        partial=list(partial),
        settings=defaults | {"precision": "fp32"} | settings,
        provenance={
            "model": run,
            "in_memory": False,
            "fingerprint": run,
            "kind": kind,
            "title": "PopQA",
            "data": "official",
            "command": ["qa", "popqa", "--num-fewshot", str((defaults | settings)["num_fewshot"])],
            "measures": METRIC_LABELS,
            "compared": ["accuracy", "exact_match", "f1"],
            "mean_over": "facts",
            "input_columns": list(inputs),
            "protocol_departures": [],
        },
        timing={"seconds": 1.0, "items": len(items)},
        scores=aggregate_metrics(items, list(METRIC_LABELS), "facts", {"PopQA": Counter()}),
        items=items,
    )
    result.write(Path("runs", run, "results"))
    return result


def get_scores(report, table):
    return report.scores[report.scores["table"] == table].set_index(["run", "measure"])


def test_qa_scores_match_records_and_state_chat_difference():
    base, chat = write_qa_result("base"), write_qa_result("chat", chat_template=True)
    report = build_report(["base", "chat"], tables="qa")
    scores = pd.concat([get_scores(report, "popqa"), get_scores(report, "popqa calibration")]).loc["chat"]
    entry, base_entry = chat.scores["PopQA"], base.scores["PopQA"]
    assert list(scores.index) == ["accuracy", "exact_match", "f1", "abstained", "ece", "brier"]
    assert scores["value"].tolist() == pytest.approx([entry[metric] for metric in scores.index])
    assert scores.loc["accuracy", ["value_low", "value_high"]].tolist() == pytest.approx(
        entry["ci95"]["accuracy"]
    )
    for metric in ("accuracy", "brier"):
        assert scores.loc[metric, "difference"] == pytest.approx(entry[metric] - base_entry[metric])
    for metric in ("ece", "brier"):
        assert scores.loc[metric, "best"] == (entry[metric] < base_entry[metric])
    assert "echoing the question gives 0.030, and the most frequent answer 0.085" in str(report)
    assert any("used for chat, and not for base" in warning for warning in report.warnings)


@pytest.mark.parametrize("settings", [{"num_fewshot": 0}, {"examples": "other"}, {"max_new_tokens": 3}])
def test_qa_prompting_differences_are_warned_of_and_avoided(settings):
    write_qa_result("a")
    write_qa_result("b", **settings)
    assert "prompted differently" in " ".join(build_report(["a", "b"]).warnings)
    write_qa_result("a", **settings)
    report = build_report(["a", "b"])
    assert "prompted differently" not in " ".join(report.warnings)
    assert set(get_scores(report, "popqa").index.get_level_values("run")) == {"a", "b"}


def test_qa_base_model_is_repeated_beside_chat_and_plain_results():
    write_qa_result("base")
    write_qa_result("chat")
    write_qa_result("chat", chat_template=True)
    scores = build_report(["base", "chat"]).scores.query("measure == 'f1' and against == 'base'")
    assert scores["title"].tolist() == ["PopQA", "PopQA (chat-template on)"]


def test_qa_tables_are_labeled_and_paired_by_example_count():
    write_qa_result("chat", chat_template=True, num_fewshot=0)
    write_qa_result("chat", chat_template=True)
    write_qa_result("t5", kind="text-to-text")
    scores = build_report(["chat", "t5"]).scores.query("measure == 'f1'")
    assert scores.groupby("title")["run"].agg(list).to_dict() == {
        "PopQA (num-fewshot 0)": ["chat"],
        "PopQA (num-fewshot 5)": ["chat", "t5"],
    }


def test_qa_marks_masked_model_and_shared_subset():
    write_qa_result("a")
    write_qa_result("bert", protocol="ranking", scoring="masks", num_fewshot=0, partial=["ranks"])
    limited = write_qa_result("b", rows=slice(None, None, -4), limit=50, partial=["--limit 50"])
    report = build_report(["a", "bert"])
    assert get_scores(report, "popqa")["partial"].groupby("run").any().to_dict() == {"a": False, "bert": True}
    assert "bert: a masked model ranks" in " ".join(report.warnings)
    scores = build_report(["a", "b"]).scores
    assert scores["partial"].all()
    assert scores.query("run == 'b' and measure == 'ece'")["value"].item() == limited.scores["PopQA"]["ece"]


def test_qa_questions_with_other_answers_are_not_paired():
    write_qa_result("a")
    write_qa_result("b", columns={"answers": [["b"]] * COUNT}, relations={"PopQA": "other"})
    assert build_report(["a", "b"]).scores["difference"].isna().all()


def test_calibration_omits_run_without_confidences():
    write_qa_result("a")
    write_qa_result("served", columns={"confidence": np.nan})
    report = build_report(["a", "served"], tables="calibration")
    assert set(report.scores["run"]) == {"a"}
    assert "served: no confidences" in str(report)


def test_calibration_warns_of_items_without_confidence():
    write_qa_result("served", columns={"confidence": [np.nan] * 3 + [0.5] * (COUNT - 3)})
    assert "no log-probabilities: 3." in " ".join(build_report("served", tables="calibration").warnings)


def test_breakdown_pairs_items_within_quantile_bins():
    first, second = write_qa_result("a"), write_qa_result("b", rows=slice(None, None, -1))
    scores = get_scores(build_report(["a", "b"], by="s_pop"), "popqa by s_pop").loc["b"]
    means = [result.items.groupby(result.items["row"] // 40)["accuracy"].mean() for result in (first, second)]
    assert scores["key"].tolist()[:2] == ["1 to 1600", "1681 to 6400"]
    assert scores["value"].tolist() == pytest.approx(means[1].tolist())
    assert scores["difference"].tolist() == pytest.approx((means[1] - means[0]).tolist())
    assert scores["p_holm"].notna().all()
    assert "differs between the runs" in " ".join(build_report(["a", "b"], by="confidence").warnings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "spop"}, "Did you mean s_pop"),
        ({"by": "answers"}, "column of lists"),
        ({"by": "s_pop", "tables": "cost"}, "--by needs a result"),
    ],
)
def test_invalid_breakdown_column_is_refused(options, message):
    write_qa_result("a")
    with pytest.raises(InputError, match=message):
        build_report("a", **options)


@pytest.mark.slow
def test_breakdown_text_stays_text_in_every_format_and_plot():
    write_qa_result("a")
    report = build_report("a", by=MARKUP)
    for text in map(report.render, ["markdown", "latex", "html"]):
        assert "\x1b" not in text
        assert "<b>$x$" not in text
    assert "\\input{a}" not in report.render("latex")
    assert not any(
        cell.startswith("=") for row in csv.reader(io.StringIO(report.render("csv"))) for cell in row
    )
    figures = report.plots()
    assert list(figures) == [
        "scores-popqa",
        "by-popqa-1",
        "popularity-popqa",
        "reliability-popqa",
        "coverage-popqa",
    ]
    (axes,) = figures["popularity-popqa"].axes
    assert (axes.get_xscale(), len(axes.lines[0].get_xdata()), len(axes.collections)) == ("log", 10, 1)


@pytest.mark.slow
def test_facts_pair_with_earlier_result_and_break_down_by_fact(bert_directory):
    cities = ["Paris", "Rome|Oslo", "Oslo", "Berlin"]
    rows = [{"subject": f"s{index}", "object": cities[index % 4], "rank": index % 3} for index in range(12)]
    options = {"templates": ["[X] is in [Y] .", "[Y] has [X] ."], "scoring": "masks"}
    result = probe_facts(rows, bert_directory, name="new", runs="runs", **options)
    provenance = result.provenance | {"compared": ["p@1", "mrr", "p@10"], "input_columns": []}
    replace(
        result,
        items=result.items.drop(columns=["confidence", "agreement", "recall@5", "recall@10", "input_rank"]),
        scores={key: {"n": entry["n"]} for key, entry in result.scores.items()},
        provenance=provenance,
    ).write(Path("runs/old/results"))
    for names in (["new", "old"], ["old", "new"]):
        report = build_report(names, by="rank")
        assert get_scores(report, "facts")["difference"].dropna().tolist() == [0, 0, 0]
        calibration = get_scores(report, "facts calibration").loc["new"]["value"]
        assert len(calibration) == 4
        assert calibration.tolist() == pytest.approx(
            [result.scores["facts"][name] for name in calibration.index]
        )
        breakdown = get_scores(report, "facts by rank").loc["old"]
        assert breakdown["n"].tolist() == [4, 4, 4]
        assert breakdown["value"].tolist() == pytest.approx(
            result.items.groupby("input_rank")["p@1"].mean().tolist()
        )
