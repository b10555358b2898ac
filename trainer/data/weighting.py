"""The masking rate and the loss weight of each token, in the paper's four arms and the control uu19."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...core.errors import InputError
from ...core.relevance.table import RelevanceTable
from ..config import Arm
from ..masking.schemes import describe_scheme
from ..masking.span_lengths import bisect_root
from ..masking_config import UNIFORM_RATE, MaskingConfig

_MAX_LOG_SCALE = 40


@dataclass(frozen=True)
class TokenWeighting:
    """An arm's values by token id. `mask_rates` is one number if all tokens have the same rate."""

    mask_rates: float | np.ndarray
    loss_weights: np.ndarray
    description: str


def compute_token_weighting(
    arm: Arm,
    masking: MaskingConfig,
    vocabulary_size: int,
    table: RelevanceTable | None,
    count_maskable_tokens: Callable[[], np.ndarray],
) -> TokenWeighting:
    """Return the weighting of `arm`. Every arm but uu needs `table`.

    `count_maskable_tokens` returns how often the run will see each id, with 0 for ids that are never masked.
    """

    def read_column(name: str, added_token_value: float) -> np.ndarray:
        assert table
        added_token_count = vocabulary_size - len(table.tokens)
        return np.append(table.tokens[name].to_numpy(), [added_token_value] * added_token_count)

    rates: float | np.ndarray = masking.mask_rate or UNIFORM_RATE
    rate_description = f"a rate of {rates}"
    if arm in ("vu", "vw"):
        rates, rate_description = read_column("rate", 0), "a rate set by relevance"
        if masking.mask_rate:
            rates = _scale_to_mean(rates, _compute_frequencies(count_maskable_tokens()), masking.mask_rate)
            rate_description += f" with a mean of {masking.mask_rate}"
    elif arm == "uu19":
        rates = float(read_column("rate", 0) @ _compute_frequencies(count_maskable_tokens()))
        rate_description = f"a rate of {rates:.4f}, the variable arms' mean"

    if arm in ("uw", "vw"):
        weights, description = read_column("weight", 1), "A token's loss has a weight set by its relevance."
    else:
        weights, description = np.ones(vocabulary_size), "A token's loss has a weight of 1."
    if masking.masking:
        description = f"Each {describe_scheme(masking)} is selected at {rate_description}. {description}"
    return TokenWeighting(rates, weights, description)


def _compute_frequencies(counts: np.ndarray) -> np.ndarray:
    if not counts.any():
        raise InputError("This arm takes its rates from the tokens that are trained on, and there are none.")
    return counts / counts.sum()


def _scale_to_mean(rates: np.ndarray, frequencies: np.ndarray, mean_rate: float) -> np.ndarray:
    """Return `rates` times one factor and capped at 1, with a frequency-weighted mean of `mean_rate`."""

    def scale_rates(log_scale: float) -> np.ndarray:
        return (rates * np.exp(log_scale)).clip(max=1)

    max_mean_rate = frequencies @ (rates > 0)
    if max_mean_rate < mean_rate:
        raise InputError(
            f"The relevance table lets only {max_mean_rate:.1%} of the tokens be masked. Lower --mask-rate."
        )
    log_scale = bisect_root(
        lambda log_scale: scale_rates(log_scale) @ frequencies, mean_rate, -_MAX_LOG_SCALE, _MAX_LOG_SCALE
    )
    return scale_rates(log_scale)
