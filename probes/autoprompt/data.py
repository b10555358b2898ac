"""The data of a classification task: its training, held-out and test examples, validated."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path

from ...core.data.subsampling import sample_rows
from ...core.errors import InputError, suggest_names
from ...core.io.hashing import hash_json
from ...core.tokenization.trigger_templates import TRIGGER, TriggerTemplate
from ..data_directory import find_benchmark_directory
from .config import AutoPromptConfig
from .labels import normalize_label_words
from .prompts import FoundPrompt, load_prompt
from .readers import SICK_COLUMNS, ClassificationExample, SplitLists, read_custom, read_sick, read_sst2

SAMPLE = "sample"
SAMPLE_DIRECTORY = Path(__file__).with_name(SAMPLE)
MAX_CLASSES = 100

_OFFICIAL_HASH_PREFIXES = {"sst2": "8f1d56cf2891", "nli2": "c5c7ed8eea38", "nli3": "9670a6f74ae5"}


@dataclass(frozen=True, kw_only=True)
class ClassificationSplits:
    train: list[ClassificationExample]
    held_out: list[ClassificationExample]  # the validation set, which selects the best prompt
    test: list[ClassificationExample]
    origin: str  # "official", "sample" or a path
    partial: Sequence[str] = ()  # why a result does not cover the official benchmark
    input_hashes: dict[str, str] = field(default_factory=dict)  # stored as `provenance.inputs`
    dropped_test_count: int = 0  # test rows that were removed because the search sees their texts

    @property
    def classes(self) -> list[str]:
        return sorted({example.label for example in self.train})

    @property
    def majority_class(self) -> str:
        counts = Counter(example.label for example in self.train)
        return max(self.classes, key=counts.__getitem__)

    @property
    def search_sha256(self) -> str:
        """A hash of the examples that the search sees."""
        return hash_json([_list_contents(self.train), _list_contents(self.held_out)])

    @property
    def sha256(self) -> str:
        return hash_json([self.search_sha256, _list_contents(self.test)])

    def find_unseen_test_rows(self) -> list[ClassificationExample]:
        """Return the test rows whose text is in neither `train` nor `held_out`, ignoring case and spacing."""

        def fold_texts(example: ClassificationExample) -> tuple[str, ...]:
            return tuple(" ".join(text.casefold().split()) for text in example.fields.values())

        seen_texts = set(map(fold_texts, [*self.train, *self.held_out]))
        return [example for example in self.test if fold_texts(example) not in seen_texts]

    def count_seen_test_rows(self) -> int:
        return len(self.test) - len(self.find_unseen_test_rows())


@dataclass(frozen=True)
class ClassificationData:
    splits: ClassificationSplits
    saved_prompt: FoundPrompt | None  # from `--prompt`


def load_classification_data(config: AutoPromptConfig) -> ClassificationData:
    """Load the splits and the saved prompt, and run the checks that need no tokenizer."""
    saved_prompt = None if config.prompt is None else load_prompt(config.prompt)
    columns = (saved_prompt.pattern if saved_prompt else config.pattern).columns
    if config.manual_template is not None:
        manual_pattern = TriggerTemplate(config.manual_template)
        if manual_pattern.trigger_count or not set(manual_pattern.columns) <= set(columns):
            raise InputError(
                f"--manual-template takes no {TRIGGER}, and only the columns {', '.join(columns)}."
            )
    splits = load_splits(config, columns)
    for words in (config.label_words, config.manual_words):
        if words:
            normalize_label_words(words, splits.classes)
    if saved_prompt:  # only its classes can be checked yet
        normalize_label_words(dict.fromkeys(saved_prompt.label_words, "word"), splits.classes)
    return ClassificationData(splits, saved_prompt)


def load_splits(config: AutoPromptConfig, columns: Sequence[str]) -> ClassificationSplits:
    """Return the validated splits of `config.task`. `columns` are those that the template names."""
    train, held_out, test = _read_splits(config, columns)
    splits = ClassificationSplits(train=train, held_out=held_out, test=test, origin=_describe_origin(config))
    _validate_splits(splits)

    content_hash = splits.sha256
    partial = []
    if splits.origin == SAMPLE:
        partial.append("the model-written sample")
    elif config.data is not None and not content_hash.startswith(
        _OFFICIAL_HASH_PREFIXES.get(config.task, "")
    ):
        partial.append("examples that differ from the official ones")
    if config.task == "custom":  # the official splits stay as they were published
        splits = _drop_seen_test_rows(splits)
    if config.limit is not None and config.limit < len(splits.test):
        partial.append(f"--limit {config.limit}")
        splits = replace(splits, test=sample_rows(splits.test, config.limit))
    input_name = _build_input_name(config, columns, splits.origin)
    return replace(splits, partial=partial, input_hashes={input_name: content_hash[:16]})


def _read_splits(config: AutoPromptConfig, columns: Sequence[str]) -> SplitLists:
    if config.task == "custom":
        return read_custom(config, columns)
    task_columns = ["sentence"] if config.task == "sst2" else list(SICK_COLUMNS)
    for column in columns:
        if column not in task_columns:
            raise InputError(
                f"{config.task} has no column {column!r}. Its columns: {', '.join(task_columns)}."
            )
    if config.task == "sst2":
        return read_sst2(_find_directory(config.data, "glue", "SST-2"))
    return read_sick(_find_directory(config.data, "sick"), class_count=2 if config.task == "nli2" else 3)


def _find_directory(data: str | Path | None, *subdirectories: str) -> Path | None:
    if data is None:
        return None
    directory = SAMPLE_DIRECTORY if data == SAMPLE else Path(data).expanduser()
    if not directory.is_dir():
        raise InputError(
            f"There is no directory {directory}. --data takes the benchmark's directory, or 'sample'."
        )
    return reduce(find_benchmark_directory, subdirectories, directory)


def _list_contents(examples: list[ClassificationExample]) -> list[tuple[dict[str, str], str]]:
    return [(example.fields, example.label) for example in examples]


def _describe_origin(config: AutoPromptConfig) -> str:
    origin = "official" if config.data is None else str(config.data)
    return origin if origin in ("official", SAMPLE) else str(Path(origin).expanduser().absolute())


def _build_input_name(config: AutoPromptConfig, columns: Sequence[str], origin: str) -> str:
    """Return a name that identifies the files, and the options that select what is read from them."""
    paths = [str(Path(path).expanduser().absolute()) for path in (config.dev, config.test) if path]
    selection = [config.task, *columns, config.label_column, config.table_arguments]
    return " ".join([origin, *paths, hash_json(selection)[:8]])


def _drop_seen_test_rows(splits: ClassificationSplits) -> ClassificationSplits:
    unseen_rows = splits.find_unseen_test_rows()
    if not unseen_rows:
        raise InputError(
            f"All {len(splits.test):,} test rows are also among the training rows of {splits.origin} "
            "or of --dev. Give other rows with --test, or omit it."
        )
    return replace(splits, test=unseen_rows, dropped_test_count=len(splits.test) - len(unseen_rows))


def _validate_splits(splits: ClassificationSplits) -> None:
    classes = splits.classes
    if not (splits.train and splits.held_out and splits.test):
        raise InputError(f"{splits.origin} has too few distinct rows for training, validation and test sets.")
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"The training rows of {splits.origin} have {len(classes):,} different labels, such as "
            f"{classes[0][:40]!r}. A task needs 2 to {MAX_CLASSES}; check --label-column."
        )
    label_counts = Counter(example.label for example in splits.train)
    for example in splits.train:
        if label_counts[example.label] == 1:  # more likely a typo than a class
            raise InputError(
                f"{example.location}: no other training row has the label {example.label[:40]!r}. "
                "Correct it, or add examples."
            )
    for example in [*splits.held_out, *splits.test]:
        if example.label not in classes:
            hint = suggest_names(example.label, classes) or " Add examples of it, or remove this one."
            raise InputError(
                f"{example.location}: no training row has the label {example.label[:40]!r}.{hint}"
            )
