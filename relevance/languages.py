"""Merges the tables of several languages.

In a joint count, all words of a rare language would get a high PMI, since they co-occur only with each other.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..core.relevance.table import CorpusMetadata, LanguageMetadata, RelevanceTable


def merge_language_tables(tables: Mapping[str, RelevanceTable], corpus: CorpusMetadata) -> RelevanceTable:
    """Return one table, in which a token's values are the mean of its languages', weighted by its counts."""
    counts = np.array([table.tokens["count"] for table in tables.values()])  # [languages, tokens]
    language_weights = np.where(counts.any(0), counts / counts.sum(0).clip(min=1), 1 / len(tables))
    columns = {}
    for column in ("relevance", "rate", "weight"):
        values = np.array([table.tokens[column] for table in tables.values()])
        # Rounding could put the mean outside of the values' range.
        columns[column] = (language_weights * values).sum(0).clip(values.min(0), values.max(0))
    languages: dict[str, LanguageMetadata] = {
        name: {"tokens": table.corpus["tokens"], "mean_rate": table.mean_rate, "ceiling": table.ceiling}
        for name, table in tables.items()
    }
    first_table = next(iter(tables.values()))
    tokens = first_table.tokens.assign(count=counts.sum(0), **columns)
    return replace(first_table, tokens=tokens, ceiling=None, corpus={**corpus, "languages": languages})
