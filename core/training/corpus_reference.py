"""Records where a run's corpus is, and reconstructs the text that the run was trained on."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import orjson

from ..corpus import Corpus, DocumentUnit
from ..corpus.cache import tokenize_corpus
from ..corpus.hub_dataset import HUB_PREFIX
from ..corpus.sources import split_language, with_text_version
from ..corpus.versions import LEGACY_TEXT_VERSION, read_text_version
from ..data.mixing import create_sampler
from ..data.sequences import Sequences
from ..errors import InputError, summarize_error
from ..io.atomic import atomic_write
from ..io.hashing import hash_arrays
from ..logs import get_logger
from ..schema import validate_schema
from ..tokenization.encoding import get_special_token_ids
from ..tokenization.text_tokenizer import TextTokenizer
from .state import CORPUS_SOURCE, STEP_COUNT_PREFIX, TrainingState

logger = get_logger(__name__)

# Stored beside the model's directory: a model may be published, and this file holds local paths.
CORPUS_FILE = "corpus.json"


class CorpusReference(TypedDict):
    """The content of `CORPUS_FILE`."""

    sources: list[str]
    text_column: NotRequired[str]
    document: NotRequired[DocumentUnit]
    commits: NotRequired[dict[str, str]]  # by Hub dataset
    text_version: NotRequired[int]  # absent for `LEGACY_TEXT_VERSION`


def save_corpus_reference(run_directory: Path, corpus: Corpus | Iterable[str]) -> None:
    """Write `CORPUS_FILE`. Documents in memory have no location, so nothing is written for them."""
    if not isinstance(corpus, Corpus):
        return
    reference = CorpusReference(
        sources=[_make_source_absolute(source) for source in corpus.sources],
        text_column=corpus.text_column,
        document=corpus.document,
        commits=corpus.commits,
    )
    if corpus.text_version != LEGACY_TEXT_VERSION:
        reference["text_version"] = corpus.text_version
    with atomic_write(run_directory / CORPUS_FILE) as temporary_path:
        temporary_path.write_bytes(orjson.dumps(reference, option=orjson.OPT_INDENT_2) + b"\n")


def load_corpus_reference(run_directory: Path) -> Corpus:
    """Return the corpus of the run in `run_directory`, with the options with which the run read it."""
    path = run_directory / CORPUS_FILE
    remedy = "Pass the text that it was trained on to --corpus."
    if not path.is_file():
        raise InputError(f"{run_directory} has no {CORPUS_FILE} that locates its corpus. {remedy}")
    try:
        reference = _read_reference(run_directory)
        corpus = Corpus(
            *reference["sources"],
            text_column=reference.get("text_column", "text"),
            document=reference.get("document", "auto"),
        )
    except (InputError, ValueError) as error:
        raise InputError(
            f"Cannot find the corpus that {path} names ({summarize_error(error)}). {remedy}"
        ) from error
    return corpus.with_read_options(read_text_version(reference), reference.get("commits", {}))


def read_recorded_commits(directory: Path) -> dict[str, str]:
    """Return the commits of the Hub datasets with which the run or study in `directory` started."""
    try:
        return _read_reference(directory).get("commits", {})
    except (FileNotFoundError, ValueError) as error:  # the hash in its settings still guards the text
        logger.debug(f"{directory} has no recorded dataset commits: {error!r}")
        return {}


@contextmanager
def load_training_text(
    state: TrainingState | None, corpus: Corpus | Iterable[str], tokenizer: Any, *, progress: bool
) -> Iterator[Sequences]:
    """Yield the sequences that the steps of `state` were trained on, each once.

    If `state` is None, every document of `corpus` is one sequence.

    Raises:
        InputError: If `corpus` is not the one that `state` records.
    """
    if state:
        corpus = with_text_version(corpus, read_text_version(state.settings))
    with tokenize_corpus(corpus, TextTokenizer.load(tokenizer), progress=progress) as tokenized:
        ids = np.asarray(tokenized.tokens)
        offsets = np.asarray(tokenized.offsets)
        if state is None:
            yield Sequences.from_documents(ids, offsets, ([], []), len(ids), "first")
            return
        settings = state.settings
        if hash_arrays(ids, offsets) != settings["corpus"]:
            raise InputError(
                f"This is not the corpus that {state.metadata['name']} was trained on. Pass its files to "
                "--corpus, in the same order and with the same options. --whole counts in any corpus."
            )
        sequences = Sequences.from_documents(
            ids, offsets, get_special_token_ids(tokenizer), settings["length"], settings["cut"]
        )
        yield _select_visited_sequences(sequences, state, tokenized.summary.text_version)


def _select_visited_sequences(sequences: Sequences, state: TrainingState, text_version: int) -> Sequences:
    """Replay the run's held-out split and sampler, and return the sequences in any of its batches."""
    settings = state.settings
    training, held_out = sequences.split(state.metadata.get("held_out_asked"), text_version)
    if len(held_out) != settings["held_out"]:
        raise InputError(f"{state.metadata['name']} does not record which sequences it held out.")
    sampler = create_sampler(
        training,
        settings.get("languages"),
        settings.get("smoothing", 1),
        settings["batch_size"],
        settings["seed"],
    )
    if "mix" in settings:
        corpus_steps = state.progress.counts.get(STEP_COUNT_PREFIX + CORPUS_SOURCE, 0)
    else:
        corpus_steps = state.progress.step
    return training.select(sampler.count_visits(corpus_steps) > 0)


def _make_source_absolute(source: str) -> str:
    language, location = split_language(source)
    if not location.startswith(HUB_PREFIX):
        location = str(Path(location).expanduser().absolute())
    return f"{language}={location}" if language else location


def _read_reference(directory: Path) -> CorpusReference:
    reference = orjson.loads((directory / CORPUS_FILE).read_bytes())
    validate_schema(reference, CorpusReference)
    return reference
