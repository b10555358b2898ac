"""Atomic writes and removals, which stay consistent after a kill, a power failure or a full disk.

Output is staged in a scratch directory next to its destination. A lock file shows that the directory's
process is alive, and the next write to the same parent removes the directories of dead processes.
"""

import errno
import os
import re
import shutil
import socket
import tempfile
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ..errors import InputError, summarize_error

_RUST_OS_ERROR = re.compile(r"\(os error (\d+)\)")
_SCRATCH_PREFIX = ".scratch-factlab-"
_LOCK_ERRORS = (OSError, NotImplementedError)  # another process holds it, or the file system has no locks
# Some shared file systems keep locks per host, so another host's directory is removed only at this age.
_STALE_AGE_SECONDS = 7 * 86_400


class WriteError(InputError):
    """The operating system refused a write, for example because the disk is full."""


@contextmanager
def handle_write_errors(path: Path) -> Iterator[None]:
    """Convert OS errors to a `WriteError` for `path`. safetensors and tokenizers report them only as text."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else summarize_error(error)
        raise WriteError(f"Cannot write {path}: {cause}.") from error
    except Exception as error:
        if match := _RUST_OS_ERROR.search(str(error)):
            raise WriteError(f"Cannot write {path}: {os.strerror(int(match[1]))}.") from error
        raise


def check_writable(path: Path) -> None:
    """Raise `WriteError` if `path` cannot be created, so that a command fails before it does its work."""
    existing_ancestor = next(parent for parent in path.absolute().parents if parent.exists())
    with handle_write_errors(path):
        tempfile.TemporaryFile(dir=existing_ancestor).close()


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary file path, which replaces `path` if the block succeeds."""
    if path.is_dir():
        raise InputError(f"{path} is a directory. Pass the path of a file.")
    with _stage_output(path) as temporary_path:
        yield temporary_path


@contextmanager
def atomic_directory(path: Path) -> Iterator[Path]:
    """Yield a temporary directory, which becomes `path` if the block succeeds. `path` is absent or empty."""
    with _stage_output(path.resolve()) as temporary_path:
        temporary_path.mkdir()
        yield temporary_path


def atomic_rmtree(path: Path) -> None:
    """Remove a directory so that a kill leaves it either intact or absent. This needs no free space."""
    _remove_scratch(path.rename(_generate_scratch_path(path.parent)))


@contextmanager
def _stage_output(path: Path) -> Iterator[Path]:
    with handle_write_errors(path), scratch_directory(path.parent) as directory:
        temporary_path = directory / "new"
        yield temporary_path
        for staged_path in directory.rglob("*"):  # otherwise a power failure could leave empty files
            fsync_path(staged_path)
        temporary_path.replace(path)
        fsync_path(path.parent)  # the caller may now remove what this supersedes


def fsync_path(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to disk if the file system supports it."""
    is_directory = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDONLY if is_directory else os.O_WRONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if not is_directory and error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise


@contextmanager
def scratch_directory(parent: Path) -> Iterator[Path]:
    """Yield a new locked directory in `parent`, and remove it when the block exits."""
    parent.mkdir(parents=True, exist_ok=True)
    clear_scratch(parent)
    directory = _generate_scratch_path(parent)
    with ExitStack() as exit_stack:
        exit_stack.callback(_remove_scratch, directory)
        with suppress(*_LOCK_ERRORS):
            exit_stack.enter_context(_create_lock(directory))
        directory.mkdir(mode=0o700)
        yield directory


def clear_scratch(parent: Path) -> None:
    """Remove the scratch directories that dead processes left in `parent`."""
    for directory in {path.with_suffix("") for path in parent.glob(f"{_SCRATCH_PREFIX}*")}:
        with suppress(*_LOCK_ERRORS):
            # A lock file without a directory may belong to a process that is about to acquire it.
            if (directory.name.startswith(_get_host_prefix()) and directory.exists()) or _is_stale(directory):
                with _create_lock(directory):  # raises if its process is alive
                    pass
                _remove_scratch(directory)


def _get_host_prefix() -> str:
    return f"{_SCRATCH_PREFIX}{zlib.crc32(socket.gethostname().encode()):08x}-"


def _generate_scratch_path(parent: Path) -> Path:
    return parent / f"{_get_host_prefix()}{uuid.uuid4().hex[:12]}"


def _create_lock(directory: Path) -> FileLock:
    return FileLock(directory.with_suffix(".lock"), timeout=0)


def _is_stale(directory: Path) -> bool:
    path = directory if directory.exists() else directory.with_suffix(".lock")
    return time.time() - path.stat().st_mtime > _STALE_AGE_SECONDS


def _remove_scratch(directory: Path) -> None:
    # The lock file goes first: after a kill, `clear_scratch` removes a directory without one immediately.
    with suppress(OSError):
        directory.with_suffix(".lock").unlink()
    shutil.rmtree(directory, ignore_errors=True)
