"""`pretrain tokenizer`: trains and saves a tokenizer, and counts LAMA's answers that are single tokens."""

from pathlib import Path
from typing import Annotated, Any, TypedDict

from ...core.cli import print_json
from ...core.config import OUTPUT_GROUP, Flag
from ...core.errors import InputError
from ...core.io.atomic import atomic_directory, check_writable
from ...core.options import CORPUS_HELP, CorpusConfig, JsonOption
from ...core.terminal import print_wrapped
from ...core.tokenization.words import find_single_tokens
from ...probes.lama.config import FULL_VOCABULARY, LamaConfig
from ...probes.lama.data import load_benchmark, locate_data
from ...probes.lama.official import get_dataset_name
from ..tokenizer import TokenizerTrainingConfig, train_wordpiece


class AnswerCoverage(TypedDict):
    """One dataset's facts and distinct answers. The `whole_` counts are of answers that are one token."""

    facts: int
    whole_facts: int
    answers: int
    whole_answers: int


def run_tokenizer(
    *,
    corpus: Annotated[list[str], Flag(CORPUS_HELP, "CORPUS...", positional=True)],
    config: TokenizerTrainingConfig,
    corpus_config: CorpusConfig,
    output_directory: Annotated[
        Path, Flag("A new or empty directory for the tokenizer.", "DIR", name="--out", group=OUTPUT_GROUP)
    ],
    data: Annotated[
        str | None,
        Flag("LAMA's data, to count its answers that are single tokens.", "PATH|sample", group=OUTPUT_GROUP),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Train a WordPiece tokenizer that loads with AutoTokenizer.

    Example: pretrain tokenizer wiki/ --vocab-size 30000 --out tokenizer
    """
    if output_directory.exists() and (output_directory.is_file() or any(output_directory.iterdir())):
        raise InputError(
            f"{output_directory} is not empty, and a model may depend on its content. Choose another --out."
        )
    text = corpus_config.open_corpus(corpus)
    answers = {} if data is None else _load_lama_answers(data)
    check_writable(output_directory)

    tokenizer, language_fractions = train_wordpiece(text, config)
    with atomic_directory(output_directory) as temporary_directory:
        tokenizer.save_pretrained(temporary_directory)

    summary = {
        "out": str(output_directory),
        "vocab_size": len(tokenizer),
        "cased": config.cased,
        "lama": _compute_answer_coverage(tokenizer, answers),
        "language_shares": language_fractions,
    }
    if as_json:
        print_json(summary)
    else:
        _print_summary(summary)


def _load_lama_answers(data: str) -> dict[str, list[str]]:
    """Return the answer of each fact, by dataset."""
    # These settings need neither templates nor a vocabulary file.
    config = LamaConfig(data=data, protocol="paper", vocab=FULL_VOCABULARY)
    answers: dict[str, list[str]] = {}
    for relation in load_benchmark(*locate_data(config), config).relations:
        answers.setdefault(get_dataset_name(relation.key), []).extend(fact.object for fact in relation.facts)
    return answers


def _compute_answer_coverage(
    tokenizer: Any, answers_by_dataset: dict[str, list[str]]
) -> dict[str, AnswerCoverage]:
    single_tokens = find_single_tokens(tokenizer, set[str]().union(*answers_by_dataset.values()))
    return {
        dataset: AnswerCoverage(
            facts=len(answers),
            whole_facts=sum(answer in single_tokens for answer in answers),
            answers=len(set(answers)),
            whole_answers=len(single_tokens.keys() & answers),
        )
        for dataset, answers in answers_by_dataset.items()
    }


def _print_summary(summary: dict[str, Any]) -> None:
    casing = "cased" if summary["cased"] else "uncased"
    print_wrapped(f"Saved {summary['vocab_size']:,} {casing} tokens in {summary['out']}")
    for language, fraction in summary["language_shares"].items():
        print_wrapped(f"{language}: {fraction:.1%} of the training text.")
    for dataset, coverage in summary["lama"].items():
        fact_fraction = coverage["whole_facts"] / coverage["facts"]
        print_wrapped(
            f"{dataset}: {coverage['whole_answers']:,} of {coverage['answers']:,} answers are single tokens, "
            f"in {coverage['whole_facts']:,} of {coverage['facts']:,} facts ({fact_fraction:.1%})."
        )
