"""The keys and values of every layer by slot, and attention over them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .step_batch import BlockGroup, StepBatch

CPU_CACHE_BYTES = 2**30
GPU_CACHE_BYTES = 16 * 2**30


def get_max_cache_bytes(device: torch.device) -> int:
    """Return the memory for keys and values. On a GPU, two thirds of the free memory stay for activations."""
    if device.type != "cuda":
        return CPU_CACHE_BYTES
    unused_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return min(GPU_CACHE_BYTES, (torch.cuda.mem_get_info(device)[0] + unused_bytes) // 3)


class AttentionOptions(NamedTuple):
    scale: float
    window: int | None = None
    soft_cap: float | None = None
    sinks: Tensor | None = None  # [heads], an extra logit in each softmax


class KeyValueCache:
    """Has `slot_count` slots in each layer. A layer's memory is allocated at its first call."""

    def __init__(self, slot_count: int, dtype: torch.dtype) -> None:
        self._slot_count = slot_count
        self._dtype = dtype
        self._layers: dict[int, Tensor] = {}  # [2, key heads, slots, head_size]

    @property
    def byte_count(self) -> int:
        return sum(layer.nbytes for layer in self._layers.values())

    def attend(
        self,
        layer_index: int,
        batch: StepBatch,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: AttentionOptions,
    ) -> Tensor:
        """Store `key` and `value` [tokens, key heads, head_size], and return the context of each query.

        `query` and the result are [tokens, heads, head_size] in fp32.
        """
        if layer_index not in self._layers:
            shape = (2, key.shape[1], self._slot_count, key.shape[2])
            with torch.inference_mode(False):  # later calls may write to it outside that mode
                self._layers[layer_index] = key.new_empty(shape, dtype=self._dtype)
        keys, values = self._layers[layer_index]
        keys[:, batch.slots] = key.transpose(0, 1).to(self._dtype)
        values[:, batch.slots] = value.transpose(0, 1).to(self._dtype)
        context = query.new_empty(query.shape)
        attend_group = attend_without_copy if query.is_cpu else attend_gathered
        for group in batch.groups:
            attend_group(query[group.rows], keys, values, group, options, context[group.rows])
        return context


def attend_without_copy(
    query: Tensor, keys: Tensor, values: Tensor, group: BlockGroup, options: AttentionOptions, out: Tensor
) -> None:
    """Write the contexts of `group` to `out`, with a CPU kernel that reads the cache without a copy."""
    from ..nn.kernels.slot_attention import attend_slots

    mask = group.get_mask(options.window, torch.float32)
    slots = group.key_slots.numpy(), group.key_counts
    attend_slots(query, keys, values, *slots, mask, options.scale, options.soft_cap, options.sinks, out)


def attend_gathered(
    query: Tensor, keys: Tensor, values: Tensor, group: BlockGroup, options: AttentionOptions, out: Tensor
) -> None:
    """Write the contexts of `group` to `out` on any device, from one copy of each block's keys."""
    key_head_count, block_count = len(keys), len(group.key_slots)
    grouped_shape = (block_count, len(query) // block_count, key_head_count, -1, query.shape[2])
    # Heads that share keys become further queries: [key heads, blocks, group size, queries, head_size].
    grouped_query = query.reshape(grouped_shape).permute(2, 0, 3, 1, 4).to(keys.dtype)
    keys, values = keys[:, group.key_slots], values[:, group.key_slots]
    mask = group.get_mask(options.window, keys.dtype).mT.repeat(1, 1, grouped_query.shape[2], 1)
    if options.soft_cap is None and options.sinks is None:
        context = F.scaled_dot_product_attention(
            grouped_query.flatten(2, 3), keys, values, mask, scale=options.scale
        )
    else:
        scores = (grouped_query.flatten(2, 3) @ keys.mT).float().mul_(options.scale)
        if options.soft_cap is not None:
            scores.div_(options.soft_cap).tanh_().mul_(options.soft_cap)
        context = scores.add_(mask).softmax(-1).to(values.dtype) @ values
        if options.sinks is not None:
            sinks = options.sinks.view(key_head_count, 1, -1).repeat_interleave(grouped_shape[1], 2)
            context = context * (scores.logsumexp(-1) - sinks).sigmoid()[..., None]
    out.view(grouped_shape).copy_(context.reshape(grouped_query.shape).permute(1, 3, 0, 2, 4))
