"""The notes on the LAMA results behind a table."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ....core.markdown import escape_markdown
from ...columns import MetricColumn
from ...descriptions import (
    describe_differences,
    describe_results,
    format_names,
    format_reasons,
    get_short_name,
)
from ...document import PARTIAL_SYMBOL
from ...results import StoredLamaResult, StoredRun
from ..base import ReportContext
from .facts import SharedFacts
from .selection import RunCandidates, count_benchmark_rows, describe_mismatch, list_differences


def describe_lama_results(
    facts: SharedFacts,
    candidates: Sequence[RunCandidates],
    dataset_columns: Sequence[MetricColumn],
    context: ReportContext,
) -> Iterator[str]:
    yield from _describe_data(facts, dataset_columns)
    yield from _describe_coverage(facts, is_partial=any(column.partial_groups for column in dataset_columns))
    yield from _describe_tokenizers(facts.results)
    yield from _describe_causal_models(facts.results)
    yield from _describe_unselected(facts, candidates, context.config.runs_directory)
    yield from _describe_tilts(facts.results, context.groups.runs)
    yield describe_results(facts.results, _describe_setup)


def _describe_data(facts: SharedFacts, dataset_columns: Sequence[MetricColumn]) -> Iterator[str]:
    first = facts.results[0]
    counts = ", ".join(
        f"{column.spec.name} {column.item_count:,}" for column in dataset_columns if column.item_count
    )
    sources = dict.fromkeys(get_short_name(result.provenance["data"]) for result in facts.results)
    yield f"Facts: {counts}. Data: {format_names(sources)}. {_describe_candidates(first)}"
    relations = set(facts.metadata["relation"].unique())
    if changed_keys := [key for key in first.provenance["changed_templates"] if key in relations]:
        yield f"Templates are not LAMA's for {format_names(changed_keys)}."


def _describe_candidates(result: StoredLamaResult) -> str:
    vocab = result.provenance["vocab"]
    if vocab == "full":
        return "Candidates: the full vocabulary, not the official list."
    source = "the official list"
    if vocab != "official":
        source = f"{escape_markdown(get_short_name(vocab))}, not the official list"
    return f"Candidates: {result.settings['candidates']['words'] or 0:,} words from {source}."


def _describe_coverage(facts: SharedFacts, *, is_partial: bool) -> Iterator[str]:
    reasons = [reason for result in facts.constraining_results for reason in result.partial]
    doubled_labels = [
        result.label for result, is_doubled in zip(facts.results, facts.is_doubled, strict=True) if is_doubled
    ]
    if doubled_labels:
        reasons.append("ConceptNet's facts were scored twice")
        yield (
            f"**The ConceptNet result of {format_names(doubled_labels)} is doubled:** it scored each fact "
            "twice, and is never paired with one that did not. Probe it again."
        )
    max_dropped_count = max(
        facts.results[index].item_count - int((facts.item_indices[:, index] >= 0).sum())
        for index in facts.constraining_indices
    )
    if facts.differences:
        reasons.append("only the facts that the runs share")
        yield (
            f"**The results differ in their {' and '.join(facts.differences)},** so each dataset is scored "
            "on the facts that its runs share."
        )
    elif max_dropped_count:
        yield (
            f"Up to {max_dropped_count:,} of a run's facts are left out, "
            "because they are too long with another run's tokenizer."
        )
    if is_partial:
        yield f"{PARTIAL_SYMBOL} Partial, not comparable with published figures: {format_reasons(reasons)}."


def _describe_tokenizers(results: Sequence[StoredLamaResult]) -> Iterator[str]:
    """Yield a warning on the effects of tokenizers and length limits, which the paper protocol keeps."""
    has_truncation = any(entry["cut"] for result in results for entry in result.scores.values())
    effects_by_run = {}
    for result in results:
        effects: dict[str, Any] = {
            f"{key} answers that score 0 as several tokens": f"{fraction:.1%}"
            for key, entry in result.scores.items()
            if "/" not in key and (fraction := entry.get("not_one_token")) is not None
        }
        if has_truncation:
            effects["tokens that long sentences are truncated to"] = result.provenance["max_tokens"]
        effects_by_run[result.label] = effects
    if not list_differences(results) and (differences := describe_differences(effects_by_run)):
        yield f"**The models' tokenizers or lengths differ, which affects the scores:** {differences}."


def _describe_causal_models(results: Sequence[StoredLamaResult]) -> Iterator[str]:
    causal_results = [result for result in results if result.model_provenance.get("kind") == "causal"]
    if not causal_results:
        return
    labels = format_names(result.label for result in causal_results)
    note = f"Causal models see only what precedes the mask: {labels}."
    hidden_keys = dict.fromkeys(
        key
        for result in causal_results
        for key in result.settings["relations"]
        if result.scores[key].get("subject_hidden")
    )
    if hidden_keys:
        note += f" **The subject is hidden from them in some or all facts of** {format_names(hidden_keys)}."
    yield note


def _describe_unselected(
    facts: SharedFacts, candidates: Sequence[RunCandidates], runs_directory: Path
) -> Iterator[str]:
    complete_runs = set(facts.runs) - set(facts.incomplete_runs)
    excluded_runs = [run for run in candidates if run not in complete_runs]
    has_larger_result = any(
        count_benchmark_rows(other) > count_benchmark_rows(facts.results[index])
        for index in facts.constraining_indices
        for other in facts.runs[index].results
    )
    if excluded_runs or has_larger_result or facts.differences:
        involved_runs = [run for run in candidates if run.constrains_selection or run not in complete_runs]
        note = describe_mismatch(involved_runs, runs_directory).format_markdown()
        if excluded_runs:
            labels = format_names(run.results[0].label for run in excluded_runs)
            note = f"**Left out where they lack these facts or candidates: {labels}.** {note}"
        yield note
    elif hidden_count := sum(len(run.results) - 1 for run in candidates):
        yield f"Results with other settings that are not shown: {hidden_count:,}."


def _describe_tilts(results: Sequence[StoredLamaResult], runs: Sequence[StoredRun]) -> Iterator[str]:
    table_hashes = {result.label: result.settings["tilt"] for result in results if result.is_tilted}
    if not table_hashes:
        return
    yield "+tilt: the same model with ln(rate x weight) added to its logits, which shifts its prior only."
    for run in runs:
        if table_hash := run.training_settings.get("relevance"):
            table_hashes[run.name] = table_hash
    if differences := describe_differences(
        {name: {"relevance": value} for name, value in table_hashes.items()}
    ):
        yield f"**The tilts and the arms do not all have one table:** {differences}."


def _describe_setup(result: StoredLamaResult) -> str:
    details = [escape_markdown(result.settings["precision"])]
    if result.task == "lama":
        details.append(f"{result.provenance['candidate_tokens']:,} tokens ranked")
        models = result.provenance["probed_together"]
        if other_models := [model for model in models if model != result.model_provenance["model"]]:
            details.append(f"probed with {format_names(map(get_short_name, other_models))}")
    return f" ({', '.join(details)})"
