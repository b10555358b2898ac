"""Buckets of facts by the loss weight of their answer."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ....core.markdown import escape_markdown
from ....core.relevance.matching import to_relevance_table
from ....core.relevance.table import RELEVANCE_FILE, RelevanceTable
from ...results import StoredLamaResult, StoredRun
from .columns import FactBucket
from .facts import SharedFacts

_TERCILE_NAMES = ("low", "middle", "high")


class RelevanceSource(NamedTuple):
    table: RelevanceTable
    description: str


def find_relevance_table(path: str | Path | None, runs: Sequence[StoredRun]) -> RelevanceSource | None:
    """Return the table at `path`, or else the first that a run was trained or tilted with."""
    if path is not None:
        return RelevanceSource(to_relevance_table(path), str(path))
    for run in runs:
        if (run.directory / RELEVANCE_FILE).is_file():
            table = to_relevance_table(run.directory / RELEVANCE_FILE)
            return RelevanceSource(table, f"the table that {run.name} was trained with")
    for run in runs:
        for result in run.get_results(StoredLamaResult):
            tilt_path = Path(result.provenance["tilt"] or "")
            if result.is_tilted and tilt_path.is_file():
                table = to_relevance_table(tilt_path)
                if table.content_hash == result.settings["tilt"]:
                    return RelevanceSource(table, f"the table that {run.name} was tilted with")
    return None


def build_weight_buckets(
    facts: SharedFacts, relevance: RelevanceSource
) -> tuple[list[FactBucket], list[str]]:
    """Return the terciles of the facts, as nearly as tied weights allow, and their notes."""
    answer_indices, answers = facts.metadata["answers"].factorize()
    answer_weights = _look_up_weights(
        answers.tolist(), relevance.table, ignore_case=facts.protocol == "paper"
    )
    weights = answer_weights[answer_indices]
    is_included = np.isfinite(weights) & (facts.item_indices[:, facts.constraining_indices] >= 0).all(1)
    if not is_included.any():
        return [], []
    boundaries = np.quantile(weights[is_included], [1 / 3, 2 / 3], method="lower")
    terciles = np.digitize(weights, boundaries, right=True)
    buckets = []
    for tercile, name in enumerate(_TERCILE_NAMES):
        mask = is_included & (terciles == tercile)
        if mask.any():
            label = f"{name} ({weights[mask].min():.2f} to {weights[mask].max():.2f})"
            buckets.append(FactBucket(label, mask[:, None]))
    note = (
        "Means over facts, in terciles by the loss weight of the answer in "
        f"{escape_markdown(relevance.description)}. Answers that are not one token are excluded. "
        "A shift of the prior alone gains on high weights and loses on low ones."
    )
    return buckets, [note]


def _look_up_weights(answers: Sequence[str], table: RelevanceTable, *, ignore_case: bool) -> np.ndarray:
    """Return the loss weight of the most frequent token that counts as each answer, or NaN if none does."""
    token_counts, token_weights = table.tokens["count"].to_numpy(), table.tokens["weight"].to_numpy()
    spellings = [
        (answer_index, spelling)
        for answer_index, answer in enumerate(answers)
        for spelling in (_list_case_variants(answer) if ignore_case else [answer])
    ]
    tokenizer = table.tokenizer
    encodings = tokenizer.backend.encode_batch_fast(
        [f" {spelling}" for _, spelling in spellings], add_special_tokens=False
    )
    single_tokens = [
        (encoding.ids[0], answer_index)
        for (answer_index, _), encoding in zip(spellings, encodings, strict=True)
        if len(encoding) == 1 and encoding.ids[0] not in tokenizer.special_ids
    ]
    weights = np.full(len(answers), np.nan)
    for token_id, answer_index in sorted(single_tokens, key=lambda pair: token_counts[pair[0]]):
        weights[answer_index] = token_weights[token_id]
    return weights


def _list_case_variants(answers: str) -> list[str]:
    """Return each of the comma-separated `answers` as it is, capitalized and in upper case."""
    words = answers.split(",")
    return [variant for word in words for variant in dict.fromkeys([word, word.capitalize(), word.upper()])]
