"""Replacements for Llama's RMSNorm and gated MLP, which most families copy, with fewer passes over memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm


class _FusedRmsNorm(nn.Module):
    def __init__(self, norm: Any) -> None:
        super().__init__()
        self._weight: Tensor = norm.weight.detach()
        self._epsilon: float = norm.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:  # it is one kernel only on a GPU
            return F.rms_norm(x, x.shape[-1:], self._weight, self._epsilon)
        variances = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1])
        return (x * variances.add_(self._epsilon).rsqrt_()).mul_(self._weight)


class _FusedGatedMlp(nn.Module):
    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self._gate, self._up, self._down = mlp.gate_proj, mlp.up_proj, mlp.down_proj

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return self._down(F.silu(self._gate(x), inplace=True).mul_(self._up(x)))
        from ..nn.kernels.elementwise import apply_gated_silu

        return self._down(apply_gated_silu(self._gate(x), self._up(x)))


def fuse_modules(body: nn.Module) -> None:
    """Replace the submodules of `body`, a frozen fp32 copy, whose `forward` has the same code as Llama's."""
    for name, module in list(body.named_modules()):
        if _has_same_forward(module, LlamaRMSNorm) and module.get_parameter("weight").ndim == 1:
            body.set_submodule(name, _FusedRmsNorm(module))
        elif _has_same_forward(module, LlamaMLP) and isinstance(module.act_fn, nn.SiLU | SiLUActivation):
            body.set_submodule(name, _FusedGatedMlp(module))


def _has_same_forward(module: nn.Module, reference_class: type[nn.Module]) -> bool:
    code, reference_code = type(module).forward.__code__, reference_class.forward.__code__
    fields = ("co_code", "co_names", "co_consts")
    return all(getattr(code, field) == getattr(reference_code, field) for field in fields)
