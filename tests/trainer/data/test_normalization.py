"""Text in NFD gives the tokens of the same text in NFC, for every kind of input."""

import unicodedata
from pathlib import Path

import pandas as pd
import pytest
import transformers

from factlab.core.corpus import Corpus
from factlab.core.corpus.cache import tokenize_corpus
from factlab.core.corpus.sources import with_text_version
from factlab.core.corpus.versions import LEGACY_TEXT_VERSION
from factlab.core.tokenization.text_tokenizer import TextTokenizer
from factlab.relevance import build_relevance
from factlab.trainer.masking.phrases import read_phrases
from factlab.trainer.tokenizer import train_tokenizer
from support.builders import build_tiny_model, save_model, write_json_lines

COMPOSED = "Dvořák visited Besançon and 서울"
DECOMPOSED = unicodedata.normalize("NFD", COMPOSED)
EXPECTED_IDS = [5, 6, 7, 8, 9]


@pytest.fixture
def tokenizer():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *COMPOSED.split()]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return TextTokenizer.load(transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False))


def tokenize_test_corpus(corpus, tokenizer):
    with tokenize_corpus(corpus, tokenizer, progress=False) as result:
        return result.tokens.tolist()


@pytest.mark.parametrize(
    "source", ["a.txt", "cs=a.txt", "set/train.jsonl", "a.parquet", "wiki_00", "hf:set", None]
)
def test_corpus_is_composed_despite_an_earlier_cache(tokenizer, source, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    Path("a.txt").write_text(DECOMPOSED, encoding="utf-8")
    Path("wiki_00").write_text(f'<doc id="1" title="A">\n{DECOMPOSED}\n</doc>\n', encoding="utf-8")
    write_json_lines(Path("set/train.jsonl"), [{"text": DECOMPOSED}])
    pd.DataFrame({"text": [DECOMPOSED]}).to_parquet("a.parquet")
    corpus = Corpus(source) if source else [DECOMPOSED]
    assert tokenize_test_corpus(with_text_version(corpus, LEGACY_TEXT_VERSION), tokenizer) == [1, 6, 1, 8, 1]
    assert tokenize_test_corpus(corpus, tokenizer) == EXPECTED_IDS


@pytest.mark.parametrize("corpus", ["a.txt", [DECOMPOSED]])
def test_trained_vocabulary_is_composed(corpus):
    Path("a.txt").write_text(DECOMPOSED, encoding="utf-8")
    assert set(COMPOSED.split()) <= train_tokenizer(corpus, vocab_size=200, cased=True).get_vocab().keys()


def test_explained_sentence_is_composed(tokenizer):
    table = build_relevance([COMPOSED], tokenizer, ceiling=1, progress=False)
    assert table.explain(DECOMPOSED).index.tolist() == EXPECTED_IDS


def test_phrases_are_composed():
    Path("phrases.txt").write_text(DECOMPOSED, encoding="utf-8")
    assert read_phrases("phrases.txt") == read_phrases([DECOMPOSED]) == [COMPOSED]


def test_parallel_text_is_composed(train):
    Path("composed.txt").write_text(COMPOSED, encoding="utf-8")
    Path("decomposed.txt").write_text(DECOMPOSED, encoding="utf-8")
    save_model(Path("start"), *build_tiny_model("roberta"))  # its byte-level tokens tell the two forms apart
    composed, decomposed = (
        train(start_from="start", parallel=f"{name}.txt,{name}.txt", steps=0, name=name).state.settings
        for name in ("composed", "decomposed")
    )
    assert composed == decomposed
