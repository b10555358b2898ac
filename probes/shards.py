"""Evaluation in shards, each cached as it finishes, so that an interrupted command can resume."""

from collections.abc import Sequence

lazy from pandas import DataFrame

from ..core.distributed import DistributedContext
from ..core.logs import get_logger
from ..core.runs import ResumeCache
from ..core.terminal import ProgressCallback, progress_bar
from .shard_dispatch import FinishedShard, Shard, dispatch_shards

__all__ = ["Shard", "compute_shards", "run_shards"]

logger = get_logger(__name__)


def run_shards(
    shards: Sequence[Shard],
    cache: ResumeCache | None,
    label: str,
    distributed: DistributedContext,
    *,
    progress: bool,
) -> tuple[list[DataFrame], float]:
    """Return each shard's items, and the seconds that an interrupted run spent on those in `cache`.

    Every rank gets all of the items. Only rank 0 has a `cache`.
    """
    indices = range(len(shards))
    finished = {index: items for index in indices if cache and (items := cache.read(index)) is not None}
    resumed_seconds = sum(items.attrs.pop("seconds") for items in finished.values())
    if finished and progress:
        logger.info(f"{label}: resuming, with {len(finished)} of {len(shards)} shards done.")

    def save_shard(shard: FinishedShard) -> None:
        finished[shard.shard_index] = shard.output
        if cache:
            timed_items = shard.output.copy(deep=False)
            timed_items.attrs["seconds"] = shard.seconds / distributed.world_size  # the ranks' times overlap
            cache.write(shard.shard_index, timed_items)

    pending = [index for index in indices if index not in finished]
    with progress_bar(label, sum(shards[index].size for index in pending), show=progress) as on_progress:
        dispatch_shards(shards, pending, distributed, on_progress, save_shard)
    all_items = distributed.broadcast_object(finished)
    return [all_items[index] for index in indices], resumed_seconds


def compute_shards[Output](
    shards: Sequence[Shard[Output]],
    distributed: DistributedContext,
    on_progress: ProgressCallback = lambda _: None,
) -> list[Output]:
    """Return each shard's output on every rank, without a cache. An output is any picklable CPU value."""
    indices = range(len(shards))
    finished: list[FinishedShard] = []
    dispatch_shards(shards, indices, distributed, on_progress, finished.append)
    outputs = {shard.shard_index: shard.output for shard in distributed.broadcast_object(finished)}
    return [outputs[index] for index in indices]
