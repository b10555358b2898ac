"""Classifiers and span models on text pairs, against transformers' forward pass."""

import copy

import numpy as np
import pytest
import torch

from factlab.core.backends import memory
from factlab.core.backends.base import OPTIMIZED_PATH, REFERENCE_PATH
from factlab.core.backends.heads import HeadPredictor, compute_head_logits
from factlab.core.backends.trainable import EncoderTrainingBackend
from factlab.core.data.encoding import ModelInputs, SpecialTokenTemplate, TokenizedTexts, truncate_lengths
from factlab.core.errors import ModelError
from support.builders import (
    INT16,
    OPTIMIZED_FAMILIES,
    REFERENCE_FAMILIES,
    build_tiny_model,
    disable_dropout,
    generate_documents,
    needs_gpu,
)

CLASSIFIER, SPANS = "ForSequenceClassification", "ForQuestionAnswering"
CPU = torch.device("cpu")
MODELS = [
    *(
        (family, head, {})
        for family in [*OPTIMIZED_FAMILIES, *REFERENCE_FAMILIES]
        for head in (CLASSIFIER, SPANS)
    ),
    ("modernbert", CLASSIFIER, {"classifier_pooling": "mean"}),
]
PAIR_COUNT = 9
MAX_LENGTH = 60


def generate_columns():
    return generate_documents(0, PAIR_COUNT, 12), generate_documents(1, PAIR_COUNT, 20)


def encode_pairs(tokenizer):
    columns = [TokenizedTexts.encode(texts, tokenizer) for texts in generate_columns()]
    template = SpecialTokenTemplate(tokenizer, 2)
    counts = truncate_lengths(
        [column.counts for column in columns], MAX_LENGTH - template.special_token_count
    )
    return template.join(columns, [column.starts for column in columns], counts)


def compute_reference_logits(model, tokenizer):
    rows = []
    for pair in zip(*generate_columns(), strict=True):
        outputs = model(**tokenizer(*pair, truncation=True, max_length=MAX_LENGTH, return_tensors="pt"))
        if "start_logits" in outputs:
            rows.append(torch.stack([outputs.start_logits[0], outputs.end_logits[0]], 1))
        else:
            rows.append(outputs.logits)
    return torch.cat(rows)


def compute_frozen_logits(predictor, inputs, head, on_progress=lambda _: None):
    return torch.from_numpy(predictor.compute_logits(inputs, on_progress, per_token=head == SPANS))


def compute_trainable_logits(backend, inputs, head, training):
    rows = np.arange(PAIR_COUNT)
    return compute_head_logits(backend, inputs, rows, per_token=head == SPANS, training=training)


def compute_gradient(model, logits):
    """Return the flattened gradient of a fixed random projection of `logits`."""
    model.zero_grad()
    (logits.cpu() * torch.randn(logits.shape, generator=torch.manual_seed(0))).sum().backward()
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    return torch.cat([gradient.to_dense().flatten().cpu() for gradient in gradients])


def compute_relative_error(actual, expected):
    return float(((actual.cpu() - expected).norm() / expected.norm()).detach())


@pytest.mark.parametrize(("family", "head", "config"), MODELS)
def test_head_logits_and_gradients_match_transformers(monkeypatch, family, head, config):
    monkeypatch.setattr(memory, "CPU_BATCH_TOKENS", 100)
    model, tokenizer = build_tiny_model(family, head=head, **config)
    inputs, expected = encode_pairs(tokenizer), compute_reference_logits(model, tokenizer)

    predictor = HeadPredictor(model, tokenizer, CPU, "fp32")
    assert predictor.path == (OPTIMIZED_PATH if family in OPTIMIZED_FAMILIES else REFERENCE_PATH)
    token_counts = []
    frozen_logits = compute_frozen_logits(predictor, inputs, head, token_counts.append)
    assert compute_relative_error(frozen_logits, expected) < 1e-4
    assert sum(token_counts) == inputs.lengths.sum()

    backend = EncoderTrainingBackend(model, tokenizer, "fp32", allows_padding=False)
    logits = compute_trainable_logits(backend, inputs, head, training=False)
    assert compute_relative_error(logits, expected) < 1e-4
    assert compute_relative_error(compute_gradient(model, logits), compute_gradient(model, expected)) < 1e-3


@pytest.mark.parametrize("head", [CLASSIFIER, SPANS])
@pytest.mark.parametrize("family", OPTIMIZED_FAMILIES)
@pytest.mark.usefixtures("scaling_dropout")
def test_head_dropout_sites_match_transformers(family, head):
    rate_names = {
        "distilbert": ["qa_dropout", "seq_classif_dropout"],
        "albert": ["classifier_dropout_prob"],
    }.get(family, ["classifier_dropout"])
    model, tokenizer = build_tiny_model(family, head=head, **dict.fromkeys(rate_names, 0.35))
    model.set_attn_implementation("eager")
    backend = EncoderTrainingBackend(model, tokenizer, "fp32")
    logits = compute_trainable_logits(backend, encode_pairs(tokenizer), head, training=True)
    assert compute_relative_error(logits, compute_reference_logits(model.train(), tokenizer)) < 1e-4


@pytest.mark.parametrize("precision", ["bf16", INT16])
@pytest.mark.parametrize("head", [CLASSIFIER, SPANS])
def test_head_predictor_in_mixed_precision_is_close_to_fp32(head, precision):
    model, tokenizer = build_tiny_model(head=head)
    predictor = HeadPredictor(model, tokenizer, CPU, precision)
    logits = compute_frozen_logits(predictor, encode_pairs(tokenizer), head)
    assert 0 < compute_relative_error(logits, compute_reference_logits(model, tokenizer)) < 0.05


def test_head_predictor_rejects_nan_logits():
    model, tokenizer = build_tiny_model(head=CLASSIFIER)
    model.classifier.bias.data[0] = torch.nan
    predictor = HeadPredictor(model, tokenizer, CPU, "fp32")
    with pytest.raises(ModelError, match="NaN"):
        compute_frozen_logits(predictor, encode_pairs(tokenizer), CLASSIFIER)


def test_head_predictor_respects_is_decoder():
    model, tokenizer = build_tiny_model(head=SPANS, is_decoder=True)
    ids = np.arange(20, 30)
    inputs = ModelInputs(ids, None, np.array([[0]]), np.array([[len(ids)]]))
    logits = compute_frozen_logits(HeadPredictor(model, tokenizer, CPU, "fp32"), inputs, SPANS)
    expected = model(torch.from_numpy(ids)[None]).start_logits[0].detach()
    torch.testing.assert_close(logits[:, 0], expected, atol=2e-4, rtol=0)


@needs_gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.15)])
@pytest.mark.parametrize(("family", "head", "config"), [*MODELS[:4], *MODELS[10:14], MODELS[-1]])
def test_gpu_head_logits_and_gradients_match_transformers(family, head, config, precision, tolerance):
    model, tokenizer = build_tiny_model(family, head=head, **config)
    gpu_model = copy.deepcopy(disable_dropout(model)).cuda()
    inputs, expected = encode_pairs(tokenizer), compute_reference_logits(model, tokenizer)
    predictor = HeadPredictor(model, tokenizer, gpu_model.device, precision)
    assert compute_relative_error(compute_frozen_logits(predictor, inputs, head), expected) < tolerance
    backend = EncoderTrainingBackend(gpu_model, tokenizer, precision)
    gradient = compute_gradient(gpu_model, compute_trainable_logits(backend, inputs, head, training=True))
    assert compute_relative_error(gradient, compute_gradient(model, expected)) < tolerance
