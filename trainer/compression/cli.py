"""The command `pretrain shrink`."""

from dataclasses import replace
from typing import cast

from ...core.cli import print_json
from ...core.logs import get_logger
from ...core.options import CorpusConfig, JsonOption
from ...core.terminal import print_key_values
from .config import ShrinkConfig
from .shrink import create_shrunk_run
from .summary import format_parameter_counts

logger = get_logger(__name__)


def run_shrink(config: ShrinkConfig, corpus_config: CorpusConfig, as_json: JsonOption = False) -> None:
    """Drop layers, prune heads and units, or factorize the embeddings of a masked model, into a new run.

    Example: pretrain shrink --from bert-base-cased --keep-units 0.5 --corpus texts/
    """
    if config.corpus is not None:  # on the command line it lists sources, not documents
        config = replace(config, corpus=corpus_config.open_corpus(cast(list[str], config.corpus)))
    summary = create_shrunk_run(config)
    if as_json:
        print_json(summary)
    else:
        print_key_values(format_parameter_counts(summary))
    logger.info(f"The model is in {summary['model']}")
