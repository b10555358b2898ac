"""`probe facts`, `probe bear`, `probe pararel` and mLAMA as Python functions."""

from dataclasses import dataclass, replace
from typing import Any

from ...core.config import expand_arguments
from ...core.records import Result
from ..config import SingleModelArguments
from ..runner import run_single_probe
from .bear import BearConfig, BearProbe
from .custom_facts import CustomFactsConfig, CustomFactsProbe
from .mlama import MlamaConfig, MlamaProbe
from .pararel import ParaRelConfig, ParaRelProbe
from .probe import RankingProbe


@dataclass(frozen=True)
class CustomFactsArguments(SingleModelArguments, CustomFactsConfig):
    pass


@dataclass(frozen=True)
class BearArguments(SingleModelArguments, BearConfig):
    pass


@dataclass(frozen=True)
class ParaRelArguments(SingleModelArguments, ParaRelConfig):
    pass


@dataclass(frozen=True)
class MlamaArguments(SingleModelArguments, MlamaConfig):
    pass


def _run_ranking_probe(probe_class: type[RankingProbe[Any]], arguments: Any) -> Result:
    if arguments.endpoint and arguments.tokenizer is not None:
        arguments = replace(arguments, tokenizer=None, endpoint_tokenizer=arguments.tokenizer)
    return run_single_probe(probe_class(arguments), arguments)


@expand_arguments(CustomFactsArguments)
def probe_facts(arguments: CustomFactsArguments) -> Result:
    """Score a model on a table of facts: a file, a DataFrame, a `datasets.Dataset` or a list of dicts.

    The model is a Hub id, a directory, a run's name, or a model in memory with its tokenizer. With
    `endpoint`, it is the server's name for it.
    """
    return _run_ranking_probe(CustomFactsProbe, arguments)


@expand_arguments(BearArguments)
def probe_bear(arguments: BearArguments) -> Result:
    """Score a model on BEAR."""
    return _run_ranking_probe(BearProbe, arguments)


@expand_arguments(ParaRelArguments)
def probe_pararel(arguments: ParaRelArguments) -> Result:
    """Measure a model's accuracy and consistency on ParaRel."""
    return _run_ranking_probe(ParaRelProbe, arguments)


@expand_arguments(MlamaArguments)
def probe_mlama(arguments: MlamaArguments) -> Result:
    """Score a model on mLAMA in one language, such as "de"."""
    return _run_ranking_probe(MlamaProbe, arguments)
