import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from factlab.probes.lama import probe_lama, probe_lama_together
from factlab.reports import build_report, compare
from support.reports import get_table_scores


def parse_table_row(markdown, run):
    line = next(line for line in markdown.splitlines() if line.startswith(f"| {run} "))
    return [cell.strip().replace("**", "") for cell in line.split("|")[2:-1]]


@pytest.mark.slow
def test_overview_has_titled_table_per_protocol(report, bert_directory, roberta_directory):
    results = probe_lama_together([bert_directory, roberta_directory], data="sample", runs="runs")
    probe_lama(bert_directory, data="sample", runs="runs", protocol="paper", relations="Squad")
    output = report("compare", "tiny-bert", "tiny-roberta", "--table=1").stdout
    _, lama, paper = re.split("(?m)^## ", output)
    assert lama.startswith("Table 1: LAMA MRR, lama protocol")
    for result in results:
        assert parse_table_row(lama, result.run) == [
            f"{result.scores[key]['mrr']:.3f}†" for key in ("ConceptNet", "Google_RE", "Squad", "TREx")
        ]
        assert result.key in lama
    assert "† Partial, not comparable with published figures: the model-written sample." in lama
    assert [cell == "-" for cell in parse_table_row(paper, "tiny-bert")] == [True, True, False, True]
    assert parse_table_row(paper, "tiny-roberta") == ["-"] * 4
    report("compare", "tiny-bert", "tiny-roberta", "--protocol", "paper", "--table", 1, "--out", "table.md")
    assert Path("table.md").read_text(encoding="utf-8") == f"## {paper}"


@pytest.mark.parametrize("metric", ["mrr", "p@1", "p@10"])
@pytest.mark.parametrize("protocol", ["lama", "paper"])
def test_lama_scores_match_record(bert_directory, protocol, metric):
    result = probe_lama(bert_directory, data="sample", runs="runs", protocol=protocol)
    scores = build_report("tiny-bert", measure=metric).scores
    assert len(scores) == 4 + 11
    for score in scores.itertuples():
        entry = result.scores[score.key]
        assert (score.value, score.n) == (pytest.approx(entry[metric]), entry["n"])


def test_lama_score_intervals_match_record(bert_directory):
    scores = probe_lama(bert_directory, data="sample", runs="runs", progress=False).scores
    report = build_report("tiny-bert", intervals=True, tables=[1, 4])
    for score in report.scores.itertuples():
        assert [score.value_low, score.value_high] == pytest.approx(scores[score.key]["ci95"]["mrr"])
    assert "{:.3f} ({:.3f} to {:.3f})".format(scores["TREx"]["mrr"], *scores["TREx"]["ci95"]["mrr"]) in str(
        report
    )
    assert " to 0." not in str(build_report("tiny-bert"))


def test_overview_shows_best_score_difference_and_verdict(make_run):
    ranks = np.random.default_rng(0).integers(2, 9, 200)
    make_run("a", ranks)
    make_run("b", np.where(np.arange(200) >= 80, ranks - 1, ranks))  # T-REx only
    report = build_report(["a", "b"])
    datasets, relations = get_table_scores(report, "1"), get_table_scores(report, "4")
    assert datasets.loc["TREx", "best"].tolist() == [False, True]
    assert not datasets.loc["Squad", "best"].any()
    assert datasets.loc[("TREx", "b"), "difference"] == pytest.approx(
        np.mean(1 / (ranks - 1)[80:] - 1 / ranks[80:])
    )
    assert relations.loc[("TREx/P36", "b"), "name"] == "capital"
    assert relations["p_holm"].min() == pytest.approx(11 * relations["p"].min())
    assert "b against a: higher on T-REx; no clear difference on ConceptNet, Google-RE, SQuAD." in str(report)
    assert "Intervals cover the test items alone" in str(report)
    assert (
        report.table(4).loc[("lama", "TREx/P36", "capital"), "b"] == relations.loc[("TREx/P36", "b"), "value"]
    )


def test_difference_from_identical_run_is_zero(make_run):
    make_run("a")
    shutil.copytree("runs/a", "runs/copy")
    for names in (["a", "a"], ["a", "copy"]):
        report = build_report(names)
        differences = report.scores.dropna(subset="against")
        assert len(differences) == 15
        assert not differences[["difference", "best"]].to_numpy().any()
        assert (differences["p"] == 1).all()
        assert report.cases.empty


def test_interval_is_independent_of_other_runs(make_run):
    for name in "abc":
        make_run(name)
    two_runs, three_runs = (get_table_scores(build_report(list(names)), "1") for names in ("ac", "abc"))
    assert two_runs.loc[("TREx", "c"), "low"] == pytest.approx(three_runs.loc[("TREx", "c"), "low"], abs=1e-7)


def test_pairs_compares_every_run_with_every_other(make_run):
    for name in "abc":
        make_run(name)
    report, two_run_report = (
        build_report(list("abc"), pairs=True, tables=1),
        build_report(["b", "c"], tables=1),
    )
    columns = ["key", "run", "against", "difference", "low", "high"]
    actual, expected = report.scores.query("table == 'pairs'"), two_run_report.scores.dropna(subset="against")
    assert actual[columns].to_numpy().tolist() == expected[columns].to_numpy().tolist()
    assert all(f"Verdict on {pair}:" in str(report) for pair in ("b against a", "c against a", "c against b"))


@pytest.mark.slow
def test_notes_warn_of_different_tokenizers_in_paper_protocol(bert_directory, roberta_directory):
    for directory in (bert_directory, roberta_directory):
        probe_lama(directory, data="sample", runs="runs", protocol="paper")
    assert "TREx answers that score 0 as several tokens (tiny-bert" in compare(["tiny-bert", "tiny-roberta"])


@pytest.mark.slow
def test_notes_omit_absolute_paths(bert_directory, roberta_directory, data, probe):
    vocab_path = data / "common_vocab_cased.txt"
    probe(
        "lama", "--model", bert_directory, "--model", roberta_directory, "--data", data, "--vocab", vocab_path
    )
    text = compare(["tiny-bert", "tiny-roberta"])
    assert "probed with tiny-roberta" in text
    assert str(bert_directory.parents[1].name) not in text
