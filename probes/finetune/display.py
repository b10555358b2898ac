"""Prints fine-tuning results in a terminal."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from ...core.records import Result
from ...core.system import ceil_div
from ...core.terminal import create_table, print_table, print_wrapped

_SUBSET_LABELS = {"has_answer": "with an answer", "no_answer": "with no answer"}
_COUNT_NOTES = {
    "missing": "questions have no prediction, and score 0",
    "unused": "predictions match no question",
}


def print_finetune_result(result: Result) -> None:
    print_wrapped(_format_heading(result))
    has_majority = result.probe == "glue"
    headers = ["", "Rows", "Metric", "Score", "95% interval"]
    table = create_table(*headers, "Majority") if has_majority else create_table(*headers)
    for label, entry in _list_entries(result):
        for metric, (low, high) in entry["ci95"].items():
            cells = [label, f"{entry['n']:,}", metric, f"{entry[metric]:.4f}", f"{low:.3f} to {high:.3f}"]
            if has_majority:
                cells.append(f"{entry['majority'][metric]:.4f}")
            table.add_row(*cells)
    print_table(table)
    for note in [*_list_score_notes(result), *_list_setup_notes(result)]:
        print_wrapped(note)
    print(flush=True)


def print_seed_summary(results: Sequence[Result]) -> None:
    """Print each metric's mean, standard deviation and range over results that differ only in the seed."""
    first = results[0]
    for key, entry in first.scores.items():
        for metric in entry["ci95"]:
            scores = [result.scores[key][metric] for result in results]
            print_wrapped(
                f"{first.run}, {first.settings.get('transfer', key)}: "
                f"mean {metric} {fmean(scores):.4f} over {len(scores)} seeds, "
                f"standard deviation {stdev(scores):.4f}, from {min(scores):.4f} to {max(scores):.4f}."
            )
    print(flush=True)


def _format_heading(result: Result) -> str:
    settings = result.settings
    parts = [f"{result.run}: {result.probe} {result.task}"]
    if format_name := settings.get("form"):
        parts.append("as text" if format_name == "text" else format_name)
    if "seed" in settings:
        parts.append(f"seed {settings['seed']}")
    if "transfer" in settings:
        parts.append(f"scored on {settings['transfer']}")
    return ", ".join(parts)


def _list_entries(result: Result) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield each score entry with its label, followed by its non-empty subsets."""
    for key, entry in result.scores.items():
        yield key, entry
        for name, label in _SUBSET_LABELS.items():
            if entry.get(name, {}).get("n"):
                yield label, entry[name]


def _list_score_notes(result: Result) -> Iterator[str]:
    unit = "rows" if result.probe == "glue" else "questions"
    for key, entry in result.scores.items():
        for name, note in _COUNT_NOTES.items():
            if entry.get(name):
                yield f"{entry[name]:,} {note}."
        if entry.get("cut"):
            max_tokens = result.provenance["max_tokens"]
            yield f"{entry['cut']:,} {unit} of {key} were truncated, for inputs of {max_tokens} tokens."
        if entry.get("constant"):
            yield f"Every prediction for {key} is the same."
        if best := entry.get("best_threshold_on_dev"):
            yield (
                f"The no-answer threshold is {result.settings['threshold']:g}. With the best one, tuned on "
                f"these same questions, exact_match is {best['exact_match']:.4f} and f1 {best['f1']:.4f}."
            )


def _list_setup_notes(result: Result) -> Iterator[str]:
    settings, provenance = result.settings, result.provenance
    if template := settings.get("template"):
        yield f"The template is {template!r}, with {', '.join(settings['label_words'])}."
    if settings.get("by_character"):
        yield "Chinese and Japanese answers are scored by character."
    max_tokens, requested_length = provenance.get("max_tokens", 0), settings.get("length", 0)
    if max_tokens < requested_length:
        yield f"The model takes {max_tokens} tokens, not the {requested_length} requested."
    if training := provenance.get("training"):
        yield _describe_training(training)
    if provenance.get("kept_model"):
        yield f"The fine-tuned model was kept in {provenance['kept_model']}"
    if provenance.get("predictions") and "model" in provenance:  # without a model, they are the input
        yield f"The predictions are in {provenance['predictions']}"
    if result.partial:
        yield f"Partial, not comparable with published figures: {'; '.join(result.partial)}."


def _describe_training(summary: Mapping[str, Any]) -> str:
    minutes = summary["seconds"] / 60
    description = (
        f"Trained on {summary['rows']:,} rows for {summary['steps']:,} steps, in {minutes:.1f} minutes."
    )
    losses = [loss for _, loss in summary["losses"]]
    if len(losses) > 1:
        tenth = ceil_div(len(losses), 10)
        description += f" The loss went from {fmean(losses[:tenth]):.3f} to {fmean(losses[-tenth:]):.3f}."
    return description
