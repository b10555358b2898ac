"""The optimized generation backend of causal models: continuous batching on a cache with shared prefixes."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch

from ..backends.memory import BatchLimit
from ..backends.reference_decoder import get_longrope_threshold
from ..models.precision import Precision
from ..nn.linear import get_matmul_dtype
from ..nn.weights import FrozenWeights
from .cached_decoder import CachedDecoder
from .continuation import Continuation
from .greedy_head import GreedyHead
from .key_value_cache import KeyValueCache, get_max_cache_bytes
from .reference import ReferenceGenerationBackend
from .scheduler import Scheduler, TokenSpan
from .slot_pool import SlotPool
from .step_batch import StepBatch

CPU_STEP_TOKENS = 720  # the activations stay in the last-level cache
GPU_STEP_TOKENS = 8192
_MAX_SLOTS_PER_STEP_TOKEN = 64  # a small model has no use for a larger cache
_MAX_MASK_ELEMENTS_PER_STEP_TOKEN = 4096  # longer prompts get shorter steps


class CausalGenerationBackend:
    """Runs a model for which `supports_prefix_tree` is true.

    The cache takes at most `get_max_cache_bytes`, or one sequence if that is more. It is kept between calls.
    """

    def __init__(self, model: Any, device: torch.device, precision: Precision) -> None:
        self._model = model
        self._device = device
        self._decoder = CachedDecoder(model, FrozenWeights(device, precision))
        self._head = GreedyHead(
            model.get_output_embeddings(), device, precision, self._decoder.transform_logits
        )
        self._cache_dtype = torch.float32 if device.type == "cpu" else get_matmul_dtype(precision)
        self._cache_and_pool: tuple[KeyValueCache, SlotPool] | None = None
        self.batch_limit = BatchLimit(CPU_STEP_TOKENS if device.type == "cpu" else GPU_STEP_TOKENS, device)

    def complete(self, continuations: Sequence[Continuation]) -> None:
        # Under LongRoPE, passing the threshold changes the keys of all earlier tokens.
        max_length = (get_longrope_threshold(self._model.config) or math.inf) - continuations[
            0
        ].max_new_tokens
        if short_continuations := [item for item in continuations if len(item.prompt) <= max_length]:
            self._run_steps(short_continuations)
        if long_continuations := [item for item in continuations if len(item.prompt) > max_length]:
            reference = ReferenceGenerationBackend(self._model, self._device)
            reference.batch_limit = self.batch_limit
            reference.complete(long_continuations)

    def _run_steps(self, continuations: Sequence[Continuation]) -> None:
        max_length = max(len(item.prompt) + item.max_new_tokens for item in continuations)
        cache, pool = self._take_cache(max_length)
        max_tokens = self.batch_limit.max_tokens
        max_tokens = max(1, min(max_tokens, max_tokens * _MAX_MASK_ELEMENTS_PER_STEP_TOKEN // max_length))
        scheduler = Scheduler(continuations, pool, max_tokens)
        while spans := scheduler.plan_step():
            batch = StepBatch(spans, self._device)
            states = self._decoder.run_step(batch, cache)[: batch.output_count]
            predictions = iter(self._head.predict_tokens(states) if batch.output_count else [])
            for span in spans:
                span.accept_predictions(list(islice(predictions, span.output_count)))
        self._cache_and_pool = cache, pool

    def _take_cache(self, min_slot_count: int) -> tuple[KeyValueCache, SlotPool]:
        """Return the previous call's cache or a new one. After an exception, it is incomplete and dropped."""
        previous, self._cache_and_pool = self._cache_and_pool, None
        if previous and previous[1].slot_count >= min_slot_count:
            return previous
        slot_count = self._max_slot_count >> self.batch_limit.halving_count
        slot_count = min(slot_count, _MAX_SLOTS_PER_STEP_TOKEN * self.batch_limit.max_tokens)
        slot_count = max(slot_count, min_slot_count)
        return KeyValueCache(slot_count, self._cache_dtype), SlotPool(slot_count)

    @cached_property
    def _max_slot_count(self) -> int:
        # The layers' shapes differ between and within families, so one token is run to measure them.
        cache = KeyValueCache(1, self._cache_dtype)
        self._decoder.run_step(StepBatch([TokenSpan((0,), np.zeros(1, np.int32), None)], self._device), cache)
        return get_max_cache_bytes(self._device) // cache.byte_count
