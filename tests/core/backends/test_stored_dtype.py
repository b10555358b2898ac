"""`Predictor` on models that are 16-bit, under a `device_map` or quantized, against their fp32 copies."""

import copy

import pytest
import torch
import transformers
from accelerate import dispatch_model
from torch.utils._python_dispatch import TorchDispatchMode

from factlab.core.backends.base import OPTIMIZED_PATH, REFERENCE_PATH
from factlab.core.backends.checks import cache, self_check
from factlab.core.backends.predictor import Predictor
from factlab.core.nn import linear, weight_chunks, weights
from factlab.core.tokenization.cloze import Prompt
from support.builders import INT16, build_tiny_decoder, build_tiny_model, needs_avx2, needs_gpu

CPU = torch.device("cpu")
TOLERANCES = {"fp32": 2e-4, "int16": 1e-2, "bf16": 0.5}
MASKED_FAMILIES = ("bert", "modernbert", "convbert")


def build_model(family, dtype, **config):
    """Return a model whose parameters have `dtype`, its fp32 copy, and their tokenizer."""
    model, tokenizer = (build_tiny_model if family in MASKED_FAMILIES else build_tiny_decoder)(
        family, **config
    )
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model, copy.deepcopy(model).float(), tokenizer


def build_prompts(family):
    decoder_ids = (0, 30) if family == "t5" else ()
    return [Prompt(tuple(range(20, stop)), stop - 21, decoder_ids) for stop in (24, 29, 44)]


def compute_logits(predictor, prompts):
    indices, chunks = zip(*predictor.compute_logits(prompts), strict=True)
    return torch.cat(chunks).cpu()[torch.cat(list(map(torch.tensor, indices))).argsort()]


def assert_matches_fp32(predictor, fp32_model, tokenizer, family):
    prompts = build_prompts(family)
    expected = compute_logits(Predictor(fp32_model, tokenizer, device=CPU, use_reference=True), prompts)
    actual = compute_logits(predictor, prompts)
    torch.testing.assert_close(actual, expected, atol=TOLERANCES[predictor.precision], rtol=0)


def snapshot_model(model):
    parameters = [(id(weight), weight.dtype, weight.device) for weight in model.parameters()]
    return parameters, [sorted(vars(module)) for module in model.modules()], model.config._attn_implementation


@pytest.mark.parametrize("precision", ["fp32", INT16, "bf16"])
@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("bert", torch.float16),
        ("modernbert", torch.bfloat16),
        ("gpt2", torch.float16),
        ("llama", torch.bfloat16),
        ("gemma2", torch.bfloat16),
    ],
)
def test_optimized_path_on_16_bit_weights_matches_fp32(monkeypatch, family, dtype, precision):
    model, fp32_model, tokenizer = build_model(family, dtype)
    snapshot, prompts = snapshot_model(model), build_prompts(family)
    predictor = Predictor(model, tokenizer, device=CPU, precision=precision)
    assert (predictor.path, predictor.precision) == (OPTIMIZED_PATH, precision)
    assert_matches_fp32(predictor, fp32_model, tokenizer, family)
    monkeypatch.setattr(weights, "MAX_COPY_BYTES", 0)
    monkeypatch.setattr(weights, "MAX_OUTPUT_COPY_BYTES", 0)
    streaming_predictor = Predictor(model, tokenizer, device=CPU, precision=precision)
    assert torch.equal(compute_logits(streaming_predictor, prompts), compute_logits(predictor, prompts))
    assert snapshot_model(model) == snapshot


@pytest.mark.parametrize("family", ["convbert", "gpt2", "gemma2", "mixtral", "t5"])
def test_reference_path_on_bf16_weights_matches_fp32(family):
    config = {"intermediate_size": 48} if family == "mixtral" else {}  # grouped_mm needs aligned rows
    model, fp32_model, tokenizer = build_model(family, torch.bfloat16, **config)
    snapshot = snapshot_model(model)
    predictor = Predictor(model, tokenizer, device=CPU, use_reference=True)
    assert predictor.precision == "fp32"
    assert_matches_fp32(predictor, fp32_model, tokenizer, family)
    assert snapshot_model(model) == snapshot


class AllocationRecorder(TorchDispatchMode):
    """Records the largest tensor that does not share the memory of `model`."""

    def __init__(self, model):
        super().__init__()
        self.max_bytes = 0
        self._addresses = {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        if type(result) is torch.Tensor and not result.is_meta:
            storage = result.untyped_storage()
            if storage.data_ptr() not in self._addresses:
                self.max_bytes = max(self.max_bytes, storage.nbytes())
        return result


@pytest.mark.parametrize("precision", ["fp32", INT16, "bf16", "reference"])
def test_predictor_past_budget_never_copies_entire_matrix(monkeypatch, precision):
    monkeypatch.setattr(linear, "_is_onednn_faster", lambda device, dtype: False)  # it hides its storage
    monkeypatch.setattr(weights, "MAX_COPY_BYTES", 0)
    monkeypatch.setattr(weights, "MAX_OUTPUT_COPY_BYTES", 0)
    monkeypatch.setattr(weight_chunks, "CPU_CHUNK_ELEMENTS", 2**16)
    sizes = {"hidden_size": 768, "intermediate_size": 768, "num_hidden_layers": 1, "vocab_size": 4096}
    model, _, tokenizer = build_model("llama", torch.float16, **sizes)
    options = {"use_reference": True} if precision == "reference" else {"precision": precision}
    monkeypatch.setattr(self_check, "read_result", lambda _: cache.CheckResult(None))
    with AllocationRecorder(model) as recorder:
        compute_logits(Predictor(model, tokenizer, device=CPU, **options), build_prompts("llama")[:1])
    assert 0 < recorder.max_bytes < model.model.layers[0].mlp.up_proj.weight.nbytes


@pytest.mark.parametrize("use_reference", [False, True])
@pytest.mark.parametrize(
    ("family", "device_map"),
    [
        ("llama", {"model.layers.1": "disk", "model.norm": "disk", "lm_head": "disk"}),
        ("gpt2", {"transformer.wte": "disk", "transformer.h.0": "disk", "lm_head": "disk"}),
        ("bert", {"bert.encoder.layer.1": "disk", "bert.embeddings": "disk"}),
    ],
)
def test_predictor_runs_offloaded_model(tmp_path, family, device_map, use_reference):
    model, fp32_model, tokenizer = build_model(family, torch.bfloat16)
    model = dispatch_model(
        model, complete_device_map(model, device_map, "cpu"), offload_dir=tmp_path / "disk"
    )
    snapshot = snapshot_model(model)
    assert any(weight.is_meta for weight in model.parameters())
    predictor = Predictor(model, tokenizer, device=CPU, use_reference=use_reference)
    assert predictor.path == (REFERENCE_PATH if use_reference else OPTIMIZED_PATH)
    assert_matches_fp32(predictor, fp32_model, tokenizer, family)
    assert snapshot_model(model) == snapshot


def complete_device_map(module, device_map, default_device, prefix=""):
    """Add `default_device` for each submodule that `device_map` does not cover."""
    result = dict(device_map)
    for name, child in module.named_children():
        if any(key.startswith(f"{prefix}{name}.") for key in device_map):
            result |= complete_device_map(child, device_map, default_device, f"{prefix}{name}.")
        else:
            result.setdefault(prefix + name, default_device)
    return result


@needs_gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_gpu_predictor_runs_model_on_several_devices(precision):
    model, fp32_model, tokenizer = build_model("llama", torch.bfloat16)
    device_map = {"model.layers.0": torch.cuda.device_count() - 1, "model.layers.1": "cpu"}
    model = dispatch_model(model, complete_device_map(model, device_map, 0))
    predictor = Predictor(model, tokenizer, device=torch.device("cuda", 0), precision=precision)
    assert predictor.path == OPTIMIZED_PATH
    assert_matches_fp32(predictor, fp32_model, tokenizer, "llama")


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_quantized_model_runs_unchanged_and_reports_its_precision(family):
    model, _, tokenizer = build_model(family, torch.bfloat16)
    model.is_quantized = True  # as transformers' quantizers set it
    predictor = Predictor(model, tokenizer, device=CPU, precision="fp32")
    assert (predictor.path, predictor.precision) == (REFERENCE_PATH, "quantized-bf16")
    prompt = build_prompts(family)[0]
    ids = torch.tensor([prompt.ids])
    with torch.no_grad():
        expected = model(ids, attention_mask=torch.ones_like(ids)).logits[:, prompt.position]
    assert torch.equal(compute_logits(predictor, [prompt]), expected.float())


@needs_avx2
@pytest.mark.slow
def test_smollm2_in_stored_dtype_matches_fp32(hub, monkeypatch):
    monkeypatch.setattr(weights, "MAX_COPY_BYTES", 0)
    monkeypatch.setattr(weights, "MAX_OUTPUT_COPY_BYTES", 0)
    monkeypatch.setattr(self_check, "read_result", lambda _: cache.CheckResult(None))
    name = "HuggingFaceTB/SmolLM2-135M"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tuple(tokenizer("Dante was born in Florence. The capital of France is Paris.")["input_ids"])
    load_model = transformers.AutoModelForCausalLM.from_pretrained
    fp32_model, model = (load_model(name, dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    with torch.no_grad():
        expected = fp32_model(torch.tensor([ids])).logits[0]
    prompts = [Prompt(ids[: position + 1], position) for position in range(len(ids))]
    for precision, tolerance in self_check.TOLERANCES["logits"].items():
        actual = compute_logits(Predictor(model, tokenizer, device=CPU, precision=precision), prompts)
        assert (actual - expected).norm(dim=1).max() < tolerance * self_check.compute_mean_norm(expected)
        if precision == "int16":  # its sums are exact, so they do not depend on the shapes of the calls
            fp32_predictor = Predictor(fp32_model, tokenizer, device=CPU, precision=precision)
            torch.testing.assert_close(actual, compute_logits(fp32_predictor, prompts), atol=1e-4, rtol=0)
