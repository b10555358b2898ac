"""The paper's Table 3: the facts on which two runs differ most."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np

from ....core.metrics import compute_rank_metric
from ....core.tokenization.cloze import MASK
from ...document import DocumentSection, ReportCell, ReportTable
lazy from .facts import SharedFacts

_PREDICTION_COUNT = 3
_MAX_CONTEXT_LENGTH = 70  # characters on each side of the mask
_MISS_CELL = ReportCell("miss", 1e9)
_NOTE = (
    "The facts with the largest gaps in reciprocal rank, and each run's top predictions with "
    "their probabilities. They are selected as extreme cases, so they are not evidence of a gain."
)


@dataclass(frozen=True, kw_only=True)
class CaseStudy:
    """A row of `Report.cases`: one run on one fact."""

    protocol: str
    better: str  # the run that ranks the answer higher
    key: str
    row: int
    prompt: str
    answer: str
    run: str
    rank: int | None
    probability: float
    predictions: list[str]
    probabilities: list[float]


def select_case_studies(facts: SharedFacts, count: int) -> list[CaseStudy]:
    """Return two consecutive cases, of the first and the last run, for `count` facts in each direction.

    Facts are ordered by the difference in reciprocal rank, then in the answer's probability. Each answer of
    a relation is shown once, since a changed prior for one word would otherwise fill the table.
    """
    # A single requested run is compared with its last control.
    eligible = facts.constraining_indices if len(facts.constraining_indices) > 1 else range(len(facts.runs))
    run_indices = [eligible[0], eligible[-1]]
    groups = [facts.runs[index].group for index in run_indices]
    if groups[0] is groups[1]:
        return []
    results = [facts.results[index] for index in run_indices]
    names = [
        result.label if len(group.runs) > 1 else group.name
        for result, group in zip(results, groups, strict=True)
    ]
    items = [result.read_items(["probability", "predictions", "probabilities"]) for result in results]

    rows = np.flatnonzero((facts.item_indices[:, run_indices] >= 0).all(1))
    metadata = facts.metadata.iloc[rows]
    item_indices, ranks = facts.item_indices[:, run_indices][rows], facts.ranks[:, run_indices][rows]
    probabilities = [items[side]["probability"].to_numpy()[item_indices[:, side]] for side in (0, 1)]
    gains = np.diff(compute_rank_metric(ranks, "mrr"), axis=1)[:, 0]
    cases = []
    for sign, better_name in ((1, names[1]), (-1, names[0])):
        order = np.lexsort((sign * (probabilities[0] - probabilities[1]), -sign * gains))
        order = order[sign * gains[order] > 0]
        is_first = ~metadata.iloc[order].duplicated(["relation", "answers"]).to_numpy()
        for index in order[is_first][:count]:
            fact = metadata.iloc[index]
            for side, name in enumerate(names):
                (item,) = items[side].slice(item_indices[index, side], 1).to_pylist()
                case = CaseStudy(
                    protocol=facts.protocol,
                    better=better_name,
                    key=fact["relation"],
                    row=int(fact["row"]),
                    prompt=fact["prompt"],
                    answer=fact["answers"],
                    run=name,
                    rank=None if np.isnan(ranks[index, side]) else int(ranks[index, side]),
                    probability=item["probability"],
                    predictions=item["predictions"][:_PREDICTION_COUNT],
                    probabilities=item["probabilities"][:_PREDICTION_COUNT],
                )
                cases.append(case)
    return cases


def build_case_section(cases: Sequence[CaseStudy]) -> DocumentSection:
    """Return a section with a table for each direction."""
    rows_by_better_run: dict[str, list[list[ReportCell]]] = {}
    for pair in batched(cases, 2, strict=True):
        row = [ReportCell(_truncate_context(pair[0].prompt)), ReportCell(pair[0].answer)]
        row += [ReportCell(_format_predictions(case)) for case in pair]
        row += [ReportCell(f"{case.rank:,}", case.rank) if case.rank else _MISS_CELL for case in pair]
        rows_by_better_run.setdefault(pair[0].better, []).append(row)
    names = [case.run for case in cases[:2]]
    headers = ["Input", "Answer", *names, *(f"Rank in {name}" for name in names)]
    tables = [
        ReportTable(
            caption=f"Where {name} does better",
            headers=headers,
            rows=rows,
            text_column_count=4,
            is_prose=True,
        )
        for name, rows in rows_by_better_run.items()
    ]
    protocol = cases[0].protocol
    title = f"Table 3: case studies, {protocol} protocol"
    return DocumentSection(name=f"3-{protocol}", title=title, tables=tables, notes=[_NOTE], data_rows=cases)


def _format_predictions(case: CaseStudy) -> str:
    predictions = zip(case.predictions, case.probabilities, strict=False)
    return ", ".join(f"{word} {probability:.2f}" for word, probability in predictions)


def _truncate_context(prompt: str) -> str:
    before, mask, after = prompt.partition(MASK)
    if len(before) > _MAX_CONTEXT_LENGTH:
        before = "..." + before[-_MAX_CONTEXT_LENGTH:].split(" ", 1)[-1]
    if len(after) > _MAX_CONTEXT_LENGTH:
        after = after[:_MAX_CONTEXT_LENGTH].rsplit(" ", 1)[0] + "..."
    return before + mask + after
