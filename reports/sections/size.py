"""Each model's parameter count and measured speed, beside its primary scores."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ...core.markdown import escape_markdown
from ..descriptions import describe_differences
from ..document import DocumentSection, ReportCell, ReportTable
from ..results import StoredResult
from ..tables import build_number_cell
from .base import ReportContext, ReportSection
from .primary_scores import PrimaryScores, collect_primary_scores

_MIN_TIMED_ITEMS = 1000  # with fewer, start-up dominates the time


@dataclass(frozen=True, kw_only=True)
class SizeSummary:
    """A row of `Report.sizes`."""

    run: str
    parameters: int
    items_per_second: float | None
    measure: str | None  # the header of the first primary score
    score: float | None


class SizeSection(ReportSection):
    """Unless it is requested by name, it is shown only if the models differ in size or depth."""

    table_names = ("size",)
    is_summary = True

    def build(self, context: ReportContext) -> Iterator[DocumentSection]:
        primary = context.compute_once(collect_primary_scores)
        results = {
            group.name: result
            for group in context.groups.untilted
            if (result := primary.results.get(group.name)) and "parameters" in result.model_provenance
        }
        provenances = [result.model_provenance for result in results.values()]
        distinct_sizes = {(provenance["parameters"], provenance.get("layers")) for provenance in provenances}
        if len(distinct_sizes) < (1 if context.table_names else 2):
            return
        sizes = [_summarize_size(name, result, primary) for name, result in results.items()]
        rows = [
            [
                ReportCell(size.run),
                build_number_cell(size.parameters, 1e6, ",.1f"),
                build_number_cell(size.items_per_second, 1, ",.0f"),
                *primary.build_cells(size.run),
            ]
            for size in sizes
        ]
        headers = ["Model", "Parameters (M)", "Prompts a second", *primary.scores]
        yield DocumentSection(
            name="size",
            title="Size and speed",
            tables=[ReportTable(headers=headers, rows=rows)],
            notes=list(_describe_speeds(results)),
            data_rows=sizes,
        )


def _summarize_size(group_name: str, result: StoredResult, primary: PrimaryScores) -> SizeSummary:
    header, scores = next(iter(primary.scores.items()), (None, {}))
    return SizeSummary(
        run=group_name,
        parameters=result.model_provenance["parameters"],
        items_per_second=_compute_speed(result),
        measure=header,
        score=scores[group_name].value if group_name in scores else None,
    )


def _compute_speed(result: StoredResult) -> float | None:
    if result.item_count < _MIN_TIMED_ITEMS:
        return None
    return result.item_count / max(result.timing["seconds"], 1e-3)


def _describe_speeds(results: Mapping[str, StoredResult]) -> Iterator[str]:
    first = next(iter(results.values()))
    yield (
        "Parameters are those stored, zeros included. The speed is that of each run's probe "
        f"{escape_markdown(first.probe)} ({escape_markdown(first.task)}), from reading to scoring, on "
        f"the machine that ran it. It is shown for at least {_MIN_TIMED_ITEMS:,} prompts."
    )
    conditions = {
        name: {
            "device": result.provenance.get("device"),
            "path": result.provenance.get("path"),
            "precision": result.settings["precision"],
            "items": result.item_count,
        }
        for name, result in results.items()
    }
    if any(map(_compute_speed, results.values())) and (differences := describe_differences(conditions)):
        yield f"The speeds were measured with different {differences}."
