"""The command `probe exposure`."""

from dataclasses import replace

from ...core.options import CorpusConfig, JsonOption
from ..config import MultiModelArguments
from ..runner import run_and_print
from .config import ExposureConfig
from .probe import ExposureProbe


def run_exposure(
    models: MultiModelArguments,
    config: ExposureConfig,
    corpus_config: CorpusConfig,
    as_json: JsonOption = False,
) -> None:
    """Count how often LAMA's facts occur in the text that a run was trained on.

    Example: probe exposure --model vw
    """
    if isinstance(config.corpus, list):
        config = replace(config, corpus=corpus_config.open_corpus(config.corpus))
    run_and_print(ExposureProbe(config), models, as_json=as_json)
