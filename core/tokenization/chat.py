"""Chat templates, rendered so that only the template's own special tokens are special."""

import re
from collections.abc import Sequence
from datetime import date
from typing import Any, Literal, TypedDict

from ..errors import ModelError, summarize_error
from ..io.hashing import hash_json
from .encoding import PLACEHOLDER, format_placeholder

TEMPLATE_DATE = date(2024, 7, 26)  # replaces today's date; it is the default of Llama 3's template
# The variables with which the templates of Qwen, SmolLM3, GLM, DeepSeek, Granite and Seed disable reasoning.
NO_REASONING_VARIABLES = {"enable_thinking": False, "thinking": False, "thinking_budget": 0}
REASONING_START = "<think>"

_DATE_FIELDS = {
    directive: TEMPLATE_DATE.strftime(directive) for directive in map("%{}".format, "aAbBcdDFHIjmMpSTxXyYzZ")
} | {"%-d": str(TEMPLATE_DATE.day), "%-m": str(TEMPLATE_DATE.month), "%e": f"{TEMPLATE_DATE.day:2}"}
# transformers passes no function to a template, so its `strftime_now` is shadowed by a macro.
_DATE_MACRO = (
    "{% macro strftime_now(format) %}{% set result = namespace(text=format) %}"
    "{% for directive, value in date_fields.items() %}"
    "{% set result.text = result.text.replace(directive, value) %}"
    "{% endfor %}{{ result.text }}{% endmacro %}\n"
)
_OPEN_REASONING = re.compile(rf"{REASONING_START}\s*\Z")


class ChatMessage(TypedDict):
    role: Literal["system", "user", "assistant"]
    content: str


def build_messages(instruction: str, examples: Sequence[tuple[str, str]], query: str) -> list[ChatMessage]:
    """Return `instruction`, if any, as the system message, and two turns for each (query, answer) example."""
    messages: list[ChatMessage] = [{"role": "system", "content": instruction}] if instruction else []
    for example_query, answer in examples:
        messages += [{"role": "user", "content": example_query}, {"role": "assistant", "content": answer}]
    return [*messages, {"role": "user", "content": query}]


def has_chat_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


class ChatTemplate:
    """A tokenizer's chat template, with reasoning disabled and a fixed date.

    Attributes:
        content_hash: Identifies the template, which `hash_tokenizer` does not cover.
    """

    def __init__(self, tokenizer: Any, model_label: str) -> None:
        """Raise `ModelError` if the template is missing, fails or omits a message."""
        if not has_chat_template(tokenizer):
            raise ModelError(f"{model_label} has no chat template. Omit --chat-template.")
        self._tokenizer = tokenizer
        self._model_label = model_label
        self.content_hash = hash_json([tokenizer.chat_template])[:16]
        self._spellings = {
            format_placeholder(token_id): token.content
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special
        }
        self._swaps = self._spellings | {spelling: key for key, spelling in self._spellings.items()}
        spellings = sorted(self._spellings.values(), key=len, reverse=True)
        self._swap_pattern = re.compile("|".join([PLACEHOLDER.pattern, *map(re.escape, spellings)]))

        instruction, *turns = (f"factlab message {number}" for number in range(4))
        conversation = [(turns[0], turns[1])], turns[2]
        text = self._apply(build_messages("", *conversation))
        if not all(turn in text for turn in turns):
            raise self._create_error("it omits a message")
        try:
            self._has_system_role = instruction in self._apply(build_messages(instruction, *conversation))
        except ModelError:
            self._has_system_role = False

    def render(self, messages: Sequence[ChatMessage]) -> str:
        """Return the prompt for the assistant's reply, for `encode_texts` with `add_special_tokens=False`.

        The template's special tokens, including any start token, are placeholders, and those that `messages`
        spell stay text. If the template has no system role, that message is prepended to the next.

        Raises:
            ModelError: If the template fails.
        """
        if messages[0]["role"] == "system" and not self._has_system_role:
            system, first, *others = messages
            content = f"{system['content'].rstrip()}\n\n{first['content']}"
            messages = [{"role": first["role"], "content": content}, *others]
        # The second swap restores the messages' spellings, and replaces the template's with placeholders.
        text = self._apply(
            [{"role": message["role"], "content": self._swap(message["content"])} for message in messages]
        )
        if _OPEN_REASONING.search(text):  # DeepSeek-R1's template has no variable, and always opens the block
            text += "\n</think>\n\n"
        return self._swap(text)

    def restore_special_tokens(self, text: str) -> str:
        """Return a rendered `text` with each placeholder spelled out, to be shown or saved."""
        return PLACEHOLDER.sub(lambda match: self._spellings[match[0]], text)

    def _swap(self, text: str) -> str:
        return self._swap_pattern.sub(lambda match: self._swaps[match[0]], text)

    def _apply(self, messages: Sequence[ChatMessage]) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=True,
                chat_template=_DATE_MACRO + self._tokenizer.get_chat_template(),
                date_fields=_DATE_FIELDS,
                **NO_REASONING_VARIABLES,
            )
        except Exception as error:  # a template can raise anything
            raise self._create_error(summarize_error(error)) from error

    def _create_error(self, cause: str) -> ModelError:
        return ModelError(
            f"The chat template of {self._model_label} is broken ({cause}). "
            "Fix it, or pass --no-chat-template."
        )
