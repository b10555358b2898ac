"""Frozen layers on weights in each stored dtype, on both sides of the copy budget."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from factlab.core.nn import linear, weight_chunks
from factlab.core.nn import weights as weights_module
from factlab.core.nn.specs import LinearView
from factlab.core.nn.weights import FrozenWeights
from support.builders import INT16, needs_avx2

CPU = torch.device("cpu")
STORED_DTYPES = [torch.float32, torch.bfloat16, torch.float16]
TOLERANCES = {"fp32": 1e-5, "int16": 1e-3, "bf16": 0.05}


@pytest.fixture(autouse=True)
def _use_small_chunks(monkeypatch):
    monkeypatch.setattr(weight_chunks, "CPU_CHUNK_ELEMENTS", 10_000)
    torch.manual_seed(0)


def create_weights(monkeypatch, precision, max_bytes, device=CPU):
    monkeypatch.setattr(weights_module, "MAX_COPY_BYTES", max_bytes)
    monkeypatch.setattr(weights_module, "MAX_OUTPUT_COPY_BYTES", max_bytes)
    return FrozenWeights(device, precision)


def create_layers(layout, dtype, width=801):
    if layout == "transposed":
        weight = (torch.randn(width, 150) * 0.03).to(dtype)
        return [LinearView(lambda: weight.T, torch.randn(150).to(dtype))]
    dtypes = [dtype, torch.float64, dtype] if layout == "mixed" else [dtype] * 3
    return [nn.Linear(width, size, dtype=dtype) for size, dtype in zip([130, 7, 16], dtypes, strict=True)]


@pytest.mark.parametrize("layout", ["fused", "transposed", "mixed"])
@pytest.mark.parametrize("dtype", STORED_DTYPES)
@pytest.mark.parametrize("precision", ["fp32", INT16, "bf16", "onednn"])
def test_frozen_linear_is_identical_on_both_sides_of_budget(monkeypatch, precision, dtype, layout):
    if precision == "onednn":
        if not torch.backends.mkldnn.is_available():
            pytest.skip("needs oneDNN")
        monkeypatch.setattr(linear, "_is_onednn_faster", lambda device, dtype: True)
        precision = "fp32"
    layers = create_layers(layout, dtype)
    kept, streamed = (
        create_weights(monkeypatch, precision, max_bytes).build_linear(layers, precision, torch.tanh)
        for max_bytes in (2**30, 0)
    )
    for row_count in (1, 17, 130):
        x = torch.randn(row_count, 801)
        outputs = [F.linear(x.double(), layer.weight.double(), layer.bias.double()) for layer in layers]
        assert torch.equal(streamed(x), kept(x))
        assert (kept(x) - torch.cat(outputs, 1).tanh()).abs().max() < TOLERANCES[precision]


@needs_avx2
@pytest.mark.parametrize("layout", ["fused", "transposed"])
@pytest.mark.parametrize("dtype", STORED_DTYPES)
def test_int16_linear_is_independent_of_stored_dtype_and_layout(dtype, layout):
    from factlab.core.nn.kernels.int16 import Int16Matmul

    layers, x = create_layers(layout, dtype), torch.randn(9, 801)
    weight = torch.cat([layer.weight for layer in layers]).float().contiguous()
    expected = Int16Matmul(weight, torch.cat([layer.bias for layer in layers]).float())(x)
    assert torch.equal(FrozenWeights(CPU, "int16").build_linear(layers, "int16")(x), expected)


@pytest.mark.parametrize("token_ids", [None, [149, 3, 3, *range(40)]])
@pytest.mark.parametrize("dtype", STORED_DTYPES)
def test_output_layer_computes_fp32_logits(monkeypatch, dtype, token_ids):
    layer, x = nn.Linear(801, 150, dtype=dtype), torch.randn(5, 801)
    columns = token_ids and torch.tensor(token_ids)
    kept, streamed = (
        create_weights(monkeypatch, "bf16", max_bytes).build_output_layer(layer, columns)(x)
        for max_bytes in (2**30, 0)
    )
    assert torch.equal(streamed, kept)
    expected = F.linear(x, layer.weight.float(), layer.bias.float())
    torch.testing.assert_close(kept, expected[:, token_ids or slice(None)])


@pytest.mark.parametrize(
    ("precision", "dtype", "max_bytes", "keeps_copy"),
    [
        ("fp32", torch.bfloat16, 2 * 64 * 4, True),
        ("fp32", torch.bfloat16, 2 * 64 * 4 - 1, False),  # the first layer alone would fit
        ("bf16", torch.float16, 0, False),
        ("fp32", torch.float32, 2**30, False),
        ("bf16", torch.bfloat16, 2**30, False),
        pytest.param("int16", torch.bfloat16, 2 * 64 * 2, True, marks=needs_avx2),
        pytest.param("int16", torch.bfloat16, 2 * 64 * 2 - 1, False, marks=needs_avx2),
    ],
)
def test_frozen_linear_keeps_copy_only_if_needed_and_all_layers_fit(
    monkeypatch, precision, dtype, max_bytes, keeps_copy
):
    monkeypatch.setattr(linear, "_is_onednn_faster", lambda device, dtype: False)
    weights, x = create_weights(monkeypatch, precision, max_bytes), torch.ones(1, 8)
    layers = [nn.Linear(8, 8, bias=False, dtype=dtype) for _ in range(2)]
    first, _ = (weights.build_linear([layer], precision) for layer in layers)
    assert first(x).any()
    layers[0].weight.data.zero_()  # only a copy keeps the old values
    assert first(x).any() == keeps_copy


def test_frozen_linear_does_not_keep_computed_weight(monkeypatch):
    stored, references = torch.randn(6, 8), []

    def compute_weight():
        weight = stored - 1
        references.append(weakref.ref(weight.untyped_storage()))
        return weight

    layer = create_weights(monkeypatch, "fp32", 0).build_linear([LinearView(compute_weight)], "fp32")
    torch.testing.assert_close(layer(torch.eye(8)), stored.T - 1)
    assert all(reference() is None for reference in references)


@pytest.mark.parametrize("max_bytes", [0, 2**30])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("dtype", STORED_DTYPES)
def test_frozen_layers_run_on_their_device(monkeypatch, dtype, precision, max_bytes):
    meta = torch.device("meta")
    weights = create_weights(monkeypatch, precision, max_bytes, meta)
    x = weights.build_embedding(nn.Embedding(5, 801, dtype=dtype))(torch.arange(3, device=meta))
    x = weights.build_layer(nn.RMSNorm(801, dtype=dtype))(x)
    logits = weights.build_output_layer(nn.Linear(801, 9, dtype=dtype), torch.arange(4, device=meta))(x)
    assert (logits.shape, logits.dtype, logits.device) == ((3, 4), torch.float32, meta)
    output = weights.build_linear(create_layers("fused", dtype), precision)(x)
    assert (output.shape, output.dtype, output.device) == ((3, 153), linear.get_matmul_dtype(precision), meta)
