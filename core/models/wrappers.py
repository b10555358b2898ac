"""Removing the wrappers that a training loop puts around a model."""

import copy
from typing import Any

from ..errors import ModelError

# The attribute that holds the model, by the class name of torch.compile's or a data-parallel wrapper.
_WRAPPED_ATTRIBUTES = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
}


def unwrap_model(model: Any) -> Any:
    """Return the transformers model inside `model`. It shares the weights, and `model` is not modified."""
    while attribute := _WRAPPED_ATTRIBUTES.get(type(model).__name__):
        model = getattr(model, attribute)
    if not hasattr(model, "config"):
        raise ModelError(f"{type(model).__name__} is not a transformers model: it has no config.")
    if any(map(_is_shard, model.parameters())):
        raise ModelError("This process has only a shard of the model's weights. Pass a saved checkpoint.")
    if "_original_forward" in vars(model):
        # accelerate's mixed precision would run all of it in 16 bits, whatever precision was requested.
        model = copy.copy(model)
        forward = vars(model).pop("_original_forward")
        del model.forward
        if getattr(forward, "__func__", None) is not type(model).forward:  # the user had replaced it
            model.forward = forward
    return model


def _is_shard(weight: Any) -> bool:
    """Return whether FSDP, in either version, or DeepSpeed's ZeRO-3 has sharded `weight`."""
    return any(hasattr(weight, attribute) for attribute in ("device_mesh", "_fsdp_flattened", "ds_id"))
