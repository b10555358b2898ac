"""Each objective's loss, computed by the unmodified transformers model on a padded batch.

The baselines train with these, and the tests compare the criteria with them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from factlab.core.data.ragged import RaggedArray
from factlab.core.training.bundle import ModelBundle
from factlab.trainer.objectives import Batch

IGNORE_INDEX = -100
TEMPERATURE = 2


def build_reference_loss(
    objective_name: str, bundle: ModelBundle, batch: Batch, teacher: Any = None
) -> Callable[[], Tensor]:
    """Return a function that computes the loss on `batch`.

    The batch is collated before that function is called, as a DataLoader's workers would do on other cores.
    """
    model = bundle.model
    inputs = {
        name: tensor.to(model.device) for name, tensor in _collate(objective_name, bundle, batch).items()
    }
    if teacher:
        return partial(_compute_distillation_loss, model, teacher, inputs)
    if objective_name == "electra":
        quantiles = torch.from_numpy(batch.extra["sample_quantiles"].values).float().to(model.device)
        return partial(_compute_electra_loss, model, bundle.auxiliary_modules["generator"], inputs, quantiles)
    if objective_name == "mlm+sbo":
        head, boundaries = bundle.auxiliary_modules["boundary"], _find_span_boundaries(inputs["labels"])
        return partial(_compute_span_boundary_loss, model, head, inputs, boundaries)
    return lambda: model(**inputs).loss


def _collate(objective_name: str, bundle: ModelBundle, batch: Batch) -> dict[str, Tensor]:
    """Return the keyword arguments of the model's forward pass."""
    rows, targets = batch.inputs, batch.targets
    if objective_name == "causal":  # the model shifts its labels, so it also reads the last token
        labels = _pad_rows(rows.append(targets.values[targets.offsets[1:] - 1]), IGNORE_INDEX)
        return {"input_ids": labels.clamp(min=0), "attention_mask": labels != IGNORE_INDEX, "labels": labels}
    inputs = {
        "input_ids": _pad_rows(rows, bundle.tokenizer.pad_token_id or 0),
        "attention_mask": _pad_rows(rows.with_values(np.ones_like(rows.values)), 0),
    }
    if batch.target_positions is None:
        inputs["labels"] = _pad_rows(targets, IGNORE_INDEX)
    elif objective_name == "xlnet":
        order = _scatter_to_targets(batch, batch.extra["prediction_order"].values, 0)
        positions = _pad_rows(batch.target_positions, -1)
        inputs["perm_mask"] = ((order[:, None] >= order[:, :, None]) & (order[:, None] > 0)).float()
        inputs["target_mapping"] = (positions[:, :, None] == torch.arange(order.shape[1])).float()
        inputs["labels"] = _pad_rows(targets, IGNORE_INDEX)
    else:
        inputs["labels"] = _scatter_to_targets(batch, targets.values, IGNORE_INDEX)
    if "pair_labels" in batch.extra:
        is_bert, is_pair = bundle.model.config.model_type == "bert", batch.weights["sentences"].values > 0
        pair_labels = np.where(is_pair, batch.extra["pair_labels"].values, IGNORE_INDEX)
        inputs["next_sentence_label" if is_bert else "sentence_order_label"] = torch.from_numpy(pair_labels)
        inputs["token_type_ids"] = _pad_rows(batch.extra["token_types"], 0)
    return inputs


def _pad_rows(rows: RaggedArray, pad_value: int) -> Tensor:
    matrix = np.full((len(rows), rows.lengths.max()), pad_value, rows.values.dtype)
    matrix[rows.row_indices, rows.positions] = rows.values
    return torch.from_numpy(matrix)


def _scatter_to_targets(batch: Batch, values: np.ndarray, fill_value: int) -> Tensor:
    """Return a matrix shaped like the padded inputs, with `values` at the targets' positions."""
    flat_values = np.full(len(batch.inputs.values), fill_value)
    flat_values[batch.target_indices] = values
    return _pad_rows(batch.inputs.with_values(flat_values), fill_value)


def _compute_distillation_loss(student: Any, teacher: Any, inputs: dict[str, Tensor]) -> Tensor:
    """Return the loss of Sanh et al. 2019, with the divergence at the selected positions."""
    is_target, is_token = inputs["labels"] != IGNORE_INDEX, inputs["attention_mask"].bool()
    student_outputs = student(**inputs, output_hidden_states=True)
    with torch.no_grad():
        teacher_outputs = teacher(inputs["input_ids"], inputs["attention_mask"], output_hidden_states=True)
    student_logits = student_outputs.logits[is_target].float() / TEMPERATURE
    teacher_logits = teacher_outputs.logits[is_target].float() / TEMPERATURE
    divergence = F.kl_div(student_logits.log_softmax(1), teacher_logits.softmax(1), reduction="batchmean")
    student_states = student_outputs.hidden_states[-1][is_token]
    teacher_states = teacher_outputs.hidden_states[-1][is_token]
    cosine_loss = F.cosine_embedding_loss(
        student_states, teacher_states, student_states.new_ones(len(student_states))
    )
    return 5 * TEMPERATURE**2 * divergence + 2 * student_outputs.loss + cosine_loss


def _compute_electra_loss(
    discriminator: Any, generator: Any, inputs: dict[str, Tensor], quantiles: Tensor
) -> Tensor:
    generator_outputs, is_target = generator(**inputs), inputs["labels"] != IGNORE_INDEX
    cumulative = generator_outputs.logits[is_target].detach().float().softmax(1).cumsum(1)
    input_ids = inputs["input_ids"].clone()
    input_ids[is_target] = torch.searchsorted(cumulative, quantiles[:, None] * cumulative[:, -1:]).flatten()
    is_replaced = is_target & (input_ids != inputs["labels"])
    detection_loss = discriminator(input_ids, inputs["attention_mask"], labels=is_replaced).loss
    return generator_outputs.loss + 50 * detection_loss


def _find_span_boundaries(labels: Tensor) -> Tensor:
    """Return [4, targets]: each one's row, the positions before and after its span, and its offset in it."""
    entries = []
    for row_index, is_target in enumerate((labels != IGNORE_INDEX).tolist()):
        for position in np.flatnonzero(is_target).tolist():
            before = max(index for index in range(position) if not is_target[index])
            entries.append((row_index, before, is_target.index(False, position), position - before - 1))
    return torch.tensor(entries, device=labels.device).T


def _compute_span_boundary_loss(
    model: Any, head: Any, inputs: dict[str, Tensor], boundaries: Tensor
) -> Tensor:
    """Return the loss of Joshi et al. 2020, section 3.2."""
    rows, before, after, offsets = boundaries
    outputs = model(**inputs, output_hidden_states=True)
    states, labels = outputs.hidden_states[-1], inputs["labels"]
    features = torch.cat([states[rows, before], states[rows, after], head.position_embeddings(offsets)], 1)
    logits = model.get_output_embeddings()(head.mlp(features))
    return outputs.loss + F.cross_entropy(logits, labels[labels != IGNORE_INDEX])
