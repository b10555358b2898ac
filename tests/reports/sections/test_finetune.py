from pathlib import Path

import numpy as np
import pytest

from factlab.probes.finetune import probe_finetuned
from factlab.reports import build_report
from support.builders import build_tiny_model, save_model


@pytest.mark.slow
def test_finetune_scores_match_records(bert_directory):
    options = {"data": "sample", "runs": "runs", "learning_rate": 0.01, "epochs": 4}
    results = probe_finetuned(["cola", "stsb", "mnli", "v2"], [bert_directory], seeds=[0, 1], **options)
    for score in build_report("tiny-bert").scores.itertuples():
        values = [result.scores[score.key][score.measure] for result in results if score.key in result.scores]
        assert [score.value, score.sd] == pytest.approx([np.mean(values), np.std(values, ddof=1)], abs=1e-9)


@pytest.mark.slow
def test_probe_seeds_are_averaged_within_each_model():
    names = ["uu", "uu-s1", "vw", "vw-s1"]
    models = [save_model(Path(name), *build_tiny_model(seed=seed)) for seed, name in enumerate(names)]
    results = probe_finetuned(["stsb"], models, seeds=[0, 1, 2], data="sample", runs="runs", epochs=1)
    means = np.reshape([result.scores["stsb"]["pearson"] for result in results], (4, 3)).mean(1)
    pooled, unpooled = (build_report(["uu", "vw"], pool=pool) for pool in (True, False))
    score = pooled.scores.iloc[1]
    assert (score["seeds"], score["covers"]) == (2, "items and seeds")
    assert [score["value"], score["sd"]] == pytest.approx([means[2:].mean(), means[2:].std(ddof=1)])
    assert unpooled.scores.iloc[1]["covers"] == "items and probe seeds"
    assert "not those of pretraining" in str(unpooled)
    assert "by their names alone" in str(pooled)
