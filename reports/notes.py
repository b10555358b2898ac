"""The notes under a table of scores: its verdicts, and the legend of its symbols and intervals."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..core.markdown import escape_markdown
from .descriptions import format_names
from .run_groups import RunGroups
from .scores import Score
from .statistics import COVERS_ITEMS, COVERS_PROBE_SEEDS, COVERS_SEEDS

_HIGHER, _LOWER, _NOT_SIGNIFICANT = "higher", "lower", "no clear difference"
_COVERAGE_NOTES = {
    COVERS_SEEDS: "Intervals cover the test items and the seeds{}.",
    COVERS_PROBE_SEEDS: (
        "**Intervals cover the test items and the probe's seeds, not those of pretraining{}.**"
    ),
    COVERS_ITEMS: (
        "**Intervals cover the test items alone, not the seeds{}.** Another seed may differ by more."
    ),
}
_INTERVAL_NOTE = (
    "In brackets: the score's 95% interval over the test items. Compare runs by their differences."
)


def build_verdicts(scores: Sequence[Score], group_name: str) -> list[str]:
    """Return a sentence on one group's significant differences from each group that it is compared with."""
    columns_by_baseline: dict[str, dict[str, list[str]]] = {}
    for score in scores:
        if score.run == group_name and score.against and score.difference is not None:
            columns = columns_by_baseline.setdefault(
                score.against, {_HIGHER: [], _LOWER: [], _NOT_SIGNIFICANT: []}
            )
            direction = _HIGHER if score.difference > 0 else _LOWER
            columns[direction if score.is_significant else _NOT_SIGNIFICANT].append(score.name)
    verdicts = []
    for baseline_name, columns in columns_by_baseline.items():
        clauses = "; ".join(
            f"{verdict} on {format_names(names)}" for verdict, names in columns.items() if names
        )
        verdicts.append(
            f"Verdict on {escape_markdown(group_name)} against {escape_markdown(baseline_name)}: {clauses}."
        )
    return verdicts


def build_legend(scores: Sequence[Score], groups: RunGroups, *, show_intervals: bool) -> list[str]:
    """Return the notes that explain the symbols and the intervals of `scores`."""
    differences = [score for score in scores if score.against]
    notes = [
        _INTERVAL_NOTE if show_intervals else "",
        " ".join(_describe_symbols(differences)),
        " ".join(_describe_coverage(differences)),
        " ".join(_describe_seeds(scores, groups)),
    ]
    return [note for note in notes if note]


def _describe_symbols(differences: Sequence[Score]) -> Iterator[str]:
    if test_count := sum(score.p_holm is not None for score in differences):
        yield (
            f"\\* p < 0.05 after Holm's correction over these {test_count:,} tests. "
            "Intervals are uncorrected."
        )
    elif differences:
        yield "\\* The interval excludes 0; there is no correction for the number of tests."
    if any(score.high is None for score in differences):
        yield "? Too few differing items, or too few seeds, for an interval."


def _describe_coverage(differences: Sequence[Score]) -> Iterator[str]:
    coverages = [covers for covers in _COVERAGE_NOTES if any(score.covers == covers for score in differences)]
    for covers in coverages:
        pairs = dict.fromkeys(
            f"{score.run} vs {score.against}" for score in differences if score.covers == covers
        )
        yield _COVERAGE_NOTES[covers].format(f", in {format_names(pairs)}" if len(coverages) > 1 else "")


def _describe_seeds(scores: Sequence[Score], groups: RunGroups) -> Iterator[str]:
    seed_counts = defaultdict(set)
    for score in scores:
        seed_counts[score.run].add(score.seeds or 1)
    scored_groups = [group for group in groups if group.name in seed_counts]
    if any(max(seed_counts[group.name]) > 1 for group in scored_groups):
        entries = (
            f"{group.name} {' or '.join(map(str, sorted(seed_counts[group.name])))}"
            for group in scored_groups
        )
        yield f"After a score, ± is the standard deviation over seeds: {format_names(entries)}."
    incomplete_names = [
        group.name for group in scored_groups if min(seed_counts[group.name]) < len(group.runs)
    ]
    if incomplete_names:
        names = format_names(incomplete_names)
        yield f"**Some seeds lack these results,** in {names}; report list shows which."
