"""Puts few-shot examples and a chat template before a question's statement."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from ...core.errors import InputError, ModelError
from ...core.models.kinds import get_model_kind
from ...core.tokenization.chat import ChatTemplate, build_messages
from ...core.tokenization.cloze import MASK, Cloze, insert_placeholders
from ...core.tokenization.contexts import ContextCloze
from ...core.tokenization.encoding import PLACEHOLDER
from ..facts.templates import Template
from ..model_handle import ModelHandle
from ..served_handle import ServedModelHandle
from .benchmark import FactExample, RankingQuestion

EXAMPLE_SEPARATOR = "\n"
CHAT_INSTRUCTION = "Fill in the blank: "
CHAT_BLANK = "___"

_QUESTION_TEMPLATE = re.compile(r".*[?\N{FULLWIDTH QUESTION MARK}]\s*\[Y\]\W*", re.DOTALL)


class ContextBuilder:
    """Builds one model's clozes with their contexts.

    Attributes:
        chat_template: None unless it was requested.
    """

    def __init__(self, handle: ModelHandle | ServedModelHandle, *, use_chat_template: bool) -> None:
        """Raise `ModelError` if the model cannot use a chat template that is requested."""
        if isinstance(handle, ServedModelHandle):
            self._tokenizer: Any = handle.scorer.prompt_builder.tokenizer
            self._is_causal = True
        else:
            self._tokenizer = handle.tokenizer
            self._is_causal = get_model_kind(handle.config) == "causal"
        self.chat_template = self._load_chat_template(handle.label) if use_chat_template else None
        self._mark_special_tokens: Callable[[Template], Template] = cache(self._insert_placeholders)

    def build_cloze(self, question: RankingQuestion, template: Template) -> ContextCloze:
        """Return the cloze after its context. The examples are in the same `template`."""
        template = self._mark_special_tokens(template)
        if self.chat_template is None:
            statements = (answer.join(template.build_cloze(subject)) for subject, answer in question.examples)
            context = "".join(statement + EXAMPLE_SEPARATOR for statement in statements)
            return ContextCloze(context, template.build_cloze(question.subject))
        message, reply = _build_turns(template, question.subject)
        messages = build_messages("", _build_example_turns(template, question.examples), message)
        return ContextCloze(self.chat_template.render(messages), reply)

    def format_prompt(self, cloze: Cloze) -> str:
        """Return the text that the model gets, with `MASK` for the answer."""
        return PLACEHOLDER.sub(
            lambda match: self._tokenizer.convert_ids_to_tokens(int(match[1])), MASK.join(cloze)
        )

    def _load_chat_template(self, model_label: str) -> ChatTemplate:
        if not self._is_causal:
            raise ModelError(f"--chat-template needs a causal model, and {model_label} is not one. Omit it.")
        if self._tokenizer is None:
            raise ModelError(
                f"--chat-template needs the tokenizer of {model_label}. "
                "Pass its Hub id or directory to --tokenizer."
            )
        return ChatTemplate(self._tokenizer, model_label)

    def _insert_placeholders(self, template: Template) -> Template:
        if self._tokenizer is None:
            return template
        (cloze,) = insert_placeholders(
            self._tokenizer, [template.build_cloze("[X]")], add_special_tokens=not self._is_causal
        )
        text = "[Y]".join(cloze)
        if self.chat_template and text != template.text:
            raise InputError(
                f"The template {template.text[:80]!r} has special tokens. "
                "Remove them, or omit --chat-template."
            )
        return Template(text)


def _build_turns(template: Template, subject: str) -> tuple[str, Cloze]:
    """Return the user's message, and the cloze of the assistant's reply."""
    before, after = cloze = template.build_cloze(subject)
    if _QUESTION_TEMPLATE.fullmatch(template.text):
        return before.rstrip(), ("", after)
    return CHAT_INSTRUCTION + CHAT_BLANK.join(cloze), cloze


def _build_example_turns(template: Template, examples: Sequence[FactExample]) -> list[tuple[str, str]]:
    turns = ((*_build_turns(template, subject), answer) for subject, answer in examples)
    return [(message, answer.join(reply)) for message, reply, answer in turns]
