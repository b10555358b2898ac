"""The `evaluate.Metric` classes."""

import socket

import numpy as np
import pytest

from factlab.core.errors import InputError
from factlab.probes.metrics import Glue, LamaRanks, Squad


@pytest.fixture
def metric_arguments(monkeypatch, tmp_path):
    """Return a temporary cache directory as keywords, and fail the test on any connection."""
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    return {"cache_dir": str(tmp_path)}


def test_glue_accumulates_batches(metric_arguments):
    metric = Glue("mrpc", **metric_arguments)
    metric.add_batch(predictions=np.array([1, 0]), references=[1, 1])
    metric.add(prediction=0, reference=0)
    assert metric.compute() == pytest.approx({"accuracy": 2 / 3, "f1": 2 / 3})


def test_glue_accepts_regression_logits(metric_arguments):
    references = [1, 2, 3.5]
    scores = Glue("STS-B", **metric_arguments).compute(predictions=[0.1, 2, 9], references=references)
    assert scores["spearman"] == pytest.approx(1)
    logits = np.array([[0.1], [2], [9]])
    assert Glue("stsb", **metric_arguments).compute(predictions=logits, references=references) == scores


@pytest.mark.parametrize(
    ("task", "predictions", "references", "message"),
    [
        ("mrpc", [0.7, 0.1], [1, 0], "argmax"),
        ("mrpc", [[1, 0], [0, 1]], [1, 0], "argmax"),
        ("mrpc", [1, 0], [-1, -1], "test split"),
        ("stsb", [1, 0], [-1, -1], "test split"),
    ],
)
def test_glue_rejects_invalid_values(metric_arguments, task, predictions, references, message):
    with pytest.raises(InputError, match=message):
        Glue(task, **metric_arguments).compute(predictions=predictions, references=references)


def test_squad_matches_predictions_by_id(metric_arguments):
    predictions = [{"id": "b", "prediction_text": ""}, {"id": "a", "prediction_text": "in Oslo"}]
    references = [
        {"id": "a", "answers": {"text": ["Oslo"], "answer_start": [3]}},
        {"id": "b", "answers": {"text": [], "answer_start": []}},
    ]

    def compute_scores(version, rows):
        return Squad(version, **metric_arguments).compute(predictions=rows, references=references)

    scores = compute_scores("v2", predictions)
    assert [scores["exact_match"], scores["has_answer_f1"], scores["no_answer_f1"]] == pytest.approx(
        [0.5, 2 / 3, 1]
    )
    assert compute_scores("v2", [row | {"no_answer_probability": 0.0} for row in predictions]) == scores
    with pytest.raises(InputError, match="one prediction with its id"):
        compute_scores("v2", predictions[:1] * 2)
    with pytest.raises(InputError, match="v2"):
        compute_scores("v1", predictions)


def test_lama_ranks_break_ties_against_answer(metric_arguments):
    scores = LamaRanks(**metric_arguments).compute(predictions=[[3, 1, 2], [1, 1, 0]], references=[0, 0])
    assert scores == {"mrr": 0.75, "p@1": 0.5, "p@10": 1}
