"""Selects the best trigger candidate by successive halving, and orders the examples for it."""

from collections.abc import Callable

import numpy as np

from ...core.system import ceil_div

FIRST_ROUND_SIZE = 4  # examples
MIN_EXAMPLES_FOR_ELIMINATION = 8  # with fewer, a standard error is unreliable
ELIMINATION_STANDARD_ERRORS = 1.0  # a candidate this far below the incumbent is eliminated

# Takes prompt indices and a range of examples, and returns scores [prompts, examples]. Higher is better.
type ScoreFunction = Callable[[np.ndarray, slice], np.ndarray]


def select_by_successive_halving(
    compute_scores: ScoreFunction,
    candidate_count: int,
    example_count: int,
    *,
    first_round_size: int = FIRST_ROUND_SIZE,
    must_replace: bool = False,
) -> int:
    """Return the index of the best prompt: 0 for the incumbent, or 1 to `candidate_count` for a candidate.

    Each round doubles the number n of scored examples. It then retains the top `example_count / 2n`
    candidates, among those that are not significantly worse than the incumbent. A candidate is returned only
    if its total over all examples exceeds the incumbent's, unless `must_replace` excludes the incumbent.
    """
    scores = np.zeros((candidate_count + 1, example_count))
    survivors = np.arange(1, candidate_count + 1)  # after a round, the best is first
    scored_count = 0
    while scored_count < example_count and len(survivors) > (1 if must_replace else 0):
        span = slice(scored_count, min(example_count, max(first_round_size, 2 * scored_count)))
        prompt_indices = np.append(0, survivors)
        scores[prompt_indices, span] = compute_scores(prompt_indices, span)
        scored_count = span.stop

        gains = scores[survivors, :scored_count] - scores[0, :scored_count]
        order = np.argsort(-gains.mean(1), kind="stable")
        if not must_replace and scored_count >= MIN_EXAMPLES_FOR_ELIMINATION:
            margins = ELIMINATION_STANDARD_ERRORS * gains.std(1, ddof=1) / np.sqrt(scored_count)
            upper_bounds = gains.mean(1) + margins
            order = order[upper_bounds[order] > 0]
        survivors = survivors[order[: ceil_div(example_count, 2 * scored_count)]]
    if len(survivors) and (must_replace or scores[survivors[0]].sum() > scores[0].sum()):
        return int(survivors[0])
    return 0


def sample_stratified(labels: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return up to `size` indices, ordered so that every prefix has about the distribution of `labels`."""
    permutation = rng.permutation(len(labels))
    _, label_indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
    grouped_indices = permutation[np.argsort(label_indices[permutation], kind="stable")]
    ranks_in_group = np.arange(len(labels)) - (counts.cumsum() - counts).repeat(counts)
    # Each label's examples are evenly spaced in [0, 1), from a random offset.
    sort_keys = (ranks_in_group + rng.random(len(counts)).repeat(counts)) / counts.repeat(counts)
    return grouped_indices[np.argsort(sort_keys, kind="stable")[:size]]


def sort_by_length_within_labels(indices: np.ndarray, labels: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return `indices` with each label's examples shortest first, and the sequence of labels unchanged.

    The early rounds have the most candidates, so they get the cheapest examples. `labels` and `lengths` are
    aligned with `indices`.
    """
    sorted_indices = np.empty_like(indices)
    sorted_indices[np.argsort(labels, kind="stable")] = indices[np.lexsort([lengths, labels])]
    return sorted_indices
