import numpy as np
import pytest
import torch

from factlab.core.generation import seq2seq
from factlab.core.generation.seq2seq import Seq2SeqGenerationBackend
from factlab.core.nn.families import get_seq2seq_specs
from support.builders import build_tiny_decoder
from support.generation import CPU, assert_matches_naive, run_backend, sample_prompts


def test_small_cache_splits_batches(monkeypatch):
    model, tokenizer = build_tiny_decoder("mt5")
    monkeypatch.setattr(seq2seq, "get_max_cache_bytes", lambda _: 100 * 2 * 2 * 32 * 4)  # 100 tokens
    backend = Seq2SeqGenerationBackend(get_seq2seq_specs(model), 0, CPU, "fp32")
    encode_sources, padded_counts = backend._encode_sources, []

    def record_sources(sources):
        padded_counts.append(len(sources) * (max(map(len, sources)) + 3))
        return encode_sources(sources)

    monkeypatch.setattr(backend, "_encode_sources", record_sources)
    prompts = sample_prompts(8)
    assert_matches_naive(model, tokenizer, prompts, run_backend(backend, model, tokenizer, prompts, 3), 3)
    assert 50 < max(padded_counts) <= 100


@torch.no_grad()
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_gpu_step_never_synchronizes(family):
    """A meta tensor has a shape and no values, so reading one raises."""
    model, _ = build_tiny_decoder(family)
    backend = Seq2SeqGenerationBackend(get_seq2seq_specs(model), 0, torch.device("meta"), "bf16")
    state = backend._encode_sources([(5, 6, 7), (8,)])
    for _ in range(2):
        states = backend._decoder.run_step(np.array([0, 0]), state)
    assert (states.shape, states.dtype) == ((2, 32), torch.float32)
