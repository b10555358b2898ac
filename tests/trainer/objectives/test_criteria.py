"""Each objective's losses and gradients, against those of the unmodified transformers model."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.reference_losses import build_reference_loss
from factlab.core.distributed import DistributedContext
from factlab.core.models.source import ModelSource
from factlab.core.nn import attention
from factlab.core.nn.output_head import OutputHead
from factlab.core.training.bundle import ModelBundle
from factlab.trainer.masking_config import OBJECTIVES
from support.builders import INT16, build_tiny_decoder, build_tiny_model, needs_gpu

# By description: the objective, and a function that builds a model unlike the one from scratch.
MODEL_VARIANTS = {
    "albert": ("mlm+sop", lambda: build_tiny_model("albert", head="ForPreTraining")),
    "roberta": ("mlm+sbo", lambda: build_tiny_model("roberta")),
    "gated t5": (
        "t5",
        lambda: build_tiny_decoder("t5", feed_forward_proj="gated-gelu", tie_word_embeddings=False),
    ),
    "scaled bart": ("bart", lambda: build_tiny_decoder("bart", scale_embedding=True)),
    "clamped xlnet": ("xlnet", lambda: build_tiny_decoder("xlnet", clamp_len=3)),
    "gpt2": ("causal", lambda: build_tiny_decoder("gpt2", scale_attn_by_inverse_layer_idx=True)),
    "llama": ("causal", lambda: build_tiny_decoder("llama")),
}


def init_perturbed_model(replay):
    """Add noise to every weight, so that a norm or a bias that is skipped changes the loss."""
    bundle, generator = replay.init_model(), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in bundle.get_named_parameters().values():
            weight += 0.05 * torch.randn(weight.shape, generator=generator)
    for module in bundle.modules.values():
        module.eval()
    return bundle


def compute_loss_and_gradients(bundle, loss_functions):
    total_loss = 0
    for compute_loss in loss_functions:
        loss = compute_loss()
        loss.backward()
        total_loss += loss.item()
    gradients = []
    for weight in bundle.get_named_parameters().values():
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
        gradients.append(gradient.flatten())
        weight.grad = None
    return total_loss, torch.cat(gradients)


def assert_matches_reference(replay, text, bundle, precision="fp32", tolerance=2e-5):
    batch = replay.objective.build_batch(replay.context, text, np.random.default_rng(0))
    step = replay.objective.create_criterion(bundle, precision).build_step(batch, 0, DistributedContext(), 3)
    loss, gradients = compute_loss_and_gradients(bundle, step.micro_batches)
    compute_reference_loss = build_reference_loss(replay.config.objective_name, bundle, batch)
    expected_loss, expected_gradients = compute_loss_and_gradients(bundle, [compute_reference_loss])
    assert loss == pytest.approx(expected_loss, rel=tolerance)
    assert (gradients - expected_gradients).norm() < 5 * tolerance * expected_gradients.norm()


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_unweighted_loss_and_gradients_match_reference(replay_first_step, name, device):
    replay, text, _ = replay_first_step(name)
    assert_matches_reference(replay, text, init_perturbed_model(replay).to(device))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "xlnet", "causal"])
@pytest.mark.parametrize(
    ("precision", "device"),
    [
        ("bf16", "cpu"),
        pytest.param("int16", "cpu", marks=INT16.marks),
        pytest.param("bf16", "cuda", marks=needs_gpu),
    ],
)
def test_low_precision_loss_is_close_to_reference(replay_first_step, name, precision, device):
    replay, text, _ = replay_first_step(name)
    assert_matches_reference(replay, text, init_perturbed_model(replay).to(device), precision, 0.03)


@pytest.mark.usefixtures("scaling_dropout")
@pytest.mark.parametrize("name", ["t5", "bart", "xlnet", "causal"])
def test_dropout_layers_match_reference(replay_first_step, name):
    replay, text, _ = replay_first_step(name, dropout=0.1)
    bundle = init_perturbed_model(replay)
    bundle.model.train()
    for module in bundle.model.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation = "eager"
    assert_matches_reference(replay, text, bundle, tolerance=1e-4)


@pytest.mark.parametrize("variant", MODEL_VARIANTS)
def test_loss_of_model_variant_matches_reference(replay_first_step, variant):
    name, build_model = MODEL_VARIANTS[variant]
    source_model, tokenizer = build_model()
    config = source_model.config
    config.update({key: 0.0 for key in config.to_dict() if "dropout" in key or "pdrop" in key})
    model = type(source_model)(config).eval()
    model.load_state_dict(source_model.state_dict())
    if name == "bart":
        model.final_logits_bias.normal_(generator=torch.Generator().manual_seed(0))
    options = {"length": 24, "mask_rate": 0.05} if name == "t5" else {"length": 48}
    replay, text, _ = replay_first_step(name, tokenizer=tokenizer, **options)
    bundle = ModelBundle(model, tokenizer)
    if name == "mlm+sbo":
        bundle = replay.objective.adapt_model(ModelSource.find((model, tokenizer), None), model, tokenizer)
    assert_matches_reference(replay, text, bundle)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_weighted_loss_is_weighted_mean_over_token_groups(replay_first_step, name):
    replay, _, batch = replay_first_step(name, "uw")
    criterion = replay.objective.create_criterion(init_perturbed_model(replay), "fp32")
    weights = batch.weights["tokens"].values
    assert np.array_equal(weights, replay.context.token_weights[batch.targets.values])
    assert len(set(weights)) > 1

    @torch.no_grad()
    def compute_loss(token_weights):
        loss_weights = batch.weights | {"tokens": batch.targets.with_values(token_weights)}
        reweighted_batch = replace(batch, weights=loss_weights).with_normalized_weights()
        return criterion.compute_losses(reweighted_batch, training=False)["tokens"].item()

    groups = [np.where(weights == weight, weights, 0) for weight in set(weights)]
    expected = sum(group.sum() * compute_loss(group) for group in groups) / weights.sum()
    assert compute_loss(weights) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["causal", "xlnet", "t5", "bart"])
@pytest.mark.parametrize("seed", range(2))
def test_prediction_depends_only_on_earlier_targets(replay_first_step, name, seed):
    replay, _, batch = replay_first_step(name, seed=seed, mask_rate=None if name == "causal" else 0.4)
    criterion = replay.objective.create_criterion(init_perturbed_model(replay), "fp32")
    targets, recorded_states = batch.targets, []
    order = batch.extra["prediction_order"].values - 1 if name == "xlnet" else targets.positions
    criterion.compute_token_loss = lambda states, _: recorded_states.append(states[: len(order)].detach())
    criterion.compute_losses(batch, training=False)
    for first_changed in (0, 1, 4):
        changed_ids = np.where(order >= first_changed, targets.values % 50 + 60, targets.values)
        changed_targets, inputs = targets.with_values(changed_ids), copy.deepcopy(batch.inputs)
        if name == "causal":
            inputs = changed_targets.shift_right(batch.inputs.values[0])
        elif name == "xlnet":
            inputs.values[batch.target_indices] = changed_ids
        criterion.compute_losses(replace(batch, inputs=inputs, targets=changed_targets), training=False)
        differences = (recorded_states[-1] - recorded_states[0]).abs().amax(1)
        assert differences[order <= first_changed].max() == 0
        assert differences[order > first_changed].median() > 1e-3


@pytest.mark.parametrize("name", OBJECTIVES)
def test_step_never_synchronizes_with_device(replay_first_step, monkeypatch, name):
    """A meta tensor has a shape and no values, so reading any result raises."""
    monkeypatch.setattr(attention, "_has_flash_attention", lambda *_: True)
    monkeypatch.setattr("factlab.trainer.objectives.causal.check_causal", lambda _: None)
    replay, _, batch = replay_first_step(name, dropout=0.1)
    bundle = replay.init_model().to("meta")
    step = replay.objective.create_criterion(bundle, "bf16").build_step(batch, 0, DistributedContext(), 1)
    step.micro_batches[0]().backward()
    gradients = [weight.grad for weight in bundle.model.parameters() if weight.grad is not None]
    assert {gradient.dtype for gradient in gradients} == {torch.float32}


@torch.no_grad()
def test_electra_samples_follow_generator_distribution():
    layer, row_count = torch.nn.Linear(1, 4), 1000
    layer.bias.copy_(torch.tensor([0.1, 0.0, 0.6, 0.3]).log())
    states, labels = torch.zeros(row_count, 1), torch.zeros(row_count, dtype=torch.long)
    quantiles = (torch.arange(row_count) + 0.5) / row_count
    _, samples = OutputHead(layer, "fp32").compute_loss_and_samples(
        states, labels, torch.ones(row_count), quantiles
    )
    assert samples.bincount().tolist() == [100, 0, 600, 300]
