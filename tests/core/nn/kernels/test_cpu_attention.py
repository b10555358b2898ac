"""The AVX-512 attention kernel against references. LLVM compiles it for any CPU."""

import numpy as np
import pytest
import torch

from factlab.core.backends.predictor import Predictor
from factlab.core.nn import attention
from factlab.core.nn.kernels.cpu_attention import attend_packed
from factlab.core.tokenization.cloze import ClozeEncoder
from support.builders import build_tiny_model, generate_documents

pytestmark = pytest.mark.slow  # numba compiles the kernel


def run_kernel(qkv, lengths):
    return attend_packed(qkv, torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32))


@pytest.mark.parametrize("seed", range(12))
def test_cpu_attention_matches_fp64_reference(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.permutation([1, 8, 16, 17, *rng.integers(1, 300, 3)]).tolist()
    shape = sum(lengths), 3, rng.integers(1, 6), rng.choice([16, 48, 64])
    qkv = torch.tensor(rng.normal(size=shape) * rng.choice([0.1, 2, 8])).bfloat16()
    expected = []
    for sequence in qkv.double().split(lengths):
        query, key, value = sequence.permute(1, 2, 0, 3)
        expected.append(((query @ key.mT / shape[3] ** 0.5).softmax(-1) @ value).transpose(0, 1).flatten(1))
    torch.testing.assert_close(run_kernel(qkv, lengths).double(), torch.cat(expected), rtol=2**-8, atol=1e-3)


@pytest.mark.parametrize("qkv_index", range(3))
def test_cpu_attention_confines_nan_to_its_sequence(qkv_index):
    qkv = torch.ones(30, 3, 1, 16).bfloat16()
    qkv[19, qkv_index, 0, 0] = torch.nan
    contexts = run_kernel(qkv, [20, 3, 7])
    assert contexts[19].isnan().any()
    assert (contexts[20:] == 1).all()


def test_cpu_attention_matches_torch_kernel_in_model(monkeypatch):
    model, tokenizer = build_tiny_model(num_attention_heads=2)
    prompts = ClozeEncoder(tokenizer).encode([(text, "") for text in generate_documents(0, 60, 12)])

    def compute_logits(has_avx512):
        monkeypatch.setattr(attention, "has_cpu_feature", lambda _: has_avx512)
        predictor = Predictor(model, tokenizer, device=torch.device("cpu"), precision="bf16")
        return torch.cat([chunk for _, chunk in predictor.compute_logits(prompts)])

    expected = compute_logits(False)
    monkeypatch.delattr(attention, "_attend_by_length_group")
    assert (compute_logits(True) - expected).norm() < 0.005 * expected.norm()
