import json
import random
import re
from pathlib import Path

import numpy as np
import pytest

from factlab.core.corpus.cache import tokenize_corpus
from factlab.core.data.sequences import Sequences
from factlab.core.tokenization.text_tokenizer import TextTokenizer
from factlab.probes.exposure import counting, probe_exposure
from factlab.trainer import pretrain
from factlab.trainer.objectives.mlm import MaskedLM
from factlab.trainer.study.settings import load_study_settings
from support.builders import build_tokenizer

CORPUS = Path(load_study_settings(preset="smoke").sources[0])
WORDS = [
    "Paris",
    "paris",
    "Parisian",
    "Paris,",
    "(Paris)",
    "is",
    "Rome",
    "Romeo",
    "Rome's",
    "1879",
    "18790",
    "C++",
    "C",
]


def normalize_words(text):
    return " " + " ".join(re.findall(r"[^\W_]+|\S", text.casefold())) + " "


def count_in_documents(documents, facts, kind, length=10**6):
    tokenizer = TextTokenizer.load(build_tokenizer(kind))
    with tokenize_corpus(documents, tokenizer, progress=False) as corpus:
        text = Sequences.from_documents(
            np.asarray(corpus.tokens), np.asarray(corpus.offsets), ([], []), length, "whole"
        )
        counter = counting.FactCounter(text, tokenizer, facts)
        spans = counter.split_span(slice(0, len(text)), 500)
        return sum(np.array(counter.count_span(span, id)) for span in spans).T.tolist()


@pytest.mark.parametrize("kind", ["cased", "uncased", "byte-level", "sentencepiece"])
def test_count_facts_matches_substring_search(kind, monkeypatch):
    monkeypatch.setattr(counting, "BLOCK_TOKENS", 200)
    rng = random.Random(0)

    def sample_phrase(max_words):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, max_words)))

    documents = [sample_phrase(12) for _ in range(150)]
    facts = [(sample_phrase(2), sample_phrase(1), sample_phrase(4)) for _ in range(200)]
    expected = []
    for fact in facts:
        subject, object_, evidence = (
            {
                index
                for index, document in enumerate(documents)
                if normalize_words(part) in normalize_words(document)
            }
            for part in fact
        )
        expected.append([len(subject), len(object_), len(subject & object_), len(evidence)])
    assert np.any(expected, 0).all()
    assert count_in_documents(documents, facts, kind) == expected


def test_cooccurrence_is_per_sequence_and_evidence_spans_sequences():
    text = "Paris is Paris is Paris is Rome"
    assert count_in_documents([text], [("Paris", "Rome", text)], "cased") == [[1, 1, 1, 1]]
    assert count_in_documents([text], [("Paris", "Rome", text)], "cased", length=1) == [[3, 1, 0, 1]]


def test_unknown_tokens_never_match():
    documents, facts = ["東 is in Paris"], [("京", "Paris", ""), ("東", "Paris", "")]
    assert [counts[2] for counts in count_in_documents(documents, facts, "cased")] == [0, 0]
    assert [counts[2] for counts in count_in_documents(documents, facts, "byte-level")] == [0, 1]


def test_exposure_counts_only_sampled_sequences(bert_directory, probe, monkeypatch):
    seen, build_batch = [], MaskedLM.build_batch

    def record_batch(self, context, text, rng):
        seen.append(text.rows.split())
        return build_batch(self, context, text, rng)

    monkeypatch.setattr(MaskedLM, "build_batch", record_batch)
    options = {"steps": 5, "batch_size": 8, "length": 60, "cut": "first", "held_out": 9, "seed": 3}
    pretrain("uu", CORPUS, start_from=bert_directory, name="run", progress=False, **options)
    texts = [
        build_tokenizer("cased").decode(ids[1:-1]) for batch in seen[2:] for ids in batch
    ]  # 0: held out, 1: the self-check
    printed = json.loads(probe("exposure", "--model=run", "--data=sample", "--json").stdout)
    all_documents = json.loads(probe("exposure", "--model=run", "--data=sample", "--json", "--whole").stdout)
    expected = probe_exposure(bert_directory, corpus=texts, data="sample")
    assert printed["provenance"]["sequences"] == len(texts) == 40
    assert printed["scores"] == expected.scores
    assert 0 < printed["scores"]["TREx"]["together"] < all_documents["scores"]["TREx"]["together"]
    assert printed["scores"]["Squad"]["together"] is None


def test_exposure_requires_unchanged_corpus(bert_directory, probe):
    Path("text.txt").write_text(CORPUS.read_text(encoding="utf-8"), encoding="utf-8")
    pretrain("uu", "text.txt", start_from=bert_directory, steps=1, length=32, progress=False)
    Path("text.txt").write_text("Another text.")
    assert "not the corpus that uu was trained on" in probe("exposure", "--model=uu", "--data=sample").stderr
    Path("text.txt").unlink()
    assert re.search(
        "Cannot find the corpus.*--corpus", probe("exposure", "--model=uu", "--data=sample").stderr
    )
    assert "Together" in probe("exposure", "--model=uu", "--data=sample", "--corpus", CORPUS).stdout
    assert (
        "was not trained by factlab" in probe("exposure", "--model", bert_directory, "--data=sample").stderr
    )
