import numpy as np
import pytest
import torch

from factlab.core.backends import tree_blocks
from factlab.core.backends.prefix_tree import PrefixTreeBackend
from factlab.core.nn import frozen_decoder
from factlab.core.tokenization.cloze import Prompt
from support.builders import build_tiny_decoder


def build_random_prompts(seed):
    generator = np.random.default_rng(seed)
    sequences = [tuple(generator.integers(20, 23, generator.integers(1, 30)).tolist()) for _ in range(40)]
    return [Prompt(ids, len(ids) - 1) for ids in sorted(sequences)]


@torch.no_grad()
@pytest.mark.slow
@pytest.mark.parametrize(("seed", "block_tokens", "max_tokens"), [(0, 1, 1), (1, 4, 70), (2, 32, 1440)])
def test_long_rows_match_transformers_on_random_trees(seed, block_tokens, max_tokens, monkeypatch):
    monkeypatch.setattr(tree_blocks, "BLOCK_TOKENS", block_tokens)
    monkeypatch.setattr(frozen_decoder, "MIN_TOKENS_FOR_NUMBA", 1)
    model, _ = build_tiny_decoder("gpt2")
    prompts = build_random_prompts(seed)
    backend = PrefixTreeBackend(model, None, torch.device("cpu"), "fp32", for_scoring=True)
    backend.batch_limit.max_tokens = max_tokens
    expected = torch.stack([model(torch.tensor([prompt.ids])).logits[0, -1] for prompt in prompts])
    torch.testing.assert_close(
        torch.cat(list(backend.compute_logits(prompts, 8))), expected, atol=3e-4, rtol=0
    )


@torch.no_grad()
def test_long_rows_do_not_read_device_values():
    model, _ = build_tiny_decoder("llama")
    backend = PrefixTreeBackend(model, None, torch.device("meta"), "bf16", for_scoring=True)
    states = torch.cat(list(backend.compute_states(build_random_prompts(0), 8)))
    assert (len(states), states.dtype, states.device.type) == (40, torch.float32, "meta")
