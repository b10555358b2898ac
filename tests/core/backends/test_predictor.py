"""`Predictor` on each backend, against transformers' forward pass on one prompt at a time."""

import random

import pytest
import torch

from factlab.core.backends import memory
from factlab.core.backends import predictor as predictor_module
from factlab.core.backends.base import OPTIMIZED_PATH, REFERENCE_PATH
from factlab.core.backends.checks import cache, self_check
from factlab.core.backends.predictor import Predictor
from factlab.core.errors import ModelError
from factlab.core.models.precision import resolve_device
from factlab.core.nn import attention, linear
from factlab.core.tokenization.cloze import Prompt
from factlab.probes.facts.ranks import rank_rows
from support.builders import (
    INT16,
    OPTIMIZED_FAMILIES,
    REFERENCE_FAMILIES,
    build_tiny_decoder,
    build_tiny_model,
    needs_gpu,
)

CPU = torch.device("cpu")
TOLERANCES = {"fp32": 2e-4, "int16": 1e-2, "bf16": 0.5}
# The first is a prefix of the second, so they share a sequence where the backend allows it.
CAUSAL_PROMPTS = [Prompt(tuple(ids), len(ids) - 1) for ids in (range(20, 26), range(20, 44), range(50, 57))]
SLIDING_WINDOW = {"sliding_window": 4, "use_sliding_window": True}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "factor": 8.0,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 8,
}


def generate_prompts(tokenizer, count, seed=0):
    rng = random.Random(seed)
    sequences = [rng.choices(range(8, len(tokenizer)), k=rng.randint(4, 40)) for _ in range(count)]
    return [Prompt(tuple(ids), rng.randrange(len(ids))) for ids in sequences]


def collect_logits(predictor, prompts):
    pairs = [
        (int(index), row)
        for indices, rows in predictor.compute_logits(prompts)
        for index, row in zip(indices, rows, strict=True)
    ]
    assert sorted(index for index, _ in pairs) == list(range(len(prompts)))
    return torch.stack([row for _, row in sorted(pairs, key=lambda pair: pair[0])]).cpu()


@torch.no_grad()
def compute_reference_logits(model, prompts):
    return torch.stack(
        [model(torch.tensor([ids]), return_dict=True).logits[0, position] for ids, position, _ in prompts]
    )


def assert_close(actual, expected, precision="fp32"):
    """Also require equal dtypes, so the logits must be fp32."""
    torch.testing.assert_close(actual, expected, atol=TOLERANCES[precision], rtol=0)


def assert_matches_model(predictor, model, prompts, precision="fp32"):
    assert_close(collect_logits(predictor, prompts), compute_reference_logits(model, prompts), precision)


@pytest.mark.parametrize("precision", ["fp32", INT16, "bf16"])
@pytest.mark.parametrize("family", OPTIMIZED_FAMILIES)
def test_optimized_path_matches_transformers(family, precision):
    model, tokenizer = build_tiny_model(family)
    predictor = Predictor(model, tokenizer, device=CPU, precision=precision)
    assert (predictor.path, predictor.precision) == (OPTIMIZED_PATH, precision)
    assert_matches_model(predictor, model, generate_prompts(tokenizer, 60), precision)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*OPTIMIZED_FAMILIES, "ernie", "convbert"])
def test_reference_path_matches_transformers(family):
    model, tokenizer = build_tiny_model(family)
    predictor = Predictor(model, tokenizer, device=CPU, use_reference=family in OPTIMIZED_FAMILIES)
    assert (predictor.path, predictor.precision) == (REFERENCE_PATH, "fp32")
    assert_matches_model(predictor, model, generate_prompts(tokenizer, 40))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", INT16])
@pytest.mark.parametrize("family", OPTIMIZED_FAMILIES + REFERENCE_FAMILIES)
def test_logits_do_not_depend_on_batch(family, precision):
    model, tokenizer = build_tiny_model(family)
    predictor = Predictor(model, tokenizer, device=CPU, precision=precision)
    prompts = generate_prompts(tokenizer, 8)
    unbatched_logits = torch.cat([collect_logits(predictor, [prompt]) for prompt in prompts])
    batched_logits = collect_logits(predictor, prompts + generate_prompts(tokenizer, 90, seed=1))
    assert_close(batched_logits[:8], unbatched_logits, precision)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("bert", {"hidden_act": "relu", "layer_norm_eps": 0.1, "tie_word_embeddings": False}),
        ("bert", {"hidden_act": "gelu_new", "num_hidden_layers": 1}),
        ("distilbert", {"sinusoidal_pos_embds": True, "activation": "relu"}),
        ("modernbert", {"attention_bias": True, "mlp_bias": True, "norm_bias": True, "decoder_bias": False}),
        ("modernbert", {"global_attn_every_n_layers": 1, "hidden_activation": "silu"}),
    ],
)
def test_masked_config_variants_match_transformers(family, config):
    model, tokenizer = build_tiny_model(family, **config)
    predictor = Predictor(model, tokenizer, device=CPU, precision="fp32")
    assert predictor.path == OPTIMIZED_PATH
    assert_matches_model(predictor, model, generate_prompts(tokenizer, 20))


@pytest.mark.parametrize(
    ("family", "config", "path"),
    [
        ("mistral", {"sliding_window": 4}, OPTIMIZED_PATH),
        ("qwen2", SLIDING_WINDOW | {"max_window_layers": 2}, OPTIMIZED_PATH),
        ("qwen3", SLIDING_WINDOW | {"max_window_layers": 1}, OPTIMIZED_PATH),
        ("smollm3", SLIDING_WINDOW | {"no_rope_layers": [1, 0, 1]}, OPTIMIZED_PATH),
        ("smollm3", {"sliding_window": 4}, OPTIMIZED_PATH),
        ("llama", {"sliding_window": 4}, OPTIMIZED_PATH),
        ("llama", {"rope_parameters": LONGROPE}, REFERENCE_PATH),
        ("bloom", {"return_dict": False}, REFERENCE_PATH),
    ],
)
def test_causal_config_variants_match_transformers(family, config, path):
    model, tokenizer = build_tiny_decoder(family, **config)
    predictor = Predictor(model, tokenizer, device=CPU, precision="fp32")
    assert predictor.path == path
    assert_matches_model(predictor, model, CAUSAL_PROMPTS)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_causal_family_with_bidirectional_config_is_rejected(family):
    with pytest.raises(ModelError, match="not causal"):
        Predictor(*build_tiny_decoder(family, is_causal=False), device=CPU)


def test_activation_with_weights_runs_in_fp32():
    model, tokenizer = build_tiny_model(hidden_act="prelu")
    assert_matches_model(Predictor(model, tokenizer, device=CPU, precision="bf16"), model, CAUSAL_PROMPTS)


@pytest.mark.parametrize("use_reference", [False, True])
def test_predictor_handles_duplicates_small_batches_and_token_ids(monkeypatch, use_reference):
    monkeypatch.setattr(memory, "CPU_BATCH_TOKENS", 30)
    monkeypatch.setattr(predictor_module, "CPU_CHUNK_LOGITS", 12)
    monkeypatch.setattr(predictor_module, "MIN_CHUNK_ROWS", 1)
    model, tokenizer = build_tiny_model()
    prompts = random.Random(0).choices(generate_prompts(tokenizer, 12), k=70)
    token_ids = [90, 7, 33]
    predictor = Predictor(
        model, tokenizer, device=CPU, precision="fp32", token_ids=token_ids, use_reference=use_reference
    )
    assert_close(collect_logits(predictor, prompts), compute_reference_logits(model, prompts)[:, token_ids])
    assert max(len(indices) for indices, _ in predictor.compute_logits(prompts)) <= 4


class ResidualAdapter(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + x


@pytest.mark.parametrize("modification", ["hook", "adapter", "forward"])
def test_modified_model_takes_reference_path(modification):
    model, tokenizer = build_tiny_model()
    output = model.bert.encoder.layer[0].attention.output
    if modification == "hook":
        output.dense.register_forward_hook(lambda module, inputs, result: result * 2)
    elif modification == "adapter":
        output.dense = ResidualAdapter(32, 32)
    else:
        output.dense.forward = lambda x: x
    assert_matches_model(Predictor(model, tokenizer, device=CPU), model, generate_prompts(tokenizer, 5))


def test_predictor_ignores_autocast():
    model, tokenizer = build_tiny_model()
    prompts = generate_prompts(tokenizer, 5)
    predictor = Predictor(model, tokenizer, device=CPU, precision="fp32")
    with torch.autocast("cpu"):
        logits = collect_logits(predictor, prompts)
    assert_close(logits, compute_reference_logits(model, prompts))


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("family", OPTIMIZED_FAMILIES)
def test_onednn_layers_match_transformers(monkeypatch, family):
    monkeypatch.setattr(linear, "_is_onednn_faster", lambda device, dtype: True)
    model, tokenizer = build_tiny_model(family)
    predictor = Predictor(model, tokenizer, device=CPU, precision="fp32")
    assert_matches_model(predictor, model, generate_prompts(tokenizer, 20))


@pytest.mark.parametrize("family", OPTIMIZED_FAMILIES)
def test_gpu_inference_never_synchronizes(monkeypatch, family):
    """A meta tensor has a shape and no values, so reading one raises."""
    monkeypatch.setattr(attention, "_has_flash_attention", lambda *_: True)
    monkeypatch.setattr(self_check, "read_result", lambda _: cache.CheckResult(None))
    model, tokenizer = build_tiny_model(family)
    predictor = Predictor(model, tokenizer, device=torch.device("meta"), precision="bf16")
    ((_, logits),) = predictor.compute_logits(generate_prompts(tokenizer, 30))
    assert (logits.shape, logits.dtype) == ((30, len(tokenizer)), torch.float32)
    assert rank_rows(logits, [[0, 1]] * 30, [[0, 1]] * 30)[0].shape == (30,)


@needs_gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", OPTIMIZED_FAMILIES)
def test_gpu_logits_match_transformers(family, precision):
    model, tokenizer = build_tiny_model(family)
    predictor = Predictor(model, tokenizer, device=resolve_device("cuda"), precision=precision)
    assert_matches_model(predictor, model, generate_prompts(tokenizer, 60), precision)
