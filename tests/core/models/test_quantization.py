import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from factlab.core.errors import ModelError
from factlab.core.models.source import ModelSource
from factlab.probes.lama import probe_lama
from support.builders import build_tiny_decoder, save_model


def save_with_quantization_config(**settings):
    model, tokenizer = build_tiny_decoder("llama")
    path = save_model(Path("model"), model, tokenizer) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))
    return model


def load_for_inference(directory):
    return ModelSource.find(directory, None).for_inference("cpu").load_model()


def test_unknown_method_is_refused():
    save_with_quantization_config(quant_method="three-bit")
    with pytest.raises(ModelError, match="quantized with 'three-bit', which transformers cannot load"):
        load_for_inference("model")


@pytest.mark.skipif(find_spec("hqq") is not None, reason="needs a backend that is not installed")
def test_missing_backend_is_named():
    save_with_quantization_config(quant_method="hqq")
    with pytest.raises(ModelError, match="quantized with 'hqq', whose package is missing"):
        load_for_inference("model")


def test_adapter_on_quantized_base_is_refused():
    model = save_with_quantization_config(quant_method="bitsandbytes", load_in_4bit=True)
    get_peft_model(model, LoraConfig()).save_pretrained("model", save_embedding_layers=False)
    with pytest.raises(ModelError, match="cannot be merged into the quantized weights"):
        load_for_inference("model")


@pytest.mark.slow
@pytest.mark.parametrize("bit_count", [4, 8])
def test_bitsandbytes_checkpoint_takes_reference_path(bit_count):
    pytest.importorskip("bitsandbytes", reason="the optional quantization backend is not installed")
    model, tokenizer = build_tiny_decoder("llama")
    save_model(Path("full"), model, tokenizer)
    quantized = transformers.AutoModelForCausalLM.from_pretrained(
        "full",
        quantization_config=transformers.BitsAndBytesConfig(**{f"load_in_{bit_count}bit": True}),
        device_map="cpu",
    )
    for name in ("quantized", "rescaled"):
        save_model(Path(name), quantized, tokenizer)
    tensors = load_file("quantized/model.safetensors")
    scales = {name: tensor * 2 for name, tensor in tensors.items() if name.endswith((".absmax", ".SCB"))}
    save_file(tensors | scales, "rescaled/model.safetensors")

    input_ids = torch.arange(5, 13)[None]
    torch.testing.assert_close(
        load_for_inference("quantized")(input_ids).logits, quantized(input_ids).logits, atol=1e-4, rtol=1e-4
    )
    provenances = [
        probe_lama(name, data="sample", limit=2, device="cpu", progress=False).provenance
        for name in ("full", "quantized", "rescaled")
    ]
    assert [provenance["path"] for provenance in provenances] == ["tuned", "plain", "plain"]
    assert len({provenance["fingerprint"] for provenance in provenances}) == 3
    assert len({provenance["parameters"] for provenance in provenances}) == 1
    with pytest.raises(ModelError, match="needs fp32 weights"):
        ModelSource.find("quantized", None).load_with_head("ForCausalLM")
