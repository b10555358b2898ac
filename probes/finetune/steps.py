"""The training steps of a task, for fine-tuning and for multitask pretraining."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from ...core.backends.checks.training import LossSample, select_sample_rows
from ...core.backends.trainable import TrainingBackend
from ...core.data.samplers import BatchSampler, split_micro_batches
from ...core.distributed import DistributedContext
from ...core.training.job import TrainStep
from .formats.base import AnyTrainableFormat, TrainingFeatures


@dataclass(frozen=True, kw_only=True)
class TaskStepSource:
    """Builds each step as a function of `seed` and its index. Batches are not grouped by length."""

    task_format: AnyTrainableFormat
    features: TrainingFeatures
    backend: TrainingBackend
    batch_size: int
    seed: int
    distributed: DistributedContext

    @property
    def backends(self) -> list[TrainingBackend]:
        return [self.backend]

    @property
    def sampler(self) -> BatchSampler:
        return BatchSampler(len(self.features.inputs), self.batch_size, self.seed)

    def build_step(self, step_index: int) -> TrainStep:
        all_lengths = self.features.inputs.lengths
        indices = self.sampler.get_batch(step_index)
        # Sorted, so that sequences of equal length share an attention call.
        indices = indices[np.argsort(-all_lengths[indices], kind="stable")]
        lengths = all_lengths[indices]
        accumulate = self.task_format.task.config.accumulate
        spans = split_micro_batches(
            lengths, self.distributed, accumulate, self.backend.max_micro_batch_tokens
        )
        compute_loss = partial(self.task_format.compute_loss, self.backend, self.features)
        return TrainStep(
            micro_batches=[partial(compute_loss, indices[span], indices) for span in spans],
            counts={"tokens": int(lengths.sum()), "examples": len(indices)},
        )

    def build_loss_samples(self, step_index: int) -> list[LossSample]:
        """Return small subsets of a step's batch, for the backend's self-check."""
        task, lengths = self.task_format.task, self.features.inputs.lengths
        batch_indices = self.sampler.get_batch(step_index)
        return [
            LossSample(
                description=[task.probe_name, task.name],
                lengths=lengths[indices],
                backends=self.backends,
                compute_loss=partial(
                    self.task_format.compute_check_loss, self.backend, self.features, indices
                ),
            )
            for indices in map(batch_indices.take, select_sample_rows(lengths[batch_indices]))
        ]
