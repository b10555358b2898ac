"""A request's prompt for one model: as text, as chat messages, or as token ids."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import orjson

from ...core.tokenization.chat import ChatMessage, ChatTemplate, has_chat_template
from ...core.tokenization.encoding import get_special_token_ids
from ...core.tokenization.shared_prefixes import encode_text_groups
from .data import QaRequest
from .protocols import QaExample, QaProtocol

# It has the characters that a template's filters would escape, fold or collapse.
_QUESTION_MARKER = ' Factlab "question" <é&>\n\n  \\ marker '


class QaPrompt(NamedTuple):
    text: str  # as the items record it
    content: Sequence[int] | str | Sequence[ChatMessage]  # as the generator receives it


class TokenPromptEncoder:
    """Encodes prompts with a model's tokenizer.

    A plain prompt has the special tokens that the tokenizer adds by default, as in lm-evaluation-harness,
    except for an end token after a causal model's prompt. A chat template writes its own.
    """

    def __init__(
        self, protocol: QaProtocol, tokenizer: Any, label: str, *, use_chat: bool | None, is_causal: bool
    ) -> None:
        """Raise `ModelError` if the chat template is needed, and is missing or broken."""
        self._protocol = protocol
        self._tokenizer = tokenizer
        self.is_chat = has_chat_template(tokenizer) if use_chat is None else use_chat
        self._template = ChatTemplate(tokenizer, label) if self.is_chat else None
        self._prefix_ids, suffix_ids = ([], []) if self.is_chat else get_special_token_ids(tokenizer)
        self._suffix_ids = [] if is_causal else suffix_ids
        self.identity = [self._template and self._template.content_hash, self._prefix_ids, self._suffix_ids]

    def build_prompts(self, requests: Sequence[QaRequest]) -> list[QaPrompt]:
        """Return each request's prompt. Consecutive requests with the same examples tokenize them once."""
        groups = [
            self._render_group([request.question.question for request in group], examples)
            for examples, group in groupby(requests, lambda request: request.examples)
        ]
        texts = (text for group in groups for text in group)
        return [
            QaPrompt(
                self._template.restore_special_tokens(text) if self._template else text,
                self._prefix_ids + ids + self._suffix_ids,
            )
            for text, ids in zip(texts, encode_text_groups(self._tokenizer, groups), strict=True)
        ]

    def count_tokens(self, continuation: str) -> int:
        """Return the number of tokens of a text that follows another."""
        with_context, context = encode_text_groups(self._tokenizer, [[f"0{continuation}"], ["0"]])
        return len(with_context) - len(context)

    def _render_group(self, questions: Sequence[str], examples: Sequence[QaExample]) -> list[str]:
        """Return the prompts of `questions`. A template that copies a message unchanged is rendered once."""
        parts = self._render(_QUESTION_MARKER, examples).split(_QUESTION_MARKER)
        if len(parts) == 2:
            return [question.join(parts) for question in questions]
        return [self._render(question, examples) for question in questions]

    def _render(self, question: str, examples: Sequence[QaExample]) -> str:
        if self._template:
            return self._template.render(self._protocol.format_messages(question, examples))
        return self._protocol.format_prompt(question, examples)


class ServerPromptEncoder:
    """Leaves tokenization, and any chat template, to a server whose tokenizer is unknown."""

    identity = "server"

    def __init__(self, protocol: QaProtocol, *, is_chat: bool) -> None:
        self._protocol = protocol
        self.is_chat = is_chat

    def build_prompts(self, requests: Sequence[QaRequest]) -> list[QaPrompt]:
        prompts = []
        for question, examples in requests:
            if self.is_chat:
                messages = self._protocol.format_messages(question.question, examples)
                prompts.append(QaPrompt(orjson.dumps(messages).decode(), messages))
            else:
                text = self._protocol.format_prompt(question.question, examples)
                prompts.append(QaPrompt(text, text))
        return prompts


type QaPromptEncoder = TokenPromptEncoder | ServerPromptEncoder
