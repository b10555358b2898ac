"""Checks that all ranks run the same probe on the same models. Paths may differ between nodes."""

from collections.abc import Sequence
from typing import Any

from ..core.config import get_option_specs
from ..core.distributed import DistributedContext
from ..core.identity import get_library_versions
from .config import ProbeConfig
from .model_handle import ModelHandle


def check_same_options(probe_name: str, config: ProbeConfig, distributed: DistributedContext) -> None:
    """Compare the numeric options and the libraries. Other options are compared through the settings."""
    if distributed.world_size == 1:
        return
    options: dict[str, Any] = {
        spec.label: value
        for spec in get_option_specs(type(config))
        if spec.flag and isinstance(value := getattr(config, spec.name), int | float)
    }
    distributed.check_same_values({"the probe": probe_name} | options, "arguments")
    distributed.check_same_values(get_library_versions(), "library versions")


def check_same_models(handles: Sequence[ModelHandle], distributed: DistributedContext) -> None:
    if distributed.world_size == 1:
        return
    values: dict[str, Any] = {"the number of models": len(handles)}
    for number, handle in enumerate(handles, start=1):
        values |= {
            f"the hash of model {number}'s weights and vocabulary": handle.fingerprint,
            f"the hash of model {number}'s config and tokenizer": handle.model_sha256,
            f"model {number}'s device": handle.device.type,
        }
    distributed.check_same_values(values, "models")
