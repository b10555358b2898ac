"""The cost of each run's training, beside its primary scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from ...core.markdown import escape_markdown
from ..descriptions import describe_differences, format_names
from ..document import DocumentSection, ReportCell, ReportTable
from ..run_groups import RunGroup
from ..tables import build_number_cell
from .base import ReportContext, ReportSection
from .primary_scores import collect_primary_scores

_HEADERS = ["Model", "Objective", "Masking", "Rate", "Tokens (M)", "Parameters (M)", "Minutes"]


@dataclass(frozen=True, kw_only=True)
class CostSummary:
    """A row of `Report.costs`: the mean over a group's seeds."""

    run: str
    objective: str
    masking: str | None
    mask_rate: float | None  # the measured fraction of selected tokens
    tokens: int
    parameters: int | None  # including those of auxiliary modules
    seconds: float | None  # the time in training steps only
    hardware: str


class CostSection(ReportSection):
    table_names = ("cost",)
    is_summary = True

    def build(self, context: ReportContext) -> Iterator[DocumentSection]:
        groups = context.groups.untilted
        costs = {group.label: cost for group in groups if (cost := _summarize_cost(group))}
        if not costs:
            return
        primary = context.compute_once(collect_primary_scores)
        rows = [
            [
                *map(ReportCell, [label, cost.objective, cost.masking or "-"]),
                build_number_cell(cost.mask_rate, 1, ".3f"),
                build_number_cell(cost.tokens, 1e6, ",.3f"),
                build_number_cell(cost.parameters, 1e6, ",.1f"),
                build_number_cell(cost.seconds, 60, ",.1f"),
                *primary.build_cells(cost.run),
            ]
            for label, cost in costs.items()
        ]
        yield DocumentSection(
            name="cost",
            title="Cost of training",
            tables=[ReportTable(headers=[*_HEADERS, *primary.scores], rows=rows, text_column_count=3)],
            notes=[*_describe_costs(list(costs.values())), *_describe_output_bias(groups)],
            data_rows=list(costs.values()),
            has_results=context.table_names is not None,  # by default, runs without scores are an error
        )


def _summarize_cost(group: RunGroup) -> CostSummary | None:
    """Return None unless factlab pretrained the group's models."""
    states = [state for run in group.runs if (state := run.training_state) and "objective" in state.settings]
    if not states:
        return None
    progresses = [state.progress for state in states]
    return CostSummary(
        run=group.name,
        objective=states[0].settings["objective"],
        masking=states[0].settings.get("masking"),
        mask_rate=_compute_mean([progress.mask_rate for progress in progresses]),
        tokens=round(fmean(progress.counts.get("tokens", 0) for progress in progresses)),
        parameters=states[0].metadata.get("parameters"),
        seconds=_compute_mean([progress.step_seconds for progress in progresses]),
        hardware="; ".join(dict.fromkeys(name for progress in progresses for name in progress.hardware)),
    )


def _compute_mean(values: Sequence[float | None]) -> float | None:
    """Return None if any value is None."""
    numbers = [value for value in values if value is not None]
    return fmean(numbers) if len(numbers) == len(values) else None


def _describe_costs(costs: Sequence[CostSummary]) -> Iterator[str]:
    yield (
        "Tokens are those of the text that was read. Minutes are of the training steps alone, and depend on "
        "the machine's load. Continued pretraining does not count the initial model's training."
    )
    if differences := describe_differences({cost.run: {"hardware": cost.hardware} for cost in costs}):
        yield f"**The minutes are not comparable,** since the runs differ in {differences}."
    else:
        yield f"All ran on {escape_markdown(costs[0].hardware)}."
    if len({cost.objective for cost in costs}) > 1:
        yield "Held-out losses are not comparable between objectives, so compare their scores."
    if electra_names := [cost.run for cost in costs if cost.objective == "electra"]:
        yield (
            f"The scores of {format_names(electra_names)} are the small generator's, "
            "unless their table says discriminator."
        )


def _describe_output_bias(groups: Sequence[RunGroup]) -> Iterator[str]:
    has_frequency_bias = {
        group.name: state.metadata.get("starts_at_frequencies")
        for group in groups
        if (state := group.runs[0].training_state)
    }
    if {True, False} <= set(has_frequency_bias.values()):
        names = format_names(name for name, has_bias in has_frequency_bias.items() if has_bias)
        yield (
            f"**{names} started with the tokens' frequencies as their output bias,** which helps a short run."
        )
