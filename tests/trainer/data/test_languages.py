"""Corpora with languages."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

from benchmarks.batch_replay import replay_batches
from factlab.core.corpus import Corpus
from factlab.core.errors import InputError
from factlab.probes.exposure import probe_exposure
from factlab.relevance import build_relevance, load_relevance
from support.builders import build_tokenizer


@pytest.fixture
def sources():
    """Write two languages with the same structure, but different words and sizes."""
    all_words = sorted(
        word for word in build_tokenizer("cased").get_vocab() if word.isalpha() and len(word) > 2
    )
    for name, words, document_count in [("big", all_words[:40], 2000), ("small", all_words[40:80], 100)]:
        rng, documents = random.Random(0), []
        for _ in range(document_count):
            topic_words = words[8 + 4 * rng.randrange(8) :][:4]
            documents.append(" ".join(rng.choices(words[:8] + topic_words, k=20)))
        Path(f"{name}.txt").write_text("\n".join(documents))
    return ["en=big.txt", "is=small.txt"]


def test_relevance_does_not_inflate_rates_of_rare_language(sources, relevance):
    tokenizer = build_tokenizer("cased")
    rare_counts = build_relevance("small.txt", tokenizer, progress=False).tokens["count"]

    def compute_rare_mean_rate(corpus):
        rates = build_relevance(corpus, tokenizer, progress=False).tokens["rate"]
        return np.average(rates, weights=rare_counts)

    assert compute_rare_mean_rate(Corpus("big.txt", "small.txt")) > 0.3
    assert compute_rare_mean_rate(Corpus(*sources)) == pytest.approx(0.19)
    tokenizer.save_pretrained("tokenizer")
    assert "0.1900 in is" in relevance("build", *sources, "--tokenizer=tokenizer", "--out=t.parquet").output
    assert load_relevance("t.parquet").mean_rate == pytest.approx(0.19)


@pytest.mark.slow
def test_pretrain_samples_languages_by_smoothed_size(sources, train):
    run = train("vw", Corpus(*sources), steps=10, batch_size=64, held_out=0)
    assert run.summary["language_shares"]["is"] == pytest.approx(1 / (1 + 20**0.7), abs=0.002)
    assert run.summary["mask_rate"] == pytest.approx(0.19, abs=0.01)
    model_card = (run.model_folder / "README.md").read_text()
    assert "big.txt" in model_card
    assert str(Path.cwd()) not in model_card
    assert probe_exposure("vw", runs="runs", data="sample", progress=False).provenance["sequences"] == 640
    uniform_run = train("uu", Corpus(*sources), smoothing=0)
    assert uniform_run.summary["language_shares"] == pytest.approx({"en": 0.5, "is": 0.5}, abs=0.02)
    with pytest.raises(InputError, match=r"smoothing was 0\.0"):
        train("uu", Corpus(*sources))


def test_tokenizer_samples_languages_by_smoothed_size(sources, pretrain):
    summary = json.loads(pretrain("tokenizer", *sources, "--out=t", "--vocab-size=300", "--json").stdout)
    ratio = (Path("big.txt").stat().st_size / Path("small.txt").stat().st_size) ** 0.7
    assert summary["language_shares"]["is"] == pytest.approx(1 / (1 + ratio), abs=0.002)


@pytest.mark.parametrize(
    ("corpus_sources", "options", "message"),
    [
        (["en=big.txt", "de=empty.txt"], {}, "empty.txt has no text"),
        (["en=big.txt", "small.txt"], {}, "has no language"),
        (["big.txt"], {"smoothing": 0.5}, "corpora with languages"),
        (["en=big.txt"], {"smoothing": 2}, "at least 0 and at most 1"),
        (["big.txt"], {"parallel": ["big.txt,small.txt"]}, "big.txt has 2,000 and small.txt has 100"),
        (["big.txt"], {"parallel": ["big.txt"]}, "two files"),
        (["big.txt"], {"parallel": ["big.txt,big.txt"], "objective": "mlm+sop"}, "for --objective mlm"),
    ],
)
@pytest.mark.usefixtures("sources")
def test_invalid_multilingual_input_fails_before_training(train, corpus_sources, options, message):
    Path("empty.txt").write_text("\n")
    with pytest.raises(InputError, match=message):
        train(text=Corpus(*corpus_sources), **options)
    assert not list(Path().glob("runs/*/log.jsonl"))


def test_negative_next_sentence_is_in_same_language():
    for name, word in [("a", "Paris"), ("b", "Rome")]:
        Path(f"{name}.txt").write_text(f"{word} {word}. {word} {word}.\n" * 40)
    options = {"objective": "mlm+nsp", "size": "tiny", "mask_rate": 1e-9}
    with replay_batches("uu", Corpus("a=a.txt", "b=b.txt"), build_tokenizer("cased"), **options) as replay:
        batch = replay.build_batch(0)
    assert batch.extra["pair_labels"].values.any()
    assert all(row[1] == row[-3] for row in batch.inputs.split())
