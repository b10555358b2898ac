"""The exposure probe, which counts LAMA's facts in a model's training text."""

from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

lazy import numpy as np
lazy import pandas as pd
lazy from pandas import DataFrame

from ...core.corpus.sources import to_corpus
from ...core.data.subsampling import sample_rows
from ...core.errors import InputError
from ...core.identity import describe_limit
from ...core.io.hashing import hash_arrays, hash_json
from ...core.models.source import ModelSource
from ...core.records import Result
from ...core.result_schemas import ExposureProvenance, ExposureSettings
from ...core.system import ceil_div
from ...core.terminal import ProgressCallback, create_table, print_table, print_wrapped
from ...core.tokenization.cloze import MASK
from ...core.tokenization.text_tokenizer import TextTokenizer
from ...core.training.corpus_reference import load_corpus_reference, load_training_text
from ...core.training.directory import read_training_state
from ...core.training.state import TrainingState
from ..base import Evaluation, Probe
from ..context import EvaluationContext
from ..lama.coverage import find_partial_reasons, summarize_partial_reasons
from ..lama.data import LamaBenchmark, load_benchmark, locate_data
from ..lama.facts import Fact
from ..lama.official import get_dataset_name
from ..lama.protocols import PROTOCOLS
from ..model_handle import ModelHandle
from ..shards import Shard
from .config import ExposureConfig
lazy from ...core.data.sequences import Sequences
lazy from .counting import FactCounter, FactCounts

_MAX_SHARD_TOKENS = 2**27


class ExposureProbe(Probe[ExposureConfig, LamaBenchmark]):
    name = "exposure"

    @cached_property
    def _data_paths(self) -> tuple[Path, Path | None]:
        return locate_data(self.config.lama_config)

    def download_data(self) -> None:
        _ = self._data_paths

    def load_data(self) -> LamaBenchmark:
        return load_benchmark(*self._data_paths, self.config.lama_config)

    def prepare_model(self, source: ModelSource, name: str, *, is_only_model: bool) -> ModelHandle:
        if self.config.corpus is None and _read_pretraining_state(source) is None:
            raise InputError(f"{source.label} was not trained by factlab, so give its text with --corpus.")
        # Only the tokenizer is used, so the handle does not keep the weights.
        return super().prepare_model(source, name, is_only_model=False)

    def evaluate(self, benchmark: LamaBenchmark, context: EvaluationContext) -> Iterator[Evaluation]:
        config, handle = self.config, context.handle
        if config.corpus is None:
            corpus: Any = load_corpus_reference(Path(handle.source.location).parent)
        else:
            corpus = to_corpus(config.corpus)
        state = None if config.whole else _read_pretraining_state(handle.source)
        items = _list_facts(benchmark, config.limit)
        facts = list(zip(items["subject"], items["object"], items["evidence"], strict=True))
        with load_training_text(state, corpus, handle.tokenizer, progress=context.progress) as text:
            text_hash = hash_arrays(text.tokens, text.starts, text.lengths)
            counts = _count_facts(text, text_hash, facts, context)
            provenance = ExposureProvenance(
                data=benchmark.origin,
                data_sha256=benchmark.sha256,
                corpus=getattr(corpus, "sources", None),
                sequences=len(text),
                tokens=int(text.lengths.sum()),
            )
        has_subject, has_evidence = items["subject"] != "", items["evidence"] != ""
        items["subject_count"] = pd.Series(counts.subject, dtype="Int64").where(has_subject)
        items["object_count"] = counts.object
        items["together"] = pd.Series(counts.together, dtype="Int64").where(has_subject)
        items["evidence_seen"] = pd.Series(counts.evidence > 0, dtype="boolean").where(has_evidence)

        relations = [
            PROTOCOLS["paper"].build_examples(relation, config.limit) for relation in benchmark.relations
        ]
        partial_reasons = find_partial_reasons(relations, benchmark.words_origin, config.lama_config)
        settings: ExposureSettings = {
            "text": text_hash,
            "unit": "sequence" if state else "document",
            "data_sha256": benchmark.sha256,
            "relations": [relation.key for relation in benchmark.relations],
            **describe_limit(config.limit),
            **benchmark.settings,
            "model_sha256": handle.model_sha256,
        }
        yield Evaluation(
            task="lama",
            settings=settings,
            scores=_aggregate_scores(items, partial_reasons),
            items=items,
            partial=summarize_partial_reasons(partial_reasons),
            provenance=provenance,
        )

    def print_result(self, result: Result) -> None:
        provenance, unit = result.provenance, result.settings["unit"]
        text_size = f"{provenance['tokens']:,} tokens, in {provenance['sequences']:,} {unit}s"
        print_wrapped(f"{result.run}: facts seen in {text_size}")
        table = create_table("Dataset")
        for header in ("Facts", "Together", "Fraction", "Evidence", "Fraction"):
            table.add_column(header, justify="right")
        for key, entry in result.scores.items():
            if "/" in key:
                continue
            cells = [f"{key} *" if entry["partial"] else key, f"{entry['n']:,}"]
            for name in ("together", "evidence"):
                fraction, count = entry[name], entry[f"{name}_facts"]
                cells += ["-", "-"] if fraction is None else [f"{count:,}", f"{fraction:.1%}"]
            table.add_row(*cells)
        print_table(table)
        print_wrapped(f"Together: subject and object share a {unit}. Evidence: its sentence occurs verbatim.")
        if result.partial:
            print_wrapped(f"* Partial: {'; '.join(result.partial)}.")
        print()


def _count_facts(
    text: Sequences, text_hash: str, facts: list[tuple[str, str, str]], context: EvaluationContext
) -> FactCounts:
    counter = FactCounter(text, TextTokenizer.load(context.handle.tokenizer), facts)

    def count_span(span: slice, on_progress: ProgressCallback) -> DataFrame:
        return pd.DataFrame(counter.count_span(span, on_progress)._asdict())

    # The counts are exact for any split, so a small corpus is split into one shard for each rank.
    tokens_per_rank = ceil_div(int(text.lengths.sum()), context.distributed.world_size)
    shard_tokens = max(1, min(tokens_per_rank, _MAX_SHARD_TOKENS))
    spans = counter.split_span(slice(0, len(text)), shard_tokens) or [slice(0, 0)]
    shards = [Shard(int(text.lengths[span].sum()), partial(count_span, span)) for span in spans]
    settings = {
        "text": text_hash,
        "facts": hash_json(facts),
        "shard_tokens": shard_tokens,
        "model_sha256": context.handle.model_sha256,  # without a precision, because no model is run
    }
    shard_counts = context.run_shards("lama", settings, shards)
    return FactCounts(*np.sum(shard_counts, axis=0).T)


def _read_pretraining_state(source: ModelSource) -> TrainingState | None:
    """Return the training state of a model that `pretrain` trained, or None for any other model."""
    state = read_training_state(source)
    return state if state and "arm" in state.settings else None


def _list_facts(benchmark: LamaBenchmark, limit: int | None) -> pd.DataFrame:
    rows = []
    for relation in benchmark.relations:
        dataset = get_dataset_name(relation.key)
        for row in sample_rows([row for row, is_copy in enumerate(relation.is_copy) if not is_copy], limit):
            fact = relation.facts[row]
            rows.append((dataset, relation.key, row, fact.subject, fact.object, _get_evidence(fact)))
    return pd.DataFrame(rows, columns=["dataset", "relation", "row", "subject", "object", "evidence"])


def _get_evidence(fact: Fact) -> str:
    """Return the `paper` protocol's sentence, with the answer in place of its mask."""
    return fact.sentences[0].replace(MASK, fact.object_in_sentence) if fact.sentences else ""


def _aggregate_scores(
    items: pd.DataFrame, partial_reasons: dict[str, list[str]]
) -> dict[str, dict[str, Any]]:
    scores = {}
    for dataset, dataset_items in items.groupby("dataset"):
        for key, rows in [(dataset, dataset_items), *dataset_items.groupby("relation", sort=False)]:
            scores[key] = _build_entry(rows) | {"partial": partial_reasons[key]}
    return scores


def _build_entry(items: pd.DataFrame) -> dict[str, Any]:
    """Return the fraction and count of seen facts, or None if no fact has a subject or an evidence."""
    entry: dict[str, Any] = {"n": len(items)}
    for name, is_seen in {"together": items["together"] > 0, "evidence": items["evidence_seen"]}.items():
        entry[name] = float(is_seen.mean()) if is_seen.count() else None
        entry[f"{name}_facts"] = int(is_seen.sum()) if is_seen.count() else None
    return entry
