"""Self-attention over a packed batch, in which each sequence attends only to itself."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.precision import has_cpu_feature
from .kernels import MAX_TRITON_LENGTH
from .kernels.dropout import dropout
from .packing import PackedBatch

MIN_TOKENS_FOR_NUMBA = 512  # for a smaller batch, loading numba costs more time than it saves

# (qkv [tokens, 3, heads, head_size], batch, window, dropout_rate) -> context [tokens, heads * head_size].
# `window` is the number of tokens that a query attends to on each side, or None for no limit.
AttentionKernel = Callable[[Tensor, PackedBatch, int | None, float], Tensor]


def select_attention_kernel(
    device: torch.device, dtype: torch.dtype, head_size: int, *, use_triton: bool
) -> AttentionKernel:
    """Return the fastest kernel that supports `device`, `dtype` and `head_size`."""
    if (
        device.type == "cpu"
        and dtype == torch.bfloat16
        and head_size % 16 == 0
        and has_cpu_feature("avx512_f")
    ):
        return _attend_with_avx512
    if not _has_flash_attention(device, dtype, head_size):
        return _attend_by_length_group
    if not use_triton:
        return _attend_variable_length
    from .kernels.short_attention import HEAD_SIZES, attend_short

    def attend_with_triton(
        qkv: Tensor, batch: PackedBatch, window: int | None, dropout_rate: float
    ) -> Tensor:
        if window is None and batch.max_length <= MAX_TRITON_LENGTH and head_size in HEAD_SIZES:
            return attend_short(qkv, batch.offsets, dropout_rate)
        return _attend_variable_length(qkv, batch, window, dropout_rate)

    return attend_with_triton


def _has_flash_attention(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    if device.type != "cuda" or head_size % 8:
        return False
    query = torch.empty(1, 1, 8, head_size, device=device, dtype=dtype, requires_grad=True)
    params = torch.backends.cuda.SDPAParams(query, query, query, None, 0.1, False, False)
    return torch.backends.cuda.can_use_flash_attention(params)


def _attend_variable_length(
    qkv: Tensor, batch: PackedBatch, window: int | None, dropout_rate: float
) -> Tensor:
    """Call the operator behind torch's `varlen_attn`, because that function has no dropout parameter."""
    context, *_ = torch.ops.aten._flash_attention_forward(
        *qkv.unbind(1),
        batch.offsets,
        batch.offsets,
        batch.max_length,
        batch.max_length,
        dropout_rate,
        is_causal=False,
        return_debug_mask=False,
        window_size_left=window,
        window_size_right=window,
    )
    return context.flatten(1)


def _attend_with_avx512(qkv: Tensor, batch: PackedBatch, window: int | None, dropout_rate: float) -> Tensor:
    if qkv.requires_grad or dropout_rate or window is not None or len(qkv) < MIN_TOKENS_FOR_NUMBA:
        return _attend_by_length_group(qkv, batch, window, dropout_rate)
    from .kernels.cpu_attention import attend_packed

    return attend_packed(qkv, batch.offsets)


def _attend_by_length_group(
    qkv: Tensor, batch: PackedBatch, window: int | None, dropout_rate: float
) -> Tensor:
    """Run consecutive sequences of equal length as one dense batch, which needs no padding."""
    if qkv.is_cpu:
        qkv = qkv.float()  # the sequences are too short for bf16 units to be faster
    groups = qkv.split([length * count for length, count in batch.length_groups])
    contexts = [
        _attend_equal_lengths(group.unflatten(0, (count, length)), window, dropout_rate)
        for group, (length, count) in zip(groups, batch.length_groups, strict=True)
    ]
    return (torch.cat(contexts) if len(contexts) > 1 else contexts[0]).flatten(1)


def _attend_equal_lengths(qkv: Tensor, window: int | None, dropout_rate: float) -> Tensor:
    """Map [sequences, length, 3, heads, head_size] to [sequences * length, heads, head_size]."""
    length = qkv.shape[1]
    window_mask = None
    if window is not None and length > window + 1:
        is_visible = qkv.new_ones((length, length), dtype=torch.bool).triu(-window).tril(window)
        window_mask = to_additive_mask(is_visible)
    query, key, value = (projection.transpose(1, 2) for projection in qkv.unbind(2))
    return attend_dense(query, key, value, window_mask, dropout_rate).transpose(1, 2).flatten(0, 1)


def to_additive_mask(is_visible: Tensor) -> Tensor:
    """Return 0 where `is_visible` is true, and -inf elsewhere."""
    return torch.where(is_visible, 0.0, -torch.inf)


def attend_dense(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    dropout_rate: float,
    scale: float | None = None,
) -> Tensor:
    """Compute scaled dot-product attention on [sequences, heads, length, head_size].

    `bias` is added to the scores. `scale` defaults to 1 / sqrt(head_size).
    """
    if query.is_cpu and (dropout_rate or (bias is not None and bias.requires_grad)):
        # torch has no fused CPU kernel for this case, and its fallback uses the slow built-in dropout.
        scores = (query * (scale or query.shape[-1] ** -0.5)) @ key.mT
        if bias is not None:
            scores.add_(bias)
        return dropout(scores.softmax(-1), dropout_rate) @ value
    bias = None if bias is None else bias.to(query.dtype)
    return F.scaled_dot_product_attention(query, key, value, bias, dropout_rate, scale=scale)
