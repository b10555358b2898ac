"""Deterministic mixtures of sources: languages within a batch, and tasks or corpora across steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..errors import InputError
from ..system import ceil_div
from .samplers import BatchSampler, RandomStream, create_rng
from .sequences import Sequences


def compute_sampling_weights(sizes: Sequence[float] | np.ndarray, exponent: float) -> np.ndarray:
    """Return `sizes ** exponent`, normalized to sum to 1. An exponent of 1 is proportional, and 0 uniform."""
    powers = np.asarray(sizes, float) ** exponent
    return powers / powers.sum()


def allocate_counts(total: int, weights: np.ndarray) -> np.ndarray:
    """Divide `total` among sources in proportion to `weights`.

    Raising `total` by 1 raises exactly one count by 1, so the counts define a sampling order.
    """
    counts = []
    remaining_weights = weights[::-1].cumsum()[::-1]
    for weight, remaining_weight in zip(weights, remaining_weights, strict=True):
        count = int(total * (weight / remaining_weight) + 0.5) if weight else 0
        counts.append(count)
        total -= count
    return np.array(counts)


def select_source(step_index: int, weights: np.ndarray) -> tuple[int, int]:
    """Return the index of the source that supplies this step, and the number of its earlier steps."""
    earlier_counts = allocate_counts(step_index, weights)
    source = int((allocate_counts(step_index + 1, weights) - earlier_counts).argmax())
    return source, int(earlier_counts[source])


@dataclass(frozen=True)
class MixtureSampler(BatchSampler):
    """Fills every batch in proportion to `sampling_weights`. Each source has separate epochs."""

    sizes: np.ndarray  # [sources]: example counts; the examples are numbered source by source
    sampling_weights: np.ndarray  # [sources]
    # By source: its most recent epoch and that epoch's order.
    _order_cache: dict[int, tuple[int, np.ndarray]] = field(default_factory=dict)

    @cached_property
    def _source_starts(self) -> np.ndarray:
        return self.sizes.cumsum() - self.sizes

    def get_batch(self, step_index: int) -> np.ndarray:
        starts = self._count_samples(step_index)
        stops = self._count_samples(step_index + 1)
        chunks = []
        for source, (size, start, stop) in enumerate(zip(self.sizes, starts, stops, strict=True)):
            for epoch in range(start // size, ceil_div(stop, size)):
                order = self._get_epoch_order(source, epoch)
                chunks.append(order[max(0, start - epoch * size) : stop - epoch * size])
        return np.concatenate(chunks)

    def count_visits(self, step_count: int) -> np.ndarray:
        epochs, remainders = np.divmod(self._count_samples(step_count), self.sizes)
        visit_counts = epochs.repeat(self.sizes)
        for source, (epoch, remainder) in enumerate(zip(epochs, remainders, strict=True)):
            visit_counts[self._get_epoch_order(source, epoch)[:remainder]] += 1
        return visit_counts

    def _count_samples(self, step_count: int) -> np.ndarray:
        """Return the number of examples from each source in the first `step_count` steps."""
        return allocate_counts(step_count * self.batch_size, self.sampling_weights)

    def _get_epoch_order(self, source: int, epoch: int) -> np.ndarray:
        cached = self._order_cache.get(source)
        if cached is not None and cached[0] == epoch:
            return cached[1]
        rng = create_rng(self.seed, RandomStream.ORDER, int(epoch), source)
        order = self._source_starts[source] + rng.permutation(self.sizes[source])
        self._order_cache[source] = epoch, order
        return order


def get_language_indices(sequences: Sequences, document_counts: Mapping[str, int]) -> np.ndarray:
    """Return each sequence's index into `document_counts`, which lists the languages in corpus order."""
    return np.searchsorted(np.cumsum(list(document_counts.values())), sequences.documents, side="right")


def create_sampler(
    sequences: Sequences,
    document_counts: Mapping[str, int] | None,
    smoothing: float,
    batch_size: int,
    seed: int,
) -> BatchSampler:
    """Return a sampler of `sequences`.

    With `document_counts` by language, each language's fraction of the sampled tokens is proportional to its
    token count to the power `smoothing`.
    """
    if not document_counts:
        return BatchSampler(len(sequences), batch_size, seed)
    language_indices = get_language_indices(sequences, document_counts)
    sequence_counts = np.bincount(language_indices, minlength=len(document_counts))
    token_counts = np.bincount(language_indices, sequences.lengths, len(document_counts))
    if not sequence_counts.all():
        language = list(document_counts)[sequence_counts.argmin()]
        raise InputError(f"No text in {language} is left to train on. Lower --held-out.")
    token_fractions = compute_sampling_weights(token_counts, smoothing)
    sampling_weights = compute_sampling_weights(token_fractions * sequence_counts / token_counts, 1)
    return MixtureSampler(len(sequences), batch_size, seed, sequence_counts, sampling_weights)
