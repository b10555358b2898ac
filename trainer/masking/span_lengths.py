"""Distributions of span lengths. Element n - 1 of each result is the probability of a span of n words."""

import math
from collections.abc import Callable

import numpy as np


def compute_harmonic_probabilities(max_length: int) -> np.ndarray:
    """Return ALBERT's distribution, which is proportional to 1 / n."""
    return _compute_softmax(-np.log(np.arange(1, max_length + 1)))


def compute_geometric_probabilities(mean: float, max_length: int) -> np.ndarray:
    """Return SpanBERT's truncated geometric distribution, with the ratio that gives it this `mean`."""
    lengths = np.arange(1, max_length + 1)
    log_ratio = bisect_root(lambda value: _compute_softmax(lengths * value) @ lengths, mean, -40, 40)
    return _compute_softmax(lengths * log_ratio)


def compute_poisson_probabilities(mean: float, max_length: int) -> np.ndarray:
    """Return BART's Poisson distribution with rate `mean`, conditioned on 1 to `max_length` words."""
    logits = [length * math.log(mean) - math.lgamma(length + 1) for length in range(1, max_length + 1)]
    return _compute_softmax(np.array(logits))


def bisect_root(function: Callable[[float], float], target: float, low: float, high: float) -> float:
    """Return the point between `low` and `high` at which the increasing `function` reaches `target`."""
    for _ in range(60):  # scipy's solvers take half a second to import
        middle = (low + high) / 2
        if function(middle) < target:
            low = middle
        else:
            high = middle
    return high


def _compute_softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max())
    return exponentials / exponentials.sum()
