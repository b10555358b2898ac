"""The cores, threads and memory that are available to this process."""

import ctypes
import gc
import os
import platform
import re
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from threading import Thread

lazy import psutil

from .errors import InputError
from .logs import get_logger

logger = get_logger(__name__)

# Parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_SIZE_PATTERN = re.compile(r"(\d+(?:\.\d+)?)\s*([kmgt])(i?)b?", re.IGNORECASE)


def _count_local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def count_usable_cores() -> int:
    """Return the number of cores for this process. torchrun's processes on a machine divide them equally."""
    return max(1, (os.process_cpu_count() or 1) // _count_local_processes())


def parse_size(size: str | int) -> int:
    """Return the number of bytes in `size`, which is an integer or text such as 2GB or 512MiB."""
    match = _SIZE_PATTERN.fullmatch(size.strip()) if isinstance(size, str) else None
    if match:
        number, unit_prefix, binary_infix = match.groups()
        base = 1024 if binary_infix else 1000
        size = int(float(number) * base ** (1 + "kmgt".index(unit_prefix.lower())))
    if isinstance(size, str) or size <= 0:
        raise InputError(f"--memory takes a size with its unit, such as 2GB or 800MB, not {size!r}.")
    return size


def get_memory_budget(limit: int | None) -> int:
    """Return how many more bytes the process may allocate to stay within `limit`.

    Without a limit, the processes on this machine divide half of the available memory.
    """
    if limit is None:
        return int(psutil.virtual_memory().available) // 2 // _count_local_processes()
    used_bytes = int(psutil.Process().memory_info().rss)
    if limit - used_bytes < limit // 8:
        logger.warning(
            f"This process already uses {used_bytes / 1e6:,.0f} MB, so it will exceed --memory. "
            f"Counting will allocate another {limit / 8e6:,.0f} MB."
        )
    return max(limit - used_bytes, limit // 8)


def prefetch[Item](items: Iterator[Item]) -> Generator[Item]:
    """Yield `items`, computing each on a background thread one step ahead. No item may be None."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item


def start_daemon[Return](function: Callable[[], Return]) -> Future[Return]:
    """Call `function` on a daemon thread. An executor would join a blocked thread when Python exits."""
    future: Future[Return] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run_function, daemon=True).start()
    return future


def prefer_huge_pages() -> None:
    """Make torch use transparent huge pages. This has no effect after its first tensor is allocated.

    Page faults on large new tensors otherwise take a sixth of a training step on a CPU.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Prevent glibc from returning freed memory to the operating system inside the block.

    Each step would otherwise fault its tensors in again, which takes a fifth of a short step. On exit the
    memory is released, and the thresholds are set to the maxima of glibc's dynamic adjustment.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)

    def set_thresholds(mmap_bytes: int, trim_bytes: int) -> None:
        libc.mallopt(_M_MMAP_THRESHOLD, mmap_bytes)
        libc.mallopt(_M_TRIM_THRESHOLD, trim_bytes)

    libc.malloc_trim(0)  # memory that other threads freed would never be reused
    set_thresholds(2**28, 2**31 - 1)
    try:
        yield
    finally:
        set_thresholds(2**25, 2**26)
        libc.malloc_trim(0)


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic garbage collector inside the block."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
