"""Moving a loaded model to one GPU, or spreading it over several."""

import gc
from collections.abc import Mapping
from typing import Any

lazy import torch
lazy from accelerate import dispatch_model, infer_auto_device_map

from ..distributed import is_under_torchrun
from ..errors import ModelError
from ..logs import get_logger
from .precision import OUT_OF_MEMORY_REMEDY, is_quantized, resolve_device
from .stored_dtype import is_16_bit

logger = get_logger(__name__)

_WEIGHT_MEMORY_FRACTION = 0.85  # of a GPU's free memory; the rest is for activations and upcast layers


def get_gpu_budgets(device_name: str, weight_bytes: int) -> dict[int, int] | None:
    """Return the bytes for weights on each GPU if the model must be spread, and otherwise None.

    Only `auto` and `cuda` spread a model, and never under torchrun, where each rank has its own GPU.
    """
    if device_name not in ("auto", "cuda") or is_under_torchrun() or torch.cuda.device_count() < 2:
        return None
    if weight_bytes <= _get_gpu_budget(torch.cuda.current_device()):
        return None
    return {index: _get_gpu_budget(index) for index in range(torch.cuda.device_count())}


def _get_gpu_budget(index: int) -> int:
    # An earlier model's memory would count as used, and accelerate's hooks are reference cycles.
    gc.collect()
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info(index)
    return int(free_bytes * _WEIGHT_MEMORY_FRACTION)


def plan_device_map(model: Any, budgets: Mapping[int, int]) -> dict[str, Any]:
    """Assign the model's blocks to GPUs in order.

    Raises:
        ModelError: If the weights exceed `budgets`, which are bytes by GPU index.
    """
    device_map = infer_auto_device_map(
        model, max_memory=dict(budgets), no_split_module_classes=list(model._no_split_modules or [])
    )
    if not set(device_map.values()) <= budgets.keys():
        raise ModelError(
            f"The model's weights ({model.get_memory_footprint() / 1e9:.1f} GB) do not fit on "
            f"{len(budgets)} GPUs with {sum(budgets.values()) / 1e9:.1f} GB available. {OUT_OF_MEMORY_REMEDY}"
        )
    return device_map


def move_model(model: Any, device_name: str) -> None:
    """Move memory-mapped weights to the device, one tensor at a time, or spread them over the GPUs.

    A model with fp32 matrices, such as a merged adapter's, stays on the host if it exceeds the one GPU,
    because a backend's bf16 copy of it may still fit.
    """
    device = resolve_device(device_name)
    if device.type != "cuda" or is_quantized(model):  # it was loaded onto its device
        return
    try:
        weight_bytes = model.get_memory_footprint()
        has_16_bit_matrices_only = all(is_16_bit(weight) for weight in model.parameters() if weight.ndim > 1)
        if budgets := get_gpu_budgets(device_name, weight_bytes):
            device_map = plan_device_map(model, budgets)
            logger.info(f"Spreading the model over {len(set(device_map.values()))} GPUs.")
            dispatch_model(model, device_map, skip_keys=model._skip_keys_device_placement)
        elif weight_bytes <= _get_gpu_budget(device.index) or has_16_bit_matrices_only:
            model.to(device)
    except torch.OutOfMemoryError as error:
        raise ModelError(
            f"The model's weights do not fit in the memory of {device}. {OUT_OF_MEMORY_REMEDY}"
        ) from error
