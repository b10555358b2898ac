"""A model that keeps its stored dtype has the values, and the identity, of an fp32 load."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import xxhash
from safetensors.torch import load_file, save_file

from factlab.core.identity import hash_model_setup
from factlab.core.io.hashing import hash_json
from factlab.core.models import fingerprint
from factlab.core.models.source import ModelSource
from factlab.probes.lama import probe_lama
from support.builders import build_tiny_decoder, build_tiny_model, save_model


def compute_fingerprint_at_once(model, tokenizer):
    """The fingerprint of stored results: one hash for each whole fp32 weight."""
    weights = {
        name: xxhash.xxh3_128_hexdigest(weight.detach().contiguous().numpy().data)
        for name, weight in model.named_parameters(remove_duplicate=False)
    }
    settings = {name: str(getattr(model.config, name, None)) for name in fingerprint._HASHED_CONFIG_KEYS}
    return hash_json([weights, settings, tokenizer.get_vocab()])


def assert_matches_fp32_load(directory):
    """Return the model in its stored dtype."""
    source = replace(ModelSource.find(directory, None), allows_any_kind=True)
    tokenizer, expected = source.load_tokenizer(None), source.load_model()
    model = source.for_inference("cpu").load_model()
    assert {weight.dtype for weight in expected.parameters()} == {torch.float32}
    for get_tensors in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        torch.testing.assert_close(
            dict(get_tensors(model)), dict(get_tensors(expected)), rtol=0, atol=0, check_dtype=False
        )
    assert source.compute_fingerprint(model, tokenizer) == compute_fingerprint_at_once(expected, tokenizer)
    assert hash_model_setup(model.config, tokenizer) == hash_model_setup(expected.config, tokenizer)
    return model


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("bert", torch.float16), ("gpt2", torch.bfloat16), ("llama", torch.bfloat16), ("t5", torch.float16)],
)
def test_sharded_16_bit_checkpoint_matches_fp32_load(monkeypatch, family, dtype):
    monkeypatch.setattr(fingerprint, "_CHUNK_VALUES", 1000)
    model, tokenizer = build_tiny_model() if family == "bert" else build_tiny_decoder(family)
    model.to(dtype).save_pretrained("model", max_shard_size="20kB")
    tokenizer.save_pretrained("model")
    assert len(list(Path("model").glob("*.safetensors"))) > 1
    loaded = assert_matches_fp32_load("model")
    assert {weight.dtype for weight in loaded.parameters() if weight.ndim > 1} == {dtype}
    assert {weight.dtype for weight in loaded.parameters() if weight.ndim == 1} == {torch.float32}


@pytest.mark.parametrize("config_dtype", ["float32", "float16", "bfloat16"])
def test_mixed_checkpoint_is_not_rounded_to_config_dtype(config_dtype):
    directory = save_model(Path("model"), *build_tiny_decoder("llama"))
    dtypes = {"q_proj": torch.float32, "k_proj": torch.float16, "v_proj": torch.float64}
    tensors = {
        name: tensor.to(dtypes.get(name.split(".")[-2], torch.bfloat16))
        for name, tensor in load_file(directory / "model.safetensors").items()
    }
    save_file(tensors, directory / "model.safetensors")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"dtype": config_dtype}))
    attention = assert_matches_fp32_load(directory).model.layers[0].self_attn
    actual = [getattr(attention, f"{name}_proj").weight.dtype for name in "qkvo"]
    assert actual == [torch.float32, torch.float16, torch.float32, torch.bfloat16]


def test_computed_buffers_stay_fp32():
    model, tokenizer = build_tiny_decoder("gemma")
    loaded = assert_matches_fp32_load(save_model(Path("model"), model.bfloat16(), tokenizer))
    assert loaded.model.embed_tokens.embed_scale == torch.tensor(model.config.hidden_size**0.5)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's /proc")
def test_16_bit_matrices_are_memory_mapped():
    model, tokenizer = build_tiny_decoder("llama")
    directory = save_model(Path("model").absolute(), model.bfloat16(), tokenizer)
    loaded = ModelSource.find(directory, None).for_inference("cpu").load_model()
    mapped_ranges = [
        range(*(int(address, 16) for address in line.split()[0].split("-")))
        for line in Path("/proc/self/maps").read_text().splitlines()
        if line.endswith(str(directory / "model.safetensors"))
    ]
    for weight in loaded.parameters():
        assert weight.ndim == 1 or any(weight.data_ptr() in addresses for addresses in mapped_ranges)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_probe_of_16_bit_checkpoint_matches_its_fp32_copy(family):
    model, tokenizer = build_tiny_model() if family == "bert" else build_tiny_decoder(family)
    directories = [
        save_model(Path("bf16"), model.bfloat16(), tokenizer),
        save_model(Path("fp32"), model.float(), tokenizer),
    ]
    actual, expected = (
        probe_lama(path, data="sample", precision="fp32", progress=False) for path in directories
    )
    assert actual.settings == expected.settings
    assert actual.provenance["fingerprint"] == expected.provenance["fingerprint"]
    assert actual.provenance["path"] == "tuned"
    assert actual.items["rank"].equals(expected.items["rank"])
