"""SQuAD's metrics against values that follow from their definitions."""

import random

import numpy as np
import pytest

from factlab.probes.finetune.tasks.squad_metrics import (
    aggregate_item_scores,
    compute_item_scores,
    find_best_thresholds,
)


@pytest.mark.parametrize(
    ("prediction", "answers", "expected_v1", "expected_v2"),
    [
        ("The  Eiffel-Tower.", ["an eiffeltower"], (1, 1), (1, 1)),
        ("theatre", ["atre"], (0, 0), (0, 0)),
        ("red red wine", ["white wine", "red wine glass cup"], (0, 4 / 7), (0, 4 / 7)),
        ("“Paris”", ["Paris"], (0, 0), (0, 0)),  # only ASCII punctuation is removed
        ("", ["."], (1, 0), (1, 1)),
        ("", [".", "a dot"], (1, 0), (0, 0)),
        (None, ["."], (0, 0), (0, 0)),
    ],
)
def test_item_scores_follow_official_normalization(prediction, answers, expected_v1, expected_v2):
    assert compute_item_scores([prediction], [answers], "v1")[0] == pytest.approx(expected_v1)
    assert compute_item_scores([prediction], [answers], "v2")[0] == pytest.approx(expected_v2)


def test_v2_entry_has_answerable_and_unanswerable_subsets():
    def compute_entry(predictions, references):
        return aggregate_item_scores(compute_item_scores(predictions, references, "v2"), references, "v2")

    entry = compute_entry(["", "x", None, "b c"], [[], [], [], ["a b"]])
    assert (entry["no_answer"]["n"], entry["no_answer"]["f1"]) == (3, pytest.approx(1 / 3))
    assert (entry["has_answer"]["exact_match"], entry["has_answer"]["f1"]) == (0, pytest.approx(2 / 3))
    assert entry["f1"] == pytest.approx((1 + 2 / 3) / 4)
    assert compute_entry(["b"], [["b"]])["no_answer"]["f1"] is None


@pytest.mark.parametrize("seed", range(20))
def test_best_thresholds_match_exhaustive_search(seed):
    rng = random.Random(seed)
    references = [rng.choice([[], ["x y"], ["z"]]) for _ in range(15)]
    spans = rng.choices(["x", "x y", "z"], k=15)
    null_margins = np.array(rng.choices(range(-3, 3), k=15), float)

    def compute_means(threshold):
        predictions = np.where(null_margins <= threshold, spans, "").tolist()
        return compute_item_scores(predictions, references, "v2").mean(0)

    best = find_best_thresholds(spans, null_margins, references)
    for column, metric in enumerate(["exact_match", "f1"]):
        assert best[metric] == pytest.approx(
            max(compute_means(threshold)[column] for threshold in range(-5, 5))
        )
        assert best[metric] == pytest.approx(compute_means(best[f"{metric}_threshold"])[column])
