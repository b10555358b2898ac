"""The result of greedy generation, and the rule for stop strings. Local models and servers share both."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

# "stop" comes from a server that does not say whether it was a stop string or an end token.
FinishReason = Literal["stop_string", "end_token", "stop", "length"]


@dataclass(frozen=True)
class Generation:
    """A prompt's greedy continuation.

    Attributes:
        text: The text before the first stop string, with any leading space and without special tokens.
        finish_reason: Why generation ended.
        token_log_probabilities: Those of the tokens that start in `text`, so without the end token or a
            token that starts at the stop string. None if a server did not report all of them.
    """

    text: str
    finish_reason: FinishReason
    token_log_probabilities: Sequence[float] | None

    @property
    def log_probability(self) -> float | None:
        """The sum over the tokens, which is 0 for an empty text."""
        return None if self.token_log_probabilities is None else math.fsum(self.token_log_probabilities)


def normalize_stop_strings(stop: Sequence[str]) -> list[str]:
    """Return the non-empty strings of `stop`, which may also be a single string."""
    return list(filter(None, [stop] if isinstance(stop, str) else stop))


def truncate_at_stop_string(text: str, stop_strings: Sequence[str]) -> str:
    """Return `text` before the earliest of `stop_strings`, or all of it."""
    return text[: min((text.index(stop) for stop in stop_strings if stop in text), default=len(text))]
