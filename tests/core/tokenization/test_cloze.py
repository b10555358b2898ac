import random

import pytest

from factlab.core.tokenization.cloze import ClozeEncoder, Prompt
from support.builders import build_tokenizer

KINDS = ["cased", "uncased", "byte-level", "sentencepiece"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cloze", [("Dante was born in ", " ."), ("", " is (", ")."), ("A (born ", ").")])
def test_cloze_encoder_matches_tokenizer(kind, cloze):
    tokenizer = build_tokenizer(kind)
    ids = tokenizer(tokenizer.mask_token.join(cloze))["input_ids"]
    assert ClozeEncoder(tokenizer).encode([cloze]) == [Prompt(tuple(ids), ids.index(tokenizer.mask_token_id))]


@pytest.mark.parametrize("kind", KINDS)
def test_cloze_encoder_keeps_spelled_special_tokens_as_text(kind):
    tokenizer = build_tokenizer(kind)
    text = " ".join(tokenizer.all_special_tokens)
    ordinary, spelled = ClozeEncoder(tokenizer).encode(
        [("was born in ", " ."), (f"{text} was born in ", " .")]
    )
    text_ids = spelled.ids[1:-1]
    assert [
        id_ for id_ in text_ids if id_ in tokenizer.all_special_ids and id_ != tokenizer.unk_token_id
    ] == [tokenizer.mask_token_id]
    assert spelled.ids[spelled.position - 2 :] == ordinary.ids[ordinary.position - 2 :]
    assert tokenizer.mask_token.lower() in tokenizer.decode(text_ids[:-5]).replace(" ", "").lower()


@pytest.mark.parametrize("seed", range(30))
def test_truncate_context_keeps_special_tokens_and_centers_mask(seed):
    rng = random.Random(seed)
    length, max_tokens = rng.randint(1, 60), rng.randint(3, 40)
    tokenizer = build_tokenizer("cased")
    prompt = Prompt(
        (tokenizer.cls_token_id, *range(100, 100 + length), tokenizer.sep_token_id),
        rng.randint(1, length),
    )
    truncated = ClozeEncoder(tokenizer).truncate_context(prompt, max_tokens)
    text_ids = truncated.ids[1:-1]
    assert (len(truncated.ids), truncated.ids[0], truncated.ids[-1]) == (
        min(max_tokens, length + 2),
        prompt.ids[0],
        prompt.ids[-1],
    )
    assert truncated.ids[truncated.position] == prompt.ids[prompt.position]
    assert text_ids == tuple(range(text_ids[0], text_ids[-1] + 1))
    assert (
        text_ids[0] == 100
        or text_ids[-1] == 99 + length
        or abs(2 * truncated.position - len(truncated.ids)) <= 2
    )
