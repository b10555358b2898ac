"""Counting and PMI, against a dense implementation of their definition."""

import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.relevance_baselines import compute_reference_relevance
from factlab.core.corpus import Corpus
from factlab.relevance import api, build_relevance, kernels, sentence_pmi
from support import reference
from support.builders import build_tokenizer, generate_documents, write_json_lines

TOKENIZER_TYPES = ["cased", "uncased", "byte-level", "sentencepiece"]


def encode_texts(tokenizer, texts):
    return tokenizer(texts, add_special_tokens=False, split_special_tokens=True)["input_ids"]


def set_memory_budget(monkeypatch, memory_bytes):
    monkeypatch.setattr(api, "get_memory_budget", lambda limit: memory_bytes)


def get_seen_relevance(table):
    return table.tokens["relevance"][table.tokens["count"] > 0].to_dict()


@pytest.mark.parametrize("seed", range(16))
def test_relevance_matches_definition_for_any_threads_memory_and_order(monkeypatch, seed):
    rng = random.Random(seed)
    tokenizer = build_tokenizer(TOKENIZER_TYPES[seed % 4])
    texts = generate_documents(seed, rng.randint(1, 25), rng.choice([3, 60, 150]))
    settings = {"window": rng.choice([1, 3, 10, 200]), "segment": rng.choice([2, 7, 10, 128]), "ceiling": 5}
    rows = build_relevance(texts, tokenizer, threads=1, **settings).tokens
    counts, relevance = reference.compute_dense_relevance(
        encode_texts(tokenizer, texts), len(tokenizer), settings["window"], settings["segment"]
    )
    assert rows["count"].tolist() == counts.tolist()
    np.testing.assert_allclose(rows["relevance"], relevance, rtol=1e-10, atol=1e-10)

    rng.shuffle(texts)
    paths = [
        write_json_lines(Path(f"{index}.jsonl"), [{"text": text} for text in texts[index::3]])
        for index in range(3)
    ]
    set_memory_budget(monkeypatch, rng.choice([3000, 10_000, 20_000]))
    sharded = build_relevance(Corpus(*paths), tokenizer, threads=rng.randint(2, 5), **settings)
    pd.testing.assert_frame_equal(sharded.tokens, rows, check_exact=True)


def test_relevance_matches_benchmark_baseline():
    tokenizer, texts = build_tokenizer("cased"), generate_documents(0)
    expected = compute_reference_relevance(encode_texts(tokenizer, texts))
    assert get_seen_relevance(build_relevance(texts, tokenizer)) == pytest.approx(expected)


@pytest.mark.slow
def test_relevance_supports_ids_above_16_bits():
    tokenizer = Tokenizer(models.WordLevel({f"w{id_}": id_ for id_ in range(70_000)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    documents = [random.Random(seed).choices([1, 2, 65_537, 69_999], k=30) for seed in range(5)]
    texts = [" ".join(f"w{id_}" for id_ in ids) for ids in documents]
    table = build_relevance(texts, tokenizer, ceiling=1)
    assert get_seen_relevance(table) == pytest.approx(compute_reference_relevance(documents))


def test_kernels_count_above_32_bits():
    tokens, document_offsets = np.array([0, 1, 0], np.uint16), np.array([0, 3])
    initial = 2**32 - 1
    counts, marginals, row = np.full(2, initial), np.full(2, initial), np.full((2, 2), initial)
    kernels.count_marginals(tokens, 0, 3, document_offsets, 10, counts, marginals)
    kernels.count_cooccurrences(tokens, document_offsets, np.array([0, 2]), 10, 128, row)
    assert (counts - initial).tolist() == [2, 1]
    assert (marginals - initial).tolist() == [4, 2]
    assert (row - initial).tolist() == [[2, 2], [2, 2]]
    expected = 2 * (initial + 2) * (np.log(initial + 2) + 1)
    assert kernels.sum_pmi(row, 1.0, np.zeros(2)) == pytest.approx(expected)


def test_special_token_in_text_is_counted_as_text():
    rows = build_relevance(["a [MASK] b"], build_tokenizer("cased"), ceiling=1).tokens.set_index("token")
    assert rows["count"][["[MASK]", "[", "M"]].tolist() == [0, 1, 1]


@pytest.mark.parametrize("memory_bytes", [10**9, 5000])
def test_sentence_pmi_matches_definition(monkeypatch, memory_bytes):
    tokenizer, texts = build_tokenizer("cased"), generate_documents(0, 15)
    table, sentence = build_relevance(texts, tokenizer), f"Rome {texts[0][:60]} Rome"
    set_memory_budget(monkeypatch, memory_bytes)
    (ids,) = encode_texts(tokenizer, [sentence])
    dense_pmi = reference.compute_dense_pmi(encode_texts(tokenizer, texts), len(tokenizer), 10)
    expected = dense_pmi[np.ix_(ids, ids)]
    np.fill_diagonal(expected, 0)
    assert expected.any()
    np.testing.assert_allclose(sentence_pmi(table, sentence, texts), expected, atol=1e-12)
    assert not sentence_pmi(table, "Rome", texts).to_numpy().any()


def test_sentence_pmi_reuses_read_options_and_skips_table_file():
    texts = [text.replace("漢", "a") for text in generate_documents(0, 60)]
    sentence = " ".join(texts[0].split()[:6])
    Path("books").mkdir()
    Path("books/a.txt").write_text("\n\n".join(text.replace(" ", "\n") for text in texts))
    table = build_relevance(Corpus("books", document="paragraph"), build_tokenizer("cased"))
    table.save("books/table.parquet")
    pd.testing.assert_frame_equal(
        sentence_pmi(table, sentence, "books"), sentence_pmi(table, sentence, texts)
    )
