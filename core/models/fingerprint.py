"""The hash that identifies a model's weights in runs and results."""

from functools import cache
from typing import Any

import xxhash
lazy import torch

from ..io.hashing import hash_json
from .kinds import is_discriminator
from .precision import is_quantized

# Config keys that change the output without changing the shape of any weight.
_HASHED_CONFIG_KEYS = (
    "hidden_act",
    "activation",
    "hidden_activation",
    "layer_norm_eps",
    "num_attention_heads",
    "n_heads",
    "local_attention",
)
_CHUNK_VALUES = 2**17  # a chunk's fp32 copy stays in the L2 cache


def compute_fingerprint(model: Any, tokenizer: Any) -> str:
    """Return a hash of the weights, the vocabulary, and the config values that also affect the output.

    It does not depend on the dtype or the device of the weights, only on their values.
    """
    # Fine-tuning loads a discriminator without its head.
    module = model.base_model if is_discriminator(model) else model
    settings = {name: str(getattr(model.config, name, None)) for name in _HASHED_CONFIG_KEYS}
    if is_quantized(model):  # the scales are not among the parameters
        tensors, hash_tensor = module.state_dict().items(), _hash_quantized_tensor
    else:
        tensors = module.named_parameters(remove_duplicate=False)
        hash_tensor = cache(_hash_fp32_values)  # tied weights are hashed once
    weights = {name: hash_tensor(tensor) for name, tensor in tensors if isinstance(tensor, torch.Tensor)}
    return hash_json([weights, settings, tokenizer.get_vocab()])


def _hash_fp32_values(weight: torch.Tensor) -> str:
    hasher = xxhash.xxh3_128()
    for chunk in weight.detach().reshape(-1).split(_CHUNK_VALUES):
        hasher.update(chunk.cpu().float().contiguous().numpy().data)
    return hasher.hexdigest()


def _hash_quantized_tensor(tensor: Any) -> str:
    if hasattr(tensor, "__tensor_flatten__"):  # a subclass that wraps the integers and their scales
        names, _ = tensor.__tensor_flatten__()
        return hash_json({name: _hash_quantized_tensor(getattr(tensor, name)) for name in names})
    return xxhash.xxh3_128_hexdigest(
        tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    )
