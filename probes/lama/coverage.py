"""Lists the reasons why a result covers only a part of the official benchmark."""

from collections.abc import Sequence

from . import official
from .config import SAMPLE, LamaConfig
from .data import LamaRelation
from .examples import RelationExamples
from .official import DATASETS, get_dataset_name
from .protocols import NO_EVIDENCE_REASON


def find_partial_reasons(
    relations: Sequence[RelationExamples], words_origin: str, config: LamaConfig
) -> dict[str, list[str]]:
    """Return the reasons by score key. A complete dataset or relation has an empty list."""
    reasons = {relation.key: _find_reasons([relation], config) for relation in relations}
    for dataset in dict.fromkeys(get_dataset_name(relation.key) for relation in relations):
        dataset_relations = [relation for relation in relations if get_dataset_name(relation.key) == dataset]
        expected_keys = {key for key in official.RELEASE if get_dataset_name(key) == dataset}
        present_keys = expected_keys & {relation.key for relation in dataset_relations}
        reasons[dataset] = _find_reasons(dataset_relations, config)
        if present_keys != expected_keys and config.data != SAMPLE:
            reasons[dataset].insert(0, f"{len(present_keys)} of {len(expected_keys)} relations")
    if config.vocab is None and words_origin not in ("official", SAMPLE):
        for key_reasons in reasons.values():
            key_reasons.append("the data directory's word list is not the official one")
    return reasons


def summarize_partial_reasons(reasons_by_key: dict[str, list[str]]) -> list[str]:
    """Return each reason once, after the datasets that it applies to unless it applies to all."""
    datasets_by_reason: dict[str, list[str]] = {}
    for dataset in DATASETS:
        for reason in reasons_by_key.get(dataset, ["not probed"]):
            datasets_by_reason.setdefault(reason, []).append(dataset)
    return [
        reason if datasets == list(DATASETS) else f"{', '.join(datasets)}: {reason}"
        for reason, datasets in datasets_by_reason.items()
    ]


def _find_reasons(relations: Sequence[RelationExamples], config: LamaConfig) -> list[str]:
    reasons = []
    row_counts = [len(relation.relation.facts) for relation in relations]
    expected_counts = [official.RELEASE.get(relation.key, {}).get("rows", 0) for relation in relations]
    if config.data == SAMPLE:
        reasons.append("the model-written sample")
    elif row_counts != expected_counts:
        reasons.append(f"{sum(row_counts):,} rows where LAMA has {sum(expected_counts):,}")
    elif config.data is not None and any(_has_changed_facts(relation.relation) for relation in relations):
        reasons.append("facts that differ from LAMA's")
    if config.limit is not None:
        reasons.append(f"--limit {config.limit}")
    if no_evidence_count := sum(relation.skip_counts[NO_EVIDENCE_REASON] for relation in relations):
        reasons.append(f"{no_evidence_count:,} rows without evidence")
    if empty_count := sum(not relation.examples for relation in relations):
        scope = "" if empty_count == len(relations) else f" in {empty_count} of its relations"
        reasons.append(f"nothing to score{scope}")
    return reasons


def _has_changed_facts(relation: LamaRelation) -> bool:
    return official.RELEASE.get(relation.key, {}).get("facts") not in (None, relation.facts_hash)
