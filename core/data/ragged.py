"""A ragged array: rows of different lengths, stored as flat values and row lengths."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .samplers import compute_row_positions


@dataclass(frozen=True)
class RaggedArray:
    values: np.ndarray  # [values]: the rows, concatenated
    lengths: np.ndarray  # [rows]

    @classmethod
    def from_scalars(cls, values: np.ndarray) -> RaggedArray:
        """Return an array with one value in each row."""
        return cls(values, np.ones(len(values), np.int64))

    @cached_property
    def offsets(self) -> np.ndarray:
        """[rows + 1]: the index in `values` at which each row starts, then their total length."""
        return np.concatenate([[0], self.lengths.cumsum()])

    @cached_property
    def row_indices(self) -> np.ndarray:
        """[values]: the row of each value."""
        return np.arange(len(self)).repeat(self.lengths)

    @cached_property
    def positions(self) -> np.ndarray:
        """[values]: the index of each value within its row."""
        return compute_row_positions(self.lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: slice) -> RaggedArray:
        start, stop, _ = rows.indices(len(self))
        return RaggedArray(self.values[self.offsets[start] : self.offsets[stop]], self.lengths[start:stop])

    def with_values(self, values: np.ndarray) -> RaggedArray:
        """Return an array of `values` with the same row lengths."""
        return RaggedArray(values, self.lengths)

    def row_cumsum(self, amounts: np.ndarray) -> np.ndarray:
        """Return the inclusive cumulative sum of `amounts` ([values]) within each row."""
        totals = amounts.cumsum()
        return totals - np.append(0, totals)[self.offsets[self.row_indices]]

    def repeat(self, repeats: np.ndarray) -> RaggedArray:
        """Repeat value i `repeats[i]` times within its row. A boolean mask filters the values."""
        lengths = np.bincount(self.row_indices.repeat(repeats), minlength=len(self))
        return RaggedArray(self.values.repeat(repeats), lengths)

    def insert(self, rows: np.ndarray, positions: np.ndarray, values: np.ndarray | int) -> RaggedArray:
        """Return a copy with `values[i]` before `positions[i]` of `rows[i]`. `rows` must be ascending."""
        lengths = self.lengths + np.bincount(rows, minlength=len(self))
        return RaggedArray(np.insert(self.values, self.offsets[rows] + positions, values), lengths)

    def append(self, values: np.ndarray | int) -> RaggedArray:
        """Return a copy with one more value at the end of each row."""
        return self.insert(np.arange(len(self)), self.lengths, values)

    def shift_right(self, start_id: int) -> RaggedArray:
        """Return decoder inputs for these rows: `start_id`, then each row without its last value."""
        return self.with_values(np.where(self.positions == 0, start_id, np.roll(self.values, 1)))

    def flatten_positions(self, positions: RaggedArray) -> np.ndarray:
        """Convert `positions` within each row to indices into `values`."""
        return self.offsets[positions.row_indices] + positions.values

    def split(self) -> list[np.ndarray]:
        """Return each row as an array."""
        return np.split(self.values, self.offsets[1:-1])
