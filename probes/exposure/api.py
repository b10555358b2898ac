"""`probe exposure` as a Python function."""

from dataclasses import dataclass

from ...core.config import expand_arguments
from ...core.records import Result
from ..config import SingleModelArguments
from ..runner import run_single_probe
from .config import ExposureConfig
from .probe import ExposureProbe


@dataclass(frozen=True)
class ExposureArguments(SingleModelArguments, ExposureConfig):
    pass


@expand_arguments(ExposureArguments)
def probe_exposure(arguments: ExposureArguments) -> Result:
    """Count LAMA's facts in the text that a run was trained on or, for any other model, in `corpus`."""
    return run_single_probe(ExposureProbe(arguments), arguments)
