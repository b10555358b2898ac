import pytest
import torch

from factlab.core.errors import InputError
from factlab.core.models.precision import disable_mixed_precision, resolve_precision

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ("avx2 avx512_f amx_bf16", "bf16"),
        ("avx2 avx512_f avx512_bf16", "bf16"),
        ("avx2 avx512_f", "fp32"),
        ("avx2", "int16"),
        ("neon", "fp32"),
    ],
)
def test_auto_precision_follows_cpu_features(monkeypatch, features, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features.split(), True))
    assert resolve_precision("auto", CPU) == expected
    assert resolve_precision("fp32", CPU) == "fp32"


def test_int16_is_rejected_without_avx2(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    with pytest.raises(InputError, match="AVX2"):
        resolve_precision("int16", CPU)


@pytest.mark.parametrize(("device", "backend"), [("cpu", "mkldnn"), ("cuda", "cuda")])
def test_tf32_is_disabled_and_restored(device, backend):
    matmul = getattr(torch.backends, backend).matmul
    torch.set_float32_matmul_precision("high")
    try:
        with disable_mixed_precision(torch.device(device)):
            assert matmul.fp32_precision == "ieee"
        assert (matmul.fp32_precision, torch.get_float32_matmul_precision()) == ("tf32", "high")
    finally:
        torch.set_float32_matmul_precision("highest")
