"""Reads and splits the examples of SST-2, SICK and a custom task."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...core.errors import InputError
from ...core.io.downloads import create_sha256_validator, fetch_file, get_cache_directory, load_hub_rows
from ...core.io.hashing import hash_json
from ...core.io.strings import normalize_name
from ...core.io.tables import Column, TableConfig, read_table
from ...core.io.tables.cells import FORMULA_ERRORS
from ...core.system import ceil_div
from .config import AutoPromptConfig
from .labels import normalize_label

MAX_HELD_OUT_ROWS = 400

_MISSING_LABELS = FORMULA_ERRORS | {"N/A", "NA", "NAN", "<NA>", "NULL"}

_SST2_CLASSES = {"0": "negative", "1": "positive"}
_SST2_MIN_SENTENCES = 2000

_SICK_URL = "https://raw.githubusercontent.com/brmson/dataset-sts/e1d3375f5b3b/data/sts/sick2014"
_SICK_CHECKSUMS = {
    "SICK_train.txt": "266cf8047149bd1d68138dd30439f3122bff30069740ac6705bb6197d9f1b48e",
    "SICK_trial.txt": "5a88cfb62f8c6bd2a3cce0f2421ba2cb8c2be5ab4a800f6f01e2c64aafb7db56",
    "SICK_test_annotated.txt": "2b8aa806658d6fc23c6824c83776c2d4fee7556000817b5ec0f982861413b7d0",
}
SICK_COLUMNS = {"premise": "sentence_A", "hypothesis": "sentence_B"}
_SICK_CLASSES = ["contradiction", "entailment", "neutral"]


class ClassificationExample(NamedTuple):
    row_index: int  # in its file
    fields: dict[str, str]
    label: str
    location: str  # for error messages

    @property
    def text_hash(self) -> str:
        """A pseudorandom sort key that depends on neither the label nor the order of the rows."""
        return hash_json({normalize_name(name): text for name, text in self.fields.items()})


type _ExampleList = list[ClassificationExample]
type SplitLists = tuple[_ExampleList, _ExampleList, _ExampleList]  # training, held-out and test


def read_custom(config: AutoPromptConfig, columns: Sequence[str]) -> SplitLists:
    """Read the template's `columns`. A split without a file gets up to a fifth of `config.data`."""
    overrides = {normalize_name(role): name for role, name in config.column_overrides.items()}
    label_column = overrides.get("label") or config.label_column or "label"
    text_columns = [overrides.get(normalize_name(role), role) for role in columns]
    if normalize_name(label_column) in map(normalize_name, text_columns):
        raise InputError(f"The template includes the label column {label_column!r}, which holds the answers.")

    def read_file(path: str | Path | None) -> _ExampleList:
        if not isinstance(path, str | Path | None):
            raise InputError(f"data, dev and test are paths, not a {type(path).__name__}. Save it as a file.")
        if not path:
            return []
        return _read_examples(Path(path).expanduser(), {role: role for role in columns}, label_column, config)

    train, held_out, test = map(read_file, (config.data, config.dev, config.test))
    split_size = ceil_div(len(train), 5)
    if not test:
        train, test = _split_by_hash(train, split_size)
    if not held_out:
        train, held_out = _split_by_hash(train, min(MAX_HELD_OUT_ROWS, split_size))
    return train, held_out, test


def read_sst2(directory: Path | None) -> SplitLists:
    """Read SST-2, or download it if `directory` is None. Its validation set is the test set."""
    if directory is None:
        train, test = _download_sst2("train"), _download_sst2("validation")
    else:
        train = _read_examples(directory / "train.tsv", {"sentence": "sentence"}, "label")
        test = _read_examples(directory / "dev.tsv", {"sentence": "sentence"}, "label")
    train, test = _map_labels(train, _SST2_CLASSES), _map_labels(test, _SST2_CLASSES)
    # Most training rows are phrases, and triggers that suit those can fail after a complete sentence.
    sentences = [example for example in train if example.fields["sentence"].endswith(" .")]
    if len(sentences) >= _SST2_MIN_SENTENCES:
        train = sentences
    train, held_out = _split_by_hash(train, min(MAX_HELD_OUT_ROWS, len(train) // 5))
    return train, held_out, test


def _download_sst2(split: str) -> _ExampleList:
    return [
        ClassificationExample(
            index, {"sentence": row["sentence"].strip()}, str(row["label"]), f"nyu-mll/glue, row {index}"
        )
        for index, row in enumerate(load_hub_rows("nyu-mll/glue", "sst2", split))
    ]


def read_sick(directory: Path | None, class_count: int) -> SplitLists:
    """Read SICK with balanced classes, or download it if `directory` is None."""
    classes = _SICK_CLASSES[:class_count]

    def read_file(file_name: str) -> _ExampleList:
        path = _download_sick(file_name) if directory is None else directory / file_name
        examples = _read_examples(path, SICK_COLUMNS, "entailment_judgment")
        return _balance_classes(_map_labels(examples, {name: name for name in _SICK_CLASSES}), classes, path)

    train, held_out, test = map(read_file, _SICK_CHECKSUMS)
    return train, held_out, test


def _download_sick(file_name: str) -> Path:
    return fetch_file(
        f"{_SICK_URL}/{file_name}",
        get_cache_directory() / "sick" / file_name,
        create_sha256_validator(_SICK_CHECKSUMS[file_name]),
    )


def _read_examples(
    path: Path, columns: dict[str, str], label_column: str, table_config: TableConfig | None = None
) -> _ExampleList:
    """Read a table. `columns` maps the template's column names to the file's."""
    label_role = label_column if "label" in columns else "label"
    column_specs = [Column(role, [name]) for role, name in columns.items()]
    column_specs.append(Column(label_role, [label_column], content="value"))
    table = read_table(path, column_specs, table_config)
    examples = []
    for index, (line, values) in enumerate(table.rows):
        label, location = values.pop(label_role), table.locate(line)
        if label.upper() in _MISSING_LABELS:
            raise InputError(
                f"{location}: the row has no label, but {label!r}, which marks a missing value. Fill it in, "
                "remove the row, or give that class another name."
            )
        if not label or not any(values.values()):
            missing = "text" if label else "label"
            raise InputError(f"{location}: the row has no {missing}. Fill it in or remove it.")
        examples.append(ClassificationExample(index, values, normalize_label(label), location))
    return examples


def _map_labels(examples: _ExampleList, classes_by_label: dict[str, str]) -> _ExampleList:
    for example in examples:
        if example.label not in classes_by_label:
            expected = " or ".join(classes_by_label)
            raise InputError(f"{example.location}: the label {example.label[:40]!r} is not {expected}.")
    return [example._replace(label=classes_by_label[example.label]) for example in examples]


def _split_by_hash(examples: _ExampleList, count: int) -> tuple[_ExampleList, _ExampleList]:
    """Return the remaining examples, and about `count` sampled ones. Duplicates of a text stay together."""
    hashes = [example.text_hash for example in examples]
    sampled_hashes = set(sorted(hashes)[:count])
    remaining, sampled = [], []
    for example, text_hash in zip(examples, hashes, strict=True):
        if text_hash in sampled_hashes:
            sampled.append(example)
        else:
            remaining.append(example)
    return remaining, sampled


def _balance_classes(examples: _ExampleList, classes: list[str], path: Path) -> _ExampleList:
    """Return the examples of `classes`, each downsampled to the smallest, in their original order."""
    groups = {name: [example for example in examples if example.label == name] for name in classes}
    for name, group in groups.items():
        if not group:
            raise InputError(f"{path} has no example of the class {name}.")
    class_size = min(map(len, groups.values()))
    balanced = []
    for group in groups.values():
        balanced += sorted(group, key=lambda example: example.text_hash)[:class_size]
    return sorted(balanced, key=lambda example: example.row_index)
