from pathlib import Path

import numpy as np
import pytest

from factlab.probes.exposure import probe_exposure
from factlab.probes.lama import probe_lama
from factlab.relevance import build_relevance
from factlab.reports import build_report, compare
from factlab.trainer import study
from support.builders import build_tokenizer
from support.reports import get_table_scores

CORPUS = str(Path(study.__file__).with_name("sample") / "corpus.txt")


def test_case_studies_cover_both_directions(make_run):
    first_ranks, last_ranks = np.full(200, 2), np.full(200, 2)
    first_ranks[[3, 50]], last_ranks[[3, 50, 120]] = [20, 4], [1, 1, 9]
    items = make_run("a", first_ranks).items
    make_run("b", last_ranks)
    cases = build_report(["a", "b"], cases=3).cases
    assert cases["prompt"][::2].tolist() == items["prompt"][[3, 50, 120]].tolist()
    assert cases["better"][::2].tolist() == ["b", "b", "a"]
    assert cases["rank"].tolist() == [20, 1, 4, 1, 2, 9]
    assert cases["predictions"][4] == list(items["predictions"][120][:3])


@pytest.mark.slow
def test_bucket_scores_are_means_over_facts(bert_directory):
    options = {"data": "sample", "runs": "runs", "progress": False}
    tokenizer = build_tokenizer("cased")
    table = build_relevance(CORPUS, tokenizer, ceiling=30, min_count=1, progress=False)
    table.save("table.parquet")
    items = probe_lama(bert_directory, tilt="table.parquet", **options).items
    probe_lama(bert_directory, **options)
    counts = probe_exposure(bert_directory, corpus=CORPUS, **options).items
    items = items.merge(counts, on=["dataset", "relation", "row", "object"]).assign(
        reciprocal_rank=lambda frame: 1 / frame["rank"]
    )
    report = build_report("tiny-bert")

    exposure, trex = (
        get_table_scores(report, "exposure").xs("tiny-bert+tilt", level="run"),
        items.query("dataset == 'TREx'"),
    )
    for key, query in [("never together", "together == 0"), ("evidence seen", "evidence_seen")]:
        values = trex.query(query)["reciprocal_rank"]
        assert exposure.loc[key, ["n", "value"]].tolist() == pytest.approx([len(values), values.mean()])
    buckets = report.scores.query("table == 'informativeness' and run == 'tiny-bert+tilt'")
    weights = table.tokens["weight"].to_numpy()[tokenizer.convert_tokens_to_ids(items["object"].tolist())]
    terciles = np.split(
        items["reciprocal_rank"].to_numpy(float)[weights.argsort()], buckets["n"].cumsum().to_numpy(int)[:-1]
    )
    assert len(terciles) == 3
    assert buckets["value"].tolist() == pytest.approx([tercile.mean() for tercile in terciles])


@pytest.mark.slow
def test_exposure_differences_require_equal_buckets(bert_directory):
    options = {"data": "sample", "runs": "runs", "progress": False}
    for name, corpus, relations in [
        ("a", CORPUS, None),
        ("b", CORPUS, "P36"),
        ("c", ["Rome Paris France"], None),
    ]:
        probe_lama(bert_directory, name=name, **options)
        probe_exposure(bert_directory, name=name, corpus=corpus, relations=relations, **options)
    same_text, other_text = (get_table_scores(build_report(["a", name]), "exposure") for name in "bc")
    assert set(same_text["difference"].dropna()) == {0}
    assert other_text.loc["never together", "value"].nunique() == 2
    assert other_text.loc["never together", "difference"].isna().all()
    assert "facts were not counted" in compare("b")
