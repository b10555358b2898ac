"""Prints a result of `evaluate_shards` as a table."""

from typing import Any

from rich.table import Table

from ...core.logs import escape_unprintable
from ...core.records import Record
from ...core.terminal import create_table, print_table, print_wrapped

# Boolean columns of the items. A score entry counts the facts for which each is true.
FLAG_DESCRIPTIONS = {
    "tied": "tie with a wrong option, which counts against them",
    "unknown": "have an answer with an unknown token",
    "fewer_examples": "have fewer examples than --num-fewshot, since the others would reveal the answer",
}
_MAX_SHOWN_KEYS = 200  # beyond this, only datasets are shown


def print_metrics(result: Record) -> None:
    settings, provenance = result.settings, result.provenance
    details = [provenance["title"], f"{settings['scoring']} scoring", settings["precision"]]
    details += [f"{settings['num_fewshot']}-shot"] if "num_fewshot" in settings else []
    details += ["chat template"] if "chat_template" in settings else []
    print_wrapped(f"{result.run}: {', '.join(details)}")
    print_table(_build_table(result))
    print_wrapped(f"A dataset's score is the mean over its {provenance['mean_over']}.")
    for key, entry in result.scores.items():
        remarks = [f"{count:,} skipped ({reason})" for reason, count in entry["skipped"].items()]
        remarks += [f"{entry[flag]:,} {text}" for flag, text in FLAG_DESCRIPTIONS.items() if entry.get(flag)]
        if "/" not in key and entry.get("ece") is not None:
            print_wrapped(_describe_calibration(entry))
        if "/" not in key and remarks:
            print_wrapped(f"{key}: {'; '.join(remarks)}.")
    if result.partial:
        print_wrapped(f"Partial, not comparable with published figures: {'; '.join(result.partial)}.")
    print()


def _describe_calibration(entry: dict[str, Any]) -> str:
    text = "Calibration: ECE {ece:.3f}, Brier score {brier:.3f}."
    if entry.get("agreement_ece") is not None:
        text += " By the templates' agreement: {agreement_ece:.3f} and {agreement_brier:.3f}."
    return text.format_map(entry)


def _build_table(result: Record) -> Table:
    labels = {metric: label.replace(" ", "\n", 1) for metric, label in result.provenance["measures"].items()}
    if any("template_sd" in entry for entry in result.scores.values()):
        labels["template_sd"] = "SD over\ntemplates"
    headline, *other_metrics = labels
    table = create_table("Relation")
    for header in [
        "Facts",
        "Skip",
        labels[headline],
        "95%\ninterval",
        *map(labels.__getitem__, other_metrics),
    ]:
        table.add_column(header, justify="right")
    for key, entry in result.scores.items():
        dataset, _, relation = key.partition("/")
        if relation and len(result.scores) > _MAX_SHOWN_KEYS:
            continue
        cells = ["-" if entry.get(metric) is None else f"{entry[metric]:.3f}" for metric in labels]
        cells.insert(1, "{:.3f}-{:.3f}".format(*entry["ci95"][headline]) if entry["n"] else "-")
        label = escape_unprintable(f"  {relation:.60}" if relation else dataset)
        counts = f"{entry['n']:,}", f"{sum(entry['skipped'].values()):,}"
        table.add_row(label, *counts, *cells, style=None if relation else "bold")
    return table
