"""Buckets of facts by how often they occur in a run's training text."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from ....core.markdown import escape_markdown
from ...descriptions import describe_results, format_names
from ...results import StoredExposureResult, StoredRun
from .columns import FactBucket
from .facts import SharedFacts

EVIDENCE_BUCKET_NAMES = ("evidence not seen", "evidence seen")
_COUNT_BOUNDARIES = (0, 1, 2, 10, 100, np.inf)
_FACT_COLUMNS = ["relation", "row", "subject", "object"]
_COUNT_COLUMNS = ["together", "evidence_seen"]
# The training settings that decide which text a run reads.
_TEXT_SETTINGS = ("corpus", "length", "cut", "held_out", "steps", "batch_size", "seed")


def build_exposure_buckets(facts: SharedFacts) -> tuple[list[FactBucket], list[str]]:
    """Return the buckets and their notes. They use only T-REx if it was probed, since datasets differ."""
    runs = [candidates.run for candidates in facts.runs]
    available = {run: result for run in runs if (result := _select_run_result(run))}
    if not available:
        return [], []
    results = [_match_result(run, available) for run in runs]
    is_trex = (facts.metadata["dataset"] == "TREx").to_numpy()
    is_eligible = is_trex if is_trex.any() else facts.metadata["subject"].ne("").to_numpy()
    counts, is_counted = _build_count_matrix(facts.metadata, results)
    cooccurrences, evidence_seen = counts.swapaxes(0, 1)
    uncounted_count = int(np.count_nonzero(is_eligible & ~is_counted))

    masks = {
        _describe_count_range(low, high): (cooccurrences >= low) & (cooccurrences < high)
        for low, high in pairwise(_COUNT_BOUNDARIES)
    }
    masks |= {name: evidence_seen == value for value, name in enumerate(EVIDENCE_BUCKET_NAMES)}
    buckets = [
        FactBucket(name, is_eligible[:, None] & mask, uncounted_count > 0) for name, mask in masks.items()
    ]
    notes = list(_describe_buckets(runs, results, is_trex=bool(is_trex.any())))
    if uncounted_count:
        notes.append(
            f"**{uncounted_count:,} facts were not counted:** run `probe exposure` on all relations."
        )
    return [bucket for bucket in buckets if bucket.mask.any()], notes


def _select_run_result(run: StoredRun) -> StoredExposureResult | None:
    """Prefer the counts in the run's training sequences to any other text, then the most facts."""
    return max(
        run.get_results(StoredExposureResult),
        key=lambda result: (result.settings["unit"] == "sequence", result.item_count, result.created),
        default=None,
    )


def _match_result(
    run: StoredRun, available: Mapping[StoredRun, StoredExposureResult]
) -> StoredExposureResult | None:
    """Return the largest result of any run for the text of `run`."""
    reference = available.get(run) or next(
        (result for other, result in available.items() if _can_share_counts(run, other)), None
    )
    if reference is None:
        return None
    same_text = (
        result for result in available.values() if result.settings["text"] == reference.settings["text"]
    )
    return max(same_text, key=lambda result: result.item_count)


def _can_share_counts(run: StoredRun, other: StoredRun) -> bool:
    """Return whether both read the same text. A model that factlab did not train takes any run's counts."""
    settings = run.training_settings
    return not settings or all(
        settings.get(key) == other.training_settings.get(key) for key in _TEXT_SETTINGS
    )


def _build_count_matrix(
    metadata: pd.DataFrame, results: Sequence[StoredExposureResult | None]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the counts [facts, _COUNT_COLUMNS, runs], and which facts have a co-occurrence count.

    A count that is missing for any text is NaN for all. The last axis has size 1 if all runs have one text.
    """
    results_by_text = {result.settings["text"]: result for result in results if result}
    counts_by_text = {text: _read_counts(metadata, result) for text, result in results_by_text.items()}
    is_known = np.logical_and.reduce([np.isfinite(counts) for counts in counts_by_text.values()])
    distinct_results = results[:1] if all(results) and len(counts_by_text) == 1 else results
    run_counts = [
        np.where(is_known, counts_by_text[result.settings["text"]] if result else np.nan, np.nan)
        for result in distinct_results
    ]
    return np.stack(run_counts, 2), is_known[:, 0]


def _read_counts(metadata: pd.DataFrame, result: StoredExposureResult) -> np.ndarray:
    """Return [facts, _COUNT_COLUMNS], with NaN for a fact that was not counted."""
    items = result.read_items([*_FACT_COLUMNS, *_COUNT_COLUMNS]).to_pandas()
    counts = metadata[_FACT_COLUMNS].merge(items.drop_duplicates(_FACT_COLUMNS), how="left", on=_FACT_COLUMNS)
    return np.stack([counts[name].to_numpy(float, na_value=np.nan) for name in _COUNT_COLUMNS], 1)


def _describe_count_range(low: float, high: float) -> str:
    if high == low + 1:
        return "together once" if low else "never together"
    return f"together {low} or more times" if high == np.inf else f"together {low} to {high - 1} times"


def _describe_buckets(
    runs: Sequence[StoredRun], results: Sequence[StoredExposureResult | None], *, is_trex: bool
) -> Iterator[str]:
    matched = [(run, result) for run, result in zip(runs, results, strict=True) if result]
    _, first = matched[0]
    yield (
        f"Means over {'T-REx facts' if is_trex else 'facts with a subject'}. Together: the number of "
        f"{first.settings['unit']}s that contain both the subject and the object, in "
        f"{first.provenance['tokens']:,} tokens of text. Evidence: the fact's sentence, word for word."
    )
    yield (
        "Only this text is counted, not a model's earlier training data. Frequent facts also tend "
        "to be easy, so compare the runs within a row, not the rows within a run."
    )
    yield describe_results([result for _, result in matched])
    text = first.settings["text"]
    if names := dict.fromkeys(run.name for run, result in matched if result.settings["text"] != text):
        yield (
            f"**The text of {format_names(names)} is not that of {escape_markdown(first.run_name)}.** "
            "Each run is grouped by its own counts, and Facts counts those of any. A difference is shown "
            "only between runs with the same groups."
        )
    if names := dict.fromkeys(
        run.name
        for run, _ in matched
        if not run.training_settings and not run.get_results(StoredExposureResult)
    ):
        yield f"For {format_names(names)}, the groups are those of another run's text."
    if names := dict.fromkeys(run.name for run, result in zip(runs, results, strict=True) if result is None):
        yield f"The text of {format_names(names)} is not counted: run `probe exposure`."
