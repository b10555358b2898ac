import random

import pytest
import torch

from factlab.core.models.precision import has_cpu_feature
from factlab.core.nn.kernels.int16 import Int16Matmul

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not has_cpu_feature("avx2"), reason="int16 needs AVX2")]


def compute_relative_error(actual, x, weight, bias):
    """Return the maximum error, relative to the Cauchy-Schwarz bound on each sum."""
    exact = x.double() @ weight.double().T + bias
    return ((actual - exact).abs() / (x.norm(dim=1)[:, None] * weight.norm(dim=1) + bias.abs())).max()


@pytest.mark.parametrize("seed", range(25))
def test_int16_matmul_matches_fp64_for_any_shape_and_scale(seed):
    rng = random.Random(seed)
    row_count = rng.randint(1, 300)
    in_features = rng.choice([1, 7, 64, 768, 769, 1537, 3072])
    out_features = rng.randint(1, 70)
    torch.manual_seed(seed)
    x = torch.randn(row_count, in_features) * 10 ** (6 * torch.rand(row_count, 1) - 3)
    x[:, 0] *= 50  # real activations have a few huge features
    weight, bias = torch.randn(out_features, in_features), torch.randn(out_features)
    assert compute_relative_error(Int16Matmul(weight, bias)(x), x, weight, bias) < 1e-4


@pytest.mark.parametrize("row", [torch.ones(768), -torch.ones(3072), torch.eye(768)[5], torch.randn(768)])
def test_int16_matmul_does_not_overflow_on_parallel_rows(row):
    weight = torch.stack([row, -row])
    assert compute_relative_error(Int16Matmul(weight, None)(weight), weight, weight, torch.zeros(2)) < 1e-3


def test_int16_matmul_row_is_bitwise_independent_of_batch():
    x, matmul = torch.randn(200, 900), Int16Matmul(torch.randn(40, 900), None)
    assert torch.equal(matmul(x)[137:138], matmul(x[137:138]))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_int16_matmul_propagates_non_finite_values_and_accepts_zero_rows(value):
    x, weight = torch.zeros(2, 20), torch.ones(3, 20)
    x[0, 4] = value
    result = Int16Matmul(weight, torch.ones(3))(x)
    assert not result[0].isfinite().any()
    assert result[1].tolist() == [1, 1, 1]
    weight[1, 1] = value
    assert Int16Matmul(weight, None)(torch.ones(1, 20)).isfinite().tolist() == [[True, False, True]]


@pytest.mark.parametrize("seed", range(12))
def test_int16_matmul_accepts_transposed_and_strided_inputs(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    row_count = rng.randint(1, 400)
    in_features = rng.choice([1, 7, 769, 1600])
    out_features = rng.randint(1, 400)
    x = torch.randn(row_count, in_features) * 1e-9  # as small as gradients
    weight = torch.randn(out_features, in_features)
    layouts = [
        lambda matrix: matrix.T.contiguous().T,
        lambda matrix: torch.cat([matrix, matrix * torch.nan], 1)[:, :in_features],
        lambda matrix: torch.cat([matrix.T, matrix.T * torch.nan], 1)[:, : len(matrix)].T,
        lambda matrix: torch.stack([matrix, matrix * torch.nan], 2)[..., 0],
    ]
    for left_layout in layouts:
        for right_layout in layouts:
            actual = Int16Matmul(right_layout(weight))(left_layout(x))
            assert compute_relative_error(actual, x, weight, torch.zeros(out_features)) < 1e-4
