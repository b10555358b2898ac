import pytest

from factlab.core.errors import InputError
from factlab.core.tokenization.trigger_templates import TriggerTemplate
from support.builders import build_tokenizer, generate_edge_case_texts

KINDS = ["cased", "byte-level", "sentencepiece"]
TEMPLATE = TriggerTemplate("{a} [T] [P] [T] and {b} .")


@pytest.mark.parametrize("kind", KINDS)
def test_encode_matches_tokenizer(kind):
    tokenizer = build_tokenizer(kind)
    (encoded,) = TEMPLATE.encode([{"a": "Paris is", "b": "Rome's"}], tokenizer, 64)
    mask = tokenizer.mask_token
    assert list(encoded.ids) == tokenizer(f"Paris is {mask} {mask} {mask} and Rome's .")["input_ids"]
    prompt = encoded.build_prompt([20, 21])
    assert prompt.ids[prompt.position - 1 : prompt.position + 2] == (20, tokenizer.mask_token_id, 21)


@pytest.mark.parametrize("kind", KINDS)
def test_encode_keeps_slots_in_fields_as_text(kind):
    tokenizer = build_tokenizer(kind)
    texts = ["{b} [T] [P] [MASK] <mask> {a}", r"\1 \g<0>", *generate_edge_case_texts(0, 200)]
    assert TEMPLATE.build_cloze({"a": texts[0], "b": "x"})[0] == texts[0] + " "
    for encoded in TEMPLATE.encode([{"a": text, "b": text} for text in texts], tokenizer, 40):
        assert len(encoded.ids) <= 40
        assert encoded.build_prompt([20, 21]).ids.count(tokenizer.mask_token_id) == 1
        assert encoded.trigger_positions[0] < encoded.mask_position < encoded.trigger_positions[1]


@pytest.mark.parametrize("kind", KINDS)
def test_encode_truncates_only_long_field(kind):
    tokenizer = build_tokenizer(kind)
    long, short = TEMPLATE.encode(
        [{"a": "Paris " * 9000, "b": "Rome"}, {"a": "Paris", "b": "Rome"}], tokenizer, 30
    )
    assert (long.is_truncated, short.is_truncated, len(long.ids)) == (True, False, 30)
    assert long.ids[long.trigger_positions[0] :] == short.ids[short.trigger_positions[0] :]
    with pytest.raises(InputError, match="template alone"):
        TEMPLATE.encode([{"a": "Paris", "b": "Rome"}], tokenizer, 6)
