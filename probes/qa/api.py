"""`probe qa` as a Python function."""

from dataclasses import dataclass, replace

from ...core.config import expand_arguments
from ...core.records import Result
from ..config import SingleModelArguments
from ..runner import run_single_probe
from .config import QaConfig
from .probe import QaProbe


@dataclass(frozen=True)
class QaArguments(SingleModelArguments, QaConfig):
    pass


@expand_arguments(QaArguments)
def probe_qa(arguments: QaArguments) -> Result:
    """Score a model's answers on "popqa", "nq-open", "triviaqa" or a table of questions.

    A table is a file, a DataFrame, a `datasets.Dataset` or a list of dicts. The model is a Hub id, a
    directory, a run's name, or a model in memory with its tokenizer. With `endpoint`, it is the server's name
    for it.
    """
    if arguments.endpoint and arguments.tokenizer is not None:
        arguments = replace(arguments, tokenizer=None, endpoint_tokenizer=arguments.tokenizer)
    return run_single_probe(QaProbe(arguments), arguments)
