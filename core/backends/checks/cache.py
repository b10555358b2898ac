"""The on-disk cache of self-check results, keyed by everything that can change them."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

import orjson
import torch
from torch import Tensor

from ...errors import InputError
from ...io.atomic import atomic_write
from ...io.downloads import get_cache_directory
from ...io.hashing import hash_arrays, hash_file, hash_json
from ...logs import get_logger
from ...system import ceil_div

logger = get_logger(__name__)

_LIBRARIES = ("factlab", "torch", "transformers", "numpy", "numba", "llvmlite", "triton")
_HASHED_VALUES_PER_TENSOR = 256
_CORE_DIRECTORY = Path(__file__).parents[2]
_HASHED_PACKAGES = ("backends", "generation", "nn")


class CheckResult(NamedTuple):
    fallback_reason: str | None  # None if the backend passed


def get_result_path(description: Any, models: Iterable[Any], device: torch.device) -> Path:
    """Return a check's cache file. `description` is the rest of its key, and must be JSON-serializable."""
    key = [description, list(map(_describe_model, models)), _describe_device(device), _describe_software()]
    return get_cache_directory() / "self-checks" / f"{hash_json(key)[:32]}.json"


def get_architecture_path(description: Any, model: Any, device: torch.device) -> Path:
    """Return the file that names the result of a full check on any weights of the model's architecture."""
    key = [description, _describe_architecture(model), _describe_device(device), _describe_software()]
    return get_cache_directory() / "self-checks" / f"{hash_json(key)[:32]}.architecture"


def has_architecture_passed(architecture_path: Path) -> bool:
    try:
        return read_result(architecture_path.with_name(architecture_path.read_text())) == CheckResult(None)
    except OSError, ValueError:
        return False


def write_architecture_result(architecture_path: Path, result_path: Path) -> None:
    _write_file(architecture_path, result_path.name.encode())


def read_result(path: Path) -> CheckResult | None:
    """Return the cached result, or None if the file is missing, unreadable or corrupt."""
    with suppress(OSError, orjson.JSONDecodeError):
        match orjson.loads(path.read_bytes()):
            case {"fallback_reason": None | str() as reason} if reason != "":
                return CheckResult(reason)
    return None


def write_result(path: Path, result: CheckResult) -> None:
    _write_file(path, orjson.dumps(result._asdict()))


def _write_file(path: Path, content: bytes) -> None:
    try:
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(content)
    except (InputError, OSError) as error:
        logger.debug(f"The self-check's result was not cached: {error}")


def sample_values(tensor: Tensor, max_count: int) -> Tensor:
    """Return at most `max_count` evenly spaced values of `tensor`, as a new fp32 tensor on its device."""
    stride = ceil_div(tensor.numel(), max_count) | 1  # an even stride would skip most columns of a matrix
    return tensor.detach().flatten()[::stride].to(torch.float32, copy=True)


def _describe_architecture(model: Any) -> list[str]:
    config = model.config.to_dict() | {"_name_or_path": None}
    return [repr(model), repr(sorted(config.items())), str(model.dtype)]


def _describe_model(model: Any) -> list[str]:
    samples = [
        sample_values(tensor, _HASHED_VALUES_PER_TENSOR).cpu().numpy()
        for tensor in [*model.parameters(), *model.buffers()]
    ]
    return [*_describe_architecture(model), hash_arrays(*samples)]


def _describe_device(device: torch.device) -> list[Any]:
    if device.type == "cuda":
        return [str(device), torch.cuda.get_device_name(device), torch.version.cuda]
    return [str(device), dict(torch.cpu.get_capabilities())]


@cache
def _describe_software() -> dict[str, str]:
    """Return the hashes of the checked source files, and the versions of the libraries."""
    software = {
        path.relative_to(_CORE_DIRECTORY).as_posix(): hash_file(path)
        for package in _HASHED_PACKAGES
        for path in sorted((_CORE_DIRECTORY / package).rglob("*.py"))
    }
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            software[library] = version(library)
    return software
