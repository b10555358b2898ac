"""The commands `pretrain run`, `pretrain distil` and `pretrain multitask`."""

from dataclasses import replace
from typing import Any

from ...core.cli import print_json
from ...core.distributed import is_rank_zero
from ...core.logs import get_logger
from ...core.options import CorpusConfig, JsonOption
from ...core.terminal import print_key_values
from ..api import train_model, train_on_tasks, train_student
from ..arguments import DistilArguments, MultitaskArguments, PretrainArguments
from ..trained_run import TrainedRun, format_statistics

logger = get_logger(__name__)


def run_pretrain(
    arguments: PretrainArguments, corpus_config: CorpusConfig, as_json: JsonOption = False
) -> None:
    """Train one arm. Run the same command again to resume after an interruption.

    Example: pretrain run vw --corpus texts/ --from bert-base-cased
    """
    _print_run(train_model(open_corpus(arguments, corpus_config)), as_json)


def run_distil(arguments: DistilArguments, corpus_config: CorpusConfig, as_json: JsonOption = False) -> None:
    """Train a smaller student on a teacher's predictions, with DistilBERT's losses.

    Example: pretrain distil vw --teacher bert-base-cased --corpus texts/
    """
    _print_run(train_student(open_corpus(arguments, corpus_config)), as_json)


def run_multitask(
    arguments: MultitaskArguments, corpus_config: CorpusConfig, as_json: JsonOption = False
) -> None:
    """Train one model on several tasks and optionally a corpus, with a head per task or, for T5, as text.

    Example: pretrain multitask rte mrpc cola --from bert-base-cased --sampling smoothed
    """
    _print_run(train_on_tasks(open_corpus(arguments, corpus_config)), as_json)


def open_corpus[Arguments: PretrainArguments | DistilArguments | MultitaskArguments](
    arguments: Arguments, corpus_config: CorpusConfig
) -> Arguments:
    """Return `arguments` with a `Corpus` for the values of `--corpus`, which Python would read as texts."""
    sources: Any = arguments.corpus
    return arguments if sources is None else replace(arguments, corpus=corpus_config.open_corpus(sources))


def _print_run(run: TrainedRun, as_json: bool) -> None:
    if not is_rank_zero():
        return
    if as_json:
        print_json(run.summary)
    else:
        print_key_values(format_statistics(run.state))
    logger.info(f"The model is in {run.model_folder}")
