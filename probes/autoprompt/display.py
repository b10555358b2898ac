"""Prints AutoPrompt's results in a terminal."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from statistics import fmean, stdev
from typing import Any

from ...core.logs import escape_unprintable
from ...core.records import Result
from ...core.terminal import create_table, print_table, print_wrapped


def print_search_result(result: Result) -> None:
    print_wrapped(f"{result.run}: AutoPrompt {result.task}, seed {result.settings['seed']}")
    if result.task == "facts":
        _print_fact_scores(result)
    else:
        _print_classification_scores(result)
    entry = _get_overall_entry(result)
    if entry["also_in_training"]:
        consequence = ", and are left out" if result.task == "custom" else ""
        print_wrapped(f"{entry['also_in_training']:,} test rows are in the training data too{consequence}.")
    if entry["cut"]:
        print_wrapped(
            f"{entry['cut']:,} test rows were truncated to {result.provenance['max_tokens']} tokens."
        )
    if result.partial:
        print_wrapped(f"Partial, not comparable with published figures: {'; '.join(result.partial)}.")
    print()


def print_seed_summaries(results: Sequence[Result]) -> None:
    """Print the mean and the spread of each run that has several seeds. `results` are grouped by run."""
    metric = "p@1" if results[0].task == "facts" else "accuracy"
    for run, run_results in groupby(results, key=lambda result: result.run):
        scores = [_get_overall_entry(result)[metric] for result in run_results]
        if len(scores) > 1 and None not in scores:
            print_wrapped(
                f"{run}: mean {metric} {fmean(scores):.3f} over {len(scores)} seeds, "
                f"standard deviation {stdev(scores):.3f}, from {min(scores):.3f} to {max(scores):.3f}."
            )


def _print_classification_scores(result: Result) -> None:
    entry, provenance = result.scores[result.task], result.provenance
    rows = [("Found", entry, provenance["prompt"]["text"])]
    if entry["manual"]:
        rows.append(("Manual", entry["manual"], provenance["manual_prompt"]["text"]))
    rows.append(("Majority", entry["majority"], f"always {entry['majority']['class']}"))
    table = create_table("", "Accuracy", "95% interval", "Prompt")
    for name, scores, text in rows:
        table.add_row(
            name,
            _format_score(scores, "accuracy"),
            _format_interval(scores, "accuracy"),
            escape_unprintable(text),
        )
    print_table(table)
    print_wrapped(f"Label words. {_format_label_words(provenance['prompt']['label_words'])}")

    search, held_out = provenance["search"], entry["held_out"]
    summary = f"Scored on {entry['n']:,} test rows."
    if search["iterations"]:
        summary += (
            f" Selected on {held_out['n']:,} held-out rows ({held_out['accuracy']:.3f}), at iteration "
            f"{search['chosen_at']:,} of {search['iterations']:,}; "
            f"the search took {search['seconds'] / 60:.1f} minutes."
        )
    print_wrapped(summary)


def _print_fact_scores(result: Result) -> None:
    templates = {f"TREx/{row['relation']}": row["template"] for row in result.provenance["templates"]}
    table = create_table(
        "Relation", "Facts", "P@1", "95% interval", "Manual", "Majority", "Iterations", "Prompt"
    )
    for key, entry in result.scores.items():
        search = result.provenance["search"].get(key)
        table.add_row(
            escape_unprintable(key),
            f"{entry['n']:,}",
            _format_score(entry, "p@1"),
            _format_interval(entry, "p@1"),
            _format_score(entry["manual"], "p@1"),
            _format_score(entry["majority"], "p@1"),
            f"{search['iterations']:,}" if search else "",
            escape_unprintable(templates.get(key, "")),
        )
    print_table(table)


def _get_overall_entry(result: Result) -> Mapping[str, Any]:
    return next(iter(result.scores.values()))


def _format_score(entry: Mapping[str, Any], metric: str) -> str:
    return "-" if entry[metric] is None else f"{entry[metric]:.3f}"


def _format_interval(entry: Mapping[str, Any], metric: str) -> str:
    return "-" if entry[metric] is None else "{:.3f}-{:.3f}".format(*entry["ci95"][metric])


def _format_label_words(label_words: Mapping[str, Sequence[tuple[int, str]]]) -> str:
    return "; ".join(
        f"{name}: {', '.join(text.strip() for _, text in tokens)}" for name, tokens in label_words.items()
    )
