"""The mixture of a run's data. Each step comes from one source: the corpus, a task or a parallel text."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from ...core.backends.checks.training import LossSample
from ...core.backends.trainable import TrainingBackend
from ...core.data.mixing import allocate_counts, compute_sampling_weights, select_source
from ...core.system import ceil_div
from ...core.training.job import TrainStep
from ...core.training.state import STEP_COUNT_PREFIX
from ..mixture_config import MixtureConfig

_MAX_SAMPLED_STEPS = 100  # a very small batch may have no masked token


class SourceData(Protocol):
    """A source's examples, before they are bound to a model on a device."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int:
        """The number of training examples."""

    @property
    def identity(self) -> str:
        """A string that changes when the examples do. It is part of a run's settings."""


class StepSource(Protocol):
    """Builds the training steps of one source, which are numbered from 0 without gaps."""

    @property
    def backends(self) -> Sequence[TrainingBackend]:
        """The forward passes that its steps use."""

    def build_step(self, step_index: int) -> TrainStep:
        """Return a step that depends only on `step_index` and the seed. It runs on a prefetch thread."""

    def build_loss_samples(self, step_index: int) -> list[LossSample]:
        """Return the self-check's inputs from a step, or none if they have no loss."""


class MixtureSchedule:
    """The fraction of the steps that each source gets. The corpus, if there is one, is the first source.

    Attributes:
        is_mixed: Whether there are sources other than the corpus.
        steps_per_epoch: The steps in which the other sources, or else the corpus, are seen once.
    """

    def __init__(
        self,
        corpus: SourceData | None,
        other_sources: Sequence[SourceData],
        config: MixtureConfig,
        batch_size: int,
    ) -> None:
        self.sources = [corpus, *other_sources] if corpus else list(other_sources)
        self.is_mixed = bool(other_sources)
        if not self.is_mixed:
            self.fractions = np.ones(1)
            self.steps_per_epoch = ceil_div(self.sources[0].size, batch_size)
            return
        corpus_fraction = config.corpus_fraction if corpus else 0.0
        sizes = [source.size for source in other_sources]
        fractions = (1 - corpus_fraction) * compute_sampling_weights(sizes, config.sampling_exponent)
        self.fractions = np.array([corpus_fraction, *fractions]) if corpus else fractions
        self.steps_per_epoch = round(ceil_div(sum(sizes), batch_size) / (1 - corpus_fraction))

    @property
    def settings(self) -> dict[str, Any]:
        """The mixture's part of a run's settings."""
        entries = (
            f"{source.name} at {fraction:.4g} ({source.identity})"
            for source, fraction in zip(self.sources, self.fractions, strict=True)
        )
        return {"mix": "; ".join(entries)} if self.is_mixed else {}

    def count_source_steps(self, step_count: int) -> list[int]:
        """Return how many of the run's first `step_count` steps each source gets."""
        return allocate_counts(step_count, self.fractions).tolist()


class SourceMixture:
    """Interleaves step sources, which are in the order of `schedule.sources`."""

    def __init__(self, schedule: MixtureSchedule, sources: Sequence[StepSource]) -> None:
        self.backends = [backend for source in sources for backend in source.backends]
        self._schedule = schedule
        self._sources = sources

    def build_step(self, step_index: int) -> TrainStep:
        source_index, source_step_index = select_source(step_index, self._schedule.fractions)
        step = self._sources[source_index].build_step(source_step_index)
        if not self._schedule.is_mixed:
            return step
        count_key = STEP_COUNT_PREFIX + self._schedule.sources[source_index].name
        return replace(step, counts=step.counts | {count_key: 1})

    def iterate_loss_samples(self, step_index: int) -> Iterator[LossSample]:
        """Yield the self-check's inputs from each source's first batch with a loss, from `step_index` on."""
        for source, start in zip(self._sources, self._schedule.count_source_steps(step_index), strict=True):
            candidates = map(source.build_loss_samples, range(start, start + _MAX_SAMPLED_STEPS))
            yield from next(filter(None, candidates), [])
