"""Selects masking units, each at the mean of its tokens' rates, and corrupts them as BERT does."""

from typing import Any, NamedTuple

import numpy as np

from ...core.data.ragged import RaggedArray
from ...core.tokenization.encoding import get_all_special_ids
from .segmenters import Segmenter, TokenSegmenter

# The fractions of selected tokens that are masked, and replaced at random. The rest are unchanged.
BERT_CORRUPTION_PROBABILITIES = (0.8, 0.1)


class TokenSelection(NamedTuple):
    is_selected: np.ndarray  # [tokens]
    unit_starts: np.ndarray  # [tokens]: the index of the first token of each token's unit


class Masker:
    """Selects and corrupts tokens at `rate`: one probability for all, or an array by token id.

    Attributes:
        is_maskable: Whether each token id can be selected, which special tokens cannot.
        rates: The selection probability of each token id; 0 where not `is_maskable`.
    """

    def __init__(self, tokenizer: Any, rate: float | np.ndarray, segmenter: Segmenter | None = None) -> None:
        vocabulary_ids = set(tokenizer.get_vocab().values())
        self._maskable_ids = np.array(sorted(vocabulary_ids - get_all_special_ids(tokenizer)))
        self._mask_id = tokenizer.mask_token_id
        self._segmenter = segmenter or TokenSegmenter()
        self.is_maskable = np.zeros(max(vocabulary_ids) + 1, bool)
        self.is_maskable[self._maskable_ids] = True
        self.rates = rate * self.is_maskable

    def select(self, rows: RaggedArray, rng: np.random.Generator) -> TokenSelection:
        """Select units. With any segmenter, the expected number of tokens is the sum of their rates.

        The random draws do not depend on the rates. So with one seed, a token, word or phrase that one arm
        selects is also selected, and corrupted identically, by every arm whose rate is at least as high.
        """
        token_draws = rng.random(len(rows.values))
        starts = np.flatnonzero(self._segmenter.find_unit_starts(rows, rng))
        sizes = np.diff(starts, append=len(token_draws))
        unit_draws = token_draws[starts]
        unit_rates = np.add.reduceat(self.rates[rows.values], starts) / sizes
        if self._segmenter.avoids_adjacent_units:
            is_selected = _select_nonadjacent(unit_draws, unit_rates)
        else:
            is_selected = unit_draws < unit_rates
        return TokenSelection(is_selected.repeat(sizes), starts.repeat(sizes))

    def corrupt(
        self,
        rows: RaggedArray,
        rng: np.random.Generator,
        probabilities: tuple[float, float] = BERT_CORRUPTION_PROBABILITIES,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a masked model's input ids and the mask of its targets, both shaped like `rows.values`."""
        ids = rows.values
        is_selected, unit_starts = self.select(rows, rng)
        indices = np.flatnonzero(is_selected)
        # Both draws cover every token, so that a token's outcome does not depend on which are selected.
        draws = rng.random(len(ids))[unit_starts[indices] if self._segmenter.corrupts_jointly else indices]
        random_ids = self._maskable_ids[rng.integers(len(self._maskable_ids), size=len(ids))[indices]]
        unmasked_ids = np.where(draws < sum(probabilities), random_ids, ids[indices])
        input_ids = ids.astype(np.int64)
        input_ids[indices] = np.where(draws < probabilities[0], self._mask_id, unmasked_ids)
        return input_ids, is_selected

    def sample_random_tokens(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` ids, drawn uniformly from the maskable ones."""
        return self._maskable_ids[rng.integers(len(self._maskable_ids), size=count)]

    def count_selection(self, rows: RaggedArray, is_selected: np.ndarray) -> dict[str, int]:
        """Return the counts from which `TrainingProgress.mask_rate` is computed."""
        return {"maskable": int(self.is_maskable[rows.values].sum()), "selected": int(is_selected.sum())}


def _select_nonadjacent(draws: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """Select each unit at exactly its rate, and two neighbors only as far as their rates sum to over 1.

    This is a Markov chain over the units, evaluated without a loop.
    """
    previous_rates = np.append(0, rates[:-1])
    if_previous_unselected = draws * (1 - previous_rates) < rates
    if_previous_selected = draws * previous_rates < rates + previous_rates - 1
    # Where the two agree, a unit is independent of its predecessor. After such an anchor, units alternate.
    indices = np.arange(len(rates))
    anchors = np.maximum.accumulate(np.where(if_previous_unselected == if_previous_selected, indices, 0))
    return if_previous_unselected[anchors] ^ ((indices - anchors) % 2 == 1)
