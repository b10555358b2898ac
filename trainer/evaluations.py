"""Evaluations during training. They are identical for every arm and seed, so that runs can be compared."""

from typing import Any

import torch

from ..core.distributed import DistributedContext
from ..core.training.job import PeriodicEvaluation
from ..probes.lama import probe_lama
from .config import PretrainConfig
from .objectives import TOKEN_LOSS, Batch, Criterion

_LOGGED_LAMA_METRICS = ("n", "mrr", "p@1", "p@10")


def create_held_out_evaluation(criterion: Criterion[Any], batch: Batch, interval: int) -> PeriodicEvaluation:
    """Return an evaluation that logs the mean of each loss on `batch`, or None for a loss without terms."""
    batch = batch.with_normalized_weights()

    @torch.no_grad()
    def evaluate() -> dict[str, Any]:
        micro_batch_losses = [
            criterion.compute_losses(micro_batch, training=False)
            for micro_batch in criterion.split_batch(batch, DistributedContext(), None)
        ]
        means = {}
        for name, weights in batch.weights.items():
            key = "held_out_loss" if name == TOKEN_LOSS else f"held_out_{name}_loss"
            total = sum(losses.get(name, 0) for losses in micro_batch_losses)
            means[key] = float(total) if weights.values.any() else None
        return means

    return PeriodicEvaluation(interval, evaluate)


def create_lama_evaluation(
    model: Any, tokenizer: Any, config: PretrainConfig, interval: int
) -> PeriodicEvaluation:
    """Return an evaluation that logs the scores of each LAMA dataset, without those of its relations."""

    def evaluate() -> dict[str, Any]:
        result = probe_lama(
            model,
            tokenizer,
            protocol=config.lama_protocol or "paper",
            data=config.data,
            limit=config.lama_limit,
            precision=config.precision,
            progress=False,
        )
        dataset_scores = {
            key: {metric: entry[metric] for metric in _LOGGED_LAMA_METRICS}
            for key, entry in result.scores.items()
            if "/" not in key
        }
        return {"lama": {"protocol": result.task, "partial": result.partial, "scores": dataset_scores}}

    return PeriodicEvaluation(interval, evaluate)
