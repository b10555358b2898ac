"""Communication between the processes that torchrun starts for one job, on one or more nodes."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

lazy import numpy as np
lazy import torch
lazy from torch import Tensor, cuda, distributed

from .errors import FactlabError, InputError, truncate_words
from .rank_messages import receive_object, send_object
from .rank_monitor import RankMonitor
from .system import start_daemon

# A node with a warm cache may wait hours for one that is still tokenizing.
_PROCESS_GROUP_TIMEOUT = timedelta(days=1)
# For a node that closes no connection, as after a power failure. A call that holds the GIL delays heartbeats.
_HEARTBEAT_TIMEOUT = timedelta(minutes=5)
_STARTUP_FAILURE_TIMEOUT_SECONDS = 120
_POLL_SECONDS = 0.1
_MAX_SHOWN_DIFFERENCES = 3
_MAX_SHOWN_VALUE_LENGTH = 24
_AGREEMENT_REMEDY = "Pass identical arguments and input files on every node."

_active_context: ContextVar[DistributedContext | None] = ContextVar("active_context", default=None)
_has_joined = threading.Event()


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank in its process group. The default is a single process."""

    rank: int = 0
    world_size: int = 1
    group: Any = None  # None is torch's default group
    monitor: RankMonitor | None = None

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def all_reduce_sum(self, values: np.ndarray | Tensor) -> None:
        """Replace `values` in place with their sum over all ranks."""
        if self.world_size > 1:
            torch.distributed.all_reduce(torch.as_tensor(values), group=self.group)

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite `tensors` in place with those of rank 0."""
        if self.world_size > 1:
            for tensor in tensors:
                distributed.broadcast(tensor.detach(), 0, self.group)

    def raise_if_failed(self) -> None:
        """Raise `RankError` if another rank has failed."""
        if self.monitor:
            self.monitor.raise_if_failed()

    def wait_for[Return](self, futures: Sequence[Future[Return]]) -> list[Return]:
        """Return the results of `futures`. Unlike a call into gloo, a signal or `RankError` ends the wait."""
        while True:
            done, pending = wait(futures, _POLL_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()
            if not pending:
                return [future.result() for future in futures]
            self.raise_if_failed()

    def send(self, value: object, rank: int) -> None:
        """Send any picklable `value` to `rank`, and wait until it is received."""
        self.wait_for([start_daemon(partial(send_object, value, rank, self.group))])

    def receive(self, rank: int) -> Any:
        return self.wait_for([start_daemon(partial(receive_object, rank, self.group))])[0]

    def broadcast_object[Value](self, value: Value) -> Value:
        """Return rank 0's `value` on every rank."""
        if not self.is_rank_zero:
            return self.receive(0)
        for rank in range(1, self.world_size):
            self.send(value, rank)
        return value

    def run_on_rank_zero[Return](self, function: Callable[[], Return]) -> Return:
        """Call `function` on rank 0 only. Every rank waits, and returns its value or raises its error."""
        if self.world_size == 1:
            return function()
        payload: tuple[Any, Exception | None] = None, None
        if self.is_rank_zero:
            try:
                with use_context(DistributedContext()):
                    payload = function(), None
            except (FactlabError, OSError) as error:
                payload = None, error
        value, raised_error = self.broadcast_object(payload)
        if raised_error is not None:
            raise raised_error
        return value

    def check_same_values(self, values: Mapping[str, Any], description: str) -> None:
        """Raise `InputError` on every rank unless all pass equal `values`. It names those that differ."""
        if not self.is_rank_zero:
            self.send((description, dict(values)), 0)
        other_ranks = range(1, self.world_size) if self.is_rank_zero else []
        other_inputs = {rank: self.receive(rank) for rank in other_ranks}

        def compare_values() -> None:
            for rank, (other_description, other_values) in other_inputs.items():
                if other_description != description:
                    raise InputError(
                        f"The ranks run different commands: rank 0 is at the {description}, and rank {rank} "
                        f"at the {other_description}. {_AGREEMENT_REMEDY}"
                    )
                if message := _describe_differences(values, other_values, rank):
                    raise InputError(f"The ranks have different {description}: {message}")

        self.run_on_rank_zero(compare_values)


def _describe_differences(
    values: Mapping[str, Any], other_values: Mapping[str, Any], rank: int
) -> str | None:
    names = [name for name in {**values, **other_values} if values.get(name) != other_values.get(name)]
    if not names:
        return None

    def describe_difference(name: str) -> str:
        texts = [str(source.get(name))[:_MAX_SHOWN_VALUE_LENGTH] for source in (values, other_values)]
        if texts[0] == texts[1] or isinstance(values.get(name), Mapping | list):
            return f"{truncate_words(name)} differs between rank 0 and rank {rank}"
        return f"{truncate_words(name)} is {texts[0]} on rank 0 and {texts[1]} on rank {rank}"

    remedy = _AGREEMENT_REMEDY
    if names == ["precision"]:
        remedy = "Pass a --precision that every node supports, such as fp32."
    return f"{'; '.join(map(describe_difference, names[:_MAX_SHOWN_DIFFERENCES]))}. {remedy}"


def get_distributed_context() -> DistributedContext:
    """Return the context of the enclosing `init_distributed` block.

    It is a single process outside such a block, and in code that one rank runs alone, such as a shard.
    """
    return _active_context.get() or DistributedContext()


@contextmanager
def use_context(context: DistributedContext) -> Iterator[None]:
    """Make `get_distributed_context` and `init_distributed` give `context` inside the block."""
    with _active_context.set(context):
        yield


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1


def is_rank_zero() -> bool:
    return not is_under_torchrun() or os.environ["RANK"] == "0"


@contextmanager
def init_distributed(device: str = "cpu") -> Iterator[DistributedContext]:
    """Join torchrun's process group inside the block. Without torchrun, yield a single-process context.

    A nested block shares the context of the outer one.

    Raises:
        RankError: If another rank dies or raises an exception.
    """
    if _active_context.get() or not is_under_torchrun():
        yield get_distributed_context()
        return
    if device.startswith("cuda:"):
        raise InputError(f"Under torchrun each rank uses its own GPU. Pass --device cuda, not {device}.")
    _has_joined.set()
    uses_gpus = device in ("cuda", "auto") and cuda.is_available()
    # NCCL and Triton use the current device. `resolve_device` reports a rank that has no GPU.
    if uses_gpus and (local_rank := int(os.environ["LOCAL_RANK"])) < cuda.device_count():
        cuda.set_device(local_rank)
    backend = "cpu:gloo,cuda:nccl" if uses_gpus else "gloo"
    group = None
    if distributed.is_initialized():  # the caller's group may be NCCL-only, and have a timeout of minutes
        group = distributed.new_group(backend=backend, timeout=_PROCESS_GROUP_TIMEOUT)
    else:
        distributed.init_process_group(backend, timeout=_PROCESS_GROUP_TIMEOUT)
    rank, world_size = distributed.get_rank(), distributed.get_world_size()
    monitor_group: Any = distributed.new_group(backend="gloo", timeout=_HEARTBEAT_TIMEOUT)
    monitor = RankMonitor(rank, world_size, monitor_group)
    context = DistributedContext(rank, world_size, group, monitor)
    with use_context(context), _raise_on_sigterm(monitor):
        try:
            yield context
            # Also a barrier: gloo's threads free the last tensors late, and abort if Python is shutting down.
            monitor.finish()
        except BaseException as error:
            # No group is destroyed: NCCL would deadlock, and a thread may still be blocked in gloo.
            monitor.report_error(error)
            raise
    distributed.destroy_process_group(monitor_group)
    distributed.destroy_process_group(group)


@contextmanager
def _raise_on_sigterm(monitor: RankMonitor) -> Iterator[None]:
    """Unwind on SIGTERM, which torchrun sends when a rank dies, so that the cause is still reported."""

    def raise_exit(signal_number: int, _frame: object) -> None:
        if not monitor.has_failed:
            raise SystemExit(128 + signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, raise_exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def report_startup_failure() -> Iterator[None]:
    """Around a command: if it fails before `init_distributed`, join anyway to give the other ranks the cause.

    Those on other nodes would otherwise wait for this one until the process group's timeout.
    """

    def report_error(error: BaseException) -> None:
        with init_distributed():
            raise error

    try:
        yield
    except (Exception, SystemExit) as error:
        is_success = isinstance(error, SystemExit) and not error.code
        if is_under_torchrun() and not (is_success or _has_joined.is_set()):
            wait([start_daemon(partial(report_error, error))], _STARTUP_FAILURE_TIMEOUT_SECONDS)
        raise
