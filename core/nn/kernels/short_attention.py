"""Attention with dropout for sequences of up to 128 tokens, in Triton.

One program holds the entire score matrix of one head of one sequence in registers. The backward kernel
recomputes the scores, writes the gradient of the packed `qkv` directly, and sums in a deterministic order.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import MAX_TRITON_LENGTH

HEAD_SIZES = (16, 32, 64)
_WARP_COUNT = 8


def attend_short(qkv: Tensor, offsets: Tensor, rate: float) -> Tensor:
    """Map `qkv` [tokens, 3, heads, head_size] to [tokens, heads * head_size], with dropout at `rate`.

    `offsets` are those of `PackedBatch`. No sequence may be longer than `MAX_TRITON_LENGTH`.
    """
    seed = torch.randint(2**31, (1,), device=qkv.device)
    return _ShortAttention.apply(qkv.contiguous(), offsets, seed, rate).flatten(1)


class _ShortAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, offsets: Tensor, seed: Tensor, rate: float) -> Tensor:
        token_count, _, head_count, head_size = qkv.shape
        contexts = qkv.new_empty(token_count, head_count, head_size)
        grid = ((offsets.shape[0] - 1) * head_count,)
        _forward_kernel[grid](
            qkv,
            offsets,
            seed,
            contexts,
            head_count,
            head_size,
            MAX_TRITON_LENGTH,
            rate,
            num_warps=_WARP_COUNT,
        )
        ctx.save_for_backward(qkv, offsets, seed)
        ctx.rate = rate
        return contexts

    @staticmethod
    def backward(ctx: Any, grad_contexts: Tensor) -> tuple[Tensor | None, ...]:
        qkv, offsets, seed = ctx.saved_tensors
        _, _, head_count, head_size = qkv.shape
        grad_qkv, grad_contexts = torch.empty_like(qkv), grad_contexts.contiguous()
        _backward_kernel[((offsets.shape[0] - 1) * head_count,)](
            qkv,
            offsets,
            seed,
            grad_contexts,
            grad_qkv,
            head_count,
            head_size,
            MAX_TRITON_LENGTH,
            ctx.rate,
            num_warps=_WARP_COUNT,
        )
        return grad_qkv, None, None, None


@triton.jit
def _compute_indices(
    offsets: tl.tensor, head_count: tl.constexpr, head_size: tl.constexpr, block_size: tl.constexpr
) -> tl.tensor:
    """Return this program's query indices into `qkv`, its indices into the contexts, and its row mask."""
    sequence, head = tl.program_id(0) // head_count, tl.program_id(0) % head_count
    start, stop = tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
    rows = start.to(tl.int64) + tl.arange(0, block_size)
    columns = head * head_size + tl.arange(0, head_size)[None, :]
    return (
        rows[:, None] * (3 * head_count * head_size) + columns,
        rows[:, None] * (head_count * head_size) + columns,
        rows < stop,
    )


@triton.jit
def _compute_probabilities(
    query: tl.tensor, key: tl.tensor, is_token: tl.tensor, head_size: tl.constexpr
) -> tl.tensor:
    scores = tl.dot(query, tl.trans(key)) * (head_size**-0.5 * 1.4426950408889634)  # log2(e), for exp2
    scores = tl.where(is_token[None, :], scores, -float("inf"))
    exponentials = tl.exp2(scores - tl.max(scores, 1)[:, None])
    return exponentials * (1 / tl.sum(exponentials, 1))[:, None]


@triton.jit
def _sample_keep_mask(seed: tl.tensor, block_size: tl.constexpr, rate: tl.constexpr) -> tl.tensor:
    """Hash each element's index with MurmurHash3's multipliers. Philox would double the run time."""
    flat_indices = (
        tl.program_id(0) * block_size + tl.arange(0, block_size)[:, None]
    ) * block_size + tl.arange(0, block_size)[None, :]
    bits = (flat_indices.to(tl.uint32) * 0x9E3779B1) ^ tl.load(seed).to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return (bits >> 8).to(tl.int32) >= int(rate * 2**24)


@triton.jit
def _forward_kernel(
    qkv: tl.tensor,
    offsets: tl.tensor,
    seed: tl.tensor,
    contexts: tl.tensor,
    head_count: tl.constexpr,
    head_size: tl.constexpr,
    block_size: tl.constexpr,
    rate: tl.constexpr,
) -> None:
    query_indices, context_indices, is_token = _compute_indices(offsets, head_count, head_size, block_size)
    query = tl.load(qkv + query_indices, is_token[:, None], 0.0)
    key = tl.load(qkv + query_indices + head_count * head_size, is_token[:, None], 0.0)
    value = tl.load(qkv + query_indices + 2 * head_count * head_size, is_token[:, None], 0.0)
    masked_probabilities = tl.where(
        _sample_keep_mask(seed, block_size, rate),
        _compute_probabilities(query, key, is_token, head_size),
        0.0,
    )
    context = tl.dot(masked_probabilities.to(value.dtype), value) * (1 / (1 - rate))
    tl.store(contexts + context_indices, context.to(value.dtype), is_token[:, None])


@triton.jit
def _backward_kernel(
    qkv: tl.tensor,
    offsets: tl.tensor,
    seed: tl.tensor,
    grad_contexts: tl.tensor,
    grad_qkv: tl.tensor,
    head_count: tl.constexpr,
    head_size: tl.constexpr,
    block_size: tl.constexpr,
    rate: tl.constexpr,
) -> None:
    query_indices, context_indices, is_token = _compute_indices(offsets, head_count, head_size, block_size)
    query = tl.load(qkv + query_indices, is_token[:, None], 0.0)
    key = tl.load(qkv + query_indices + head_count * head_size, is_token[:, None], 0.0)
    value = tl.load(qkv + query_indices + 2 * head_count * head_size, is_token[:, None], 0.0)
    grad_context = tl.load(grad_contexts + context_indices, is_token[:, None], 0.0)
    probabilities = _compute_probabilities(query, key, is_token, head_size)
    masked_probabilities = tl.where(
        _sample_keep_mask(seed, block_size, rate), probabilities * (1 / (1 - rate)), 0.0
    )
    grad_value = tl.dot(tl.trans(masked_probabilities.to(value.dtype)), grad_context)
    tl.store(
        grad_qkv + query_indices + 2 * head_count * head_size, grad_value.to(value.dtype), is_token[:, None]
    )
    weighted = masked_probabilities * tl.dot(grad_context, tl.trans(value))
    grad_scores = (weighted - probabilities * tl.sum(weighted, 1)[:, None]).to(value.dtype)
    grad_query = tl.dot(grad_scores, key) * head_size**-0.5
    tl.store(grad_qkv + query_indices, grad_query.to(value.dtype), is_token[:, None])
    grad_key = tl.dot(tl.trans(grad_scores), query) * head_size**-0.5
    tl.store(grad_qkv + query_indices + head_count * head_size, grad_key.to(value.dtype), is_token[:, None])
