import pytest

from factlab.core.errors import ModelError
from factlab.core.tokenization.chat import ChatTemplate, build_messages
from factlab.core.tokenization.encoding import encode_texts
from support.builders import build_tiny_decoder

TURNS = "{% for message in messages %}{{ message.role }}: {{ message.content }}</s>{% endfor %}"


@pytest.fixture(scope="module")
def tokenizer():
    return build_tiny_decoder("llama")[1]


def render_text(tokenizer, source, instruction=""):
    tokenizer.chat_template = source
    template = ChatTemplate(tokenizer, "tiny")
    return template.restore_special_tokens(template.render(build_messages(instruction, [], "Why?")))


def test_render_keeps_special_tokens_of_messages_as_text(tokenizer):
    tokenizer.chat_template = "{{ bos_token }}" + TURNS
    template = ChatTemplate(tokenizer, "tiny")
    messages = build_messages("", [("a <s>", "</s>")], "What is </s>?")
    text = template.render(messages)
    (ids,) = encode_texts(tokenizer, [text], add_special_tokens=False)["input_ids"]
    assert (ids.count(tokenizer.bos_token_id), ids.count(tokenizer.eos_token_id)) == (1, 3)
    expected = tokenizer.apply_chat_template(messages, tokenize=False)
    assert template.restore_special_tokens(text) == tokenizer.decode(ids) == expected


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("{{ strftime_now('%d %b %Y') }}", "26 Jul 2024"),
        ("{{ 'off' if enable_thinking is false else 'on' }}", "off"),
        ("<think>", "<think>\n</think>\n\n"),
    ],
)
def test_render_fixes_date_and_disables_reasoning(tokenizer, suffix, expected):
    assert render_text(tokenizer, TURNS + suffix) == f"user: Why?</s>{expected}"


@pytest.mark.parametrize(
    "source",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + TURNS,
        TURNS.replace("in messages", "in messages if message.role != 'system'"),
    ],
)
def test_render_merges_unsupported_system_message(tokenizer, source):
    assert render_text(tokenizer, source, "Be brief.") == "user: Be brief.\n\nWhy?</s>"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "has no chat template"),
        ("{% for %}", "is broken"),
        ("{{ messages[-1].content }}", "omits a message"),
    ],
)
def test_chat_template_refuses_missing_or_broken_source(tokenizer, source, cause):
    with pytest.raises(ModelError, match=cause):
        render_text(tokenizer, source)
