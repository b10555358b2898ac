import random

import numpy as np
import pytest

from factlab.core.errors import InputError
from factlab.relevance import build_relevance
from support.builders import build_tokenizer, generate_documents

TOKENIZER_TYPES = ["cased", "uncased", "byte-level", "sentencepiece"]


@pytest.mark.parametrize("seed", range(12))
def test_rates_and_weights_are_linear_in_relevance(seed):
    rng, tokenizer = random.Random(seed), build_tokenizer(TOKENIZER_TYPES[seed % 4])
    low, high, mean_rate = 0.1, rng.uniform(0.5, 0.9), rng.uniform(0.101, 0.16)
    table = build_relevance(
        generate_documents(seed, 60),
        tokenizer,
        mean_rate=mean_rate,
        rate_range=(low, high),
        weight_range=(2, 3),
    )
    rows = table.tokens
    is_eligible = rows["whole_word"] & (rows["count"] >= 5)
    fractions = (rows["relevance"] / table.ceiling).clip(0, 1) * is_eligible
    is_special = rows.index.isin(tokenizer.all_special_ids)
    np.testing.assert_allclose(rows["rate"], np.where(is_special, 0, low + (high - low) * fractions))
    np.testing.assert_allclose(rows["weight"], 2 + fractions)
    assert np.average(rows["rate"], weights=rows["count"]) == pytest.approx(mean_rate, abs=1e-12)


@pytest.mark.parametrize(
    ("tokenizer_type", "whole_words", "other_tokens"),
    [
        ("cased", ["Paris", "a", "7"], ["##a", ",", "#", "[UNK]", "[MASK]"]),
        ("byte-level", ["ĠParis"], ["a", "Ġ", ",", "Ã", "<mask>"]),
        ("sentencepiece", ["▁Paris"], ["a", "▁", ",", "<unk>"]),
    ],
)
def test_weight_exceeds_minimum_only_for_whole_words(tokenizer_type, whole_words, other_tokens):
    table = build_relevance(generate_documents(0), build_tokenizer(tokenizer_type), ceiling=1)
    rows = table.tokens.set_index("token")
    assert rows["whole_word"][whole_words].all()
    assert not rows["whole_word"][other_tokens].any()
    assert (rows["weight"][other_tokens] == 1).all()


def test_unreachable_mean_rate_error_gives_reachable_maximum():
    texts, tokenizer = generate_documents(0), build_tokenizer("cased")
    with pytest.raises(InputError, match=r"cannot reach a mean rate of 0\.49, only") as error:
        build_relevance(texts, tokenizer, mean_rate=0.49)
    maximum = float(str(error.value).split("only ")[1].split(":")[0])
    assert build_relevance(texts, tokenizer, mean_rate=maximum).mean_rate == pytest.approx(maximum)


def test_minimum_mean_rate_gives_uniform_table():
    table = build_relevance(generate_documents(0), build_tokenizer("byte-level"), mean_rate=0.15)
    assert table.ceiling is None
    assert set(table.tokens["rate"]) == {0, 0.15}
    assert set(table.tokens["weight"]) == {1}


def test_build_warns_of_many_unknown_tokens(capsys):
    build_relevance(["Paris 漢"], build_tokenizer("cased"), ceiling=1)
    assert "50.0% of this corpus is unknown" in capsys.readouterr().err


@pytest.mark.usefixtures("hub")
def test_wikipedia_names_outweigh_function_words(shared):
    table = build_relevance(shared / "data/wikipedia/leads", "google-bert/bert-base-cased")
    rows = table.tokens.set_index("token")
    weights = rows["weight"]
    assert table.mean_rate == pytest.approx(0.19)
    assert rows["rate"].drop(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]).between(0.15, 0.5).all()
    assert weights.between(1, 5).all()
    assert weights[["Mozart", "Einstein", "Nintendo"]].min() > weights[["the", "of", "and"]].max() + 1
