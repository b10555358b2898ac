import random

import pytest

from factlab.core.tokenization import shared_prefixes
from factlab.core.tokenization.encoding import encode_texts, format_placeholder
from support.builders import build_tokenizer


@pytest.mark.parametrize("tokenizer_kind", ["byte-level", "sentencepiece", "cased"])
def test_encode_text_groups_matches_encode_texts(tokenizer_kind):
    tokenizer, rng = build_tokenizer(tokenizer_kind), random.Random(0)
    pieces = [" Paris", "is", " ", "\n", "1111", "é", "東", "?", "</s>", "a" * 150]
    pieces.append(format_placeholder(tokenizer.sep_token_id))

    def generate_text(max_pieces):
        return "".join(rng.choices(pieces, k=rng.randint(0, max_pieces)))

    groups = [
        [prefix + generate_text(4) for _ in range(rng.randint(1, 5))]
        for prefix in map(generate_text, [40] * 150)
    ]
    texts = [text for group in groups for text in group]
    expected = encode_texts(tokenizer, texts, add_special_tokens=False)["input_ids"]
    assert shared_prefixes.encode_text_groups(tokenizer, groups) == expected


def test_encode_text_groups_tokenizes_prefix_once(monkeypatch):
    encoded_texts = []

    def record_texts(tokenizer, texts, **options):
        encoded_texts.extend(texts)
        return encode_texts(tokenizer, texts, **options)

    monkeypatch.setattr(shared_prefixes, "encode_texts", record_texts)
    texts = ["Q: Where is Rome? A: Italy\n" * 50 + f"Q: {number}? A:" for number in range(50)]
    shared_prefixes.encode_text_groups(build_tokenizer("byte-level"), [texts])
    assert sum(len(text) > 200 for text in encoded_texts) == 1
