import pytest
import torch

from factlab.core.nn.kernels.dropout import dropout


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_is_unbiased_independent_and_seeded(rate, dtype):
    x = torch.ones(999, 1001, dtype=dtype, requires_grad=True)
    torch.manual_seed(0)
    output, second_output = dropout(x, rate), dropout(x, rate)
    output.sum().backward()
    is_dropped = output == 0
    assert is_dropped.float().mean() == pytest.approx(rate, abs=0.002)
    assert output.float().mean().item() == pytest.approx(1, abs=0.006)
    for are_both_dropped in (
        is_dropped[1:] & is_dropped[:-1],
        is_dropped[:, 1:] & is_dropped[:, :-1],
        is_dropped & (second_output == 0),
    ):
        assert are_both_dropped.float().mean() == pytest.approx(rate**2, abs=0.002)
    assert torch.equal(x.grad, output)
    torch.manual_seed(0)
    assert torch.equal(dropout(x, rate), output)
