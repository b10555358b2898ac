"""The weighted masked-LM loss: Equation 2 of Sadeq et al. 2023, divided by the step's sum of weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.nn.output_head import OutputHead

IGNORE_INDEX = -100  # the label of a position that has no loss


def label_weights(labels: Tensor, token_weights: Tensor | None = None) -> Tensor:
    """Return each label's weight: its entry in `token_weights` ([vocabulary]; default 1), or 0 for -100."""
    has_label = (labels != IGNORE_INDEX).float()
    if token_weights is None:
        return has_label
    return has_label * token_weights.to(labels.device, torch.float32)[labels.clamp(min=0)]


def weighted_loss(
    logits: Tensor,
    labels: Tensor,
    token_weights: Tensor | None = None,
    total_weight: Tensor | float | None = None,
) -> Tensor:
    """Return the weighted sum of the labeled positions' cross-entropies, divided by `total_weight`.

    If no position has a label, the loss is 0.

    Args:
        logits: [..., vocabulary].
        labels: [...], with -100 at positions that have no loss.
        token_weights: [vocabulary]. Default: 1 for every token.
        total_weight: The sum of `label_weights` over all micro-batches of the optimizer step. Default: the
            sum over `labels`.
    """
    labels = labels.flatten()
    weights = label_weights(labels, token_weights)
    total = torch.as_tensor(weights.sum() if total_weight is None else total_weight)
    return compute_weighted_cross_entropy(logits.flatten(0, -2), labels, weights / total.clamp(min=1e-30))


def compute_weighted_cross_entropy(
    outputs: Tensor, labels: Tensor, weights: Tensor, output_head: OutputHead | None = None
) -> Tensor:
    """Return the sum over rows of `weights` times the cross-entropy.

    `outputs` are logits [rows, vocabulary] or, with an `output_head`, its input states [rows, hidden].
    """
    if output_head:
        return output_head.compute_cross_entropy(outputs, labels, weights)
    losses = F.cross_entropy(outputs.float(), labels, ignore_index=IGNORE_INDEX, reduction="none")
    return (losses * weights).sum()
