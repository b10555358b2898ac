"""The command `probe lama`, which also runs mLAMA."""

from typing import Annotated, Any

from ...core.config import Flag
from ...core.errors import InputError
from ...core.options import JsonOption
from ..base import Probe
from ..choice.mlama import MlamaConfig, MlamaProbe
from ..config import MultiModelArguments
from ..facts.config import ScoringOption
from ..runner import run_and_print
from .api import create_lama_probe
from .config import LamaConfig


def run_lama(
    models: MultiModelArguments,
    config: LamaConfig,
    language: Annotated[
        str | None, Flag("mLAMA in this language; --data is then its directory.", "CODE", group="Variants")
    ] = None,
    scoring: Annotated[ScoringOption, Flag("With --language. Default: masks.", group="Variants")] = None,
    as_json: JsonOption = False,
) -> None:
    """Score models on LAMA, relation by relation.

    Example: probe lama --model bert-base-cased --data sample
    """
    probe: Probe[Any, Any]
    if language:
        lama_options = config.templates, config.vocab, config.tilt, config.variant
        if config.protocol != "lama" or any(lama_options):
            raise InputError("--language takes no --protocol, --templates, --vocab, --tilt or --variant.")
        probe = MlamaProbe(config.select(MlamaConfig, language=language, scoring=scoring))
    elif scoring:
        raise InputError("--scoring is for --language.")
    else:
        probe = create_lama_probe(config)
    run_and_print(probe, models, as_json=as_json)
