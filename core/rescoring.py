"""Rescoring of near ties in fp32, so that a reduced precision does not change the top answer."""

from collections.abc import Callable

import numpy as np

from .models.precision import EffectivePrecision

# The margin for a difference of one log-probability. Typical errors are several times smaller
# (docs/measurements.md#numerical-error), and those of a sum grow with the square root of its term count.
TOKEN_MARGINS: dict[EffectivePrecision, float] = {"int16": 0.03, "bf16": 0.15}
ERROR_SAFETY_FACTOR = 2


def rescore_near_ties(
    scores: np.ndarray,
    term_counts: np.ndarray,
    precision: EffectivePrecision,
    score_in_fp32: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> np.ndarray:
    """Return `scores` [clozes, answers], with fp32 scores wherever rounding could change the top answer.

    Some models have larger errors than `TOKEN_MARGINS` assumes. So the margin is widened until it is
    `ERROR_SAFETY_FACTOR` times the largest error that rescoring reveals in the difference of two scores.

    Args:
        term_counts: [clozes], the number of log-probabilities in the difference of two answers' scores.
        score_in_fp32: Maps row and column indices to the scores of those cells.
    """
    error_scales = np.sqrt(term_counts.clip(1))[:, None]
    gaps = (scores.max(1, keepdims=True) - scores) / error_scales
    margin = TOKEN_MARGINS[precision]
    result = scores.copy()
    is_rescored = np.zeros(scores.shape, bool)
    while True:
        is_near_tie = gaps < margin
        is_near_tie &= is_near_tie.sum(1, keepdims=True) > 1
        is_pending = is_near_tie & ~is_rescored
        if not is_pending.any():
            return result
        result[is_pending] = score_in_fp32(*is_pending.nonzero())
        is_rescored |= is_pending
        errors = np.ma.array((result - scores) / error_scales, mask=~is_rescored)
        margin = max(margin, ERROR_SAFETY_FACTOR * errors.ptp(axis=1).max())
