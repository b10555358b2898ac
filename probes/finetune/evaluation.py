"""Evaluates a fine-tuned model on one evaluation set, and describes how it was produced."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import orjson

from ...core.backends.checks.training import FALLBACK, FALLBACK_STEP
from ...core.distributed import get_distributed_context
from ...core.identity import compute_result_key
from ...core.io.atomic import atomic_write
from ...core.result_schemas import FinetuneProvenance, FinetuneTrainingSummary, TableProvenance, Timing
from ...core.terminal import ProgressCallback, progress_bar
from ...core.training.directory import read_training_state
from ...core.training.state import STEP_COUNT_PREFIX
from ..base import Evaluation
from ..shards import Shard, compute_shards
from .formats.base import TaskPredictor
from .job import FinetuneJob, ResultRequest
from .splits import TaskSplits
from .tasks.base import TaskScores
from .tasks.squad import SquadTask

_SHARD_EXAMPLES = 512  # independent of the number of ranks, because batching affects rounding


@dataclass(frozen=True)
class TrainingReport:
    """The part of a result that describes its fine-tuning."""

    summary: FinetuneTrainingSummary
    metadata: Mapping[str, Any]  # of the `TrainingState`
    kept_model_path: Path | None


def evaluate_model(
    job: FinetuneJob,
    model: Any,
    request: ResultRequest,
    training: TrainingReport | None,
    *,
    data_seconds: float,
    verbose: bool,
) -> Evaluation:
    """Evaluate `model`. `training` is None with `eval_only`, and `data_seconds` is added to the timing.

    The ranks of the current distributed context divide the examples.
    """
    start_time = time.perf_counter()
    handle, splits = job.handle, request.evaluation_set.splits
    # The recorded precision is that of the first training step or, without training, that of evaluation.
    precision = "fp32" if training and training.metadata.get(FALLBACK_STEP) == 0 else job.precision
    predictor = job.task_format.create_predictor(model, handle.tokenizer, handle.device, precision)
    if predictor.fallback_reason and not training:
        precision = predictor.precision
    get_distributed_context().check_same_values(
        {"precision": predictor.precision, "path": predictor.path}, "backends"
    )
    predictions, model_seconds = _predict_splits(job, predictor, splits, verbose=verbose)
    scores = job.task.compute_scores(splits, predictions)
    scoring_seconds = time.perf_counter() - start_time

    provenance = _describe_provenance(job, request, predictor, training)
    if precision != job.precision:
        request = replace(request, settings=request.settings | {"precision": precision})
        provenance["requested_precision"] = job.precision
    partial_reasons = list(splits.partial_reasons)
    if training and (epochs := training.summary["epochs"]) < 1:
        partial_reasons.append(f"{epochs:.2g} of an epoch")
    training_seconds = training.summary["seconds"] if training else 0
    timing = Timing(
        seconds=round(data_seconds + training_seconds + scoring_seconds, 3),
        scoring_seconds=round(scoring_seconds, 3),
        model_seconds=round(model_seconds, 3),
        items=len(scores.items),
    )
    return build_evaluation(job, request, scores, partial_reasons, provenance, timing)


def build_evaluation(
    job: FinetuneJob,
    request: ResultRequest,
    scores: TaskScores,
    partial_reasons: list[str],
    provenance: Mapping[str, Any],
    timing: Mapping[str, Any],
) -> Evaluation:
    """Return the evaluation for the runner to save. For SQuAD, also write the run's predictions file."""
    task, run = job.task, job.handle.run
    provenance = {
        **provenance,
        "departures": _get_recipe_overrides(job, request),
        "inputs": request.evaluation_set.splits.input_hashes,
    }
    if run and isinstance(task, SquadTask) and get_distributed_context().is_rank_zero:
        result_key = compute_result_key(task.probe_name, task.name, request.settings)
        path = run.directory / "predictions" / f"{result_key}.json"
        answers = dict(zip(scores.items["id"], scores.items["prediction"], strict=True))
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(orjson.dumps(answers))
        provenance["predictions"] = str(path.absolute())
    return Evaluation(
        probe_name=task.probe_name,
        task=task.name,
        settings=request.settings,
        scores={key: {**entry, "partial": partial_reasons} for key, entry in scores.entries.items()},
        items=scores.items,
        partial=partial_reasons,
        provenance=provenance,
        timing=timing,
    )


def _predict_splits(
    job: FinetuneJob, predictor: TaskPredictor[Any], splits: TaskSplits[Any], *, verbose: bool
) -> tuple[dict[str, Any], float]:
    """Return the predictions for each dev split, and the mean seconds that a rank spent in the model."""
    distributed, predictions, model_seconds = get_distributed_context(), {}, 0.0
    for key, examples in splits.dev.items():
        shards = [
            Shard(len(batch), partial(_predict_examples, job, predictor, batch))
            for batch in batched(examples, _SHARD_EXAMPLES, strict=False)
        ]
        with progress_bar(f"{job.handle.name} {job.task.name}", len(examples), show=verbose) as on_progress:
            outputs = compute_shards(shards, distributed, on_progress)
        predictions[key] = _concatenate_predictions([part for part, _ in outputs])
        model_seconds += sum(seconds for _, seconds in outputs) / distributed.world_size
    return predictions, model_seconds


def _predict_examples(
    job: FinetuneJob, predictor: TaskPredictor[Any], examples: Sequence[Any], on_progress: ProgressCallback
) -> tuple[Any, float]:
    """Return the predictions and the seconds spent in the model. `on_progress` counts examples."""
    features = job.task_format.encode_examples(examples, job.tokenization)
    examples_per_unit = len(examples) / features.work_size
    start_time = time.perf_counter()
    outputs = predictor.predict(features, lambda amount: on_progress(amount * examples_per_unit))
    seconds = time.perf_counter() - start_time
    return job.task_format.decode_outputs(outputs, features, examples, job.handle.tokenizer), seconds


def _concatenate_predictions(parts: Sequence[Any]) -> Any:
    """Join named tuples whose arrays and lists have a row for each example. Other fields are constants."""

    def concatenate_field(values: Sequence[Any]) -> Any:
        if isinstance(values[0], np.ndarray):
            return np.concatenate(values)
        return list(chain.from_iterable(values)) if isinstance(values[0], list) else values[0]

    return type(parts[0])(*map(concatenate_field, zip(*parts, strict=True)))


def _describe_provenance(
    job: FinetuneJob, request: ResultRequest, predictor: TaskPredictor[Any], training: TrainingReport | None
) -> FinetuneProvenance:
    config, evaluation_set = job.task.config, request.evaluation_set
    provenance: FinetuneProvenance = {
        "data": evaluation_set.splits.origin,
        "data_sha256": request.settings["data_sha256"],
        "limit": config.limit,
        "train_limit": config.train_limit,
        **cast(TableProvenance, config.table_arguments),
        "max_tokens": job.tokenization.max_length,
        "outputs": list(job.task.output_names),
        "path": predictor.path,
        "fallback": (training.metadata.get(FALLBACK) if training else None) or predictor.fallback_reason,
        "pretraining": _describe_pretraining(job),
        "departures": _get_recipe_overrides(job, request),
    }
    if evaluation_set.transfer_argument:
        provenance["transfer"] = evaluation_set.transfer_argument
    if training:
        provenance["training"] = training.summary
        provenance["kept_model"] = str(training.kept_model_path) if training.kept_model_path else None
    return provenance


def _get_recipe_overrides(job: FinetuneJob, request: ResultRequest) -> dict[str, Any]:
    """Return the settings that differ from the paper's recipe."""
    defaults = asdict(job.task.default_recipe) | {"stride": None, "threshold": 0}
    return {
        name: value
        for name, value in request.settings.items()
        if name in defaults and value not in (None, defaults[name])
    }


def _describe_pretraining(job: FinetuneJob) -> Literal["with the task", "without the task"] | None:
    """Return whether `pretrain` trained the model on the task, or None for a model from elsewhere."""
    state = read_training_state(job.source)
    if state is None or "objective" not in state.settings:
        return None
    has_task = STEP_COUNT_PREFIX + job.task.name in state.progress.counts
    return "with the task" if has_task else "without the task"
