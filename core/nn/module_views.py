"""Copies of a module's structure that share its weights. The original module is never modified."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
lazy from accelerate.hooks import AlignDevicesHook, SequentialHook

from ..models.precision import is_quantized
from .lazy_weight import LazyWeight, load_stored, upcast_weight


def build_fp32_view(module: Any, device: torch.device, replacements: dict[int, Any] | None = None) -> Any:
    """Return a copy of `module` that runs in fp32 on `device`, and upcasts each matrix when it is used.

    `replacements` maps the ids of submodules to the modules that replace them.
    """
    return _copy_structure(module, partial(upcast_weight, device=device), replacements or {})


def has_accelerate_hooks(model: nn.Module) -> bool:
    return any(hasattr(module, "_hf_hook") for module in model.modules())


def remove_device_map(model: Any, device: torch.device) -> Any:
    """Return a copy of `model` without the hooks of accelerate's `device_map`, which computes on `device`.

    Matrices on other GPUs, the CPU or the disk stay there, as `LazyWeight`s. Returns `model` itself if it
    has no `device_map`, has other accelerate hooks too, or is quantized.
    """
    hooks = [(module, hook) for module in model.modules() for hook in _get_hooks(module)]
    if not hooks or is_quantized(model) or any(type(hook) is not AlignDevicesHook for _, hook in hooks):
        return model
    offloaded_loaders = {
        id(tensor): partial(_load_offloaded, hook.weights_map, name, tensor.dtype)
        for module, hook in hooks
        if hook.offload
        for name, tensor in _get_named_tensors(module, recurse=hook.place_submodules)
        if tensor.is_meta
    }

    def convert_tensor(tensor: Tensor) -> Tensor:
        return _move_lazily(tensor, offloaded_loaders.get(id(tensor), tensor.detach), device)

    view = _copy_structure(model, convert_tensor, {id(module._hf_hook): None for module, _ in hooks})
    for module in view.modules():
        _remove_hook(module)
    vars(view).pop("hf_device_map", None)
    return view


def build_streaming_view(model: Any, device: torch.device) -> Any:
    """Return `model`, or a copy for `device` that transfers each matrix from elsewhere when it is used."""
    if has_accelerate_hooks(model) or all(weight.device == device for weight in model.parameters()):
        return remove_device_map(model, device)
    return _copy_structure(model, lambda tensor: _move_lazily(tensor, tensor.detach, device), {})


def _move_lazily(tensor: Tensor, load_tensor: Callable[[], Tensor], device: torch.device) -> Tensor:
    if tensor.ndim < 2 or tensor.device == device or not isinstance(tensor, nn.Parameter):
        return load_tensor().to(device)
    return LazyWeight(load_tensor, tensor, device, tensor.dtype)


def _copy_structure(module: Any, convert_tensor: Callable[[Tensor], Tensor], memo: dict[int, Any]) -> Any:
    """Deep-copy `module` with converted tensors. `memo` maps the ids of objects to their replacements."""
    memo = dict(memo)
    for submodule in module.modules():
        if id(submodule) in memo:
            continue
        for _, tensor in _get_named_tensors(submodule, recurse=False):
            if id(tensor) not in memo:  # tied weights are converted once
                memo[id(tensor)] = _match_tensor_class(convert_tensor(tensor), tensor)
    return copy.deepcopy(module, memo)


def _match_tensor_class(converted: Tensor, original: Tensor) -> Tensor:
    if isinstance(original, nn.Parameter):
        return nn.Parameter(converted, requires_grad=False)
    return load_stored(converted).to(converted.device, converted.dtype)  # buffers are small


def _get_named_tensors(module: nn.Module, *, recurse: bool) -> Iterator[tuple[str, Tensor]]:
    return chain(module.named_parameters(recurse=recurse), module.named_buffers(recurse=recurse))


def _get_hooks(module: Any) -> list[Any]:
    hook = getattr(module, "_hf_hook", None)
    if hook is None:
        return []
    return list(hook.hooks) if isinstance(hook, SequentialHook) else [hook]


def _load_offloaded(weights_map: Any, name: str, dtype: torch.dtype) -> Tensor:
    return weights_map[name].detach().to(dtype)


def _remove_hook(module: nn.Module) -> None:
    """Unlike accelerate's own function, load no offloaded weight and leave no `forward` attribute."""
    attributes = vars(module)
    if "_hf_hook" not in attributes:
        return
    del attributes["_hf_hook"]
    attributes["forward"] = attributes.pop("_old_forward")
    if getattr(attributes["forward"], "__func__", None) is type(module).forward:
        del attributes["forward"]
    for name, value in list(attributes.items()):
        if getattr(value, "_accelerate_added_attribute", False):  # `to` and `cuda`, bound to the original
            del attributes[name]
