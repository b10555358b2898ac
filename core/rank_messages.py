"""Python objects sent between two ranks. They travel as CPU tensors, so over gloo and never over NCCL."""

from typing import Any

lazy import torch
lazy from torch import distributed


def send_object(value: object, rank: int, group: Any) -> None:
    """Block until `rank` has received `value`. Raise `RuntimeError` if the connection is lost."""
    distributed.send_object_list([value], rank, group, torch.device("cpu"))


def receive_object(rank: int, group: Any) -> Any:
    """Return the next object from `rank`. Raise `RuntimeError` if the connection is lost."""
    values = [None]
    distributed.recv_object_list(values, rank, group, torch.device("cpu"))
    return values[0]
