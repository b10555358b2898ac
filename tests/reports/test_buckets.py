import numpy as np
import pandas as pd
import pytest

from factlab.reports.buckets import MAX_CATEGORIES, build_buckets


def count_by_key(values):
    buckets = build_buckets(pd.Series(values))
    assert sorted(np.concatenate([bucket.indices for bucket in buckets])) == list(range(len(values)))
    return [(bucket.key, len(bucket.indices)) for bucket in buckets]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (range(1990, 2010), [(f"{start} to {start + 3}", 4) for start in range(1990, 2010, 4)]),
        ([0] * 40 + list(range(1, 11)), [("0", 40), ("1 to 10", 10)]),
        ([3, 1, None, 3, np.inf], [("1", 1), ("3", 2), ("inf", 1), ("(missing)", 1)]),
        ([0.1234567, 0.1234568], [("0.1234567", 1), ("0.1234568", 1)]),
        ([np.nan, np.nan], [("(missing)", 2)]),
        ([True, False, True], [("True", 2), ("False", 1)]),
        (["(missing)", None, "b", "b"], [("b", 2), ("(missing)", 1), ("((missing))", 1)]),
    ],
)
def test_buckets_partition_values(values, expected):
    assert count_by_key(values) == expected


def test_rare_categories_share_one_bucket():
    counts = count_by_key([f"value {index}" for index in range(100)] + ["value 99"])
    assert (len(counts), counts[0], counts[-1]) == (
        MAX_CATEGORIES,
        ("value 99", 2),
        ("(71 other values)", 71),
    )
