"""The state of one prompt during generation, and the criteria that end it."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

from ..backends.memory import BatchLimit
from ..errors import ModelError
from ..tokenization.encoding import get_all_special_ids
from .outputs import Generation, normalize_stop_strings, truncate_at_stop_string

_REPLY_MARKER = "factlabreply"


def get_end_token_ids(model: Any, tokenizer: Any) -> frozenset[int]:
    """Return the end-of-sequence tokens of the tokenizer and generation config, and the end-of-turn token."""
    sources = [tokenizer, getattr(model, "generation_config", None)]
    values = [getattr(source, "eos_token_id", None) for source in sources]
    values.append(_find_end_of_turn_id(tokenizer))
    ids = [id_ for value in values for id_ in (value if isinstance(value, list | tuple) else [value])]
    return frozenset(id_ for id_ in ids if id_ is not None)


def _find_end_of_turn_id(tokenizer: Any) -> int | None:
    """Return the added token that the chat template writes after a reply. Some configs omit it."""
    if not getattr(tokenizer, "chat_template", None):
        return None
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _REPLY_MARKER}]
    with suppress(Exception):  # a template can raise anything; a caller that applies it reports that
        suffix = tokenizer.apply_chat_template(messages, tokenize=False).split(_REPLY_MARKER)[1].lstrip()
        tokens = [token for token in tokenizer.get_added_vocab() if token and suffix.startswith(token)]
        return int(tokenizer.convert_tokens_to_ids(max(tokens, key=len))) if tokens else None
    return None


class StopCriteria:
    """Decides when generated tokens end. A stop string that spells a special token is an end token."""

    def __init__(
        self,
        tokenizer: Any,
        end_token_ids: frozenset[int],
        *,
        max_new_tokens: int,
        stop: Sequence[str],
        continues_prompt: bool,
    ) -> None:
        self.max_new_tokens = max_new_tokens
        self._tokenizer = tokenizer
        self._stop_strings = normalize_stop_strings(stop)
        self._end_token_ids = end_token_ids | {
            id_
            for id_ in get_all_special_ids(tokenizer)
            if tokenizer.convert_ids_to_tokens(id_) in self._stop_strings
        }
        # SentencePiece drops the leading space of a text, so a continuation is decoded after other tokens.
        self._context_ids = tokenizer.encode("0", add_special_tokens=False) if continues_prompt else []
        self._context_length = 0
        self._context_length = len(self._decode([]))

    def build_generation(self, token_ids: list[int], log_probabilities: list[float]) -> Generation | None:
        """Return the result if the last of `token_ids` ends generation, and otherwise None."""
        if token_ids[-1] in self._end_token_ids:
            return Generation(self._decode(token_ids[:-1]), "end_token", log_probabilities[:-1])
        is_full = len(token_ids) >= self.max_new_tokens
        if not self._stop_strings and not is_full:
            return None
        # A token can complete a character, so the earlier tokens are decoded again.
        full_text = self._decode(token_ids)
        text = truncate_at_stop_string(full_text, self._stop_strings)
        if text == full_text:
            return Generation(text, "length", log_probabilities) if is_full else None
        token_count = len(token_ids)
        while token_count and self._decode(token_ids[: token_count - 1]).startswith(text):
            token_count -= 1
        return Generation(text, "stop_string", log_probabilities[:token_count])

    def _decode(self, token_ids: list[int]) -> str:
        text: str = self._tokenizer.decode(
            self._context_ids + token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text[self._context_length :]


class Continuation:
    """A prompt and the tokens that follow it. A backend calls `append` until `generation` is set."""

    def __init__(
        self, prompt: tuple[int, ...], criteria: StopCriteria, on_finish: Callable[[], None]
    ) -> None:
        self.prompt = prompt
        self.max_new_tokens = criteria.max_new_tokens
        self._criteria = criteria
        self._on_finish = on_finish
        self.generation: Generation | None = None
        self.restart()

    def restart(self) -> None:
        self.token_ids: list[int] = []
        self._log_probabilities: list[float] = []

    def append(self, token_id: int, log_probability: float) -> None:
        """Add the most probable token, or raise `ModelError` if `log_probability` is NaN or infinite."""
        if not math.isfinite(log_probability):
            raise ModelError("The model's output has NaN or infinite values. Its weights may have diverged.")
        self.token_ids.append(token_id)
        self._log_probabilities.append(log_probability)
        self.generation = self._criteria.build_generation(self.token_ids, self._log_probabilities)
        if self.generation:
            self._on_finish()


class GenerationBackend(Protocol):
    """An algorithm that generates from a frozen model for `Generator`. It never modifies the model."""

    batch_limit: BatchLimit

    def complete(self, continuations: Sequence[Continuation]) -> None:
        """Append tokens to `continuations`, which have none yet, until all are finished.

        All have the same `max_new_tokens`. Call it with gradients disabled. After a
        `torch.OutOfMemoryError`, the caller halves `batch_limit` and restarts the unfinished ones.
        """
