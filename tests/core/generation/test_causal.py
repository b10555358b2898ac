import numpy as np
import pytest
import torch

from factlab.core.generation import causal, key_value_cache
from factlab.core.generation.cached_decoder import CachedDecoder
from factlab.core.generation.causal import CausalGenerationBackend
from factlab.core.generation.greedy_head import GreedyHead
from factlab.core.generation.scheduler import TokenSpan
from factlab.core.generation.step_batch import StepBatch
from factlab.core.nn.weights import FrozenWeights
from support.builders import build_tiny_decoder
from support.causal_families import MODEL_TYPES, build_decoder_with_features
from support.generation import CPU, assert_matches_naive, run_backend, sample_prompts


def assert_backend_matches_model(model, tokenizer, prompts, max_new_tokens=3, max_tokens=24):
    model.config.get_text_config().final_logit_softcapping = 10.0  # a low cap makes the top logits tie
    backend = CausalGenerationBackend(model, CPU, "fp32")
    backend.batch_limit.max_tokens = max_tokens
    generations = run_backend(backend, model, tokenizer, prompts, max_new_tokens)
    assert_matches_naive(model, tokenizer, prompts, generations, max_new_tokens)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_causal_family_generates_as_transformers(model_type):
    assert_backend_matches_model(*build_decoder_with_features(model_type), sample_prompts(3, [20]))


@pytest.mark.parametrize("model_type", ["gpt2", "mistral", "gemma2", "granite_swa"])
def test_gpu_attention_generates_as_transformers(monkeypatch, model_type):
    monkeypatch.setattr(key_value_cache, "attend_without_copy", key_value_cache.attend_gathered)
    assert_backend_matches_model(*build_decoder_with_features(model_type), sample_prompts(6), max_tokens=64)


@pytest.mark.parametrize("slot_count", [1, 90])
def test_small_cache_gives_same_generations(monkeypatch, slot_count):
    slot_bytes = 3 * 2 * 16 * 4
    monkeypatch.setattr(causal, "get_max_cache_bytes", lambda _: slot_count * slot_bytes)
    model, tokenizer = build_tiny_decoder("llama")
    prompts = sample_prompts(10)
    backend = CausalGenerationBackend(model, CPU, "fp32")
    assert_matches_naive(model, tokenizer, prompts, run_backend(backend, model, tokenizer, prompts, 14), 14)
    cache, _ = backend._cache_and_pool
    assert cache.byte_count == max(slot_count, max(map(len, prompts)) + 14) * slot_bytes


def test_longrope_frequencies_depend_on_each_prompt_alone():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model, tokenizer = build_tiny_decoder("phi3", rope_parameters=rope, original_max_position_embeddings=24)
    assert_backend_matches_model(model, tokenizer, [[*range(20, 20 + length)] for length in (9, 21, 30)])


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2", "granite_swa"])
def test_gpu_step_never_synchronizes(model_type):
    """A meta tensor has a shape and no values, so reading one raises."""
    model, _ = build_decoder_with_features(model_type)
    device = torch.device("meta")
    decoder = CachedDecoder(model.bfloat16(), FrozenWeights(device, "bf16"))
    batch = StepBatch([TokenSpan((5, 6, 7), np.arange(9), continuation=object())], device)
    states = decoder.run_step(batch, key_value_cache.KeyValueCache(16, torch.bfloat16))
    head = GreedyHead(model.lm_head, device, "bf16", decoder.transform_logits)
    token_ids, values = head.select_tokens(states[:1])
    assert (token_ids.shape, values.shape, values.dtype) == ((1,), (1,), torch.float32)
