"""Divides items into buckets by the values of one column."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
lazy import pandas as pd

from ..core.calibration import assign_quantile_bins

QUANTILE_COUNT = 5
MAX_DISTINCT_NUMBERS = 10  # a column with no more, such as a rating, has a bucket for each
MAX_CATEGORIES = 30
_MAX_LABEL_LENGTH = 60


class ItemBucket(NamedTuple):
    key: str  # unique
    label: str
    indices: np.ndarray


def is_numeric(values: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values)


def build_buckets(values: pd.Series) -> list[ItemBucket]:
    """Return quantile bins of numbers, or the most frequent categories. Missing values come last."""
    is_missing = values.isna().to_numpy()
    present_indices = np.flatnonzero(~is_missing)
    present = values.iloc[present_indices]
    buckets = _bin_numbers(present.to_numpy()) if is_numeric(values) else _group_categories(present)
    buckets = [bucket._replace(indices=present_indices[bucket.indices]) for bucket in buckets]
    if is_missing.any():
        buckets.append(_build_extra_bucket("missing", np.flatnonzero(is_missing), buckets))
    return buckets


def _bin_numbers(numbers: np.ndarray) -> list[ItemBucket]:
    distinct, bin_indices = np.unique(numbers, return_inverse=True)
    if len(distinct) > MAX_DISTINCT_NUMBERS:
        bin_indices = assign_quantile_bins(numbers, QUANTILE_COUNT)
    groups = [np.flatnonzero(bin_indices == index) for index in np.unique(bin_indices)]
    ranges = [dict.fromkeys([numbers[indices].min(), numbers[indices].max()]) for indices in groups]
    texts = _format_distinctly([bound for bounds in ranges for bound in bounds])
    labels = [" to ".join(texts[bound] for bound in bounds) for bounds in ranges]
    return list(map(ItemBucket, labels, labels, groups, strict=True))


def _format_distinctly(numbers: Sequence[float]) -> dict[float, str]:
    """Return a text for each of the distinct `numbers`, with the fewest digits that tell them apart."""
    texts: dict[float, str] = {}
    for digits in range(4, 18):
        texts = {
            number: str(int(number)) if number.is_integer() and abs(number) < 1e19 else f"{number:.{digits}g}"
            for number in numbers
        }
        if len(set(texts.values())) == len(texts):
            break
    return texts


def _group_categories(values: pd.Series) -> list[ItemBucket]:
    texts = values.astype(str).reset_index(drop=True)
    groups = sorted(texts.groupby(texts).indices.items(), key=lambda group: (-len(group[1]), group[0]))
    shown_count = len(groups) if len(groups) <= MAX_CATEGORIES else MAX_CATEGORIES - 1
    buckets = [ItemBucket(text, _shorten_label(text), indices) for text, indices in groups[:shown_count]]
    if other_indices := [indices for _, indices in groups[shown_count:]]:
        description = f"{len(other_indices):,} other values"
        buckets.append(_build_extra_bucket(description, np.sort(np.concatenate(other_indices)), buckets))
    return buckets


def _shorten_label(text: str) -> str:
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: _MAX_LABEL_LENGTH - 3]}..."


def _build_extra_bucket(description: str, indices: np.ndarray, buckets: Sequence[ItemBucket]) -> ItemBucket:
    """Return a bucket whose key is `description`, in enough parentheses to differ from every value."""
    key = f"({description})"
    while any(bucket.key == key for bucket in buckets):
        key = f"({key})"
    return ItemBucket(key, key, indices)
