"""Reads a GLUE task's examples from its original files or from the Hub."""

import re
import unicodedata
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ....core.errors import InputError
from ....core.io.downloads import load_hub_rows
from ....core.io.parquet import read_class_names
from ....core.io.strings import normalize_name
from ....core.io.tables import Column, TableConfig, read_table
from ..config import FinetuneConfig, GlueName
from ..splits import TRAIN, TaskSplits, get_single_match, require_directory_for_training, resolve_data_path
from .glue_specs import GLUE, MAX_SIMILARITY, GlueTaskSpec

HUB_DATASET = "nyu-mll/glue"
_SIMILARITY_DIGITS = 5  # the Hub stores a similarity as float32
_SUFFIX_PATTERN = r"(-00000-of-00001)?\.(tsv|csv|txt|jsonl?|parquet)(\.(gz|bz2|xz|zst))?"
_HUB_INDEX_COLUMN = "idx"  # only the Hub's layout has this column
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_HINT_START = re.compile(" Did you mean| Name it with")  # in an error of `read_table`
# These tasks' columns on the Hub are also those of WNLI's or SST-2's original files.
_AMBIGUOUS_TASKS = ("MRPC", "STS-B", "CoLA")


class GlueExample(NamedTuple):
    texts: tuple[str, ...]
    label: float  # a class index, or a similarity


def load_glue(name: GlueName, config: FinetuneConfig) -> TaskSplits[GlueExample]:
    spec = GLUE[name]
    official_sizes = {TRAIN: spec.train_size} | {key: split.size for key, split in spec.dev_splits.items()}
    if config.data is None:
        return TaskSplits.load(config, official_sizes, partial(_load_from_hub, name))
    path = resolve_data_path(config.data, "glue", f"{spec.display_name}/", "dev*", "validation*")
    require_directory_for_training(path, config)

    def read_examples(file_path: Path) -> list[GlueExample]:
        return [example for example, _ in _read_rows(file_path, spec, config)]

    if path.is_file():
        key = "mnli-mm" if name == "mnli" and "mismatched" in path.name.lower() else name
        return TaskSplits.load(config, {key: official_sizes[key]}, lambda _: read_examples(path))
    directory = _find_task_directory(path, spec)
    return TaskSplits.load(
        config, official_sizes, lambda key: read_examples(_find_split_file(directory, spec, key))
    )


def load_by_language(name: GlueName, path: Path, config: TableConfig) -> dict[str, list[GlueExample]]:
    """Return a file's examples by its `language` column, as in XNLI. Without that column, the key is ""."""
    language_column = Column("language", ["language", "lang"], required=False)
    examples: dict[str, list[GlueExample]] = {}
    for example, cells in _read_rows(path, GLUE[name], config, [language_column]):
        language = unicodedata.normalize("NFKC", cells["language"]).lower().rstrip(".")
        examples.setdefault(language, []).append(example)
    if "" in examples and len(examples) > 1:
        raise InputError(
            f"{len(examples['']):,} rows of {path} have no language, but other rows have one. Fill it in."
        )
    return examples


def _is_task_directory(directory: Path, spec: GlueTaskSpec) -> bool:
    return directory.name.lower().replace("-", "") == spec.display_name.lower().replace("-", "")


def _find_task_directory(path: Path, spec: GlueTaskSpec) -> Path:
    """Return the task's subdirectory of `path`, or `path` if it has none."""
    if matches := [directory for directory in sorted(path.glob("*/")) if _is_task_directory(directory, spec)]:
        return get_single_match(path, f"directory of {spec.display_name}", matches)
    for other in GLUE.values():
        if other is not spec and _is_task_directory(path.resolve(), other):
            raise InputError(f"{path} is the directory of {other.display_name}, not of {spec.display_name}.")
    return path


def _find_split_file(directory: Path, spec: GlueTaskSpec, key: str) -> Path:
    """Return the file of a split. The original TSV takes precedence over other formats."""
    stem = TRAIN if key == TRAIN else spec.dev_splits[key].file_stem
    pattern = f"({stem}|{_get_hub_split(spec, key)}){_SUFFIX_PATTERN}"
    matches = [path for path in directory.iterdir() if re.fullmatch(pattern, path.name.lower())]
    tsv_matches = [path for path in matches if path.suffix.lower() == ".tsv"]
    return get_single_match(directory, f"{stem}.tsv of {spec.display_name}", tsv_matches or matches)


def _get_hub_split(spec: GlueTaskSpec, key: str) -> str:
    return TRAIN if key == TRAIN else spec.dev_splits[key].hub_name


def _read_rows(
    path: Path, spec: GlueTaskSpec, config: TableConfig, extra_columns: Sequence[Column] = ()
) -> list[tuple[GlueExample, dict[str, str]]]:
    """Return each example with its cells by role. The file has the original layout, or the Hub's."""
    stored_classes = read_class_names(path).get("label", [])
    is_ambiguous = spec.display_name in _AMBIGUOUS_TASKS and not config.columns
    if is_ambiguous and (diagnosis := _diagnose_file(path, spec)):
        raise InputError(f"{path} does not have the columns of {spec.display_name}. {diagnosis}")
    try:
        return _parse_rows(path, spec, config, extra_columns, stored_classes)
    except InputError as error:
        if diagnosis := _diagnose_file(path, spec):
            raise InputError(f"{_HINT_START.split(str(error))[0]} {diagnosis}") from error
        raise


def _parse_rows(
    path: Path,
    spec: GlueTaskSpec,
    config: TableConfig,
    extra_columns: Sequence[Column],
    stored_classes: Sequence[str],
) -> list[tuple[GlueExample, dict[str, str]]]:
    """Parse a table. `stored_classes` are the class names in a Parquet file's metadata, if any."""
    stored_numbers = spec.match_classes(stored_classes)
    if stored_classes and not stored_numbers:
        raise InputError(
            f"{path} has the classes {', '.join(stored_classes)[:200]}, not {spec.display_name}'s."
        )
    roles = spec.hub_text_columns or spec.text_columns
    columns = [
        *(Column(role, [name, role]) for role, name in zip(roles, spec.text_columns, strict=True)),
        Column("label", [spec.label_column, "label"], content="value"),
        Column(_HUB_INDEX_COLUMN, required=False),
        *extra_columns,
    ]
    table = read_table(path, columns, config, default_header=spec.default_header)
    rows = []
    for line_number, cells in table.rows:
        texts = tuple(cells[role] for role in roles)
        location = table.locate(line_number)
        if not (any(texts) if spec.allows_empty_text else all(texts)):
            column = spec.text_columns[texts.index("")]
            raise InputError(f"{location}: the row has no text in {column!r}. Fill it in or remove it.")
        # WNLI's numbers are the reverse of RTE's, so named labels are numbers in the Hub's layout only.
        has_hub_numbers = spec.has_numeric_labels or bool(cells[_HUB_INDEX_COLUMN])
        class_numbers = stored_numbers or (list(range(len(spec.classes))) if has_hub_numbers else [])
        rows.append((GlueExample(texts, _parse_label(cells["label"], spec, class_numbers, location)), cells))
    return rows


def _parse_label(text: str, spec: GlueTaskSpec, class_numbers: list[int], location: str) -> float:
    """Return a class index or a similarity. `class_numbers` is each class's number in the file, if any."""
    if not text:
        raise InputError(f"{location}: the row has no label. Fill it in or remove it.")
    number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None
    if number == -1:
        raise InputError(
            f"{location}: the label is -1, as in GLUE's test files, which cannot be scored here."
        )
    if not spec.classes:
        if number is None or not 0 <= number <= MAX_SIMILARITY:
            raise InputError(
                f"{location}: the score {text[:40]!r} is not a number from 0 to {MAX_SIMILARITY}."
            )
        return round(number, _SIMILARITY_DIGITS)
    if number in class_numbers:
        return class_numbers.index(int(number))
    # WNLI's files differ from RTE's only in having numeric labels, so neither accepts the other's labels.
    names = [] if spec.has_numeric_labels else list(map(normalize_name, spec.classes))
    if normalize_name(text) not in names:
        message = f"{spec.display_name}'s labels are {' or '.join(spec.file_labels)}, not {text[:40]!r}."
        if number is not None and not class_numbers:
            message += " Write class names instead of numbers."
        raise InputError(f"{location}: {message}")
    return names.index(normalize_name(text))


def _diagnose_file(path: Path, spec: GlueTaskSpec) -> str | None:
    """Return a message if the first two lines show that the file is another task's, or a test split."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        lines = file.read(2**14).decode("utf-8-sig", "replace").splitlines()[:2]
    if len(lines) < 2:
        return None
    header, first_row = (list(map(normalize_name, line.split("\t"))) for line in lines)
    if _matches_layout(spec, header, first_row) or _HUB_INDEX_COLUMN in header:
        return None
    for other in GLUE.values():
        if _matches_layout(other, header, first_row):
            return f"It looks like a file of {other.display_name}, not of {spec.display_name}."
    has_texts = all(normalize_name(column) in header for column in spec.text_columns)
    has_labels = normalize_name(spec.label_column) in header or "label" in header
    if has_texts and not has_labels:
        return "GLUE's test files have no labels, so they cannot be scored here."
    return None


def _matches_layout(spec: GlueTaskSpec, first_line: list[str], second_line: list[str]) -> bool:
    """Return whether two lines of normalized cells could start one of the task's original files."""
    header, cells = (spec.default_header, first_line) if spec.default_header else (first_line, second_line)
    row = dict(zip(map(normalize_name, header), cells, strict=False))
    label = row.get(normalize_name(spec.label_column))
    if label is None or (spec.classes and label not in map(normalize_name, spec.file_labels)):
        return False
    return all(normalize_name(column) in row for column in spec.text_columns)


def _load_from_hub(name: GlueName, key: str) -> list[GlueExample]:
    spec = GLUE[name]
    columns = spec.hub_text_columns or spec.text_columns
    return [
        GlueExample(tuple(row[column].strip() for column in columns), round(row["label"], _SIMILARITY_DIGITS))
        for row in load_hub_rows(HUB_DATASET, name, _get_hub_split(spec, key))
    ]
