"""The probe of `probe lama --variant`."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import batched
from pathlib import Path
from typing import Any

from ....core.config import format_flags
from ....core.errors import InputError
from ....core.identity import describe_limit
from ....core.io.hashing import hash_json
from ....core.metrics import METRIC_LABELS
from ....core.models.context_length import get_max_tokens
from ....core.records import Result
from ....core.result_schemas import CandidateSettings
from ....core.tokenization.prompt_encoders import CausalEncoder, create_prompt_encoder
from ...base import Evaluation
from ...context import EvaluationContext
from ...facts.display import print_metrics
from ...model_handle import ModelHandle
from ...shards import Shard
from ..coverage import find_partial_reasons, summarize_partial_reasons
from ..data import locate_data
from ..examples import count_hidden_subjects
from ..official import SENTENCE_DATASETS
from ..probe import LamaData, LamaProbe
from .contrasts import add_subjectless_contrasts
from .misprimed import load_misprimed
from .negated import add_negations, fetch_negated_data
from .uhn import filter_guessable
lazy from ...facts.evaluation import TaskMetadata, evaluate_shards
lazy from .items import VariantEvaluator

_SHARD_SIZE = 256  # examples; two rows of logits are held for each
_TITLES = {
    "uhn": "LAMA-UHN",
    "negated": "Negated LAMA",
    "misprimed": "Misprimed LAMA",
    "bias": "LAMA's template bias",
}
# Reports show the first three of each.
_METRIC_LABELS: dict[str, dict[Any, str]] = {
    "uhn": {metric: METRIC_LABELS[metric] for metric in ("p@1", "mrr", "p@10")},
    "negated": {
        "same_top": "Same answer",
        "spearman": "Rank correlation",
        "p@1": "Plain P@1",
        "contrast_p@1": "Negated P@1",
    },
    "misprimed": {"contrast_p@1": "Primed P@1", "p@1": "Plain P@1", "same_top": "Same answer"},
    "bias": {
        "debiased_p@1": "Debiased P@1",
        "p@1": "Plain P@1",
        "contrast_p@1": "No-subject P@1",
        "debiased_mrr": "Debiased MRR",
        "mrr": "Plain MRR",
        "contrast_mrr": "No-subject MRR",
    },
}


class VariantProbe(LamaProbe):
    @cached_property
    def _data_paths(self) -> tuple[Path, Path | None]:
        needs_download = self.config.variant == "negated" and self.config.data is None
        return locate_data(self.config, fetch_negated_data() if needs_download else None)

    def download_data(self) -> None:
        if self.config.variant != "misprimed":
            super().download_data()

    def load_data(self) -> LamaData:
        config = self.config
        if config.variant == "misprimed":
            return load_misprimed(config)
        data = super().load_data()
        template_relations = [relation for relation in data.relations if relation.relation.template]
        if config.variant == "negated":
            relations = add_negations(data.relations, self._data_paths[0], config)
        elif not template_relations:
            raise InputError(f"--variant {config.variant} needs relations of T-REx or Google-RE.")
        elif config.variant == "uhn":
            relations = filter_guessable(template_relations, config)
        else:
            relations = list(map(add_subjectless_contrasts, template_relations))

        reasons = find_partial_reasons(relations, data.benchmark.words_origin, config)
        if config.variant != "negated":  # these datasets have no subjects, so they are not missing
            reasons |= {dataset: [] for dataset in SENTENCE_DATASETS}
        partial_reasons = summarize_partial_reasons(reasons)
        if any(relation.relation.has_changed_template for relation in relations):
            partial_reasons.append("templates that are not LAMA's")
        return LamaData(data.benchmark, relations, partial=partial_reasons)

    def filter_data(self, data: LamaData, handles: Sequence[ModelHandle]) -> LamaData:
        data = super().filter_data(data, handles)
        if not any(relation.examples for relation in data.relations):
            reasons = dict.fromkeys(reason for relation in data.relations for reason in relation.skip_counts)
            raise InputError(f"No fact can be evaluated: {'; '.join(reasons)}.")
        return data

    def evaluate(self, data: LamaData, context: EvaluationContext) -> Iterator[Evaluation]:
        handle, model = context.handle, context.load_model()
        candidates = data.candidates[handle.name]
        predictor = self._create_predictor(model, handle, candidates)
        encoder = create_prompt_encoder(handle.tokenizer, model.config)
        max_tokens = get_max_tokens(model, handle.tokenizer)
        evaluator = VariantEvaluator(str(self.config.variant), predictor, encoder, max_tokens, candidates)
        shards = [
            Shard(len(examples), partial(evaluator.evaluate_examples, relation.key, examples))
            for relation in data.relations
            for examples in batched(relation.examples, _SHARD_SIZE, strict=False)
        ]
        hidden_counts = count_hidden_subjects(data.relations) if isinstance(encoder, CausalEncoder) else {}
        partial_reasons = [
            f"the model cannot see the subject in {relation.key}"
            for relation in data.relations
            if hidden_counts.get(relation.key)
        ]
        metadata = self._build_metadata(data, candidates.identity)
        yield evaluate_shards(
            metadata,
            shards,
            context,
            precision=predictor.precision,
            backend=predictor.describe_backend(),
            scoring="one-token",
            partial=partial_reasons,
        )

    def print_result(self, result: Result) -> None:
        print_metrics(result)

    def _build_metadata(self, data: LamaData, candidates_identity: CandidateSettings) -> TaskMetadata:
        variant, benchmark = str(self.config.variant), data.benchmark
        relation_hashes = {}
        for relation in data.relations:
            facts, template = relation.relation.facts, relation.relation.template
            content = [[facts, template and template.text], candidates_identity]
            relation_hashes[relation.key] = hash_json(content)[:16]
        contrasts = [
            [(example.row, list(example.contrast)) for example in relation.examples]
            for relation in data.relations
        ]
        return TaskMetadata(
            task=variant,
            title=_TITLES[variant],
            metric_labels=_METRIC_LABELS[variant],
            report_metrics=list(_METRIC_LABELS[variant])[:3],
            mean_over="relations",
            relation_hashes=relation_hashes,
            skip_counts={relation.key: relation.skip_counts for relation in data.relations},
            partial=data.partial,
            data_origin=benchmark.origin,
            input_hashes={
                f"{variant} {key}": value for key, value in benchmark.hash_inputs(self.config).items()
            },
            rerun_command=self._build_rerun_command(),
            settings={
                **describe_limit(self.config.limit),
                **benchmark.settings,
                "candidates": candidates_identity,
                "questions": hash_json(contrasts)[:16],
            },
        )

    def _build_rerun_command(self) -> list[str]:
        config = self.config
        flags: dict[str, Any] = {
            "variant": config.variant,
            "relations": config.relations_flag,
            "limit": config.limit,
        }
        for name in ("data", "variant_data", "templates", "vocab"):
            if value := getattr(config, name):
                path = Path(value).expanduser()
                flags[name] = path.absolute() if path.exists() else value
        return ["lama", *format_flags(flags)]
