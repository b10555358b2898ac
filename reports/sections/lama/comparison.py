"""Selects the runs' LAMA results under each protocol, and computes the content of the requested tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, get_args

from ...columns import MetricColumn
from ...config import LamaProtocolName
from ...results import StoredLamaResult
from ..base import ReportContext
from .cases import CaseStudy, select_case_studies
from .selection import ResultMismatch, RunCandidates, collect_candidates, describe_mismatch, select_results
lazy from .columns import build_lama_columns
lazy from .exposure import build_exposure_buckets
lazy from .facts import SharedFacts, align_facts
lazy from .informativeness import RelevanceSource, build_weight_buckets, find_relevance_table
lazy from .notes import describe_lama_results


@dataclass(frozen=True, kw_only=True)
class LamaComparison:
    """The content of the tables of one protocol. The cases and the buckets are empty unless requested."""

    protocol: str
    dataset_columns: list[MetricColumn]
    relation_columns: list[MetricColumn]
    informativeness_columns: list[MetricColumn]
    exposure_columns: list[MetricColumn]
    cases: list[CaseStudy]
    notes: list[str]
    informativeness_notes: list[str]
    exposure_notes: list[str]
    results: dict[str, StoredLamaResult]  # one for each group


class LamaComparisons(NamedTuple):
    comparisons: list[LamaComparison]
    mismatches: dict[str, ResultMismatch]  # by protocol, where the runs have no facts in common


def compare_lama_results(context: ReportContext) -> LamaComparisons:
    config = context.config
    relevance = None
    if context.is_requested("informativeness"):
        relevance = find_relevance_table(config.relevance, context.groups.runs)
    comparisons, mismatches = [], {}
    for protocol in [config.protocol] if config.protocol else get_args(LamaProtocolName):
        candidates = collect_candidates(context.groups, protocol)
        if not candidates:
            continue
        selection = select_results(candidates)
        facts = align_facts(selection) if selection else None
        constraining = [run for run in candidates if run.constrains_selection]
        if facts and len(facts.metadata):
            comparisons.append(_build_comparison(context, facts, candidates, relevance))
        # A result without items is not a mismatch.
        elif not selection or all(selection[run].item_count for run in constraining):
            mismatches[protocol] = describe_mismatch(constraining, config.runs_directory)
    return LamaComparisons(comparisons, mismatches)


def _build_comparison(
    context: ReportContext,
    facts: SharedFacts,
    candidates: Sequence[RunCandidates],
    relevance: RelevanceSource | None,
) -> LamaComparison:
    config = context.config
    weight_buckets, weight_notes = build_weight_buckets(facts, relevance) if relevance else ([], [])
    exposure_buckets, exposure_notes = (
        build_exposure_buckets(facts) if context.is_requested("exposure") else ([], [])
    )
    columns = build_lama_columns(facts, weight_buckets + exposure_buckets, config.measure)
    return LamaComparison(
        protocol=facts.protocol,
        dataset_columns=columns.datasets,
        relation_columns=columns.relations,
        informativeness_columns=columns.buckets[: len(weight_buckets)],
        exposure_columns=columns.buckets[len(weight_buckets) :],
        cases=select_case_studies(facts, config.cases) if context.is_requested("3") else [],
        notes=list(describe_lama_results(facts, candidates, columns.datasets, context)),
        informativeness_notes=weight_notes,
        exposure_notes=exposure_notes,
        results={run.group.name: result for run, result in zip(facts.runs, facts.results, strict=True)},
    )
