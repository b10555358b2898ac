"""The part of an objective that runs the models: it computes a batch's losses and builds a training step."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ...core.backends.checks.training import LossSample
from ...core.backends.trainable import TrainingBackend
from ...core.data.samplers import split_micro_batches
from ...core.distributed import DistributedContext
from ...core.nn.packing import to_device
from ...core.training.job import TrainStep
from ..loss import compute_weighted_cross_entropy
from .batch import TOKEN_LOSS, Batch


class Criterion[Backend: TrainingBackend](ABC):
    """Computes an objective's losses with models that are on their device.

    A subclass's constructor takes `(bundle, precision, *, compiled)` and creates the backends. Keep each
    backend in an attribute, where the self-check finds it.

    Attributes:
        backend: The forward pass of the bundle's main model.
        loss_coefficients: The factor of each loss in the total, by name. The default factor is 1.
    """

    loss_coefficients: ClassVar[Mapping[str, float]] = {}

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    @abstractmethod
    def compute_losses(self, batch: Batch, *, training: bool) -> dict[str, Tensor]:
        """Return the sum of weight x loss for each name in `batch.weights`.

        `batch` is a micro-batch in which at least one weight is not 0. A loss without terms may be
        omitted. Dropout applies only if `training` is true.
        """

    @property
    def backends(self) -> list[TrainingBackend]:
        """All backends among the attributes, with `backend` first."""
        backends = [value for value in vars(self).values() if isinstance(value, TrainingBackend)]
        return sorted(backends, key=lambda backend: backend is not self.backend)

    @property
    def cache_key(self) -> Any:
        """A JSON value that identifies the loss function in the self-check's cache."""
        return type(self).__qualname__

    def build_step(
        self, batch: Batch, token_count: int, ranks: DistributedContext, micro_batch_count: int | None
    ) -> TrainStep:
        """Return this rank's part of the step on `batch`.

        Every rank passes the full batch, so random draws and weight sums do not depend on the split.
        """
        batch = batch.with_normalized_weights()
        micro_batches = self.split_batch(batch, ranks, micro_batch_count)
        return TrainStep(
            micro_batches=[partial(self._compute_total_loss, micro_batch) for micro_batch in micro_batches],
            counts={"tokens": token_count} | batch.counts,
            has_loss=batch.has_loss,
        )

    def split_batch(
        self, batch: Batch, ranks: DistributedContext, micro_batch_count: int | None
    ) -> list[Batch]:
        """Return this rank's micro-batches that have a loss. Without a count, they are sized by memory."""
        row_slices = split_micro_batches(
            batch.inputs.lengths, ranks, micro_batch_count, self.backend.max_micro_batch_tokens
        )
        micro_batches = [batch[rows] for rows in row_slices]
        return [micro_batch for micro_batch in micro_batches if micro_batch.has_loss]

    def build_loss_sample(self, batch: Batch) -> LossSample | None:
        """Return `batch` as an input of the self-check, or None if it has no loss."""
        if not batch.has_loss:
            return None
        return LossSample(
            description=self.cache_key,
            lengths=batch.inputs.lengths,
            backends=self.backends,
            compute_loss=partial(self._compute_total_loss, batch.with_normalized_weights(), training=False),
        )

    def to_padded_tensor(self, values: np.ndarray, size: int) -> Tensor:
        """Return `values` on the device as fp32 or int64, zero-padded to `size` like the backend's rows."""
        dtype = np.float32 if values.dtype.kind == "f" else np.int64
        return to_device(np.pad(values.astype(dtype), (0, size - len(values))), self.backend.device)

    def compute_token_loss(self, outputs: Tensor, batch: Batch, loss_name: str = TOKEN_LOSS) -> Tensor:
        """Return the weighted cross-entropy of the backend's `outputs`, which have a row for each target."""
        labels = self.to_padded_tensor(batch.targets.values, len(outputs))
        weights = self.to_padded_tensor(batch.weights[loss_name].values, len(outputs))
        return compute_weighted_cross_entropy(outputs, labels, weights, self.backend.output_head)

    def _compute_total_loss(self, batch: Batch, *, training: bool = True) -> Tensor:
        losses = self.compute_losses(batch, training=training)
        terms = [loss * self.loss_coefficients.get(name, 1) for name, loss in losses.items()]
        return torch.stack(terms).sum()
