"""Produces the results of one model and task: looks them up, or trains and evaluates."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache, cached_property, partial
from typing import Any

from ...core.io.hashing import hash_json
from ...core.models.source import ModelSource
from ...core.records import Result
from ..base import Evaluation
from ..context import EvaluationContext
from .directory import FinetuneDirectory, open_finetune_directory
from .evaluation import TrainingReport, evaluate_model
from .formats.base import TrainingFeatures
from .job import FinetuneJob, ResultRequest
from .lookup import find_stored_result
from .training import finetune_model, summarize_training


class FinetuneRunner:
    """Runs on every rank. All ranks train and evaluate; rank 0 alone accesses the run's directory."""

    def __init__(self, job: FinetuneJob, context: EvaluationContext, data_seconds: float) -> None:
        self._job = job
        self._distributed = context.distributed
        self._verbose = context.progress
        self._data_seconds = data_seconds  # reading and tokenizing, which count in every result's timing

    def run_seed(self, seed: int) -> Iterator[Evaluation | Result]:
        """Yield one result per evaluation set. The caller must save each before resuming the generator."""
        job, distributed = self._job, self._distributed
        requests = job.build_requests(seed)
        request_hash = hash_json([[request.settings for request in requests], job.handle.fingerprint])
        for request in requests:
            distributed.check_same_values(request.settings, f"data or settings for the task {job.task.name}")
        distributed.check_same_values({"their number": len(requests)}, "evaluation sets")
        if job.task.config.eval_only:
            yield from map(partial(self._evaluate_request, job.load_model(seed), None), requests)
            return
        settings = requests[0].settings
        with open_finetune_directory(job.handle, job.task, settings, request_hash, distributed) as directory:
            find_result = partial(find_stored_result, job, directory=directory, verbose=self._verbose)
            stored_results = distributed.run_on_rank_zero(lambda: list(map(find_result, requests)))
            if all(stored_results):
                yield from filter(None, stored_results)
                distributed.run_on_rank_zero(directory.remove_if_stale)
            else:
                yield from self._train_and_evaluate(requests, directory)

    @cached_property
    def _training_features(self) -> TrainingFeatures:
        start_time = time.perf_counter()
        features = self._job.trainable_format.build_training_features(self._job.tokenization)
        self._data_seconds += time.perf_counter() - start_time
        return features

    def _train_and_evaluate(
        self, requests: Sequence[ResultRequest], directory: FinetuneDirectory
    ) -> Iterator[Evaluation]:
        job, run_on_rank_zero = self._job, self._distributed.run_on_rank_zero
        with ExitStack() as exit_stack:
            keep_model = job.task.config.keep_model
            run_on_rank_zero(lambda: directory.acquire(job.handle, exit_stack, keep_model=keep_model))
            state, model = finetune_model(job, self._training_features, directory, self._distributed)
            # Evaluation uses eager attention, but a copy of a model in memory keeps the caller's choice.
            if model is not None and model.config._attn_implementation != "eager":
                model = None

            def build_report() -> TrainingReport:
                summary = summarize_training(state, self._training_features, directory)
                kept_model_path = directory.model_path.absolute() if directory.is_pinned else None
                return TrainingReport(summary, state.metadata, kept_model_path)

            report = run_on_rank_zero(build_report)

            @cache
            def load_saved_model() -> Any:
                return job.task_format.load_trained_model(ModelSource.find(directory.model_path, None))

            def evaluate_saved_model(request: ResultRequest) -> Evaluation:
                return self._evaluate_request(load_saved_model(), report, request)

            for request in requests:
                if model is None:  # only rank 0 has the saved model
                    yield run_on_rank_zero(partial(evaluate_saved_model, request))
                else:
                    yield self._evaluate_request(model, report, request)
            run_on_rank_zero(directory.remove_unless_pinned)

    def _evaluate_request(
        self, model: Any, training: TrainingReport | None, request: ResultRequest
    ) -> Evaluation:
        return evaluate_model(
            self._job, model, request, training, data_seconds=self._data_seconds, verbose=self._verbose
        )
