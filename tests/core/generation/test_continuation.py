import copy

import pytest

from factlab.core.generation.continuation import StopCriteria, get_end_token_ids
from factlab.core.generation.outputs import Generation
from support.builders import build_tiny_decoder, build_tokenizer


def feed_tokens(tokenizer, token_ids, stop, max_new_tokens=99, continues_prompt=True):
    """Return the first result. Token i has the log-probability -i."""
    options = {"max_new_tokens": max_new_tokens, "stop": stop, "continues_prompt": continues_prompt}
    criteria = StopCriteria(tokenizer, frozenset([tokenizer.eos_token_id]), **options)
    for count in range(1, len(token_ids) + 1):
        if generation := criteria.build_generation(token_ids[:count], [-index for index in range(count)]):
            return generation
    return None


@pytest.mark.parametrize(
    ("tokens", "stop", "expected"),
    [
        (["ĠParis", ".", "a"], ["\n", "."], Generation(" Paris", "stop_string", [0])),
        (["a", "ĠParis"], ["s", "ri"], Generation("a Pa", "stop_string", [0, -1])),
        (["a", "Ċ", "Q", ":"], ["\nQ:"], Generation("a", "stop_string", [0])),
        (["Ċ"], "\n", Generation("", "stop_string", [])),
        (["a", "Ġ", "?", "</s>"], [""], Generation("a ?", "end_token", [0, -1, -2])),
        (["a", "<pad>", "b", "c"], ["."], Generation("abc", "length", [0, -1, -2, -3])),
        (["a", "<pad>", "b"], ["<pad>"], Generation("a", "end_token", [0])),
        # These are the two bytes of "é".
        (["a", "Ã", "©", "."], ["."], Generation("aé", "stop_string", [0, -1, -2])),
        (["a", "Ã", "©"], ["é"], Generation("a", "stop_string", [0])),
    ],
)
def test_stop_criteria_cut_byte_level_text(tokens, stop, expected):
    tokenizer = build_tokenizer("byte-level")
    assert feed_tokens(tokenizer, tokenizer.convert_tokens_to_ids(tokens), stop, 4) == expected


@pytest.mark.parametrize(("continues_prompt", "expected"), [(True, " a b"), (False, "a b")])
def test_stop_criteria_keep_sentencepiece_leading_space(continues_prompt, expected):
    tokenizer = build_tokenizer("sentencepiece")
    token_ids = tokenizer.convert_tokens_to_ids(["▁", "a", "▁", "b", "."])
    assert feed_tokens(tokenizer, token_ids, ["."], continues_prompt=continues_prompt).text == expected


@pytest.mark.parametrize(
    ("template", "has_end_of_turn"),
    [
        ("{% for m in messages %}<s>{{ m.content }} <turn_end>\n{% endfor %}", True),
        ("{% for m in messages %}{{ m.content }}\nUser:{% endfor %}", False),
        ("{{ raise_exception('broken') }}", False),
    ],
)
def test_end_tokens_include_configs_and_end_of_turn(template, has_end_of_turn):
    model, tokenizer = build_tiny_decoder("llama")
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens(["<turn_end>"])
    tokenizer.chat_template = template
    model.generation_config.eos_token_id = [7, 8]
    assert get_end_token_ids(model, tokenizer) == {2, 7, 8, *[len(tokenizer) - 1] * has_end_of_turn}
