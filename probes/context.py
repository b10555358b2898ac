"""The services that the runner provides to a probe."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

lazy from pandas import DataFrame

from ..core.distributed import DistributedContext
from ..core.runs import ResumeCache
from ..core.terminal import ProgressCallback
from .config import ProbeConfig
from .model_handle import ModelHandle
from .shards import Shard, run_shards


class EvaluationContext:
    """The runner's services for the evaluation of one model."""

    def __init__(
        self,
        probe_name: str,
        handle: ModelHandle,
        model_labels: list[str],
        distributed: DistributedContext,
        config: ProbeConfig,
    ) -> None:
        self.handle = handle
        self.model_labels = model_labels  # of all models in this invocation
        self.distributed = distributed
        self.progress = config.progress and distributed.is_rank_zero
        self.resume_caches: list[ResumeCache] = []
        self._config = config
        self._probe_name = probe_name
        self._start_time = time.perf_counter()

    def load_model(self) -> Any:
        """Return the model. Loading does not count in a result's `timing`."""
        start_time = time.perf_counter()
        model = self.handle.load_model()
        self._start_time += time.perf_counter() - start_time
        return model

    def complete_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return `settings` with the model's part, unless it has that from `handle.describe_setup`."""
        if "model_sha256" in settings:
            return dict(settings)
        precision = self.handle.resolve_precision(self._config.precision)
        return {**settings, **self.handle.describe_setup(precision)}

    def open_resume_cache(self, task: str, settings: Mapping[str, Any]) -> ResumeCache | None:
        """Return the cache of partial work, which the runner deletes at the end.

        Return None if nothing is saved, and on every rank but 0. All ranks must call this.

        Raises:
            InputError: If the ranks have different `settings`.
        """
        settings = self.complete_settings(settings)
        self.distributed.check_same_values(settings, f"data or settings for the task {task}")
        if not self.distributed.is_rank_zero:
            return None
        cache = self.handle.open_resume_cache(self._probe_name, task, settings)
        self.resume_caches += [cache] if cache else []
        return cache

    def run_shards(self, task: str, settings: Mapping[str, Any], shards: Sequence[Shard]) -> list[DataFrame]:
        """Return each shard's items, reusing those that an interrupted run saved.

        The ranks divide the shards, and each gets all of the items. A run can resume with another number of
        ranks, so `settings` must determine `shards`.
        """
        cache = self.open_resume_cache(task, settings)
        self.distributed.check_same_values({"the list of sizes": [shard.size for shard in shards]}, "shards")
        if not self.distributed.is_rank_zero:  # rank 0 checks only its own copy of the weights
            shards = [Shard(shard.size, partial(self._evaluate_and_check, shard)) for shard in shards]
        items, resumed_seconds = run_shards(
            shards, cache, self.handle.name, self.distributed, progress=self.progress
        )
        self.add_resumed_seconds(resumed_seconds)
        return items

    def _evaluate_and_check(self, shard: Shard, on_progress: ProgressCallback) -> DataFrame:
        items = shard.evaluate(on_progress)
        self.handle.check_weights_intact()
        return items

    def add_resumed_seconds(self, seconds: float) -> None:
        """Count an interrupted run's time in the next result's `timing`."""
        self._start_time -= seconds

    def restart_timer(self) -> float:
        """Return the seconds of evaluation since the previous call."""
        previous_start_time, self._start_time = self._start_time, time.perf_counter()
        return self._start_time - previous_start_time
