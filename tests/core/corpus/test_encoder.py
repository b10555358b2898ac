"""The piece encoder must give the tokenizer's own ids, for any text."""

import copy
import json
from itertools import islice

import numpy as np
import pytest
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from benchmarks.agreement import MODELS
from factlab.core.corpus import Corpus, encoder
from factlab.core.corpus.split_points import find_split_points
from factlab.core.tokenization.text_tokenizer import TextTokenizer
from support.builders import build_tokenizer, generate_documents, generate_edge_case_texts

KINDS = ["cased", "uncased", "byte-level", "sentencepiece"]


def encode_pieces(tokenizer, texts):
    chunks = list(
        encoder.PieceEncoder(TextTokenizer.load(tokenizer)).encode([text.encode() for text in texts])
    )
    starts = np.cumsum([0, *(len(tokens) for tokens, _ in chunks)])
    ends = np.concatenate(
        [start + chunk_ends for start, (_, chunk_ends) in zip(starts, chunks, strict=False)]
    )
    return [ids.tolist() for ids in np.split(np.concatenate([tokens for tokens, _ in chunks]), ends)[:-1]]


def assert_matches_tokenizer(tokenizer, texts):
    expected = tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)[
        "input_ids"
    ]
    assert [
        text
        for text, actual_ids, expected_ids in zip(
            texts, encode_pieces(tokenizer, texts), expected, strict=True
        )
        if actual_ids != expected_ids
    ] == []


ADDED_TOKENS = {
    "none": [],
    "words": ["covid-19", "tok", "a", "漢字"],
    "not normalized": [AddedToken("tok", normalized=False, lstrip=True), AddedToken("  ", normalized=False)],
    "with a space": ["new york", "a the"],
    "stripping": [AddedToken("tok", rstrip=True)],
    "single word": [AddedToken("tok", single_word=True)],
}


@pytest.mark.parametrize("added", ADDED_TOKENS)
@pytest.mark.parametrize("kind", KINDS)
def test_piece_encoder_matches_tokenizer(kind, added):
    tokenizer = copy.deepcopy(build_tokenizer(kind))
    tokenizer.add_tokens(ADDED_TOKENS[added])
    assert_matches_tokenizer(tokenizer, generate_edge_case_texts(0, 3000) + generate_documents(0))


PIPELINES = {
    "prefix space": (None, pre_tokenizers.ByteLevel(add_prefix_space=True), True),
    "composed bytes": (normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=False), True),
    "folded bytes": (normalizers.BertNormalizer(), pre_tokenizers.ByteLevel(add_prefix_space=False), True),
    "first only": (normalizers.NFKC(), pre_tokenizers.Metaspace(prepend_scheme="first"), True),
    "squeezed": (
        normalizers.Sequence(
            [normalizers.NFKD(), normalizers.Strip(left=False), normalizers.Replace(Regex(" {2,}"), "▁")]
        ),
        pre_tokenizers.Metaspace(),
        True,
    ),
    "composed words": (normalizers.NFC(), pre_tokenizers.BertPreTokenizer(), True),
    "whitespace": (normalizers.Lowercase(), pre_tokenizers.Whitespace(), True),
    "merges across spaces": (None, pre_tokenizers.Metaspace(split=False), False),
    "no regex": (None, pre_tokenizers.ByteLevel(use_regex=False), False),
    "custom pattern": (normalizers.Replace("a ", "b"), pre_tokenizers.Whitespace(), False),
}


@pytest.mark.parametrize("added", ["none", "words"])
@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.slow
def test_piece_encoder_matches_custom_pipelines(name, added):
    """The tokenizer is trained on similar texts, so that a wrong split would break a merge."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.normalizer, backend.pre_tokenizer, has_split_points = PIPELINES[name]
    trainer = trainers.BpeTrainer(vocab_size=2000, special_tokens=["<unk>"], show_progress=False)
    backend.train_from_iterator(generate_edge_case_texts(1, 2000), trainer)
    assert find_split_points(TextTokenizer.load(backend)).rules.any() == has_split_points
    backend.add_tokens(ADDED_TOKENS[added])
    assert_matches_tokenizer(
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend), generate_edge_case_texts(2, 3000)
    )


@pytest.mark.parametrize("kind", KINDS)
def test_piece_encoder_handles_full_table_and_small_chunks(monkeypatch, kind):
    limits = {"MAX_ENTRIES": 32, "MAX_STORED_IDS": 64, "CHUNK_PIECES": 20, "CHUNK_NEW_PIECES": 8}
    for name, limit in limits.items():
        monkeypatch.setattr(encoder, name, limit)
    assert_matches_tokenizer(
        build_tokenizer(kind), generate_documents(3, longest=300) + generate_edge_case_texts(3, 200)
    )


def test_text_tokenizer_ignores_and_preserves_truncation():
    tokenizer = copy.deepcopy(build_tokenizer("cased"))
    tokenizer("a", truncation=True, max_length=4, padding="max_length")
    assert len(encode_pieces(tokenizer, ["a" * 30])[0]) == 30
    assert json.loads(tokenizer.backend_tokenizer.to_str())["truncation"]["max_length"] == 4
    assert (
        TextTokenizer.load(tokenizer).fingerprint == TextTokenizer.load(build_tokenizer("cased")).fingerprint
    )


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize("name", MODELS[:4])
def test_piece_encoder_matches_hub_tokenizers(shared, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert find_split_points(TextTokenizer.load(tokenizer)).rules.any()
    assert_matches_tokenizer(
        tokenizer, [*islice(Corpus(shared / "data/wikipedia/leads"), 200), *generate_edge_case_texts(4, 4000)]
    )
