"""Gradient-based importance of attention heads and feed-forward units (Michel et al. 2019)."""

import copy
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.backends.checks.training import check_samples
from ...core.corpus import Corpus
from ...core.errors import InputError
from ...core.models.context_length import get_max_tokens
from ...core.models.precision import resolve_device, resolve_precision
from ...core.system import ceil_div
from ...core.terminal import progress_bar
from ...core.training.bundle import ModelBundle
from ..config import PretrainConfig
from ..data.batch_builder import open_batch_builder
from ..objectives.batch import TOKEN_LOSS
from ..objectives.mlm import MaskedLM
from .config import ShrinkConfig
from .pruning import get_unique_blocks

_BATCH_SIZE = 4  # small, because gradients of opposite signs cancel within a batch


class Importance(NamedTuple):
    heads: Tensor  # [blocks, heads]
    units: Tensor  # [blocks, feed-forward units]


def measure_importance(
    model: Any, tokenizer: Any, corpus: Corpus | Iterable[str], config: ShrinkConfig
) -> Importance:
    """Return the importance under the masked-LM loss of `config.arm`. `model` is not modified."""
    device = resolve_device(config.device)
    bundle = ModelBundle(copy.deepcopy(model), tokenizer).to(device)
    pretrain_config = PretrainConfig(runs=config.runs, progress=config.progress, held_out=0)
    recipe = pretrain_config.resolve_recipe(None)
    length = min(recipe.length, get_max_tokens(bundle.model, tokenizer))
    recipe = replace(recipe, batch_size=_BATCH_SIZE, length=length)
    batch_count = ceil_div(config.sequences, _BATCH_SIZE)
    objective = MaskedLM()
    with (
        open_batch_builder(
            config.arm, corpus, pretrain_config, recipe, objective, tokenizer, max_positions=length
        ) as batch_builder,
        torch.enable_grad(),
    ):
        criterion = objective.create_criterion(bundle, resolve_precision(config.precision, device))
        sample = criterion.build_loss_sample(batch_builder.build_batch(0))
        if reason := check_samples([sample] if sample else [], bundle.model.parameters()):
            criterion.backend.fall_back(reason)

        def iterate_losses() -> Generator[Tensor]:
            with progress_bar("Measuring importance", batch_count, show=config.progress) as on_progress:
                for batch in map(batch_builder.build_batch, range(batch_count)):
                    if batch.has_loss:
                        yield criterion.compute_losses(batch, training=False)[TOKEN_LOSS]
                    on_progress(1)

        with closing(iterate_losses()) as losses:
            return compute_importance(bundle.model, losses)


def compute_importance(model: Any, losses: Iterable[Tensor]) -> Importance:
    """Sum, over `losses`, the absolute gradient with respect to a gate on each head's or unit's output.

    That gradient is the dot product of the outgoing weights and their gradient. `losses` should be lazy, so
    that each is computed while only those weights require gradients.

    Raises:
        InputError: If the importance is zero everywhere, or is not finite.
    """
    blocks = get_unique_blocks(model)
    weights = [block.attention_out.weight for block in blocks] + [block.contract.weight for block in blocks]
    model.requires_grad_(False)
    for weight in weights:
        weight.requires_grad_()
    heads = units = torch.zeros((), device=model.device)
    for loss in losses:
        gradients = torch.autograd.grad(loss, weights)
        gate_gradients = [
            (weight.detach() * gradient).sum(0) for weight, gradient in zip(weights, gradients, strict=True)
        ]
        channel_gradients = torch.stack(gate_gradients[: len(blocks)])
        heads = heads + channel_gradients.unflatten(1, (-1, blocks[0].head_size)).sum(2).abs()
        units = units + torch.stack(gate_gradients[len(blocks) :]).abs()
    if not units.any() or not units.isfinite().all():
        raise InputError("The --corpus gives no finite loss to measure importance by. Pass more text.")
    model.requires_grad_()
    return Importance(heads.cpu(), units.cpu())
