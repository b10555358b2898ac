"""Structured pruning and embedding factorization of a masked model. Each function modifies its `model`."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...core.errors import InputError, ModelError
from ...core.models.loading import handle_load_errors
from ...core.nn.families import get_encoder_spec
from ..sharing import rebuild_model


def select_evenly_spaced(depth: int, layer_count: int) -> list[int]:
    """Return `layer_count` layer indices from the first to the last. For 6 of 12 they are DistilBERT's."""
    if not 1 <= layer_count <= depth:
        raise InputError(f"--layers must be from 1 to the model's {depth}, not {layer_count}.")
    return np.linspace(0, depth - 1, layer_count).round().astype(int).tolist()


def prune_layers(model: Any, layer_indices: Sequence[int]) -> Any:
    """Return a model that has only the layers at `layer_indices`."""
    config = copy.deepcopy(model.config)
    family, depth = config.model_type, config.num_hidden_layers
    shares_one_layer = family == "albert" and config.num_hidden_groups == 1
    if not shares_one_layer:
        layer_lists = [
            module
            for module in model.base_model.modules()
            if isinstance(module, nn.ModuleList) and len(module) == depth
        ]
        if family == "albert" or len(layer_lists) != 1:
            raise ModelError(f"Cannot drop layers: this {family} model has no single list of layers.")
        for index in sorted(set(range(depth)) - set(layer_indices), reverse=True):
            del layer_lists[0][index]
    with handle_load_errors(f"Cannot build a {family} model from the layers {list(layer_indices)}"):
        config.num_hidden_layers = len(layer_indices)
        if getattr(config, "layer_types", None):
            config.layer_types = [config.layer_types[index] for index in layer_indices]
        return rebuild_model(model, config)


def get_unique_blocks(model: Any) -> list[Any]:
    """Return the specs of the model's transformer blocks. A block that layers share appears once."""
    spec = get_encoder_spec(model)
    if not spec:
        raise ModelError(
            f"Pruning needs a family with an optimized backend, such as BERT, not {model.config.model_type}."
        )
    return list({id(block): block for block in spec.blocks}.values())


@torch.no_grad()
def zero_heads(model: Any, importance: Tensor, keep_count: int) -> int:
    """Zero all but the `keep_count` most important heads, and return the number of zeroed parameters.

    `importance` ([blocks, heads]) is normalized within each block. A head whose value and output weights are
    both zero gets no gradient, so it stays pruned in training.
    """
    normalized = importance / importance.norm(dim=1, keepdim=True).clamp(min=1e-30)
    is_pruned = torch.ones(normalized.numel(), dtype=torch.bool)
    is_pruned[normalized.flatten().topk(keep_count).indices] = False
    zeroed_count = 0
    for block, is_pruned_head in zip(get_unique_blocks(model), is_pruned.view_as(normalized), strict=True):
        is_pruned_channel = is_pruned_head.repeat_interleave(block.head_size)
        for projection in block.query_key_value:
            for tensor in filter(torch.is_tensor, (projection.weight, projection.bias)):
                # A fused projection has the channels three times.
                tensor[is_pruned_channel.repeat(len(tensor) // len(is_pruned_channel))] = 0
                zeroed_count += tensor.numel() * int(is_pruned_head.sum()) // len(is_pruned_head)
        block.attention_out.weight[:, is_pruned_channel] = 0
        zeroed_count += len(block.attention_out.weight) * int(is_pruned_channel.sum())
    return zeroed_count


@torch.no_grad()
def prune_units(model: Any, importance: Tensor, keep_count: int) -> Any:
    """Return a model with each block's `keep_count` feed-forward units of highest `importance`.

    `importance` is [blocks, units]. Every block keeps the same number, because a config has one size.
    """
    for block, block_importance in zip(get_unique_blocks(model), importance, strict=True):
        units = block_importance.topk(keep_count).indices.sort().values
        rows = torch.cat([units, units + len(block_importance)]) if block.gated else units
        (up_projection,) = block.expand
        up_projection.weight = nn.Parameter(up_projection.weight[rows])
        if up_projection.bias is not None:
            up_projection.bias = nn.Parameter(up_projection.bias[rows])
        block.contract.weight = nn.Parameter(block.contract.weight[:, units].contiguous())
    config = copy.deepcopy(model.config)
    setattr(config, "hidden_dim" if config.model_type == "distilbert" else "intermediate_size", keep_count)
    return rebuild_model(model, config)


@torch.no_grad()
def truncate_embedding_rank(model: Any, rank: int) -> int:
    """Replace the word embeddings with their truncated SVD. Return the parameters that two factors save."""
    weight = model.get_input_embeddings().weight
    weight_fp64 = weight.double()
    basis = torch.linalg.eigh(weight_fp64.T @ weight_fp64).eigenvectors[:, -rank:]
    weight.copy_(weight_fp64 @ basis @ basis.T)
    return max(0, weight.numel() - rank * sum(weight.shape))
