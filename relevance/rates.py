"""Maps relevance to a masking rate and a loss weight."""

import math
from typing import NamedTuple

import numpy as np

from ..core.errors import InputError
from ..core.relevance.settings import RelevanceSettings
from ..core.tokenization.text_tokenizer import TextTokenizer

_RATE_TOLERANCE = 1e-12


class TokenRates(NamedTuple):
    masking_rates: np.ndarray
    loss_weights: np.ndarray
    ceiling: float | None  # None if every token has the lowest rate and weight


def find_whole_words(tokenizer: TextTokenizer) -> np.ndarray:
    """Return, by id, whether a token starts a word, has a letter or digit, and is not special.

    Only these may get more than the lowest rate. Rare symbols would otherwise have the highest.
    """

    def is_whole_word(token_id: int, token: str, continues_word: bool) -> bool:
        if continues_word or token_id in tokenizer.special_ids:
            return False
        return any(map(str.isalnum, tokenizer.decode_token(token)))

    pairs = zip(tokenizer.tokens, tokenizer.get_continuation_flags(), strict=True)
    return np.array([is_whole_word(token_id, *pair) for token_id, pair in enumerate(pairs)])


def assign_rates(
    relevance: np.ndarray,
    counts: np.ndarray,
    is_whole_word: np.ndarray,
    special_ids: frozenset[int],
    settings: RelevanceSettings,
    *,
    clamp_mean_rate: bool = False,
) -> TokenRates:
    """Return rates and weights that grow linearly with `relevance`, up to the ceiling. Arrays are by id.

    Raises:
        InputError: If no ceiling gives `settings.mean_rate`, unless `clamp_mean_rate` is set.
    """
    min_rate, max_rate = settings.rate_range
    min_weight, max_weight = settings.weight_range
    is_maskable = ~np.isin(np.arange(len(counts)), list(special_ids))
    scores = np.where(is_whole_word & (counts >= settings.min_count), relevance.clip(min=0), 0)
    ceiling = settings.ceiling
    if settings.mean_rate is not None:
        frequencies = counts * is_maskable / counts.sum()
        ceiling = _solve_ceiling(scores, frequencies, settings.mean_rate, settings, clamp_mean_rate)
    fractions = (scores / (ceiling or math.inf)).clip(max=1)
    return TokenRates(
        masking_rates=np.minimum(min_rate + (max_rate - min_rate) * fractions, max_rate) * is_maskable,
        loss_weights=np.minimum(min_weight + (max_weight - min_weight) * fractions, max_weight),
        ceiling=ceiling,
    )


def _solve_ceiling(
    scores: np.ndarray,
    frequencies: np.ndarray,
    mean_rate: float,
    settings: RelevanceSettings,
    clamp_mean_rate: bool,
) -> float | None:
    """Return the ceiling that gives `mean_rate`, or None if the lowest rate already reaches it.

    It solves sum(frequencies * min(1, scores / ceiling)) = target, which is piecewise linear in 1 / ceiling.
    """
    min_rate, max_rate = settings.rate_range
    order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)]
    sorted_scores, sorted_frequencies = scores[order], frequencies[order]
    min_mean_rate = min_rate * math.fsum(frequencies)
    max_mean_rate = min_mean_rate + (max_rate - min_rate) * math.fsum(sorted_frequencies)
    if clamp_mean_rate:
        mean_rate = min(mean_rate, max_mean_rate)
    if mean_rate <= min_mean_rate + _RATE_TOLERANCE:
        return None
    if mean_rate > max_mean_rate + _RATE_TOLERANCE:
        raise InputError(
            f"This corpus cannot reach a mean rate of {mean_rate}, "
            f"only {math.floor(max_mean_rate * 1e4) / 1e4}: "
            f"just {sorted_frequencies.sum():.1%} of its tokens are whole words with positive relevance, "
            f"seen {settings.min_count} times or more. "
            "Use more text, a lower --mean-rate or a wider --rate-range."
        )
    target = (mean_rate - min_mean_rate) / (max_rate - min_rate)
    # With the ceiling at token i, the tokens before i are saturated, and the others contribute linearly.
    saturated_sums = np.concatenate([[0], sorted_frequencies.cumsum()[:-1]])
    linear_sums = (sorted_frequencies * sorted_scores)[::-1].cumsum()[::-1]
    breakpoints = saturated_sums + linear_sums / sorted_scores
    index = min(int(np.searchsorted(breakpoints, target)), len(sorted_scores) - 1)
    return float(linear_sums[index] / (target - saturated_sums[index]))
