from factlab.core.backends.base import OPTIMIZED_PATH, REFERENCE_PATH
from factlab.core.backends.predictor import Predictor
from factlab.core.nn.families import FAMILIES, CausalFamily
from support.builders import build_tiny_decoder


def test_registry_entry_enables_optimized_path():
    model, tokenizer = build_tiny_decoder("persimmon")
    assert Predictor(model, tokenizer, device=model.device).path == REFERENCE_PATH
    FAMILIES.append(CausalFamily("persimmon"))
    try:
        assert Predictor(model, tokenizer, device=model.device, precision="fp32").path == OPTIMIZED_PATH
    finally:
        FAMILIES.pop()
