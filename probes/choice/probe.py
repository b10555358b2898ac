"""The base class of every ranking benchmark. A subclass only reads its data."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

from ...core.config import format_flags, get_option_specs
from ...core.errors import InputError
from ...core.identity import describe_limit
from ...core.io.hashing import hash_json
from ...core.models.kinds import get_model_kind
from ...core.models.source import ModelSource
from ...core.records import Result
from ...core.statements import OptionScorer
from ..base import Evaluation, Probe
from ..config import MultiModelArguments
from ..context import EvaluationContext
from ..facts.display import print_metrics
from ..model_handle import BaseModelHandle, ModelHandle
from ..served_handle import SERVED_PRECISION, ServedModelHandle, resolve_served_models
from ..shards import Shard
from .benchmark import RankingBenchmark, RankingRelation
from .config import RankingConfig
from .error_analysis import check_wrong_answers_path, write_wrong_answers
from .prompts import ContextBuilder
lazy from ...core.scoring import make_scorer
lazy from ..facts.evaluation import TaskMetadata, evaluate_shards
lazy from .items import RANKING_METRICS, OptionRanker
lazy from .option_set import build_option_set

MAX_STATEMENTS = 10**9
# These bound a shard's memory. Under `masks` scoring, the options share one forward pass.
SHARD_STATEMENTS = 2**13
MASKS_SHARD_STATEMENTS = 2**20
MAX_SHARD_QUESTIONS = 2048
SERVED_SHARD_STATEMENTS = 2**9  # bounds the work that a failed request loses


@dataclass(frozen=True)
class RankingData:
    benchmark: RankingBenchmark  # with all questions
    relations: list[RankingRelation]  # with the questions to evaluate, in the same order


class RankingProbe[Config: RankingConfig](Probe[Config, RankingData]):
    """Scores every option of every question, and ranks the correct ones."""

    @abstractmethod
    def read_benchmark(self) -> RankingBenchmark:
        """Read the data. `--relations` and `--limit` are applied afterwards.

        A large benchmark can save time by reading only the relations in `self.config.relation_names`.
        """

    @property
    def task(self) -> str:
        return self.name

    def build_rerun_command(self, origin: str) -> list[str]:
        """Return the arguments of `probe` that reproduce the result, without the models."""
        base_names = {spec.name for spec in get_option_specs(RankingConfig)} | {"data"}
        extra_flags = {
            spec.label.removeprefix("--"): getattr(self.config, spec.name)
            for spec in get_option_specs(self.config_class)
            if spec.flag and spec.name not in base_names
        }
        data = origin if getattr(self.config, "data", None) else None
        return [self.name, *format_flags({"data": data}), *self.format_selection_flags(extra_flags)]

    def format_selection_flags(self, extra_flags: dict[str, Any]) -> list[str]:
        config = self.config
        return format_flags(
            {
                "relations": config.relations_flag,
                **extra_flags,
                "limit": config.limit,
                "scoring": config.scoring,
            }
        )

    def resolve_models(self, models: MultiModelArguments) -> dict[str, ModelSource]:
        return resolve_served_models(models) if self.config.endpoint else super().resolve_models(models)

    def load_data(self) -> RankingData:
        if self.config.wrong:
            check_wrong_answers_path(Path(self.config.wrong).expanduser())
        benchmark = self.read_benchmark().select_relations(self.config.relation_names)
        relations = [relation.select_questions(self.config.limit) for relation in benchmark.relations]
        if not any(relation.questions for relation in relations):
            skip_counts = sum((relation.skip_counts for relation in relations), Counter())
            reasons = "; ".join(f"{reason} ({count:,})" for reason, count in skip_counts.items())
            raise InputError(f"No fact can be evaluated: {reasons or 'there are none'}.")
        return RankingData(benchmark, relations)

    def prepare_model(self, source: ModelSource, name: str, *, is_only_model: bool) -> Any:
        if self.config.endpoint:
            return ServedModelHandle.prepare(source.location, name, self.config, self.config.runs_directory)
        source = replace(source, as_discriminator=self.config.scoring == "discriminator")
        return super().prepare_model(source, name, is_only_model=is_only_model)

    def filter_data(self, data: RankingData, handles: Sequence[ModelHandle]) -> RankingData:
        statement_count = sum(
            len(relation.options) * sum(len(question.templates) for question in relation.questions)
            for relation in data.relations
        )
        shares_forward_pass = (self.config.scoring or data.benchmark.scoring) == "masks" and all(
            not self.config.endpoint and get_model_kind(handle.config) == "masked" for handle in handles
        )
        if statement_count > MAX_STATEMENTS and not shares_forward_pass:
            raise InputError(
                f"Scoring every option of every fact needs {statement_count:,} statements, and the limit is "
                f"{MAX_STATEMENTS:,}. Give fewer --options, or split the facts into relations."
            )
        for handle in handles:  # refuses a missing or broken chat template before any model is evaluated
            _create_context_builder(data.benchmark, handle)
        return data

    def evaluate(self, data: RankingData, context: EvaluationContext) -> Iterator[Evaluation]:
        handle: BaseModelHandle = context.handle
        context_builder = _create_context_builder(data.benchmark, context.handle)
        evaluate = partial(evaluate_shards, self._build_metadata(data, context_builder), context=context)
        build_shards = partial(_build_shards, data, context_builder)
        if isinstance(handle, ServedModelHandle):
            shards = list(build_shards(handle.scorer, SERVED_SHARD_STATEMENTS))
            yield evaluate(shards, precision=SERVED_PRECISION, backend={}, scoring=handle.scorer.name)
            return
        scorer = make_scorer(
            context.load_model(),
            context.handle.tokenizer,
            scoring=self.config.scoring or data.benchmark.scoring,
            device=context.handle.device,
            precision=self.config.precision,
        )
        max_statements = MASKS_SHARD_STATEMENTS if scorer.name == "masks" else SHARD_STATEMENTS
        shards, predictor = list(build_shards(scorer, max_statements)), scorer.predictor
        yield evaluate(
            shards, precision=predictor.precision, backend=predictor.describe_backend(), scoring=scorer.name
        )

    def write_outputs(self, results: Sequence[Result]) -> None:
        if self.config.wrong:
            write_wrong_answers(results, Path(self.config.wrong).expanduser())

    def print_result(self, result: Result) -> None:
        print_metrics(result)

    def _build_metadata(self, data: RankingData, context_builder: ContextBuilder | None) -> TaskMetadata:
        benchmark, limit = data.benchmark, self.config.limit
        templates = [
            [[template.text for template in question.templates] for question in relation.questions]
            for relation in benchmark.relations
        ]
        settings = describe_limit(limit) | {"templates": hash_json(templates)[:16], **benchmark.settings}
        if context_builder and context_builder.chat_template:
            settings["chat_template"] = context_builder.chat_template.content_hash
        labels = {metric: RANKING_METRICS[metric].label for metric in benchmark.metrics}
        return TaskMetadata(
            task=self.task,
            title=benchmark.title,
            metric_labels=labels | {"chance": "Chance", "majority": "Majority"},
            report_metrics=list(benchmark.metrics),
            mean_over=benchmark.mean_over,
            relation_hashes={
                benchmark.get_score_key(relation): benchmark.hash_relation(relation)
                for relation in benchmark.relations
            },
            skip_counts={
                benchmark.get_score_key(relation): relation.skip_counts for relation in data.relations
            },
            partial=benchmark.partial if limit is None else [*benchmark.partial, f"--limit {limit}"],
            data_origin=benchmark.origin,
            input_hashes=benchmark.input_hashes,
            rerun_command=self.build_rerun_command(benchmark.origin),
            settings=settings,
            input_columns=benchmark.input_columns,
        )


def _create_context_builder(benchmark: RankingBenchmark, handle: ModelHandle) -> ContextBuilder | None:
    if benchmark.example_count or benchmark.use_chat_template:
        return ContextBuilder(handle, use_chat_template=benchmark.use_chat_template)
    return None


def _build_shards(
    data: RankingData, context_builder: ContextBuilder | None, scorer: OptionScorer, max_statements: int
) -> Iterator[Shard]:
    for relation, full_relation in zip(data.relations, data.benchmark.relations, strict=True):
        if not relation.questions:
            continue
        option_set = build_option_set(scorer, relation)
        ranker = OptionRanker(scorer, data.benchmark, full_relation, option_set, context_builder)
        spelling_count = sum(map(len, option_set.spellings))
        max_template_count = max(len(question.templates) for question in relation.questions)
        shard_size = max(1, min(MAX_SHARD_QUESTIONS, max_statements // (spelling_count * max_template_count)))
        for questions in batched(relation.questions, shard_size, strict=False):
            statement_count = spelling_count * sum(len(question.templates) for question in questions)
            yield Shard(statement_count, partial(ranker.rank_options, questions))
