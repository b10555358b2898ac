import numpy as np
import pytest
import torch

from factlab.core.nn.padded_attention import AttentionMask, PaddedLayout
from support.builders import build_tiny_decoder


@pytest.mark.parametrize("is_causal", [False, True])
def test_mask_with_t5_bias_has_keys_innermost(is_causal):
    bias = build_tiny_decoder("t5")[0].encoder.block[0].layer[0].SelfAttention.compute_bias(3, 3)
    layout = PaddedLayout(np.array([0, 0, 0, 1, 1]), 2, torch.device("cpu"))
    assert AttentionMask.for_self_attention(layout, bias, is_causal=is_causal).bias.stride(-1) == 1
