"""Word, sentence, span and phrase boundaries, against their definitions."""

import random
from collections import Counter
from math import exp, factorial, log
from pathlib import Path

import numpy as np
import pytest

from factlab.core.data.ragged import RaggedArray
from factlab.core.data.sequences import Sequences
from factlab.trainer.masking.boundaries import TextBoundaries
from factlab.trainer.masking.masker import Masker
from factlab.trainer.masking.mining import mine_phrases
from factlab.trainer.masking.phrases import PhraseSegmenter, read_phrases, tokenize_phrases
from factlab.trainer.masking.segmenters import SpanSegmenter, WordSegmenter
from factlab.trainer.masking.span_lengths import (
    compute_geometric_probabilities,
    compute_harmonic_probabilities,
    compute_poisson_probabilities,
)
from support.builders import build_tokenizer

TOKENIZER_TYPES = ["cased", "byte-level", "sentencepiece"]


def encode_rows(tokenizer, texts, *, add_special_tokens=False):
    rows = tokenizer(texts, add_special_tokens=add_special_tokens)["input_ids"]
    return RaggedArray(np.concatenate(rows).astype(int), np.array(list(map(len, rows))))


def decode_segments(tokenizer, rows, is_start):
    segments = np.split(rows.values, np.flatnonzero(is_start))
    return [tokenizer.decode(segment).strip() for segment in segments if len(segment)]


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
def test_words_end_at_spaces_and_punctuation(tokenizer_type):
    tokenizer = build_tokenizer(tokenizer_type)
    rows = encode_rows(tokenizer, ["Parisxq (zqz), Rome-born", "xq"])
    words = filter(None, decode_segments(tokenizer, rows, TextBoundaries(tokenizer).find_word_starts(rows)))
    assert list(words) == ["Parisxq", "(", "zqz", ")", ",", "Rome", "-", "born", "xq"]


def test_words_of_unspaced_script_are_single_characters():
    tokenizer = build_tokenizer("byte-level")
    rows = encode_rows(tokenizer, ["東京は首都 Köln"])
    words = decode_segments(tokenizer, rows, TextBoundaries(tokenizer).find_word_starts(rows))
    assert words == [*"東京は首都", "Köln"]


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
def test_sentences_do_not_end_at_initials_or_decimal_points(tokenizer_type):
    tokenizer = build_tokenizer(tokenizer_type)
    sentences = [
        "J. Rome paid 3.5 in Paris. and left.",
        'Rome said "it fell."',
        "(Rome did.)",
        "Rome fell!",
        "Paris",
    ]
    rows = encode_rows(tokenizer, [" ".join(sentences), "Rome."])
    is_start = TextBoundaries(tokenizer).find_sentence_starts(rows) | (rows.positions == 0)
    actual = [sentence.replace(" ", "") for sentence in decode_segments(tokenizer, rows, is_start)]
    assert actual == [sentence.replace(" ", "") for sentence in [*sentences, "Rome."]]


def test_word_rate_is_mean_of_token_rates():
    tokenizer = build_tokenizer("cased")
    rows = encode_rows(tokenizer, ["Parisxq Paris"] * 5000, add_special_tokens=True)
    rates = np.full(len(tokenizer), 0.1)
    rates[tokenizer.get_vocab()["Paris"]] = 0.7
    masker = Masker(tokenizer, rates, WordSegmenter(TextBoundaries(tokenizer)))
    is_selected = masker.select(rows, np.random.default_rng(0)).is_selected
    assert is_selected.reshape(5000, -1).mean(0) == pytest.approx([0, 0.3, 0.3, 0.3, 0.7, 0], abs=0.02)


@pytest.mark.parametrize(
    ("probabilities", "expected_weights"),
    [
        (compute_harmonic_probabilities(3), [1, 1 / 2, 1 / 3]),
        (compute_geometric_probabilities(3.8, 10), [0.2 * 0.8**length for length in range(10)]),
        (compute_geometric_probabilities(1, 10), [1]),
        (
            compute_poisson_probabilities(3, 10),
            [exp(-3) * 3**length / factorial(length) for length in range(1, 11)],
        ),
    ],
)
def test_span_lengths_match_published_distributions(probabilities, expected_weights):
    tokenizer = build_tokenizer("cased")
    word_ids = tokenizer("Parisxq", add_special_tokens=False)["input_ids"]
    rows = RaggedArray(np.tile(word_ids, 300_000), np.full(100, 3000 * len(word_ids)))
    segmenter = SpanSegmenter(TextBoundaries(tokenizer), probabilities, corrupts_jointly=True)
    input_ids, is_selected = Masker(tokenizer, 0.3, segmenter).corrupt(rows, np.random.default_rng(0))

    starts, stops = np.flatnonzero(np.diff(is_selected, prepend=False, append=False)).reshape(-1, 2).T
    length_counts = np.bincount((stops - starts) // len(word_ids))[1 : len(expected_weights) + 1]
    expected = np.divide(expected_weights, sum(expected_weights))
    assert length_counts / len(starts) == pytest.approx(expected, abs=0.01)
    mask_counts = np.add.reduceat(input_ids == tokenizer.mask_token_id, starts, dtype=int)
    fractions = [(mask_counts == stops - starts).mean(), (mask_counts == 0).mean()]
    assert fractions == pytest.approx([0.8, 0.2], abs=0.01)


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
@pytest.mark.parametrize("seed", range(3))
def test_phrase_segmenter_matches_naive_longest_match(tokenizer_type, seed):
    rng = random.Random(seed)
    tokenizer = build_tokenizer(tokenizer_type)
    words = ["Paris", "Parisxq", "Rome", "zq"]
    phrases = {tuple(rng.choices(words, k=rng.randint(1, 4))) for _ in range(8)}
    texts = [rng.choices(words, k=rng.randint(1, 30)) for _ in range(30)]
    expected = []
    for text in map(tuple, texts):
        while text:
            size = max((len(phrase) for phrase in phrases if text[: len(phrase)] == phrase), default=1)
            expected.append(" ".join(text[:size]))
            text = text[size:]
    rows = encode_rows(tokenizer, list(map(" ".join, texts)))
    segmenter = PhraseSegmenter(
        TextBoundaries(tokenizer), tokenize_phrases(list(map(" ".join, phrases)), tokenizer)
    )
    assert decode_segments(tokenizer, rows, segmenter.find_unit_starts(rows, None)) == expected


def test_mine_phrases_matches_pmi_definition():
    tokenizer = build_tokenizer("cased")
    rng = random.Random(0)
    parts = ["Rome Parisxq", "zq Paris qz", ",", *(f"w{number}" for number in range(12))]
    texts = [" ".join(rng.choices(parts, k=rng.randint(1, 20))) for _ in range(100)]
    counts = Counter(
        tuple(words[start : start + size])
        for words in map(str.split, texts)
        for size in (1, 2, 3, 4)
        for start in range(len(words) - size + 1)
    )
    total = sum(len(text.split()) for text in texts)

    def is_phrase(ngram, count):
        if len(ngram) == 1 or count < 5 or "," in ngram:
            return False
        return all(
            log(count * total / counts[ngram[:split]] / counts[ngram[split:]]) >= -0.5 * log(count / total)
            for split in range(1, len(ngram))
        )

    expected = {" ".join(ngram) for ngram, count in counts.items() if is_phrase(ngram, count)}
    rows = encode_rows(tokenizer, texts)
    sequences = Sequences.from_documents(rows.values, rows.offsets, ([], []), 999, "whole")
    phrases = mine_phrases(sequences, TextBoundaries(tokenizer), 4)
    assert set(map(tokenizer.decode, phrases.split())) == expected >= set(parts[:2])


@pytest.mark.parametrize(
    "content",
    [
        '\ufeffNew York\r\n\r\n  "Washington, D.C." \r\n',
        "New\xa0 York;;\n;;\nWashington, D.C.;\nNew York\t\n",
    ],
)
def test_read_phrases_accepts_spreadsheet_exports(content):
    Path("phrases.csv").write_text(content, encoding="utf-8", newline="")
    assert read_phrases("phrases.csv") == ["New York", "Washington, D.C."]
