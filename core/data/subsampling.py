"""Samples the rows that `--limit` keeps."""

from collections.abc import Sequence

from .samplers import RandomStream, create_rng


def sample_indices(row_count: int, limit: int | None) -> Sequence[int]:
    """Return `limit` indices in ascending order. They include those for every smaller `limit`.

    Files are often sorted by topic or by answer, so a prefix would be biased. The seed is fixed.
    """
    if limit is None or limit >= row_count:
        return range(row_count)
    return sorted(create_rng(0, RandomStream.SUBSET).permutation(row_count)[:limit].tolist())


def sample_rows[Row](rows: Sequence[Row], limit: int | None) -> list[Row]:
    return [rows[index] for index in sample_indices(len(rows), limit)]
