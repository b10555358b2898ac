from collections import Counter

import numpy as np
import pandas as pd
import pytest

from factlab.core.calibration import compute_calibration
from factlab.core.records import load_result
from factlab.probes.choice import probe_facts
from factlab.probes.choice.items import OptionRanker
from support.builders import build_tiny_decoder, build_tiny_model, fix_logits

TEMPLATES = ["[X] is in [Y] .", "[Y] has [X].", "see [X] near [Y]"]
CITIES = ["Paris", "Rome", "Oslo", "Berlin", "London", "Madrid", "Vienna"]
ROWS = [
    {"subject": f"thing {index}", "object": CITIES[index % 7], "relation": index % 2} for index in range(24)
]


def run_with_logits(rows, logits, **options):
    model, tokenizer = build_tiny_model()
    fix_logits(model, tokenizer, logits)
    return probe_facts(
        rows, model, tokenizer, templates=TEMPLATES[0], scoring="masks", precision="fp32", **options
    )


def test_calibration_uses_top_probability_and_template_agreement():
    result = probe_facts(ROWS, *build_tiny_decoder("gpt2"), templates=TEMPLATES, precision="fp32")
    items = result.items.assign(prediction=result.items["predictions"].str[0])
    votes = Counter(zip(items["row"], items["prediction"], strict=True))
    assert items["agreement"].tolist() == [
        votes[item.row, item.prediction] / 3 for item in items.itertuples()
    ]
    assert items["agreement"].nunique() > 1
    assert items["confidence"].tolist() == items["probabilities"].str[0].tolist()
    for key, subset in [("facts", items), ("facts/1", items[items["relation"] == "facts/1"])]:
        for prefix, column in [("", "confidence"), ("agreement_", "agreement")]:
            for name, value in compute_calibration(subset[column], subset["rank"] == 1).items():
                assert result.scores[key][prefix + name] == value


def test_confidence_splits_ties_and_ignores_number_of_spellings():
    rows = [
        {"subject": "a", "object": "Paris", "aliases": "Berlin|London"},
        {"subject": "b", "object": "Rome"},
    ]
    result = run_with_logits(rows, {"Paris": 5, "Rome": 5, "Berlin": 4, "London": 4})
    entry = result.scores["facts"]
    assert result.items["confidence"].tolist() == [0.5, 0.5]
    assert (entry["p@1"], entry["ece"], entry["brier"]) == (0, 0.5, 0.25)
    assert {"agreement", "agreement_ece", "recall@5"}.isdisjoint([*entry, *result.items])


def test_recall_counts_true_answers_in_top_k_with_ties_against_them():
    logits = dict(zip(CITIES, [9, 8, 7, 6, 5, 5, 1], strict=True))
    rows = [{"subject": "a", "object": "Paris|Berlin|London|Vienna"}, {"subject": "b", "object": "Rome"}]
    result = run_with_logits(rows, logits, options=CITIES)
    assert result.items["answer_ranks"].tolist() == [[1, 4, 6, 7], [2]]
    assert (result.scores["facts"]["recall@5"], result.scores["facts"]["recall@10"]) == (0.75, 1)


def test_items_keep_other_columns_of_first_row(bert_directory):
    table = pd.DataFrame(
        {
            "subject": ["a", "b", "a", "c"],
            "object": ["Paris", "Rome", "Oslo", "Oslo"],
            "views": [7, 30, 7, None],
            "rank": ["x", "007", "x", "z"],
        }
    )
    table.to_csv("facts.csv", index=False)
    result = probe_facts("facts.csv", bert_directory, templates=TEMPLATES[:2], scoring="masks", runs="runs")
    items = load_result(f"runs/tiny-bert/results/{result.key}.json").items
    assert result.provenance["input_columns"] == ["views", "input_rank"]
    np.testing.assert_array_equal(items["views"], np.repeat([7, 30, np.nan], 2))
    assert items["input_rank"][::2].tolist() == ["x", "007", "z"]


def test_resume_ignores_shards_of_earlier_format(bert_directory, monkeypatch):
    options = {"templates": TEMPLATES[0], "scoring": "masks"}
    rank_options = OptionRanker.rank_options

    def rank_first_relation(ranker, *arguments):
        if ranker._key == "facts/1":
            raise KeyboardInterrupt
        return rank_options(ranker, *arguments).drop(columns="confidence")

    with monkeypatch.context() as patch:
        patch.setattr(OptionRanker, "rank_options", rank_first_relation)
        patch.setattr("factlab.probes.facts.evaluation._SHARD_FORMAT", {})
        with pytest.raises(KeyboardInterrupt):
            probe_facts(ROWS, bert_directory, runs="runs", **options)
    resumed = probe_facts(ROWS, bert_directory, runs="runs", **options)
    assert resumed.scores == probe_facts(ROWS, bert_directory, **options).scores
