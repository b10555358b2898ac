"""The interface of anything that answers questions, and its implementation by greedy generation."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from ...core.errors import InputError
from ...core.generation.outputs import Generation, truncate_at_stop_string
from ...core.terminal import ProgressCallback
from .data import QaRequest
from .matching import MatchRule
from .prompts import QaPrompt, QaPromptEncoder, TokenPromptEncoder
from .protocols import QaProtocol

TOO_LONG_REASON = "the prompt is too long for the model"
SPECIAL_TOKEN_REASON = "the server could read its text as a special token"

_COMMON_SPECIAL_TOKEN = re.compile(
    r"<[|\uff5c][^<>\s]+[|\uff5c]>|</?s>|\[/?INST\]|<(bos|eos|pad|unk|(start|end)_of_turn)>"
)


class QaAnswer(NamedTuple):
    prompt: str
    prediction: str = ""
    confidence: float = math.nan  # NaN if a server gives no log-probabilities
    finish_reason: str = ""
    skipped: str | None = None  # why the question was not asked


class Answerer(Protocol):
    shard_size: int  # in questions
    match: MatchRule

    def answer(self, requests: Sequence[QaRequest], on_progress: ProgressCallback) -> list[QaAnswer]: ...


class GenerationAnswerer:
    """Answers with a local or served model's greedy continuation.

    Args:
        generate: `Generator.generate`, or a function with its signature.
        max_prompt_length: The limit for a prompt of token ids.
    """

    def __init__(
        self,
        protocol: QaProtocol,
        encoder: QaPromptEncoder,
        generate: Callable[..., list[Generation]],
        *,
        max_new_tokens: int,
        max_prompt_length: int,
        shard_size: int,
    ) -> None:
        self.shard_size = shard_size
        self.match = protocol.match
        self._protocol = protocol
        self._encoder = encoder
        self._generate = generate
        self._max_new_tokens = max_new_tokens
        self._max_prompt_length = max_prompt_length

    def answer(self, requests: Sequence[QaRequest], on_progress: ProgressCallback) -> list[QaAnswer]:
        prompts = self._encoder.build_prompts(requests)
        reasons = list(map(self._find_skip_reason, prompts))
        contents = [prompt.content for prompt, reason in zip(prompts, reasons, strict=True) if not reason]
        on_progress(len(prompts) - len(contents))
        generations = iter(self._generate_answers(contents, on_progress))
        return [
            QaAnswer(prompt.text, skipped=reason) if reason else _build_answer(prompt.text, next(generations))
            for prompt, reason in zip(prompts, reasons, strict=True)
        ]

    def _find_skip_reason(self, prompt: QaPrompt) -> str | None:
        if isinstance(self._encoder, TokenPromptEncoder):
            return TOO_LONG_REASON if len(prompt.content) > self._max_prompt_length else None
        return SPECIAL_TOKEN_REASON if _COMMON_SPECIAL_TOKEN.search(prompt.text) else None

    def _generate_answers(self, contents: Sequence[Any], on_progress: ProgressCallback) -> list[Generation]:
        generations = self._generate(
            contents,
            max_new_tokens=self._max_new_tokens,
            stop=self._protocol.stop_strings,
            on_progress=on_progress,
        )
        # `skipped_prefix` starts with a stop string, so the few empty answers are generated again without it.
        retry_indices = [
            index
            for index, generation in enumerate(generations if self._protocol.skipped_prefix else [])
            if not generation.text and generation.finish_reason in ("stop_string", "stop")
        ]
        if retry_indices:
            retries = self._generate(
                [contents[index] for index in retry_indices], max_new_tokens=self._max_new_tokens
            )
            for index, retry in zip(retry_indices, retries, strict=True):
                if retry.text.startswith(self._protocol.skipped_prefix):
                    generations[index] = self._remove_skipped_prefix(retry)
        return generations

    def _remove_skipped_prefix(self, generation: Generation) -> Generation:
        prefix = self._protocol.skipped_prefix
        text = truncate_at_stop_string(generation.text.removeprefix(prefix), self._protocol.stop_strings)
        if prefix + text == generation.text:
            return replace(generation, text=text)
        values = generation.token_log_probabilities
        if values and isinstance(self._encoder, TokenPromptEncoder):
            values = values[: self._encoder.count_tokens(prefix + text)]
        return Generation(text, "stop_string", values)


def _build_answer(prompt: str, generation: Generation) -> QaAnswer:
    if not generation.text.strip():
        confidence = 0.0
    else:
        confidence = math.nan if generation.log_probability is None else math.exp(generation.log_probability)
    return QaAnswer(prompt, generation.text, min(confidence, 1.0), generation.finish_reason)


def resolve_max_new_tokens(protocol: QaProtocol, requested: int | None, context_length: int) -> int:
    """Return `requested`, or else the protocol's limit, reduced to a quarter of a short context.

    Raises:
        InputError: If `requested` leaves no position for a prompt.
    """
    if requested and requested >= context_length:
        raise InputError(
            f"--max-new-tokens {requested:,} leaves no room for a prompt in the model's context of "
            f"{context_length:,} tokens. Decrease it."
        )
    return requested or max(1, min(protocol.max_new_tokens, context_length // 4))
