"""Dropout with 16 random bits per element. On a CPU, torch's dropout takes a fifth of a training step."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...system import ceil_div

_UINT16_RANGE = 2**16


def dropout(x: Tensor, rate: float) -> Tensor:
    """Apply inverted dropout. The mask is seeded from torch's global generator."""
    if not rate:
        return x
    return _CpuDropout.apply(x, rate) if x.is_cpu else F.dropout(x, rate)


class _CpuDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float) -> Tensor:
        threshold = min(round(rate * _UINT16_RANGE), _UINT16_RANGE - 1)
        seed = int(torch.randint(2**62, ()))
        random_bits = np.random.SFC64(seed).random_raw(ceil_div(x.numel(), 4))  # four uint16 per draw
        keep_mask = random_bits.view(np.uint16)[: x.numel()] >= threshold
        ctx.keep_mask = torch.from_numpy(keep_mask.view(np.uint8)).view(x.shape)
        ctx.scale = _UINT16_RANGE / (_UINT16_RANGE - threshold)
        return _apply_mask(x, ctx.keep_mask, ctx.scale)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return _apply_mask(grad_output, ctx.keep_mask, ctx.scale), None


def _apply_mask(x: Tensor, keep_mask: Tensor, scale: float) -> Tensor:
    """Return `x * keep_mask * scale`, with one allocation and without rounding `scale` to bf16."""
    output = keep_mask.to(x.dtype)
    return torch.addcmul(x.new_zeros(()), output, x, value=scale, out=output)
