import json

import numpy as np
import pytest

from factlab.core.intervals import collapse_clusters, mean_of_means
from factlab.probes.exposure import probe_exposure
from factlab.probes.lama import probe_lama
from factlab.reports import build_report
from factlab.reports.bootstrap import compute_resampled_sums
from support.builders import write_json_lines


@pytest.fixture
def write_conceptnet(data):
    """Writes the sample's ConceptNet once, or twice as the official file has it."""
    path = data / "ConceptNet/test.jsonl"
    lines = path.read_text(encoding="utf-8").splitlines()
    rows = [json.loads(line) | {"uuid": f"id{number}"} for number, line in enumerate(lines)]
    copies = [{key.replace("sub_label", "sub"): value for key, value in row.items()} for row in rows]

    def write(*, doubled):
        write_json_lines(path, copies * doubled + rows)
        return {"data": data, "relations": "ConceptNet", "precision": "fp32"}

    return write


@pytest.mark.parametrize(("protocol", "copy_count"), [("lama", 1), ("paper", 2)])
def test_copies_change_no_score_or_interval(write_conceptnet, bert_directory, protocol, copy_count):
    entries, reports = [], []
    for doubled in (False, True):
        options = write_conceptnet(doubled=doubled) | {"protocol": protocol, "runs": f"runs-{doubled}"}
        results = [probe_lama(bert_directory, name=name, **options) for name in "ab"]
        ranks = np.tile(np.arange(len(results[1].items) // (copy_count if doubled else 1)) % 4 + 1, 2)
        results[1].items["rank"] = ranks[: len(results[1].items)]
        results[1].write(options["data"].parent / options["runs"] / "b/results")
        entries.append(results[0].scores["ConceptNet"])
        reports.append(build_report(["a", "b"], runs=options["runs"], tables="1").scores)
    single, double = entries
    assert double["n"] == copy_count * single["n"]
    for expected, actual in [(single, double), (single["baseline"], double["baseline"])]:
        assert [actual["mrr"], *actual["ci95"]["mrr"]] == pytest.approx(
            [expected["mrr"], *expected["ci95"]["mrr"]]
        )
    columns = ["value", "value_low", "value_high", "difference", "low", "high", "p"]
    assert reports[1][columns].to_numpy() == pytest.approx(
        reports[0][columns].to_numpy(), nan_ok=True, abs=1e-6
    )


def test_lama_protocol_scores_rows_with_sub_label(write_conceptnet, bert_directory):
    options = write_conceptnet(doubled=True) | {"vocab": "full"}
    result = probe_lama(bert_directory, **options)
    assert (
        result.items["row"].min() >= 17,
        result.scores["ConceptNet"]["skipped"]["a copy of another row"],
    ) == (True, 17)
    entry = probe_lama(bert_directory, limit=6, **options).scores["ConceptNet"]
    assert entry["n"] + entry["skipped"].get("object is not a candidate", 0) == 6
    exposure = probe_exposure(bert_directory, corpus=["a bird"], data=options["data"], relations="ConceptNet")
    assert exposure.scores["ConceptNet"]["n"] == 17


@pytest.mark.parametrize("seed", range(5))
def test_cluster_intervals_match_the_cluster_robust_variance(seed):
    rng = np.random.default_rng(seed)
    clusters = rng.integers(300, size=600)
    values = (rng.random(300) < 0.4)[clusters].astype(float)
    residuals = np.bincount(clusters, values - values.mean())
    expected = np.sqrt((residuals**2).sum()) / len(values)
    mean, (low, high) = mean_of_means([collapse_clusters(values, clusters)])
    assert (mean, (high - low) / 3.92) == pytest.approx((values.mean(), expected), rel=0.02)
    assert compute_resampled_sums(values[:, None], clusters=clusters).std() / len(values) == pytest.approx(
        expected, rel=0.08
    )
