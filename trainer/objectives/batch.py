"""A step's text, and the model inputs built from it. Every `RaggedArray` has one row for each sequence."""

from dataclasses import dataclass, field, replace

import numpy as np

from ...core.data.ragged import RaggedArray
from ...core.data.sequences import Sequences

TOKEN_LOSS = "tokens"  # the name of the loss on `Batch.targets`


@dataclass(frozen=True)
class TextBatch:
    """The uncorrupted text of a step.

    Attributes:
        rows: Token ids, with the tokenizer's special tokens around each row.
        sequences: The sampled sequences. They match `rows` one to one, unless the rows are packed.
        corpus: All sequences that they were sampled from.
    """

    rows: RaggedArray
    sequences: Sequences
    corpus: Sequences


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The inputs, targets and loss weights of a step.

    Attributes:
        inputs: The token ids that the model reads.
        targets: The token ids to predict.
        target_positions: Each target's position in its input row. None if they are decoded left to right.
        weights: For each loss by name, the weight of each of its terms.
        extra: Any other arrays that the criterion needs, by name.
        counts: Statistics that are summed over all steps for the run's summary.
    """

    inputs: RaggedArray
    targets: RaggedArray
    target_positions: RaggedArray | None = None
    weights: dict[str, RaggedArray]
    extra: dict[str, RaggedArray] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    def __getitem__(self, rows: slice) -> Batch:
        return Batch(
            inputs=self.inputs[rows],
            targets=self.targets[rows],
            target_positions=None if self.target_positions is None else self.target_positions[rows],
            weights={name: weights[rows] for name, weights in self.weights.items()},
            extra={name: array[rows] for name, array in self.extra.items()},
        )

    @property
    def has_loss(self) -> bool:
        return any(weights.values.any() for weights in self.weights.values())

    @property
    def target_indices(self) -> np.ndarray:
        """The index of each target in `inputs.values`."""
        assert self.target_positions is not None
        return self.inputs.flatten_positions(self.target_positions)

    def with_normalized_weights(self) -> Batch:
        """Return a copy in which each loss's weights sum to 1, so micro-batch losses sum to the mean."""
        normalized_weights = {
            name: weights.with_values(weights.values / (weights.values.sum() or 1))
            for name, weights in self.weights.items()
        }
        return replace(self, weights=normalized_weights)
