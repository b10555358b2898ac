import numpy as np
import pytest

from factlab.core.corpus.versions import LEGACY_TEXT_VERSION
from factlab.core.data.sequences import Sequences
from factlab.core.tokenization.encoding import get_special_token_ids
from support.builders import build_tokenizer


def generate_corpus(seed, max_documents=30, max_length=40):
    """Return distinct tokens, and the offsets of documents of which some may be empty."""
    rng = np.random.default_rng(seed)
    offsets = np.cumsum([0, 5, *rng.integers(0, max_length, rng.integers(max_documents))])
    return np.arange(offsets[-1], dtype=np.uint16) + 10, offsets


def generate_token_documents(count, max_length=30):
    rng = np.random.default_rng(0)
    return [rng.integers(50_000, size=rng.integers(1, max_length)) for _ in range(count)]


def build_sequences(documents, truncation="whole"):
    offsets = np.cumsum([0, *map(len, documents)])
    tokens = np.concatenate(documents).astype(np.uint16)
    return Sequences.from_documents(tokens, offsets, ([], []), 8, truncation)


def get_distinct_rows(sequences):
    return {tuple(row.tolist()) for row in sequences.add_special_tokens().split()}


DOCUMENTS = generate_token_documents(300)
CORPORA = {
    "some copies": DOCUMENTS + DOCUMENTS[::3],
    "all copied": DOCUMENTS * 3,
    "more copies than are held out": DOCUMENTS[:20] * 60,
    "common header": [np.concatenate([np.arange(8), document]) for document in DOCUMENTS] + DOCUMENTS[:30],
    "extended copies": DOCUMENTS + [np.concatenate([document, [1, 2, 3]]) for document in DOCUMENTS],
    "one repetitive document": [np.tile(np.arange(1600), 4)],
}


@pytest.mark.parametrize("truncation", ["first", "whole"])
@pytest.mark.parametrize(("prefix_ids", "suffix_ids"), [([1], [2]), ([], [2, 3]), ([], [])])
@pytest.mark.parametrize("seed", range(4))
def test_from_documents_matches_naive_chunking(seed, prefix_ids, suffix_ids, truncation):
    tokens, offsets = generate_corpus(seed)
    token_budget = 9 - len(prefix_ids) - len(suffix_ids)
    expected = []
    for document in np.split(tokens, offsets[1:-1]):
        starts = range(0, len(document), token_budget)
        for start in starts if truncation == "whole" else starts[:1]:
            expected.append([*prefix_ids, *document[start : start + token_budget], *suffix_ids])
    sequences = Sequences.from_documents(tokens, offsets, (prefix_ids, suffix_ids), 9, truncation)
    actual = [row.tolist() for row in sequences.sort_by_length().add_special_tokens().split()]
    assert actual == sorted(expected, key=len, reverse=True)


@pytest.mark.parametrize("tokenizer_type", ["cased", "byte-level", "sentencepiece"])
def test_first_sequence_matches_tokenizer_truncation(tokenizer_type):
    tokenizer = build_tokenizer(tokenizer_type)
    text = "Paris is the capital of France. " * 9
    tokens = np.array(tokenizer(text, add_special_tokens=False)["input_ids"])
    sequences = Sequences.from_documents(
        tokens, np.array([0, len(tokens)]), get_special_token_ids(tokenizer), 16, "first"
    )
    expected = tokenizer(text, truncation=True, max_length=16)["input_ids"]
    assert sequences.add_special_tokens().values.tolist() == expected


@pytest.mark.parametrize("seed", range(5))
def test_split_holds_out_entire_documents(seed):
    sequences = Sequences.from_documents(*generate_corpus(seed, max_documents=900), ([1], [2]), 12, "whole")
    training, held_out = sequences.split(20)
    assert 10 <= len(held_out) <= 20
    assert not set(training.documents) & set(held_out.documents)
    all_tokens = [*training.concatenate_tokens(), *held_out.concatenate_tokens()]
    assert sorted(all_tokens) == sequences.concatenate_tokens().tolist()


def test_split_holds_out_single_sequences_of_one_long_document():
    sequences = Sequences.from_documents(np.arange(5000), np.array([0, 5000]), ([1], [2]), 12, "whole")
    assert [len(split) for split in sequences.split(None)] == [490, 10]
    assert [len(split) for split in sequences.split(0)] == [500, 0]


@pytest.mark.parametrize("count", [None, 20])
@pytest.mark.parametrize(
    ("name", "truncation"),
    [*((name, "whole") for name in CORPORA), *((name, "first") for name in list(CORPORA)[:-1])],
)
def test_split_shares_no_sequence_and_loses_none(name, truncation, count):
    sequences = build_sequences(CORPORA[name], truncation)
    training, held_out = sequences.split(count)
    assert 0 < len(held_out) <= (count or len(sequences) // 50)
    assert len(training) >= 0.9 * len(sequences)
    assert not get_distinct_rows(training) & get_distinct_rows(held_out)
    assert get_distinct_rows(training) | get_distinct_rows(held_out) == get_distinct_rows(sequences)


@pytest.mark.parametrize("documents", [DOCUMENTS, [np.arange(5000)]])
def test_split_without_duplicates_equals_legacy_split(documents):
    sequences = build_sequences(documents)
    _, held_out = sequences.split(20)
    _, legacy_held_out = sequences.split(20, LEGACY_TEXT_VERSION)
    assert held_out.starts.tolist() == legacy_held_out.starts.tolist()


def test_default_split_keeps_a_corpus_of_few_distinct_documents():
    sequences = build_sequences([np.arange(5), np.arange(6)] * 100)
    assert [len(split) for split in sequences.split(None)] == [200, 0]
    assert [len(split) for split in sequences.split(4)] == [100, 4]
