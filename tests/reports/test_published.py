from pathlib import Path

import pandas as pd
import pytest

from factlab import reports
from factlab.probes.lama import probe_lama
from factlab.reports import build_report, compare
from support.reports import get_table_scores


def test_published_rows_apply_to_paper_protocol_only(make_run, bert_directory):
    make_run("a")
    probe_lama(bert_directory, data="sample", runs="runs")
    assert "(published)" not in compare("a") + compare("tiny-bert", published=True)
    report = build_report("a", published=True)
    assert get_table_scores(report, "1").loc[("TREx", "vw (published)"), "value"] == 0.625
    assert get_table_scores(report, "4").loc[("Google_RE/place_of_death", "uu (published)"), "value"] == 0.288
    assert not report.scores["best"].any()
    assert "A partial score cannot be compared with them" in str(report)


def test_published_relation_means_match_datasets():
    table = pd.read_csv(Path(reports.__file__).with_name("published.csv"), index_col="key")
    for dataset in ("lama/TREx", "lama/Google_RE"):
        means = table[table.index.str.startswith(f"{dataset}/")].mean()
        assert means.tolist() == pytest.approx(table.loc[dataset].tolist(), abs=0.001)
