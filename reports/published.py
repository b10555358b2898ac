"""The scores that Sadeq et al. 2023 print in their Tables 1, 2 and 4, as fractions."""

import csv
from collections.abc import Sequence
from pathlib import Path

from .columns import MetricColumn
from .scores import PUBLISHED_SOURCE, Score


def load_published_scores(table: str, columns: Sequence[MetricColumn]) -> list[Score]:
    """Return the published scores for `columns`. LAMA's apply to the paper protocol only."""
    with Path(__file__).with_name("published.csv").open(encoding="utf-8") as file:
        values_by_key = {row.pop("key"): row for row in csv.DictReader(file)}
    return [
        Score(
            table=table,
            **vars(column.spec),
            run=f"{arm} ({PUBLISHED_SOURCE})",
            source=PUBLISHED_SOURCE,
            value=float(value),
        )
        for column in columns
        if column.spec.protocol != "lama"
        for arm, value in values_by_key.get(f"{column.spec.probe}/{column.spec.key}", {}).items()
    ]


def describe_published_scores(columns: Sequence[MetricColumn]) -> str:
    protocols = {column.spec.protocol for column in columns}
    if protocols == {"lama"}:
        return "The published LAMA scores are shown for the paper protocol only."
    sentences = ["Published: BERT-base as printed by Sadeq et al. 2023, with one seed and no intervals."]
    if "lama" in protocols:
        sentences.append("Their LAMA scores are shown for the paper protocol only.")
    if any(column.spec.probe == "squad" for column in columns):
        sentences.append("Their SQuAD v1 and v2 columns look swapped, and are quoted unchanged.")
    if any(column.partial_groups for column in columns):
        sentences.append("**A partial score cannot be compared with them.**")
    return " ".join(sentences)
