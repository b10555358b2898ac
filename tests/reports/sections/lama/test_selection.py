import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from factlab.core.errors import InputError
from factlab.probes.choice import probe_facts
from factlab.probes.lama import probe_lama, probe_lama_together
from factlab.reports import build_report, compare
from support.reports import get_table_scores

STORED_DIRECTORY = Path(__file__).parents[3] / "stored"


@pytest.fixture
def stored_options():
    """Copy the results that version 0.5.0 wrote, and return the options that reproduce them."""
    shutil.copytree(STORED_DIRECTORY / "release-0.5.0", ".", dirs_exist_ok=True)
    return {"model": STORED_DIRECTORY / "start", "runs": "runs", "precision": "fp32"}


def get_scores_by_run(report, key):
    return report.scores[report.scores["key"] == key].drop_duplicates("run").set_index("run")


@pytest.mark.slow
def test_selection_prefers_most_shared_rows_then_newest(report, bert_directory, data):
    def probe_key(name, **options):
        return probe_lama(bert_directory, name=name, runs="runs", **{"data": data} | options).key

    full = probe_key("a")
    older, newer = probe_key("a", limit=5, precision="fp32"), probe_key("a", limit=5, precision="bf16")
    other = probe_key("b", limit=5, precision="fp32")
    for name in "ab":
        probe_key(name, limit=2)
    output = report("compare", "a", "b").stdout
    assert re.findall(r"`(lama-\S*)`", output) == [newer, other] != [older, other]
    assert "The fullest lama-protocol results of a, b differ in their limit." in output
    assert full in report("compare", "a").stdout


def test_different_candidates_are_refused_with_working_command(
    report, probe, bert_directory, roberta_directory
):
    for directory in (bert_directory, roberta_directory):
        probe_lama(directory, data="sample", runs="runs", relations="P19,Squad")
    cli_result = report("compare", "tiny-bert", "tiny-roberta")
    assert (cli_result.exit_code, cli_result.stdout) == (2, "")
    assert "differ in their candidates" in cli_result.stderr
    assert probe(*shlex.split(cli_result.stderr.partition("together: probe ")[2])).exit_code == 0
    assert report("compare", "tiny-bert", "tiny-roberta").exit_code == 0


@pytest.mark.slow
def test_selection_prefers_full_vocabulary_to_later_shared_one(report, bert_directory, roberta_directory):
    single_model_result = probe_lama(bert_directory, data="sample", runs="runs")
    probe_lama_together([bert_directory, roberta_directory], data="sample", runs="runs")
    assert single_model_result.key in report("compare", "tiny-bert").stdout
    assert "probed with" in report("compare", "tiny-roberta").stdout


def test_paper_results_with_different_limits_are_paired(bert_directory):
    for name, limit in [("few", 2), ("more", 3)]:
        probe_lama(
            bert_directory,
            protocol="paper",
            data="sample",
            limit=limit,
            name=name,
            runs="runs",
            progress=False,
        )
    scores = build_report(["few", "more"], tables="1").scores
    assert scores["difference"].dropna().tolist() == [0] * 4


@pytest.mark.slow
def test_different_subsets_are_compared_on_shared_facts(bert_directory, data, probe):
    full_result = probe_lama(bert_directory, name="a", data="sample", runs="runs", precision="fp32")
    path = data / "TREx" / "P19.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[::-1]).replace("Kafka", "Kafkas"))
    Path("t.jsonl").write_text(json.dumps({"relation": "P30", "template": "[X] lies in [Y] ."}))
    options = {"relations": "P19,P30", "templates": "t.jsonl", "limit": 19, "precision": "fp32"}
    probe_lama(bert_directory, name="b", data=data, runs="runs", **options)
    report = build_report(["a", "b"])
    shared = full_result.items.query("relation == 'TREx/P19' and row > 1")
    datasets = get_table_scores(report, "1")
    assert datasets.loc["TREx", "n"].tolist() == [len(shared)] * 2
    assert datasets.loc["TREx", "value"].tolist() == pytest.approx([(1 / shared["rank"]).mean()] * 2)
    assert datasets.loc["Squad"].index.tolist() == ["a"]
    assert "scored on the facts that its runs share" in str(report)
    assert probe(*shlex.split(str(report).partition("together: `probe ")[2].partition("`")[0])).exit_code == 0
    assert "share" not in compare(["a", "b"])


@pytest.mark.slow
def test_limited_control_does_not_narrow_table(bert_directory):
    for name, limit in [("uu", None), ("vw", None), ("uu19", 2)]:
        result = probe_lama(bert_directory, name=name, data="sample", runs="runs", limit=limit)
    report = build_report(["uu", "vw"])
    assert get_table_scores(report, "1").loc[("TREx", "vw"), "n"] > result.scores["TREx"]["n"]
    assert "uu19" not in set(report.scores["run"])
    assert "Left out where they lack these facts or candidates: uu19." in str(report)


def test_disjoint_results_are_refused(bert_directory):
    for relation in ("P19", "P30"):
        probe_lama(bert_directory, name=relation, data="sample", runs="runs", relations=relation)
    with pytest.raises(InputError, match=r"differ in their relations.*probe lama"):
        compare(["P19", "P30"])


def test_doubled_conceptnet_is_flagged_and_never_paired(stored_options):
    report = build_report("doubled")
    assert any("ConceptNet result of doubled is doubled" in warning for warning in report.warnings)
    current = probe_lama(data="lama", vocab="full", name="current", **stored_options).scores["ConceptNet"]
    stored = get_scores_by_run(report, "ConceptNet").loc["doubled"]
    assert (stored["n"], stored["partial"], current["n"]) == (8, True, 4)
    assert [stored["value_low"], stored["value_high"]] == pytest.approx(current["ci95"]["mrr"])

    report = build_report(["doubled", "current"])
    assert get_scores_by_run(report, "ConceptNet")["n"].to_dict() == {"current": 4}
    assert get_scores_by_run(report, "TREx").loc["current", "difference"] == pytest.approx(0)
    assert "rule for ConceptNet" in str(report)

    probe_lama(data="lama", vocab="full", name="doubled", **stored_options)
    report = build_report(["doubled", "current"])
    assert get_scores_by_run(report, "ConceptNet")["n"].tolist() == [4, 4]
    assert "is doubled" not in str(report)


def test_first_rows_are_never_paired_with_seeded_sample(stored_options):
    def probe_and_report(name):
        probe_lama(data="lama", vocab="full", relations="P31", limit=3, name=name, **stored_options)
        probe_facts("facts.csv", templates="[X] is a [Y]", limit=3, name=name, **stored_options)
        return build_report(["first-rows", "sample"])

    report = probe_and_report("sample")
    assert report.scores["difference"].isna().all()
    assert "differ in their rule for --limit" in str(report)
    report = probe_and_report("first-rows")
    assert [get_scores_by_run(report, key).loc["sample", "difference"] for key in ("TREx", "facts")] == [0, 0]
