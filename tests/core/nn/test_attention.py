import numpy as np
import pytest
import torch
import torch.nn.functional as F

from factlab.core.nn.attention import select_attention_kernel
from factlab.core.nn.packing import PackedBatch
from support.builders import needs_gpu


@needs_gpu
@pytest.mark.parametrize("use_triton", [False, True])
@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_gpu_attention_with_dropout_matches_fp64_reference(rate, use_triton):
    """With one-hot values, the output reveals the dropout mask, which the reference then applies."""
    device = torch.device("cuda", 0)
    lengths = np.array([64] * 30 + [37, 1])
    head_count = 3
    batch = PackedBatch(np.zeros(lengths.sum(), int), lengths, np.zeros(1, int), device, multiple=1)
    kernel = select_attention_kernel(device, torch.bfloat16, 64, use_triton=use_triton)
    qkv = torch.randn(lengths.sum(), 3, head_count, 64, device=device).bfloat16().requires_grad_()
    one_hot_qkv = qkv.detach().clone()
    one_hot_qkv[:, 2] = F.one_hot(batch.positions, 64)[:, None]

    def attend_with_fixed_seed(inputs):
        torch.manual_seed(1)
        return kernel(inputs, batch, None, rate).unflatten(1, (head_count, 64))

    keep_masks = (attend_with_fixed_seed(one_hot_qkv) != 0).split(lengths.tolist())
    assert torch.cat(keep_masks[:30]).float().mean().item() == pytest.approx(1 - rate, abs=0.005)
    assert (keep_masks[0] & keep_masks[1]).float().mean().item() == pytest.approx((1 - rate) ** 2, abs=0.02)

    contexts = []
    for sequence, keep_mask in zip(qkv.double().split(lengths.tolist()), keep_masks, strict=True):
        query, key, value = sequence.permute(1, 2, 0, 3)
        dropout_factors = keep_mask.transpose(0, 1)[..., : len(sequence)] / (1 - rate)
        contexts.append((((query @ key.mT / 8).softmax(-1) * dropout_factors) @ value).transpose(0, 1))
    outputs = attend_with_fixed_seed(qkv), torch.cat(contexts)
    grad_output = torch.randn_like(outputs[0])
    gradients = [torch.autograd.grad((output * grad_output).sum(), qkv)[0] for output in outputs]
    for actual, expected in (outputs, gradients):
        assert (actual - expected).double().norm() < 0.01 * expected.double().norm()
