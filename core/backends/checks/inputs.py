"""The token sequences on which the inference backends are checked."""

from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from ...models.context_length import get_max_positions
from ...nn.attention import MIN_TOKENS_FOR_NUMBA
from ...tokenization.encoding import get_all_special_ids, get_special_token_ids

MIN_CHECK_TOKENS = MIN_TOKENS_FOR_NUMBA + 32  # a smaller batch would use a different attention kernel
MAX_CHECK_LENGTH = 512  # the reference's attention is quadratic in the length
_SHORT_LENGTHS = (6, 13, 13, 19, 35, 35, 47)  # repeated, and on both sides of the kernels' tile sizes
_LONG_LENGTH = 136  # above 128, which is one block of the GPU's attention and one prefix tree row


class CheckSequences(NamedTuple):
    sequences: list[tuple[int, ...]]  # in order of increasing length; the optimized backend runs on all
    compared_indices: list[int]  # the reference runs on these


def build_check_sequences(model: Any, tokenizer: Any) -> CheckSequences:
    """Return fixed random sequences with the tokenizer's special tokens. Their prefixes are shared."""
    prefix_ids, suffix_ids = get_special_token_ids(tokenizer)
    special_count = len(prefix_ids) + len(suffix_ids)
    vocabulary_size = min(len(tokenizer), model.get_input_embeddings().weight.shape[0])
    # RoBERTa gives the padding token no position.
    excluded_ids = get_all_special_ids(tokenizer) | {getattr(model.config, "pad_token_id", None) or 0}
    token_ids = np.setdiff1d(np.arange(vocabulary_size), list(excluded_ids))
    rng = np.random.default_rng(0)
    shared_ids = rng.choice(token_ids, MAX_CHECK_LENGTH).tolist()
    sequences = []
    for length in _select_lengths(model):
        text_length = max(1, length - special_count)
        shared_length = text_length // 3
        text_ids = shared_ids[:shared_length] + rng.choice(token_ids, text_length - shared_length).tolist()
        sequences.append((*prefix_ids, *text_ids, *suffix_ids))
    last_index = len(sequences) - 1
    return CheckSequences(sequences, [0, last_index // 3, last_index // 2, last_index])


def _select_lengths(model: Any) -> list[int]:
    max_length = get_max_positions(model)
    window = getattr(model.config.get_text_config(), "sliding_window", None) or 0
    length_past_window = min(2 * window, MAX_CHECK_LENGTH) if window < MAX_CHECK_LENGTH else 0
    lengths = [min(max(_LONG_LENGTH, length_past_window), max_length)]
    short_lengths = cycle(_SHORT_LENGTHS)
    while sum(lengths) < MIN_CHECK_TOKENS or len(lengths) <= len(_SHORT_LENGTHS):
        lengths.append(min(next(short_lengths), max_length))
    return sorted(lengths)
