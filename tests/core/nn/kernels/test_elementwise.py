import pytest
import torch
import torch.nn.functional as F

from factlab.core.nn.kernels.elementwise import apply_gated_silu, apply_tanh_gelu, compute_log_sum_exp

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("scale", [1e-3, 1, 10, 1e4])
@pytest.mark.parametrize("column_count", [1, 37, 4096])
def test_elementwise_kernels_match_torch(scale, column_count):
    x = scale * torch.randn(5, column_count + 1, generator=torch.Generator().manual_seed(0))[:, 1:]
    expected_gelu, expected_log_sum = F.gelu(x.double(), approximate="tanh"), x.double().logsumexp(1)
    torch.testing.assert_close(
        apply_tanh_gelu(x[None].clone())[0].double(), expected_gelu, atol=1e-6, rtol=1e-6
    )
    torch.testing.assert_close(apply_gated_silu(x.clone(), x.flip(0)), F.silu(x) * x.flip(0))
    torch.testing.assert_close(compute_log_sum_exp(x).double(), expected_log_sum, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_elementwise_kernels_preserve_non_finite_values(value):
    x = torch.zeros(2, 40)
    x[0, 3] = value
    assert apply_tanh_gelu(x.clone()).isfinite().equal(x.isfinite())
    assert compute_log_sum_exp(x).isfinite().tolist() == [False, True]
