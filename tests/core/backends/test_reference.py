import pytest
import torch

from factlab.core.backends.reference import cast_to_fp32
from factlab.core.errors import ModelError
from support.builders import build_tiny_decoder, build_tiny_model

CPU = torch.device("cpu")


def test_cast_to_fp32_disables_flash_attention_in_copy():
    model, _ = build_tiny_decoder("llama")
    model.bfloat16().config._attn_implementation = "flash_attention_2"
    assert cast_to_fp32(model, CPU).config._attn_implementation == "eager"
    assert model.config._attn_implementation == "flash_attention_2"


def test_cast_to_fp32_rejects_custom_accelerate_hook():
    from accelerate.hooks import ModelHook, add_hook_to_module

    model = add_hook_to_module(build_tiny_model()[0].half(), ModelHook())
    with pytest.raises(ModelError, match="accelerate hooks"):
        cast_to_fp32(model, CPU)
