"""A frozen layer's weight as the model stores it, and the budget for converted copies of such weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from .lazy_weight import load_stored


@dataclass(frozen=True)
class StoredMatrix:
    """The concatenated rows of `parts` or, with `row_indices`, those rows of a single part.

    A part is [out_features, in_features], has any floating-point dtype, and may be a transposed view.
    """

    parts: Sequence[Tensor]
    row_indices: Tensor | None = None

    @property
    def row_count(self) -> int:
        return sum(map(len, self.parts)) if self.row_indices is None else len(self.row_indices)

    @property
    def column_count(self) -> int:
        return self.parts[0].shape[1]

    def load_parts(self) -> StoredMatrix:
        """Return this matrix with each `LazyWeight` replaced by its stored tensor."""
        return replace(self, parts=list(map(load_stored, self.parts)))

    def select_rows(self, rows: slice) -> list[Tensor]:
        """Return the tensors whose concatenation is `rows` of the matrix."""
        if self.row_indices is not None:
            (part,) = self.parts
            return [part[self.row_indices[rows].to(part.device)]]
        pieces, offset = [], 0
        for part in self.parts:
            pieces.append(part[max(0, rows.start - offset) : max(0, rows.stop - offset)])
            offset += len(part)
        return [piece for piece in pieces if len(piece)]


class CopyBudget:
    """Decides whether a group of layers keeps converted copies of its weights: all do, or none.

    Each layer reserves its bytes when it is built, and converts its weight only when it is called.
    """

    def __init__(self, max_bytes: int) -> None:
        self._remaining_bytes = max_bytes

    @property
    def allows_copies(self) -> bool:
        return self._remaining_bytes >= 0

    def reserve_bytes(self, byte_count: int) -> None:
        self._remaining_bytes -= byte_count
