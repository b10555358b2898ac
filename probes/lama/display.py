"""Prints a LAMA result as a table."""

from collections.abc import Mapping
from typing import Any

from rich.table import Table

from ...core.logs import escape_unprintable
from ...core.metrics import METRIC_LABELS, RankMetric
from ...core.records import Record
from ...core.terminal import create_table, fits_terminal, print_table, print_wrapped


def print_lama_result(result: Record) -> None:
    settings = result.settings
    name = f"{result.run}+tilt" if "tilt" in settings else result.run
    heading = f"{name}: LAMA, {settings['protocol']} protocol, {settings['precision']}"
    print(escape_unprintable(f"{heading} *" if result.partial else heading))
    table = _build_table(result, list(METRIC_LABELS))
    print_table(table if fits_terminal(table) else _build_table(result, ["mrr"]))
    for note in _build_notes(result):
        print_wrapped(note)
    print()


def _build_table(result: Record, secondary_metrics: list[RankMetric]) -> Table:
    """Build the table, with `secondary_metrics` for the filtered ranks and the baseline."""
    table = create_table(padding=(0, 0, 0, int(len(secondary_metrics) > 1)))
    table.add_column("Relation")
    headers = ["Facts", "Skip", "MRR", "MRR 95%\ninterval", "P@1", "P@10"]
    for prefix in ("Filt.", "Base."):
        headers += [f"{prefix}\n{METRIC_LABELS[metric]}" for metric in secondary_metrics]
    for header in headers:
        table.add_column(header, justify="right")
    for key, entry in result.scores.items():
        dataset, _, relation = key.partition("/")
        label = escape_unprintable(f"  {relation}" if relation else dataset)
        label += " *" if entry["partial"] else ""
        label += " ^" if entry.get("subject_hidden") else ""
        skip_count = f"{sum(entry['skipped'].values()):,}" if "skipped" in entry else ""
        cells = _format_scores(entry, secondary_metrics)
        table.add_row(label, f"{entry['n']:,}", skip_count, *cells, style=None if relation else "bold")
        if entry.get("relations", 0) > 1:
            cells = _format_scores(entry["over_facts"], secondary_metrics)
            table.add_row("  (mean over facts)", "", "", *cells, style="dim")
    return table


def _format_scores(entry: Mapping[str, Any], secondary_metrics: list[RankMetric]) -> list[str]:
    if entry["mrr"] is None:
        return ["-"] * (4 + 2 * len(secondary_metrics))
    low, high = entry["ci95"]["mrr"]
    values = [entry["p@1"], entry["p@10"]]
    values += [entry[key][metric] for key in ("filtered", "baseline") for metric in secondary_metrics]
    return [f"{entry['mrr']:.3f}", f"{low:.3f}-{high:.3f}", *(f"{value:.3f}" for value in values)]


def _build_notes(result: Record) -> list[str]:
    provenance = result.provenance
    notes = [
        "Filtered: other true answers removed. Baseline: always the most frequent answers.",
        f"Candidates: {provenance['candidate_tokens']:,} tokens (word list: {provenance['vocab']}).",
    ]
    if result.settings["protocol"] == "lama" and len(provenance["probed_together"]) > 1:
        notes.append(f"Candidates and facts are those shared by {', '.join(provenance['probed_together'])}.")
    if changed_keys := provenance["changed_templates"]:
        notes.append(f"Templates are not LAMA's for {', '.join(changed_keys)}.")
    if provenance.get("kind") == "causal":
        notes.append("A causal model sees only the text before the mask.")
    if any(entry.get("subject_hidden") for entry in result.scores.values()):
        notes.append("^ The subject comes after the mask, in all or some of these facts.")
    for key, entry in result.scores.items():
        if "/" not in key and (remarks := _describe_dataset(entry, provenance["max_tokens"])):
            notes.append(f"{key}: {'; '.join(remarks)}.")
    if result.partial:
        notes.append(f"* Partial, not comparable with published figures: {'; '.join(result.partial)}.")
    return notes


def _describe_dataset(entry: Mapping[str, Any], max_tokens: int) -> list[str]:
    remarks = [f"{count:,} skipped ({reason})" for reason, count in entry["skipped"].items()]
    if entry["cut"]:
        remarks.append(f"{entry['cut']:,} truncated to {max_tokens} tokens around the mask")
    if entry.get("subject_hidden"):
        remarks.append(f"{entry['subject_hidden']:,} with the subject hidden")
    if entry.get("not_one_token"):
        remarks.append(f"{entry['not_one_token']:.1%} of answers are not one token and score 0")
    if entry.get("mrr_several_masks_zero", entry["mrr"]) != entry["mrr"]:
        remarks.append(f"MRR {entry['mrr_several_masks_zero']:.3f} if sentences with several masks score 0")
    return remarks
