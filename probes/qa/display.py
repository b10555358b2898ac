"""Prints a result of `probe qa`."""

from collections.abc import Mapping
from typing import Any

from rich.cells import set_cell_size
from rich.table import Table

from ...core.logs import escape_unprintable
from ...core.records import Record
from ...core.terminal import create_table, print_table, print_wrapped

_COLUMN_LABELS = {"exact_match": "Exact", "f1": "F1", "majority": "Majority"}
_MAX_SHOWN_KEYS = 200  # beyond this, only the dataset is shown
_MAX_RELATION_CHARACTERS = 18
_VERBOSE_ANSWER_RATIO = 1.5  # of `contains` to `accuracy`, above which examples are suggested
_COUNT_DESCRIPTIONS = {
    "unfinished": "answers reached --max-new-tokens",
    "reasoning": "answers start a reasoning block, which the chat template did not disable",
    "no_confidence": "answers have no log-probabilities from the server, so calibration omits them",
    "held_out": "rows are held out as examples",
    "fewer_examples": "questions have fewer examples, since the others leak their answer",
}


def print_qa_result(result: Record) -> None:
    settings, provenance = result.settings, result.provenance
    entry = next(iter(result.scores.values()))
    if settings["scoring"] == "generation":
        method = f"{settings['num_fewshot']}-shot, {'' if settings['chat_template'] else 'no '}chat template"
    else:
        method = "ranking the relation's answers"
    print_wrapped(f"{result.run}: {provenance['title']}, {method}, {settings['precision']}")
    print_table(_build_table(result))
    print_wrapped(
        f"Baselines: echoing the question {entry['echo']:.3f}, commonest answer {entry['majority']:.3f}."
    )
    print_wrapped(f"Contains an answer: {entry['contains']:.3f}. Abstained: {entry['abstained']:.3f}.")
    is_zero_shot = settings["scoring"] == "generation" and not settings["num_fewshot"]
    if is_zero_shot and entry["contains"] > _VERBOSE_ANSWER_RATIO * entry["accuracy"]:
        print_wrapped("Answers with extra words count as wrong. --num-fewshot 5 shows the model the format.")
    if entry.get("ece") is not None:
        print_wrapped(f"Calibration: ECE {entry['ece']:.3f}, Brier score {entry['brier']:.3f}.")
    print_wrapped(f"Protocol: {settings['protocol']}.")
    for departure in provenance["protocol_departures"]:
        print_wrapped(f"It differs in: {departure}.")
    for reason, count in entry["skipped"].items():
        print_wrapped(f"{count:,} skipped: {reason}.")
    for name, description in _COUNT_DESCRIPTIONS.items():
        if entry.get(name):
            print_wrapped(f"{entry[name]:,} {description}.")
    if result.partial:
        print_wrapped(f"Partial, not comparable with published figures: {'; '.join(result.partial)}.")
    print()


def _build_table(result: Record) -> Table:
    table = create_table("", collapse_padding=True)
    for header in ["Questions", "Accuracy", "95% interval", *_COLUMN_LABELS.values()]:
        table.add_column(header, justify="right")
    for key, entry in result.scores.items():
        dataset, _, relation = key.partition("/")
        if not relation:
            table.add_row(dataset, *_format_entry(entry), style="bold")
        elif entry["n"] and len(result.scores) <= _MAX_SHOWN_KEYS:
            label = set_cell_size(escape_unprintable(relation), _MAX_RELATION_CHARACTERS).rstrip()
            table.add_row(f"  {label}", *_format_entry(entry))
    return table


def _format_entry(entry: Mapping[str, Any]) -> list[str]:
    accuracy, *others = (f"{entry[metric]:.3f}" for metric in ["accuracy", *_COLUMN_LABELS])
    return [f"{entry['n']:,}", accuracy, "{:.3f}-{:.3f}".format(*entry["ci95"]["accuracy"]), *others]
