"""Every causal family of the registry, against transformers' eager forward pass on one prompt at a time."""

import pytest
import torch
import transformers

from factlab.core.backends.base import OPTIMIZED_PATH
from factlab.core.backends.predictor import Predictor
from factlab.core.backends.prefix_tree import PrefixTreeBackend, supports_prefix_tree
from factlab.core.nn.frozen_decoder import FrozenDecoder
from factlab.core.nn.weights import FrozenWeights
from factlab.core.tokenization.cloze import Prompt
from support.builders import build_tiny_decoder
from support.causal_families import MODEL_TYPES, build_decoder_with_features

CPU = torch.device("cpu")
BRANCHING_SEQUENCES = [(*range(20, 26),), (*range(20, 44),), (*range(20, 31), 90, 91), (*range(50, 57),)]


@torch.no_grad()
def assert_tree_matches_model(model, sequences):
    prompts = [Prompt(ids, len(ids) - 1) for ids in sequences]
    expected = torch.stack([model(torch.tensor([ids]), use_cache=False).logits[0, -1] for ids in sequences])
    for for_scoring in (False, True):
        backend = PrefixTreeBackend(model, None, CPU, "fp32", for_scoring=for_scoring)
        actual = torch.cat(list(backend.compute_logits(prompts, 8)))
        torch.testing.assert_close(actual, expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_causal_family_matches_transformers(model_type):
    model, _ = build_decoder_with_features(model_type)
    assert supports_prefix_tree(model)
    assert_tree_matches_model(model, BRANCHING_SEQUENCES)


@pytest.mark.parametrize("model_type", ["gemma2", "gemma3", "gemma4", "olmo3", "opt"])
def test_16_bit_model_scores_as_its_fp32_copy(model_type):
    model, tokenizer = build_decoder_with_features(model_type)
    predictor = Predictor(model.bfloat16(), tokenizer, device=CPU, precision="fp32", token_ids=[9, 7, 80])
    ids = BRANCHING_SEQUENCES[1]
    ((_, actual),) = predictor.compute_logits([Prompt(ids, len(ids) - 1)])
    assert predictor.path == OPTIMIZED_PATH
    expected = model.float()(torch.tensor([ids])).logits[:, -1, [9, 7, 80]]
    torch.testing.assert_close(actual, expected, atol=3e-4, rtol=0)


def test_longrope_frequencies_depend_on_each_prompt_alone():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model, _ = build_tiny_decoder(
        "phi3", rope_parameters=rope, original_max_position_embeddings=512, max_position_embeddings=1024
    )
    assert supports_prefix_tree(model)
    assert_tree_matches_model(model, [(*range(20, 20 + length),) for length in (9, 512, 513)] + [(70, 71)])


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("gemma4_text", {"use_bidirectional_attention": "all"}),
        (
            "gemma4_text",
            {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 8},
        ),
    ],
)
def test_bidirectional_and_sparse_variants_are_unsupported(model_type, config):
    assert not supports_prefix_tree(build_tiny_decoder(model_type, **config)[0])


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["gpt2", "gemma2", "gemma4_text"])
def test_decoder_continues_from_cache(model_type):
    model, _ = build_decoder_with_features(model_type)
    decoder = FrozenDecoder(model, None, FrozenWeights(CPU, "fp32"))
    ids, positions = torch.arange(20, 32)[None], torch.arange(12)[None]
    is_visible = torch.ones(1, 12, 12, dtype=torch.bool).tril()
    cache = transformers.DynamicCache()
    decoder.compute_states(ids[:, :9], positions[:, :9], is_visible[:, :9, :9], cache=cache)
    states = decoder.compute_states(ids[:, 9:], positions[:, 9:], is_visible[:, 9:], positions, cache)
    torch.testing.assert_close(decoder.compute_logits(states[0]), model(ids).logits[0, 9:], atol=3e-4, rtol=0)
