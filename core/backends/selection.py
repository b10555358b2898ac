"""Selects an optimized inference backend if it passes its self-check, and the reference otherwise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..models.precision import Precision
from .base import BackendPath, resolve_path_and_precision
from .checks.self_check import InferenceCheck
from .memory import require_weight_memory


@dataclass(frozen=True)
class BackendSelection[Backend]:
    backend: Backend
    path: BackendPath
    precision: Precision
    fallback_reason: str | None  # why the optimized backend failed its self-check, if it did


@torch.no_grad()
def select_backend[Backend](
    *,
    build_optimized: Callable[[], Backend] | None,
    build_check: Callable[[], InferenceCheck[Any, Any]],
    build_reference: Callable[[], Backend],
    device: torch.device,
    precision: Precision,
) -> BackendSelection[Backend]:
    """Build the backend to run. `build_optimized` is None for a model without an optimized path.

    Raises:
        ModelError: If the weights do not fit in the memory of `device`.
    """
    backend, fallback_reason = None, None
    with require_weight_memory(device):
        if build_optimized:
            check = build_check()
            backend = check.build_verified(build_optimized, check.compute_expected, check.compare_outputs)
            fallback_reason = check.fallback_reason
        path, precision = resolve_path_and_precision(precision, is_optimized=backend is not None)
        if backend is None:
            backend = build_reference()
    return BackendSelection(backend, path, precision, fallback_reason)
