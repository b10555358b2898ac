"""`probe lama` as Python functions."""

from dataclasses import dataclass
from typing import Any

from ...core.config import expand_arguments
from ...core.records import Result
from ..base import Probe
from ..config import MultiModelArguments, SingleModelArguments
from ..runner import run_probe, run_single_probe
from .config import LamaConfig
from .probe import LamaProbe
from .variants.probe import VariantProbe


@dataclass(frozen=True)
class LamaArguments(SingleModelArguments, LamaConfig):
    pass


@dataclass(frozen=True)
class MultiModelLamaArguments(MultiModelArguments, LamaConfig):
    pass


def create_lama_probe(config: LamaConfig) -> Probe[LamaConfig, Any]:
    return VariantProbe(config) if config.variant else LamaProbe(config)


@expand_arguments(LamaArguments)
def probe_lama(arguments: LamaArguments) -> Result:
    """Score one model on LAMA.

    The model is a Hub id, a directory, a run's name, or a model in memory with its tokenizer. A model in
    memory is not modified.
    """
    return run_single_probe(create_lama_probe(arguments), arguments)


@expand_arguments(MultiModelLamaArguments)
def probe_lama_together(arguments: MultiModelLamaArguments) -> list[Result]:
    """Score several models; under the `lama` protocol, on the candidates and facts that they all share.

    A model in memory is a `(model, tokenizer)` pair.
    """
    return run_probe(create_lama_probe(arguments), arguments)
