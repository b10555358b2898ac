from pathlib import Path

import pytest

from factlab.probes.autoprompt import probe_autoprompt
from factlab.reports import build_report

RUN_OPTIONS = {"runs": "runs", "name": "mine", "progress": False}


@pytest.mark.slow
def test_facts_score_matches_record(bert_directory):
    result = probe_autoprompt("facts", bert_directory, data="sample", iterations=1, runs="runs")
    (score,) = build_report("tiny-bert").scores.itertuples()
    entry = result.scores["TREx"]
    assert [score.value, score.value_low, score.value_high] == pytest.approx(
        [entry["p@1"], *entry["ci95"]["p@1"]]
    )


def test_each_template_has_column(bert_directory):
    rows = "".join(f"thing {index},{'ab'[index % 2]}\n" for index in range(40))
    Path("texts.csv").write_text(f"text,label\n{rows}")
    templates = ["{text} [T] [P] .", "{text} is [T] [P] ."]
    for template in templates:
        probe_autoprompt(
            "custom", bert_directory, data="texts.csv", template=template, iterations=0, **RUN_OPTIONS
        )
    assert set(build_report(["mine"]).scores["name"]) == {f"texts.csv, {template}" for template in templates}
