"""`EncoderTrainingBackend` against transformers, in the loss and in every gradient."""

import copy

import numpy as np
import pytest
import torch

from factlab.core.backends.base import OPTIMIZED_PATH, REFERENCE_PATH
from factlab.core.backends.trainable import EncoderTrainingBackend
from factlab.core.nn import attention, output_head
from factlab.core.nn.packing import pad_to_multiple
from factlab.trainer.loss import compute_weighted_cross_entropy, label_weights
from support.builders import (
    INT16,
    OPTIMIZED_FAMILIES,
    REFERENCE_FAMILIES,
    build_tiny_model,
    disable_dropout,
    needs_gpu,
)

LENGTHS = np.array([33, 33, 20, 20, 20, 9, 3])
# Bounds on a gradient's relative error, in the Euclidean norm.
TOLERANCES = {"fp32": 1e-4, "int16": 4e-3, "bf16": 0.15}


def generate_batch(tokenizer, seed=0, lengths=LENGTHS):
    rng = np.random.default_rng(seed)
    ids = rng.integers(8, len(tokenizer), lengths.sum())
    positions = np.flatnonzero(rng.random(len(ids)) < 0.3)
    return ids, lengths, positions, rng.integers(len(tokenizer), size=len(positions))


def compute_gradients(model, loss):
    """Return the value of `loss`, and its gradient by parameter name."""
    model.zero_grad()
    loss.backward()
    return loss.item(), {
        name: torch.zeros(weight.shape) if weight.grad is None else weight.grad.to_dense().cpu()
        for name, weight in model.named_parameters()
    }


def run_reference(model, ids, lengths, positions, targets, weights=None):
    """Use transformers' loss on a padded batch or, with token `weights`, sum the weighted terms."""
    labels = np.full(len(ids), -100)
    labels[positions] = targets
    rows = [torch.tensor(values).split(lengths.tolist()) for values in (ids, labels, np.ones_like(ids))]
    pad_values = [model.config.pad_token_id, -100, 0]
    ids, labels, mask = map(torch.nn.utils.rnn.pad_sequence, rows, [True] * 3, pad_values, strict=False)
    outputs = model(input_ids=ids, attention_mask=mask, labels=labels)
    if weights is None:
        return compute_gradients(model, outputs.loss)
    terms = [
        -weights[target] * logits.softmax(0)[target].log()
        for logits, target in zip(outputs.logits[labels != -100], targets, strict=True)
    ]
    return compute_gradients(model, sum(terms) / weights[targets].sum())


def compute_loss(backend, outputs, labels, weights=None):
    weights = label_weights(labels, weights)
    return compute_weighted_cross_entropy(
        outputs, labels.clamp(min=0), weights / weights.sum(), backend.output_head
    )


def run_backend(backend, model, ids, lengths, positions, targets, weights=None, training=False):
    outputs = backend(ids, lengths, positions, training=training)
    labels = torch.tensor(pad_to_multiple(targets, len(outputs), -100), device=outputs.device)
    return compute_gradients(model, compute_loss(backend, outputs, labels, weights))


def assert_gradients_close(actual, expected, precision="fp32"):
    tolerance = TOLERANCES[precision]
    assert actual[0] == pytest.approx(expected[0], rel=tolerance / 10)
    total_norm = torch.cat([gradient.flatten() for gradient in expected[1].values()]).norm()
    for name, gradient in expected[1].items():
        assert (actual[1][name] - gradient).norm() <= tolerance * (gradient.norm() + total_norm / 100), name


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("family", [*OPTIMIZED_FAMILIES, "ernie"])
def test_loss_and_gradients_match_transformers(family, is_weighted):
    model, tokenizer = build_tiny_model(family)
    batch = generate_batch(tokenizer)
    weights = 1 + 4 * torch.rand(len(tokenizer), generator=torch.manual_seed(0)) if is_weighted else None
    backend = EncoderTrainingBackend(model, tokenizer, "fp32")
    assert backend.path == (OPTIMIZED_PATH if family in OPTIMIZED_FAMILIES else REFERENCE_PATH)
    assert_gradients_close(
        run_backend(backend, model, *batch, weights), run_reference(model, *batch, weights)
    )


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", INT16])
@pytest.mark.parametrize("family", ["bert", "albert", "modernbert", "ernie"])
def test_mixed_precision_gradients_are_close_to_fp32(family, precision):
    model, tokenizer = build_tiny_model(family)
    batch = generate_batch(tokenizer)
    actual = run_backend(EncoderTrainingBackend(model, tokenizer, precision), model, *batch)
    assert_gradients_close(actual, run_reference(model, *batch), precision)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("bert", {"hidden_act": "relu", "tie_word_embeddings": False}),
        ("modernbert", {"attention_bias": True, "decoder_bias": False}),
    ],
)
def test_chunked_loss_matches_transformers_for_config_variants(monkeypatch, family, config):
    model, tokenizer = build_tiny_model(family, **config)
    monkeypatch.setattr(output_head, "CPU_CHUNK_LOGITS", 7 * len(tokenizer))
    batch = generate_batch(tokenizer)
    actual = run_backend(EncoderTrainingBackend(model, tokenizer, "fp32"), model, *batch)
    assert_gradients_close(actual, run_reference(model, *batch))


def test_scaled_loss_scales_every_gradient():
    model, tokenizer = build_tiny_model()
    ids, lengths, positions, targets = generate_batch(tokenizer)
    backend = EncoderTrainingBackend(model, tokenizer, "fp32")
    outputs = backend(ids, lengths, positions, training=False)
    loss = compute_loss(backend, outputs, torch.tensor(pad_to_multiple(targets, len(outputs), -100)))
    expected_loss, expected_gradients = run_reference(model, ids, lengths, positions, targets)
    assert_gradients_close(
        compute_gradients(model, 3 * loss),
        (3 * expected_loss, {name: 3 * gradient for name, gradient in expected_gradients.items()}),
    )


@pytest.mark.parametrize("family", OPTIMIZED_FAMILIES)
@pytest.mark.usefixtures("scaling_dropout")
def test_dropout_sites_match_transformers(family):
    """Each dropout site has a different rate."""
    rates = {
        "distilbert": {"dropout": 0.2, "attention_dropout": 0.3},
        "modernbert": {"embedding_dropout": 0.1, "attention_dropout": 0.2, "mlp_dropout": 0.3},
    }.get(family, {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.3})
    model, tokenizer = build_tiny_model(family, **rates)
    model.set_attn_implementation("eager")
    batch = generate_batch(tokenizer)
    backend = EncoderTrainingBackend(model, tokenizer, "fp32")
    without_dropout = run_backend(backend, model, *batch)
    assert_gradients_close(without_dropout, run_reference(model.eval(), *batch))
    with_dropout = run_backend(backend, model, *batch, training=True)
    assert_gradients_close(with_dropout, run_reference(model.train(), *batch))
    assert abs(with_dropout[0] - without_dropout[0]) > 1e-3


@pytest.mark.parametrize("family", REFERENCE_FAMILIES)
@torch.no_grad()
def test_reference_path_output_does_not_depend_on_batch(family):
    model, tokenizer = build_tiny_model(family)
    ids, lengths, positions, _ = generate_batch(tokenizer)
    backend = EncoderTrainingBackend(model, tokenizer, "fp32")
    start = lengths[:3].sum()
    is_in_suffix = positions >= start
    suffix_outputs = backend(ids[start:], lengths[3:], positions[is_in_suffix] - start, training=False)
    torch.testing.assert_close(
        backend(ids, lengths, positions, training=False)[is_in_suffix], suffix_outputs, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("family", OPTIMIZED_FAMILIES)
def test_gpu_training_never_synchronizes(monkeypatch, family):
    """A meta tensor has a shape and no values, so reading one raises."""
    monkeypatch.setattr(attention, "_has_flash_attention", lambda *_: True)
    model, tokenizer = build_tiny_model(family)
    ids, lengths, positions, _ = generate_batch(tokenizer)
    backend = EncoderTrainingBackend(model.to("meta"), tokenizer, "bf16")
    outputs = backend(ids, lengths, positions, training=True)
    labels, weights = (torch.zeros(size, device="meta") for size in (len(outputs), len(tokenizer)))
    compute_loss(backend, outputs, labels.long(), weights).backward()
    for weight in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        assert (weight.grad.shape, weight.grad.dtype) == (weight.shape, torch.float32)


@needs_gpu
@pytest.mark.parametrize(
    ("family", "precision", "compiled"),
    [
        *(
            (family, precision, False)
            for family in [*OPTIMIZED_FAMILIES, "ernie"]
            for precision in ("fp32", "bf16")
        ),
        ("bert", "bf16", True),
        ("modernbert", "bf16", True),
    ],
)
def test_gpu_loss_and_gradients_match_transformers(family, precision, compiled):
    model, tokenizer = build_tiny_model(family, **({"hidden_size": 64} if family == "bert" else {}))
    gpu_model = copy.deepcopy(disable_dropout(model)).cuda()
    backend = EncoderTrainingBackend(gpu_model, tokenizer, precision, compiled=compiled)
    for seed in range(2):
        batch = generate_batch(tokenizer, seed, LENGTHS[seed:])
        assert_gradients_close(
            run_backend(backend, gpu_model, *batch, training=True), run_reference(model, *batch), precision
        )
