from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

from factlab.core.nn import weight_chunks
from factlab.core.nn.lazy_weight import upcast_weight

CPU = torch.device("cpu")
OPERATIONS = {
    "linear": lambda weight: F.linear(torch.ones(2, 3, 6), weight[1], torch.arange(5.0)),
    "linear with keywords": lambda weight: F.linear(torch.ones(6), weight=weight[1]),
    "embedding": lambda weight: F.embedding(torch.tensor([[4, 0]]), weight[2], padding_idx=0),
    "views": lambda weight: weight.permute(2, 0, 1)[1:4, 2].T @ torch.ones(3),
    "gather": lambda weight: weight[torch.tensor([3, 0])].flatten(),
    "concatenate": lambda weight: torch.cat([weight, *weight.chunk(2)]),
    "cast": lambda weight: weight.to(torch.float64),
}


@pytest.fixture
def stored():
    return torch.randn(4, 5, 6, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.mark.parametrize("context", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", OPERATIONS)
def test_lazy_weight_behaves_as_fp32_tensor(monkeypatch, stored, name, context):
    monkeypatch.setattr(weight_chunks, "CPU_CHUNK_ELEMENTS", 12)
    weight = upcast_weight(stored, CPU)
    with context():
        actual = OPERATIONS[name](weight)
    assert type(actual) is torch.Tensor
    torch.testing.assert_close(actual, OPERATIONS[name](stored.float()))


def test_lazy_weight_propagates_input_gradient(stored):
    x = torch.ones(1, 6, requires_grad=True)
    F.linear(x, upcast_weight(stored[0], CPU)).sum().backward()
    torch.testing.assert_close(x.grad[0], stored[0].float().sum(0))


def test_lazy_weight_copies_on_write(stored):
    original, weight = stored.clone(), upcast_weight(stored, CPU)
    weight.data.add_(1)
    weight.div_(3)
    assert torch.equal(weight, (original.float() + 1) / 3)
    assert torch.equal(stored, original)
    with pytest.raises(RuntimeError, match="view of a weight"):
        weight[0].zero_()
