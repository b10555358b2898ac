"""The official files, four public systems' predictions, and two fine-tuned models from the Hub."""

import json
from pathlib import Path

import pytest

from factlab.probes.finetune import FinetuneConfig, probe_glue, probe_squad, score_squad_predictions
from factlab.probes.finetune.tasks.glue_data import load_glue
from factlab.probes.finetune.tasks.squad_data import load_squad


@pytest.mark.parametrize(
    ("name", "exact_match", "f1", "missing"),
    [
        ("v1.1-bert-ensemble", 86.206, 92.196, 0),
        ("v1.1-logistic-regression", 40.142, 50.982, 13),
        ("v2.0-bert-single", 78.742, 81.775, 0),
        ("v2.0-bidaf-selfattn-elmo", 65.704, 67.876, 0),  # 67.87649, often quoted as 67.877
    ],
)
def test_public_predictions_match_official_scores(shared, name, exact_match, f1, missing):
    data = shared / "data/squad"
    result = score_squad_predictions(name[:2], data / f"predictions/{name}.json", data=data)
    entry = result.scores[name[:2]]
    assert (round(100 * entry["exact_match"], 3), round(100 * entry["f1"], 3)) == (exact_match, f1)
    assert (entry["missing"], result.partial) == (missing, [])


def test_official_files_load_every_row(shared):
    config = FinetuneConfig(data=shared / "data/glue")
    for task in ("cola", "sst2", "mrpc", "stsb", "rte", "wnli"):
        assert load_glue(task, config).partial_reasons == []
    for task, sizes in {"qnli": [520, 5463], "qqp": [23_496, 210], "mnli": [5597, 1000, 1000]}.items():
        splits = load_glue(task, config)
        assert list(map(len, [splits.train, *splits.dev.values()])) == sizes
    for version, size in {"v1": 78_161, "v2": 4719}.items():
        assert len(load_squad(version, FinetuneConfig(data=shared / "data/squad")).train) == size


def test_sst2_classifier_matches_published_accuracy(hub, shared):
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    result = probe_glue("sst2", model, data=shared / "data/glue", eval_only=True, precision="fp32")
    assert result.scores["sst2"]["accuracy"] == 794 / 872


def test_squad_model_extracts_answers(hub, shared):
    model = "distilbert/distilbert-base-cased-distilled-squad"
    article = json.loads((shared / "data/squad/dev-v1.1.json").read_bytes())["data"][0]
    paragraphs = [paragraph | {"qas": [qa]} for paragraph in article["paragraphs"] for qa in paragraph["qas"]]
    Path("dev.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs[:50]}]}))
    result = probe_squad("v1", model, data="dev.json", eval_only=True)
    assert result.scores["v1"]["f1"] > 0.85
    assert result.items["prediction"][0] == "Denver Broncos"
