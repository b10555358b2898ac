"""The LAMA probe, under either protocol."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

lazy import pandas as pd

from ...core.identity import describe_limit
from ...core.io.hashing import hash_json
from ...core.logs import get_logger
from ...core.models.context_length import get_max_tokens
from ...core.records import Result
from ...core.relevance.matching import load_matching_table, to_relevance_table
from ...core.result_schemas import LamaProvenance, LamaSettings, ModelSettings
from ..base import Evaluation, Probe
from ..context import EvaluationContext
from ..model_handle import ModelHandle
from ..shards import Shard
from .candidates import Candidates
from .config import LamaConfig
from .coverage import find_partial_reasons, summarize_partial_reasons
from .data import LamaBenchmark, load_benchmark, locate_data
from .display import print_lama_result
from .examples import RelationExamples, count_hidden_subjects
from .protocols import PROTOCOLS
lazy from ...core.backends.predictor import Predictor
lazy from .items import EncodedRelation, create_empty_items, encode_relation, evaluate_relation
lazy from .scores import aggregate_scores

logger = get_logger(__name__)


@dataclass(frozen=True)
class LamaData:
    benchmark: LamaBenchmark
    relations: list[RelationExamples]
    candidates: dict[str, Candidates] = field(default_factory=dict)  # by run name, from `filter_data`
    partial: list[str] = field(default_factory=list)  # why a variant does not cover its benchmark
    encoding_cache: dict[Any, Any] = field(default_factory=dict, init=False)  # the latest model's prompts


class LamaProbe(Probe[LamaConfig, LamaData]):
    name = "lama"

    @cached_property
    def _data_paths(self) -> tuple[Path, Path | None]:
        return locate_data(self.config)

    def download_data(self) -> None:
        if self.config.tilt is not None:
            to_relevance_table(self.config.tilt)  # so that an invalid table fails before the download
        _ = self._data_paths

    def load_data(self) -> LamaData:
        benchmark, protocol = load_benchmark(*self._data_paths, self.config), PROTOCOLS[self.config.protocol]
        relations = [protocol.build_examples(relation, self.config.limit) for relation in benchmark.relations]
        return LamaData(benchmark, relations)

    def filter_data(self, data: LamaData, handles: Sequence[ModelHandle]) -> LamaData:
        """Build each model's candidates, and keep the examples that all of the models can answer."""
        protocol = PROTOCOLS[self.config.protocol]
        examples = [example for relation in data.relations for example in relation.examples]
        answers = set().union(
            *{example.true_answers for example in examples}, *(example.answers for example in examples)
        )
        distinct_handles = {_get_setup_key(handle): handle for handle in handles}
        tokenizers = [handle.tokenizer for handle in distinct_handles.values()]
        logit_counts = [handle.vocabulary_size for handle in distinct_handles.values()]
        all_candidates = protocol.build_candidates(tokenizers, logit_counts, data.benchmark.words, answers)
        if self.config.tilt is not None:
            all_candidates = [
                candidates.with_logit_bias(load_matching_table(self.config.tilt, tokenizer))
                for candidates, tokenizer in zip(all_candidates, tokenizers, strict=True)
            ]
        candidates_by_key = dict(zip(distinct_handles, all_candidates, strict=True))
        return replace(
            data,
            relations=[protocol.filter_answerable(relation, all_candidates) for relation in data.relations],
            candidates={handle.name: candidates_by_key[_get_setup_key(handle)] for handle in handles},
        )

    def evaluate(self, data: LamaData, context: EvaluationContext) -> Iterator[Evaluation]:
        config, handle, protocol = self.config, context.handle, PROTOCOLS[self.config.protocol]
        candidates = data.candidates[handle.name]
        model = context.load_model()
        predictor = self._create_predictor(model, handle, candidates)
        max_tokens = get_max_tokens(model, handle.tokenizer)
        encoded_relations = self._encode_relations(data, handle, max_tokens)
        relations = [encoded.relation_examples for encoded in encoded_relations]
        model_settings = handle.describe_setup(predictor.precision)
        settings = self._describe_settings(data.benchmark, candidates, relations, model_settings)
        shards = [
            Shard(encoded.token_count, partial(evaluate_relation, encoded, protocol, candidates, predictor))
            for encoded in encoded_relations
            if encoded.prompts
        ]
        shard_items = context.run_shards(config.protocol, settings, shards)
        items = pd.concat([create_empty_items(), *shard_items], ignore_index=True)

        scores = aggregate_scores(items, relations, config.protocol)
        partial_reasons = find_partial_reasons(relations, data.benchmark.words_origin, config)
        is_causal = handle.describe_provenance()["kind"] == "causal"
        hidden_counts = count_hidden_subjects(relations) if is_causal else None
        for key, entry in scores.items():
            if hidden_counts is not None:
                entry["subject_hidden"] = hidden_counts[key]
            entry["partial"] = partial_reasons.get(key, partial_reasons[key.partition("/")[0]])
        yield Evaluation(
            task=config.protocol,
            settings=settings,
            scores=scores,
            items=items,
            partial=summarize_partial_reasons(partial_reasons),
            provenance=self._describe_provenance(data.benchmark, candidates, predictor, context, max_tokens),
        )

    def print_result(self, result: Result) -> None:
        print_lama_result(result)

    def _encode_relations(
        self, data: LamaData, handle: ModelHandle, max_tokens: int
    ) -> list[EncodedRelation]:
        """Tokenize the examples, unless the previous model had the same tokenizer and config."""
        protocol, key = PROTOCOLS[self.config.protocol], (_get_setup_key(handle), max_tokens)
        if key not in data.encoding_cache:
            data.encoding_cache.clear()
            data.encoding_cache[key] = [
                encode_relation(relation, protocol, handle.tokenizer, handle.config, max_tokens)
                for relation in data.relations
            ]
        return data.encoding_cache[key]

    def _create_predictor(self, model: Any, handle: ModelHandle, candidates: Candidates) -> Predictor:
        precision = self.config.precision
        predictor = Predictor(
            model, handle.tokenizer, device=handle.device, precision=precision, token_ids=candidates.token_ids
        )
        if precision not in ("auto", predictor.precision):
            logger.warning(f"{handle.name} uses the reference backend, which runs in {predictor.precision}.")
        return predictor

    def _describe_settings(
        self,
        benchmark: LamaBenchmark,
        candidates: Candidates,
        relations: Sequence[RelationExamples],
        model_settings: ModelSettings,
    ) -> LamaSettings:
        rows = {relation.key: [example.row for example in relation.examples] for relation in relations}
        settings: LamaSettings = {
            "protocol": self.config.protocol,
            "data_sha256": benchmark.sha256,
            "relations": list(rows),
            **describe_limit(self.config.limit),
            **benchmark.settings,
            "vocab_sha256": hash_json(benchmark.words)[:16],
            "templates": {
                relation.key: relation.template.identity
                for relation in benchmark.relations
                if relation.template
            },
            "candidates": candidates.identity,
            "facts": {"n": sum(map(len, rows.values())), "sha256": hash_json(rows)},
            **model_settings,
        }
        if candidates.relevance_hash:
            settings["tilt"] = candidates.relevance_hash
        return settings

    def _describe_provenance(
        self,
        benchmark: LamaBenchmark,
        candidates: Candidates,
        predictor: Predictor,
        context: EvaluationContext,
        max_tokens: int,
    ) -> LamaProvenance:
        templates, tilt = self.config.templates, self.config.tilt
        return {
            "probed_together": context.model_labels,
            "data": benchmark.origin,
            "data_sha256": benchmark.sha256,
            "inputs": benchmark.hash_inputs(self.config),
            "vocab": benchmark.words_origin,
            "candidate_tokens": candidates.size,
            "templates": str(Path(templates).expanduser().absolute()) if templates else None,
            "changed_templates": [
                relation.key for relation in benchmark.relations if relation.has_changed_template
            ],
            "relations_asked": self.config.relations_flag,
            "tilt": str(Path(tilt).expanduser().absolute()) if isinstance(tilt, str | Path) else None,
            "max_tokens": max_tokens,
            **predictor.describe_backend(),
        }


def _get_setup_key(handle: ModelHandle) -> tuple[int, str]:
    """Return a key that is equal for models that differ only in their weights."""
    return id(handle.tokenizer), handle.model_sha256
