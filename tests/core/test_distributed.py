"""Process groups in one process. tests/test_multi_node.py runs several."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import distributed

from factlab.core.distributed import get_distributed_context, init_distributed


@pytest.fixture(autouse=True)
def _simulate_torchrun(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")


@pytest.fixture
def _cuda_only_group():
    distributed.init_process_group("cuda:gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.usefixtures("_cuda_only_group")
def test_collectives_work_with_existing_cuda_only_group():
    with init_distributed() as single_rank_context:
        context = replace(single_rank_context, world_size=2)  # a single rank would skip the collectives
        values = np.ones(2)
        context.all_reduce_sum(values)
        context.broadcast([torch.ones(2)])
    assert values.tolist() == [1, 1]
    assert distributed.is_initialized()


@pytest.mark.usefixtures("_cuda_only_group")
def test_init_distributed_shares_context_with_nested_blocks_only():
    with init_distributed() as outer_context, init_distributed() as inner_context:
        assert inner_context is outer_context is get_distributed_context()
    assert get_distributed_context().group is None


def test_failed_gpu_rank_selects_its_device_and_does_not_wait_for_nccl(monkeypatch):
    mocks = {name: Mock() for name in ("init_process_group", "new_group", "destroy_process_group")}
    for name, mock in (mocks | {"get_rank": lambda: 0, "get_world_size": lambda: 1}).items():
        monkeypatch.setattr(distributed, name, mock)
    selected_devices = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", selected_devices.append)
    with pytest.raises(MemoryError), init_distributed("cuda"):
        raise MemoryError
    assert selected_devices == [1]
    assert mocks["init_process_group"].call_args.args == ("cpu:gloo,cuda:nccl",)
    assert mocks["new_group"].call_args.kwargs["backend"] == "gloo"
    mocks["destroy_process_group"].assert_not_called()
