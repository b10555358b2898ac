"""The choice of GPUs, with their count and free memory simulated."""

import weakref

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

from factlab.core.errors import ModelError
from factlab.core.models import devices
from factlab.core.system import pause_garbage_collection
from support.builders import build_tiny_decoder, needs_gpu


@pytest.fixture
def set_free_bytes(monkeypatch):
    def set_free_bytes(*free_bytes):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free_bytes))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (free_bytes[index], 0))

    return set_free_bytes


def test_only_a_model_that_exceeds_one_gpu_is_spread(set_free_bytes, monkeypatch):
    set_free_bytes(1000, 2000)
    assert devices.get_gpu_budgets("auto", 800) is None
    assert devices.get_gpu_budgets("auto", 900) == {0: 850, 1: 1700}
    assert devices.get_gpu_budgets("cuda:0", 900) is None
    monkeypatch.setattr(devices, "is_under_torchrun", lambda: True)
    assert devices.get_gpu_budgets("auto", 900) is None


def test_gpu_budgets_free_previous_model_with_hooks(set_free_bytes):
    set_free_bytes(1000, 1000)
    with pause_garbage_collection():
        previous_model = weakref.ref(add_hook_to_module(torch.nn.Linear(2, 2), AlignDevicesHook()))
        assert previous_model() is not None
        devices.get_gpu_budgets("auto", 900)
        assert previous_model() is None


@pytest.mark.parametrize(
    ("has_fp32_matrix", "free_bytes", "is_moved"), [(True, 10**9, True), (True, 1, False), (False, 1, True)]
)
def test_move_model_keeps_oversized_fp32_matrices_on_host(
    set_free_bytes, monkeypatch, has_fp32_matrix, free_bytes, is_moved
):
    set_free_bytes(free_bytes)
    model, device, destinations = build_tiny_decoder("llama")[0].bfloat16(), torch.device("cuda", 0), []
    model.model.layers[0].mlp.to(torch.float32 if has_fp32_matrix else torch.bfloat16)
    monkeypatch.setattr(devices, "resolve_device", lambda name: device)
    monkeypatch.setattr(model, "to", destinations.append)
    devices.move_model(model, "auto")
    assert destinations == ([device] if is_moved else [])


def test_device_map_keeps_blocks_whole():
    model = build_tiny_decoder("llama", num_hidden_layers=16)[0].bfloat16()
    budget = int(model.get_memory_footprint() * 0.8)
    device_map = devices.plan_device_map(model, {0: budget, 1: budget})
    assert set(device_map.values()) == {0, 1}
    assert all(name.count(".") <= 2 for name in device_map)
    with pytest.raises(ModelError, match="do not fit on 2 GPUs"):
        devices.plan_device_map(model, {0: budget // 2, 1: budget // 2})


@needs_gpu
def test_16_bit_model_moves_to_gpu_in_its_dtype():
    model = build_tiny_decoder("llama")[0].bfloat16()
    devices.move_model(model, "cuda")
    assert {(weight.device.type, weight.dtype) for weight in model.parameters()} == {("cuda", torch.bfloat16)}
