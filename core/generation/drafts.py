"""Guesses of the next tokens, for speculative decoding. The model verifies each, so no result changes."""

from collections.abc import Sequence
from itertools import cycle, islice

from ..tokenization.cloze import count_shared_tokens

_MIN_REPEATED_TOKENS = 3
_MAX_DRAFT_TOKENS = 47
_SEARCHED_TOKENS = 128


def draft_repetition(token_ids: Sequence[int], max_count: int) -> list[int]:
    """Continue the longest repetition that `token_ids` ends with, by at most as many tokens as it has."""
    recent_ids = token_ids[: -_SEARCHED_TOKENS - 1 : -1]  # newest first
    repetitions = [
        (count_shared_tokens(recent_ids, recent_ids[period:]), period)
        for period in range(1, len(recent_ids))
        if recent_ids[period] == recent_ids[0]
    ]
    length, period = max(repetitions, default=(0, 0))
    if length < _MIN_REPEATED_TOKENS:
        return []
    return list(islice(cycle(token_ids[-period:]), max(0, min(length, max_count, _MAX_DRAFT_TOKENS))))
