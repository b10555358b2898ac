"""Distributes shards over ranks: each rank takes the largest remaining shard whenever it is idle."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from threading import Lock
from typing import Any, NamedTuple

lazy from pandas import DataFrame

from ..core.distributed import DistributedContext, use_context
from ..core.rank_messages import receive_object, send_object
from ..core.system import start_daemon
from ..core.terminal import ProgressCallback

_PROGRESS_INTERVAL_SECONDS = 0.5


class Shard[Output = DataFrame](NamedTuple):
    """A unit of evaluation. Any rank may run it, so its output must not depend on the other shards."""

    size: float  # in any unit of work
    evaluate: Callable[[ProgressCallback], Output]  # reports its progress in that unit to its argument


class FinishedShard(NamedTuple):
    shard_index: int
    output: Any
    seconds: float


def dispatch_shards(
    shards: Sequence[Shard[Any]],
    indices: Sequence[int],
    distributed: DistributedContext,
    on_progress: ProgressCallback,
    on_finish: Callable[[FinishedShard], None],
) -> None:
    """Evaluate each of the shards at `indices` on one rank. All ranks call this with the same `shards`.

    Only rank 0's `indices` and callbacks are used. It calls them as each rank reports, one call at a time.
    """
    if not distributed.is_rank_zero:
        _run_worker(shards, distributed)
        return
    if distributed.world_size > 1:
        indices = sorted(indices, key=lambda index: -shards[index].size)
    _ShardCoordinator(indices, distributed, on_progress, on_finish).run(shards)


class _ShardCoordinator:
    """Rank 0's part: its main thread evaluates shards, and a thread for each other rank serves that rank."""

    def __init__(
        self,
        indices: Sequence[int],
        distributed: DistributedContext,
        on_progress: ProgressCallback,
        on_finish: Callable[[FinishedShard], None],
    ) -> None:
        self._pending = deque(indices)
        self._distributed = distributed
        self._on_progress = on_progress
        self._on_finish = on_finish
        self._callback_lock = Lock()
        self._is_closed = False

    def run(self, shards: Sequence[Shard[Any]]) -> None:
        # The first shards are assigned at once, so that a fast rank cannot take all of a small input.
        index = self._pop_index()
        ranks = range(1, self._distributed.world_size)
        servers = [partial(self._serve_rank, rank, self._pop_index()) for rank in ranks]
        futures = list(map(start_daemon, servers))
        try:
            while index is not None:
                self._handle_message(_evaluate_shard(shards, index, self._handle_message))
                self._distributed.raise_if_failed()
                self._distributed.wait_for([future for future in futures if future.done()])
                index = self._pop_index()
            self._distributed.wait_for(futures)
        finally:
            self._pending.clear()
            with self._callback_lock:  # waits for a shard that is being saved
                self._is_closed = True

    def _pop_index(self) -> int | None:
        with suppress(IndexError):
            return self._pending.popleft()
        return None

    def _serve_rank(self, rank: int, index: int | None) -> None:
        group = self._distributed.group
        send_object(index, rank, group)
        while index is not None:
            message = receive_object(rank, group)
            self._handle_message(message)
            if isinstance(message, FinishedShard):
                index = self._pop_index()
                send_object(index, rank, group)

    def _handle_message(self, message: FinishedShard | float) -> None:
        with self._callback_lock:
            if self._is_closed:
                return
            if isinstance(message, FinishedShard):
                self._on_finish(message)
            else:
                self._on_progress(message)


def _run_worker(shards: Sequence[Shard[Any]], distributed: DistributedContext) -> None:
    """Evaluate the shards that rank 0 assigns, and send it the progress and each output."""
    unsent_amount, last_send_time = 0.0, time.monotonic()
    lock = Lock()  # a shard may report progress from several threads

    def send_progress(amount: float, interval_seconds: float = _PROGRESS_INTERVAL_SECONDS) -> None:
        nonlocal unsent_amount, last_send_time
        with lock:
            unsent_amount += amount
            if unsent_amount and time.monotonic() - last_send_time >= interval_seconds:
                distributed.send(unsent_amount, 0)
                unsent_amount, last_send_time = 0.0, time.monotonic()

    while (index := distributed.receive(0)) is not None:
        finished_shard = _evaluate_shard(shards, index, send_progress)
        send_progress(0, interval_seconds=0)
        distributed.send(finished_shard, 0)


def _evaluate_shard(shards: Sequence[Shard[Any]], index: int, on_progress: ProgressCallback) -> FinishedShard:
    start_time = time.perf_counter()
    with use_context(DistributedContext()):
        output = shards[index].evaluate(on_progress)
    return FinishedShard(index, output, time.perf_counter() - start_time)
