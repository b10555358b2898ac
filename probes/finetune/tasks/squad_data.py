"""Reads SQuAD's examples from its original JSON or from the Hub, and files of predictions."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from ....core.errors import InputError
from ....core.io.downloads import load_hub_rows
from ....core.io.text import read_json
from ..config import FinetuneConfig, SquadName
from ..splits import TRAIN, TaskSplits, get_single_match, require_directory_for_training, resolve_data_path

HUB_DATASETS = {"v1": "rajpurkar/squad", "v2": "rajpurkar/squad_v2"}
_OFFICIAL_SIZES = {"v1": {TRAIN: 87_599, "v1": 10_570}, "v2": {TRAIN: 130_319, "v2": 11_873}}


class SquadExample(NamedTuple):
    id: str
    question: str
    context: str
    answers: tuple[str, ...]  # empty if it is unanswerable
    answer_start: int | None  # the character offset of the first answer


def load_squad(version: SquadName, config: FinetuneConfig) -> TaskSplits[SquadExample]:
    def read_split(key: str) -> list[SquadExample]:
        if config.data is None:
            return _load_from_hub(version, TRAIN if key == TRAIN else "validation")
        path = resolve_data_path(config.data, "squad", "dev*.json*")
        require_directory_for_training(path, config)
        if not path.is_file():
            path = _find_split_file(path, TRAIN if key == TRAIN else "dev", version)
        return read_squad_examples(path, version)

    return TaskSplits.load(config, _OFFICIAL_SIZES[version], read_split)


def read_predictions(source: str | Path | Mapping[str, str]) -> Mapping[str, str]:
    """Return the answer texts by question id, from a JSON file or a mapping."""
    is_file = isinstance(source, str | Path)
    content = read_json(Path(str(source)).expanduser()) if is_file else source
    if not isinstance(content, Mapping) or not all(isinstance(text, str) for text in content.values()):
        prefix = f"{source} is not a file of predictions. " if is_file else ""
        raise InputError(prefix + 'Predictions are strings by id, as in {"ID": "answer", "OTHER": ""}.')
    return content


def read_squad_examples(path: Path, version: SquadName) -> list[SquadExample]:
    """Return the validated examples of a file in SQuAD's JSON layout."""
    content = read_json(path)
    try:
        examples = _validate_split(_parse_articles(content["data"], path), version, str(path))
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else "a value has the wrong type"
        raise InputError(
            f"{path} is not in SQuAD's layout ({cause}): data, then paragraphs with a context and qas, "
            "each with an id, a question and answers with a text and an answer_start."
        ) from error
    if version == "v2" and content.get("version") in ("1.1", "v1.1", 1.1):
        raise InputError(f"{path} declares that it is SQuAD 1.1. Use probe squad v1.")
    return examples


def _find_split_file(directory: Path, split: str, version: SquadName) -> Path:
    """Return a file such as dev-v1.1.json or, if no name has this version, dev.json."""
    pattern = rf"{split}.*\.json(\.(gz|bz2|xz|zst))?"
    matches = [path for path in directory.iterdir() if re.fullmatch(pattern, path.name.lower())]
    versioned = [path for path in matches if version in path.name.lower()]
    unversioned = [path for path in matches if not re.search("v[12]", path.name.lower()[len(split) :])]
    description = f"{split} file of SQuAD {version}, such as {split}.json"
    return get_single_match(directory, description, versioned or unversioned)


def _parse_articles(articles: list[Any], path: Path) -> Iterator[SquadExample]:
    for paragraph in chain.from_iterable(article["paragraphs"] for article in articles):
        for entry in paragraph["qas"]:
            if "answers" not in entry and not entry.get("is_impossible"):
                raise InputError(f"{path}: question {entry['id']} has no answers, so it cannot be scored.")
            answers = [(answer["text"], answer["answer_start"]) for answer in entry.get("answers", [])]
            if entry.get("is_impossible", not answers) != (not answers):
                problem = (
                    "has answers, but is marked as impossible"
                    if answers
                    else "has no answer, but is marked as possible"
                )
                raise InputError(f"{path}: question {entry['id']} {problem}.")
            yield _build_example(entry, paragraph["context"], answers, str(path))


def _load_from_hub(version: SquadName, split: str) -> list[SquadExample]:
    dataset_name = HUB_DATASETS[version]
    contexts: dict[str, str] = {}  # so that a paragraph's questions share one string
    examples = []
    for row in load_hub_rows(dataset_name, None, split):
        context = contexts.setdefault(row["context"], row["context"])
        answers = list(zip(row["answers"]["text"], row["answers"]["answer_start"], strict=True))
        examples.append(_build_example(row, context, answers, dataset_name))
    return _validate_split(examples, version, dataset_name)


def _build_example(
    entry: dict[str, Any], context: str, answers: list[tuple[str, int]], location: str
) -> SquadExample:
    question = entry["question"].strip()
    example_id = entry["id"]
    if type(example_id) not in (str, int):
        raise InputError(f"{location}: the question {question[:60]!r} needs a string as its id.")
    if not question or not context.strip():
        raise InputError(
            f"{location}: question {example_id} has an empty {'context' if question else 'text'}."
        )
    for text, start in answers:
        if not isinstance(text, str) or type(start) is not int:
            raise InputError(
                f"{location}: an answer to question {example_id} needs a string as its text and an integer "
                f"as its answer_start, not {text!r:.60} and {start!r:.20}."
            )
        if start < 0 or not text.strip() or not context.startswith(text, start):
            raise InputError(
                f"{location}: the answer {text[:60]!r} to question {example_id} is not at its answer_start "
                f"{start}, where the context has {context[start:][: len(text)][:60]!r}."
            )
    texts = tuple(text for text, _ in answers)
    return SquadExample(str(example_id), question, context, texts, answers[0][1] if answers else None)


def _validate_split(
    examples: Iterable[SquadExample], version: SquadName, location: str
) -> list[SquadExample]:
    """Return `examples` as a list, if their ids are unique and their answers suit `version`."""
    examples_by_id: dict[str, SquadExample] = {}
    for example in examples:
        if example.id in examples_by_id:
            raise InputError(f"{location}: two questions have the id {example.id}. Ids must be unique.")
        examples_by_id[example.id] = example
    if not examples_by_id:
        raise InputError(f"{location} has no questions.")
    unanswerable_ids = [example.id for example in examples_by_id.values() if not example.answers]
    if len(unanswerable_ids) == len(examples_by_id):
        raise InputError(f"{location} has no answers, so it cannot be scored. Is it a test split?")
    if version == "v1" and unanswerable_ids:
        raise InputError(
            f"{location}: question {unanswerable_ids[0]} has no answer. Use probe squad v2 for such data."
        )
    return list(examples_by_id.values())
