import numpy as np
import pytest
import torch
from torch import nn

from factlab.core.nn import log_softmax
from factlab.core.nn.log_softmax import MixedPrecisionLogSoftmax
from support.builders import INT16

CPU = torch.device("cpu")
TOLERANCES = {"fp32": 1e-4, "int16": 0.02, "bf16": 0.05}
ROWS, COLUMNS = np.indices((7, 100)).reshape(2, -1)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(log_softmax, "CHUNK_COLUMNS", 48)
    torch.manual_seed(0)


@torch.no_grad()
@pytest.mark.parametrize("precision", ["fp32", INT16, "bf16"])
@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize(
    ("weight_offset", "transform"), [(-3, torch.clone), (0.1, lambda x: x.div_(3).tanh_().mul_(3))]
)
def test_log_softmax_matches_fp32(precision, has_bias, weight_offset, transform):
    layer, states = nn.Linear(32, 100, has_bias), torch.randn(7, 32) * 2 + 1
    layer.weight += weight_offset  # at -3, logits are about -100, as in GPT-2
    actual = MixedPrecisionLogSoftmax(layer, CPU, precision, transform)(states, ROWS, COLUMNS)
    expected = transform(layer(states)).log_softmax(1).flatten()
    torch.testing.assert_close(actual, expected, atol=TOLERANCES[precision], rtol=0)


@torch.no_grad()
@pytest.mark.parametrize("precision", [INT16, "bf16"])
def test_log_softmax_is_accurate_for_certain_token(precision):
    layer = nn.Linear(32, 100).bfloat16()
    tokens = np.arange(100)
    states = 150 * layer.weight.float()
    actual = MixedPrecisionLogSoftmax(layer, CPU, precision)(states, tokens, tokens)
    assert actual.max() <= 0
    torch.testing.assert_close(actual, layer.float()(states).log_softmax(1).diagonal(), atol=1e-3, rtol=0)


@torch.no_grad()
def test_log_softmax_does_not_read_device_values():
    states = torch.empty(7, 32, device="meta")
    actual = MixedPrecisionLogSoftmax(nn.Linear(32, 100), states.device, "bf16")(states, ROWS, COLUMNS)
    assert (actual.shape, actual.dtype, actual.device) == (ROWS.shape, torch.float32, states.device)
