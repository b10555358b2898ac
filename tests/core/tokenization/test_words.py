import copy

import pytest

from factlab.core.tokenization.words import decode_tokens, find_single_tokens
from support.builders import build_tiny_model, build_tokenizer


@pytest.mark.parametrize(
    ("kind", "token"),
    [("cased", "Paris"), ("uncased", "paris"), ("byte-level", "ĠParis"), ("sentencepiece", "▁Paris")],
)
def test_find_single_tokens_uses_token_inside_sentence(kind, token):
    tokenizer = build_tokenizer(kind)
    tokens = find_single_tokens(tokenizer, ["Paris", "Parisxq", "Paris Rome", "漢", "", tokenizer.mask_token])
    assert tokens == {"Paris": tokenizer.get_vocab()[token]}
    assert decode_tokens(tokenizer, tokens.values()) == ["paris" if kind == "uncased" else "Paris"]


@pytest.mark.parametrize("family", ["bert", "roberta", "albert"])
def test_find_single_tokens_accepts_added_word(family):
    tokenizer = copy.deepcopy(build_tiny_model(family)[1])
    tokenizer.add_tokens(["Zembla"])
    assert find_single_tokens(tokenizer, ["Zembla", "Zemblan", "xZembla"]) == {"Zembla": len(tokenizer) - 1}
