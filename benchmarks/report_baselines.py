"""The baselines of `report compare` and `probe exposure`: scipy's bootstrap, and a Python phrase index."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Set
from pathlib import Path

import numpy as np
import pandas as pd
lazy from scipy.stats import bootstrap

lazy from factlab.core.corpus import Corpus

type Phrase = tuple[str, ...]


def print_intervals(runs_directory: str) -> None:
    """Compute the intervals of Tables 1 and 4 only, with as many resamples as factlab takes."""
    paths = Path(runs_directory).glob("*/results/lama-lama-*.parquet")
    items_by_run = {path.parts[-3]: pd.read_parquet(path) for path in paths}
    uu_items = items_by_run.pop("uu")
    for run, items in items_by_run.items():
        differences = 1 / items["rank"].astype(float) - 1 / uu_items["rank"].astype(float)
        for dataset, dataset_differences in differences.groupby(uu_items["dataset"]):
            relation_results = [
                bootstrap([values], np.mean, n_resamples=2000, method="percentile", batch=200, rng=0)
                for _, values in dataset_differences.groupby(uu_items["relation"])
            ]
            means = np.mean([result.bootstrap_distribution for result in relation_results], 0)
            print(run, dataset, np.quantile(means, [0.025, 0.975]))


def split_words(text: str) -> Phrase:
    return tuple(re.findall(r"[^\W_]+|\S", text.casefold()))


def find_prefixes(words: Phrase, prefixes: Set[Phrase]) -> Iterator[Phrase]:
    for start in range(len(words)):
        end = start + 1
        while end <= len(words) and (span := words[start:end]) in prefixes:
            yield span
            end += 1


def check_exposure_counts(items_path: str, corpus: str) -> None:
    """Count the facts of an exposure result again, and print how many counts agree."""
    facts = pd.read_parquet(items_path)
    subjects, objects, evidences = (
        list(map(split_words, facts[name])) for name in ("subject", "object", "evidence")
    )
    phrases = {*subjects, *objects, *evidences}
    prefixes = {phrase[:end] for phrase in phrases for end in range(1, len(phrase) + 1)}
    objects_by_subject = defaultdict(set)
    for subject, object_ in zip(subjects, objects, strict=True):
        objects_by_subject[subject].add(object_)
    cooccurrences, seen_phrases = Counter[tuple[Phrase, Phrase]](), set()
    for words in map(split_words, Corpus(corpus)):
        matches = phrases.intersection(find_prefixes(words, prefixes))
        seen_phrases |= matches
        for subject in matches:
            for object_ in objects_by_subject.get(subject, set()) & matches:
                cooccurrences[subject, object_] += 1
    is_equal = facts["together"] == [cooccurrences[pair] for pair in zip(subjects, objects, strict=True)]
    is_equal &= facts["evidence_seen"].fillna(False) == [evidence in seen_phrases for evidence in evidences]
    print(f"The baseline's counts are the same for {is_equal.sum():,} of {len(facts):,} facts.")


if __name__ == "__main__":
    (print_intervals if sys.argv[1] == "intervals" else check_exposure_counts)(*sys.argv[2:])
