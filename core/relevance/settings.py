"""The parameters that define a relevance table. The defaults are those of Sadeq et al. 2023."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Gt, Interval

from ..config import Config, Flag
from ..errors import InputError

MAX_SPAN_TOKENS = 8192
DEFAULT_MEAN_RATE = 0.19

_RATES_GROUP = "Rates and weights"


@dataclass(frozen=True, kw_only=True)
class RelevanceSettings(Config):
    """How relevance is computed, and how it maps to masking rates and loss weights.

    The fields are stored in a table's Parquet metadata, and the `repr` is part of a cache key.
    """

    help_group = "PMI"

    window: Annotated[
        int, Flag("Two tokens co-occur if they are at most N apart.", "N"), Interval(ge=1, le=MAX_SPAN_TOKENS)
    ] = 10
    segment: Annotated[
        int, Flag("PMI is summed over segments of N tokens.", "N"), Interval(ge=2, le=MAX_SPAN_TOKENS)
    ] = 128
    mean_rate: Annotated[
        float | None,
        Flag(f"The corpus's mean masking rate. Default: {DEFAULT_MEAN_RATE}.", "R", group=_RATES_GROUP),
    ] = None
    ceiling: Annotated[
        float | None,
        Flag("Instead of --mean-rate: the relevance that gets the highest rate.", "C", group=_RATES_GROUP),
        Gt(0),
    ] = None
    rate_range: Annotated[
        tuple[float, float],
        Flag("The range of the masking rates.", "LOW HIGH", group=_RATES_GROUP),
        Interval(ge=0, le=1),
    ] = (0.15, 0.50)
    weight_range: Annotated[
        tuple[float, float], Flag("The range of the loss weights.", "LOW HIGH", group=_RATES_GROUP), Gt(0)
    ] = (1.0, 5.0)
    min_count: Annotated[
        int,
        Flag(
            "A token with fewer than N occurrences gets the lowest rate and weight.", "N", group=_RATES_GROUP
        ),
        Ge(1),
    ] = 5

    def __post_init__(self) -> None:
        if self.mean_rate is None and self.ceiling is None:
            object.__setattr__(self, "mean_rate", DEFAULT_MEAN_RATE)
        super().__post_init__()

    def validate(self) -> None:
        super().validate()
        for flag, (low, high) in {
            "--rate-range": self.rate_range,
            "--weight-range": self.weight_range,
        }.items():
            if low > high:
                raise InputError(f"{flag} takes two numbers, the lower first, not {low} {high}.")
        if self.mean_rate is None:
            return
        min_rate, max_rate = self.rate_range
        if self.ceiling is not None:
            raise InputError("Pass --mean-rate or --ceiling, not both: each determines the other.")
        if min_rate == max_rate:
            raise InputError(
                f"--rate-range is the single rate {min_rate}, so --mean-rate cannot determine the weights. "
                "Give --ceiling."
            )
        if not min_rate <= self.mean_rate <= max_rate:
            raise InputError(
                f"--mean-rate ({self.mean_rate}) must lie within --rate-range, {min_rate} to {max_rate}."
            )
