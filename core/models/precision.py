"""Selecting the device, and the number format of matrix multiplications."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, get_args

lazy import torch
lazy from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ..distributed import is_under_torchrun
from ..errors import InputError, summarize_error

Precision = Literal["auto", "fp32", "bf16", "int16"]
EffectivePrecision = Precision | Literal["quantized-fp32", "quantized-bf16", "quantized-fp16"]

OUT_OF_MEMORY_REMEDY = "Stop other programs on the GPU, choose one with more memory, or pass --device cpu."


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and is_under_torchrun():
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"Cannot use the device {name!r}: {summarize_error(error)}. Try --device cpu."
        ) from error


def has_cpu_feature(*features: str) -> bool:
    """Return whether the CPU has any of these instruction sets."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(feature) for feature in features)


@contextmanager
def disable_mixed_precision(device: torch.device) -> Iterator[None]:
    """Disable autocast, and TF32 or bf16 rounding of fp32 matmuls, which a caller may have enabled."""
    is_cuda = device.type == "cuda"
    matmul_backend: Any = (torch.backends.cuda if is_cuda else torch.backends.mkldnn).matmul
    previous_precision = matmul_backend.fp32_precision
    matmul_backend.fp32_precision = "ieee"
    try:
        with torch.autocast("cuda" if is_cuda else "cpu", enabled=False):
            yield
    finally:
        matmul_backend.fp32_precision = previous_precision


def resolve_precision(requested: Precision, device: torch.device) -> Precision:
    """Validate `requested`, and resolve `auto` to the fastest native format. Emulated bf16 is 9x slower."""
    if requested not in get_args(Precision):
        raise InputError(f"Unknown precision {requested!r}. Choose from {', '.join(get_args(Precision))}.")
    is_cpu = device.type == "cpu"
    if requested == "int16" and not (is_cpu and has_cpu_feature("avx2")):
        raise InputError("--precision int16 needs an x86 CPU with AVX2. Use auto or fp32.")
    if requested != "auto":
        return requested
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp32"
    if is_cpu and has_cpu_feature("amx_bf16", "avx512_bf16"):
        return "bf16"
    # AVX-512 does as many fp32 products a cycle as the AVX2 int16 kernel, so int16 would gain nothing.
    return "int16" if is_cpu and has_cpu_feature("avx2") and not has_cpu_feature("avx512_f") else "fp32"


def is_quantized(model: Any) -> bool:
    """Return whether transformers loaded `model` quantized, or torchao has replaced its weights since."""
    return getattr(model, "is_quantized", False) or any(
        map(is_traceable_wrapper_subclass, model.parameters())
    )


def describe_quantized_precision(model: Any) -> EffectivePrecision:
    """Return the recorded precision of a quantized `model`, which names its activations' dtype."""
    dtype = model.get_input_embeddings().weight.dtype
    if dtype == torch.bfloat16:
        return "quantized-bf16"
    return "quantized-fp16" if dtype == torch.float16 else "quantized-fp32"
