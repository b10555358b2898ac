import pytest
import torch

from factlab.core.generation.greedy_head import GreedyHead
from support.generation import CPU


@torch.no_grad()
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_greedy_head_decides_near_ties_in_fp32(precision, tolerance):
    torch.manual_seed(0)
    layer = torch.nn.Linear(32, 9001)
    # Each of the first rows has a close competitor in another chunk, and an exact copy.
    layer.weight[4000:6000] = layer.weight[:2000] + 1e-4 * torch.randn(2000, 32)
    layer.weight[7001:], layer.bias[7001:] = layer.weight[:2000], layer.bias[:2000]
    layer.bias[4000:6000] = layer.bias[:2000]
    states = 5 * torch.randn(50, 32)
    logits = torch.linalg.vecdot(states[:, None], layer.weight) + layer.bias
    token_ids, values = GreedyHead(layer, CPU, precision).select_tokens(states)
    assert token_ids.tolist() == logits.argmax(1).tolist()
    torch.testing.assert_close(values, logits.log_softmax(1).amax(1), atol=tolerance, rtol=0)
