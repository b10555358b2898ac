"""Co-occurrence counts, one row at a time, without the vocabulary-by-vocabulary matrix.

A corpus that fits in memory is indexed once, and each token's row is discarded after use. A larger one is
read from disk shard by shard, once for each group of rows that fits. Both paths give the same integers.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from ..core.corpus.cache import TokenizedCorpus
from ..core.terminal import progress_bar
from . import kernels

MAX_SHARD_TOKENS = 2**31  # positions are stored in 32 bits
_OCCURRENCE_BYTES = 8
_OFFSET_BYTES = 8
_ROW_BYTES_PER_COLUMN = 16
_USABLE_MEMORY_FRACTION = 0.85  # the rest is for compiling the kernels and for allocator overhead
_TASKS_PER_THREAD = 32
# Approximate costs, for the progress bar and for load balancing.
_TOKENS_READ_PER_OCCURRENCE = 40  # reading this many tokens costs as much as counting one occurrence
_OCCURRENCES_PER_ROW = 100  # a row's fixed cost

# Takes a token's column and its row [2, columns]: the counts in its windows, then those in its segments.
type RowVisitor = Callable[[int, np.ndarray], None]


class CorpusShard(NamedTuple):
    """The first four arguments of a kernel. `kernels` describes them."""

    tokens: np.ndarray
    start: int
    stop: int
    document_offsets: np.ndarray


class CooccurrenceCounter:
    """Counts tokens on construction, and their co-occurrences in `visit_rows`.

    The columns are the tokens that occur, most frequent first, so that the hot part of a row stays in L1.

    Attributes:
        counts: The number of occurrences, by token id.
        column_to_id: The token id of each column.
        id_to_column: The column of each token id that occurs.
        log_marginals: The log of each row sum of the co-occurrence matrix, by column.
        log_total: The log of that matrix's sum.
    """

    def __init__(
        self,
        corpus: TokenizedCorpus,
        vocabulary_size: int,
        *,
        window: int,
        segment: int,
        memory_bytes: int,
        thread_count: int,
        progress: bool,
    ) -> None:
        self._corpus = corpus
        self._window = window
        self._segment = segment
        self._thread_count = thread_count
        self._progress = progress

        summary = corpus.summary
        usable_bytes = int(memory_bytes * _USABLE_MEMORY_FRACTION)
        token_bytes = np.dtype(summary.dtype).itemsize + _OCCURRENCE_BYTES
        required_bytes = (
            summary.tokens * token_bytes
            + summary.documents * _OFFSET_BYTES
            + thread_count * vocabulary_size * _ROW_BYTES_PER_COLUMN
        )
        self._fits_in_memory = required_bytes <= usable_bytes and summary.tokens <= MAX_SHARD_TOKENS
        # Out of core, a shard gets a quarter of the memory. At worst, each token is a separate document.
        shard_capacity = max(1, min(MAX_SHARD_TOKENS, usable_bytes // 4 // (token_bytes + _OFFSET_BYTES)))
        self._shard_tokens = summary.tokens if self._fits_in_memory else min(shard_capacity, summary.tokens)

        self.counts, marginals = self._count_tokens(vocabulary_size)
        self.column_to_id = np.argsort(-self.counts, kind="stable")[: np.count_nonzero(self.counts)]
        self._column_count = len(self.column_to_id)
        self.id_to_column = np.zeros(vocabulary_size, summary.dtype)
        self.id_to_column[self.column_to_id] = np.arange(self._column_count)
        # A token without neighbors has no pairs, so its clipped marginal is never used.
        self.log_marginals = np.log(marginals[self.column_to_id].clip(min=1))
        self.log_total = float(np.log(max(1.0, float(marginals.sum()))))
        self._max_group_size = max(1, usable_bytes * 3 // 4 // (self._column_count * _ROW_BYTES_PER_COLUMN))

    def visit_rows(self, columns: np.ndarray, visit: RowVisitor) -> None:
        """Call `visit(column, row)` for each of `columns`, from several threads. Rows are reused."""
        group_size = max(1, len(columns)) if self._fits_in_memory else self._max_group_size
        groups = [columns[start : start + group_size] for start in range(0, len(columns), group_size)]
        read_cost = len(groups) * self._corpus.summary.tokens / _TOKENS_READ_PER_OCCURRENCE
        total_cost = self.counts[self.column_to_id[columns]].sum() + read_cost
        occurrences = np.empty(self._shard_tokens, np.int64)
        group_rows = None if self._fits_in_memory else self._allocate_rows(min(group_size, len(columns)))
        with progress_bar("Counting pairs", total_cost, show=self._progress) as on_progress:
            pool = ThreadPoolExecutor(self._thread_count)
            try:
                for group in groups:
                    for shard in self._iterate_shards():
                        self._count_shard(shard, group, occurrences, group_rows, visit, pool, on_progress)
                    if group_rows is not None:
                        list(pool.map(partial(_visit_and_clear, visit), group.tolist(), group_rows))
            finally:
                pool.shutdown(cancel_futures=True)  # otherwise Ctrl-C would wait for all queued tasks

    def _count_tokens(self, vocabulary_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of occurrences and the marginal of each token id."""
        counts, marginals = np.zeros((2, vocabulary_size), np.int64)
        with progress_bar("Counting tokens", self._corpus.summary.tokens, show=self._progress) as on_progress:
            for shard in self._iterate_shards():
                kernels.count_marginals(*shard, self._window, counts, marginals)
                on_progress(shard.stop - shard.start)
        return counts, marginals

    def _count_shard(
        self,
        shard: CorpusShard,
        group: np.ndarray,
        occurrences: np.ndarray,
        group_rows: np.ndarray | None,
        visit: RowVisitor,
        pool: ThreadPoolExecutor,
        on_progress: Callable[[float], None],
    ) -> None:
        """Add the shard's counts for the columns in `group` to `group_rows`.

        If `group_rows` is None, the shard is the entire corpus, and each row is visited once it is counted.
        """
        column_to_slot = np.full(self._column_count, -1, np.int32)
        column_to_slot[group] = np.arange(len(group))
        slot_offsets = np.zeros(len(group) + 2, np.int64)
        kernels.index_occurrences(*shard, self.id_to_column, column_to_slot, slot_offsets, occurrences)
        on_progress((shard.stop - shard.start) / _TOKENS_READ_PER_OCCURRENCE)

        def count_slots(start_slot: int, stop_slot: int) -> int:
            """Count a range of slots, and return their number of occurrences."""
            scratch_rows = self._allocate_rows(1 if group_rows is None else 0)
            for slot in range(start_slot, stop_slot):
                row = scratch_rows[0] if group_rows is None else group_rows[slot]
                slot_occurrences = occurrences[slot_offsets[slot] : slot_offsets[slot + 1]]
                kernels.count_cooccurrences(
                    shard.tokens, shard.document_offsets, slot_occurrences, self._window, self._segment, row
                )
                if group_rows is None:
                    _visit_and_clear(visit, int(group[slot]), row)
            return int(slot_offsets[stop_slot] - slot_offsets[start_slot])

        # The slots are split into tasks of about equal cost.
        cumulative_costs = slot_offsets[:-1] + _OCCURRENCES_PER_ROW * np.arange(len(group) + 1)
        task_count = self._thread_count * _TASKS_PER_THREAD
        task_costs = cumulative_costs[-1] * np.arange(task_count + 1) // task_count
        boundaries = np.unique(np.searchsorted(cumulative_costs, task_costs)).tolist()
        for occurrence_count in pool.map(count_slots, boundaries[:-1], boundaries[1:]):
            on_progress(occurrence_count)

    def _allocate_rows(self, row_count: int) -> np.ndarray:
        return np.zeros((row_count, 2, self._column_count), np.int64)

    def _iterate_shards(self) -> Iterator[CorpusShard]:
        token_count = self._corpus.summary.tokens
        margin = max(self._window, self._segment)
        for start in range(0, token_count, self._shard_tokens):
            stop = min(token_count, start + self._shard_tokens)
            read_start = max(0, start - margin)
            document_offsets = self._read_document_offsets(start, stop) - read_start
            yield CorpusShard(
                self._corpus.read(read_start, min(token_count, stop + margin)),
                start - read_start,
                stop - read_start,
                document_offsets,
            )

    def _read_document_offsets(self, start: int, stop: int) -> np.ndarray:
        """Return the boundaries of the documents that overlap the tokens from `start` to `stop`."""
        offsets = self._corpus.offsets
        first_index = np.searchsorted(offsets, start, "right") - 1
        return np.asarray(offsets[first_index : np.searchsorted(offsets, stop) + 1])


def _visit_and_clear(visit: RowVisitor, column: int, row: np.ndarray) -> None:
    visit(column, row)
    row.fill(0)
