"""The weighted masked-LM loss in transformers' `Trainer`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from ...core.relevance.matching import RelevanceSpec, load_matching_table
from ..loss import label_weights, weighted_loss


class WeightedTrainer(Trainer):
    """A `Trainer` that weights each token's loss by a `relevance` table.

    A step's loss is divided by its sum of weights over all micro-batches and ranks. Without `relevance`, and
    in evaluation, every weight is 1. `processing_class` must be the model's tokenizer.
    """

    def __init__(
        self, *args: Any, relevance: RelevanceSpec | None = None, processing_class: Any, **kwargs: Any
    ) -> None:
        table = None if relevance is None else load_matching_table(relevance, processing_class)
        kwargs |= {"processing_class": processing_class, "compute_loss_func": self._compute_weighted_loss}
        super().__init__(*args, **kwargs)
        self._token_weights = None
        if table:
            weights = table.tokens["weight"].to_numpy()
            self._token_weights = torch.tensor(weights, dtype=torch.float32, device=self.args.device)
        self._total_weight: Tensor | None = None

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], None]:
        """Return one step's micro-batches, and record their sum of weights."""
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        total_weight = torch.zeros((), device=device)
        for batch in batches:
            total_weight += label_weights(batch["labels"].to(device), self._token_weights).sum()
        # The ranks' gradients are averaged, so each divides by the mean of their totals.
        self._total_weight = self.accelerator.reduce(total_weight, "mean")
        return batches, None

    def _compute_weighted_loss(
        self, outputs: Any, labels: Tensor, num_items_in_batch: object = None
    ) -> Tensor:
        if self.model is not None and not self.model.training:
            return weighted_loss(outputs["logits"], labels)
        return weighted_loss(outputs["logits"], labels, self._token_weights, self._total_weight)
