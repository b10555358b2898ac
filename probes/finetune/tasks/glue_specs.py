"""GLUE's nine tasks: their files, labels, metrics and official sizes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ....core.io.strings import normalize_name
from ..config import GlueName

MAX_SIMILARITY = 5  # STS-B's labels are from 0 to this


class GlueDevSplit(NamedTuple):
    file_stem: str
    hub_name: str
    size: int


@dataclass(frozen=True, kw_only=True)
class GlueTaskSpec:
    display_name: str  # also the name of its directory in the original release
    text_columns: tuple[str, ...]  # of the original files
    hub_text_columns: tuple[str, ...] = ()  # empty if they are `text_columns`
    label_column: str = "label"
    default_header: tuple[str, ...] = ()  # for original files that have no header
    classes: tuple[str, ...] = ()  # in the Hub's order; empty for a regression
    has_numeric_labels: bool = True  # the original files hold class indices, not class names
    allows_empty_text: bool = False  # for one text of a pair
    synonyms: dict[str, str] = field(default_factory=dict)  # class names that fine-tuned models use
    metrics: tuple[str, ...] = ("accuracy",)
    train_size: int
    dev_splits: dict[str, GlueDevSplit]  # by score key

    @property
    def file_labels(self) -> list[str]:
        """The label of each class in the original files."""
        return list(map(str, range(len(self.classes)) if self.has_numeric_labels else self.classes))

    def match_classes(self, names: Sequence[str]) -> list[int] | None:
        """Return each class's index in `names`, or None unless `names` has every class exactly once."""
        spellings = {name: name for name in self.classes} | self.synonyms
        class_by_spelling = {normalize_name(spelling): name for spelling, name in spellings.items()}
        matches = [class_by_spelling.get(normalize_name(str(name)), "") for name in names]
        if sorted(matches) != sorted(self.classes):
            return None
        return [matches.index(name) for name in self.classes]


def _build_dev_splits(key: str, size: int) -> dict[str, GlueDevSplit]:
    return {key: GlueDevSplit("dev", "validation", size)}


_PAIR_COLUMNS = ("sentence1", "sentence2")
_ENTAILMENT_CLASSES = ("entailment", "not_entailment")
_ENTAILMENT_SYNONYMS = {"non_entailment": "not_entailment", "no_entailment": "not_entailment"}
GLUE: dict[GlueName, GlueTaskSpec] = {
    "cola": GlueTaskSpec(
        display_name="CoLA",
        text_columns=("sentence",),
        default_header=("source", "label", "notation", "sentence"),
        classes=("unacceptable", "acceptable"),
        metrics=("matthews", "accuracy"),
        train_size=8551,
        dev_splits=_build_dev_splits("cola", 1043),
    ),
    "sst2": GlueTaskSpec(
        display_name="SST-2",
        text_columns=("sentence",),
        classes=("negative", "positive"),
        synonyms={"neg": "negative", "pos": "positive"},
        train_size=67_349,
        dev_splits=_build_dev_splits("sst2", 872),
    ),
    "mrpc": GlueTaskSpec(
        display_name="MRPC",
        text_columns=("#1 String", "#2 String"),
        hub_text_columns=_PAIR_COLUMNS,
        label_column="Quality",
        classes=("not_equivalent", "equivalent"),
        synonyms={"not_paraphrase": "not_equivalent", "paraphrase": "equivalent"},
        metrics=("accuracy", "f1"),
        train_size=3668,
        dev_splits=_build_dev_splits("mrpc", 408),
    ),
    "stsb": GlueTaskSpec(
        display_name="STS-B",
        text_columns=_PAIR_COLUMNS,
        label_column="score",
        metrics=("pearson", "spearman"),
        train_size=5749,
        dev_splits=_build_dev_splits("stsb", 1500),
    ),
    "qqp": GlueTaskSpec(
        display_name="QQP",
        text_columns=("question1", "question2"),
        label_column="is_duplicate",
        allows_empty_text=True,
        classes=("not_duplicate", "duplicate"),
        metrics=("accuracy", "f1"),
        train_size=363_846,
        dev_splits=_build_dev_splits("qqp", 40_430),
    ),
    "mnli": GlueTaskSpec(
        display_name="MNLI",
        text_columns=_PAIR_COLUMNS,
        hub_text_columns=("premise", "hypothesis"),
        label_column="gold_label",
        classes=("entailment", "neutral", "contradiction"),
        has_numeric_labels=False,
        train_size=392_702,
        dev_splits={
            "mnli": GlueDevSplit("dev_matched", "validation_matched", 9815),
            "mnli-mm": GlueDevSplit("dev_mismatched", "validation_mismatched", 9832),
        },
    ),
    "qnli": GlueTaskSpec(
        display_name="QNLI",
        text_columns=("question", "sentence"),
        classes=_ENTAILMENT_CLASSES,
        has_numeric_labels=False,
        synonyms=_ENTAILMENT_SYNONYMS,
        train_size=104_743,
        dev_splits=_build_dev_splits("qnli", 5463),
    ),
    "rte": GlueTaskSpec(
        display_name="RTE",
        text_columns=_PAIR_COLUMNS,
        classes=_ENTAILMENT_CLASSES,
        has_numeric_labels=False,
        synonyms=_ENTAILMENT_SYNONYMS,
        train_size=2490,
        dev_splits=_build_dev_splits("rte", 277),
    ),
    "wnli": GlueTaskSpec(
        display_name="WNLI",
        text_columns=_PAIR_COLUMNS,
        classes=_ENTAILMENT_CLASSES[::-1],
        synonyms=_ENTAILMENT_SYNONYMS,
        train_size=635,
        dev_splits=_build_dev_splits("wnli", 71),
    ),
}
