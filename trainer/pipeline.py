"""One invocation of a run: plan it, compare the plan with the saved state, build the job and train."""

import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from typing import Any

import torch

from ..core.backends.checks.training import get_saved_fallback, select_training_path
from ..core.corpus import Corpus
from ..core.corpus.versions import get_text_version
from ..core.distributed import DistributedContext
from ..core.errors import InputError
from ..core.identity import get_library_versions
from ..core.io.hashing import hash_json
from ..core.logs import get_logger
from ..core.models.context_length import get_max_positions
from ..core.models.precision import Precision, resolve_device, resolve_precision
from ..core.models.source import ModelSource
from ..core.relevance.matching import load_matching_table
from ..core.system import ceil_div
from ..core.training.bundle import ModelBundle
from ..core.training.config import MonitoringConfig
from ..core.training.directory import TrainingDirectory
from ..core.training.job import TrainingJob
from ..core.training.loop import handle_out_of_memory, train
from ..core.training.state import PAPER_MASKING_SETTINGS, TrainingProgress, TrainingState
from ..probes.finetune.tasks.base import FinetuneTask
from .arguments import PretrainArguments
from .config import MAX_LENGTH, PretrainRecipe
from .data.batch_builder import BatchBuilder
from .data.corpus import CorpusData, CorpusSource
from .data.dataset import exclude_parallel_text, load_pretraining_dataset
from .data.mixture import MixtureSchedule, SourceMixture, StepSource
from .data.parallel import ParallelData, ParallelSource
from .data.relevance import resolve_relevance_table
from .evaluations import create_held_out_evaluation, create_lama_evaluation
from .model_card import build_model_card
from .model_init import (
    InitialModel,
    check_length,
    copy_model_tokenizer,
    create_initial_model,
    init_frequency_bias,
    load_initial_model,
    resolve_tokenizer,
)
from .objectives import Objective, create_objective
from .objectives.translation import TranslationCriterion
from .tasks import TaskData, prepare_tasks

logger = get_logger(__name__)

_TASKS_ONLY_SETTINGS = PAPER_MASKING_SETTINGS | {"objective": "tasks", "masking": None}
_DEFAULT_EVALUATION_COUNT = 20
_MIN_EVALUATION_INTERVAL = 100  # steps


@dataclass(frozen=True, kw_only=True)
class PretrainRequest:
    """A run's arguments, with the inputs that were resolved before torch was imported.

    Attributes:
        objective: An instance of `arguments.objective`. None instantiates it without arguments.
    """

    arguments: PretrainArguments
    corpus: Corpus | Iterable[str] | None
    source: ModelSource | None
    tasks: Sequence[FinetuneTask]
    objective: Objective | None = None


@dataclass(frozen=True, kw_only=True)
class _RunPlan:
    """Everything that determines a run's result. Its models are still on the CPU.

    Attributes:
        bundle: The modules of `initial_model`, and the heads of the tasks.
    """

    arguments: PretrainArguments
    objective: Objective
    recipe: PretrainRecipe
    device: torch.device
    precision: Precision
    initial_model: InitialModel
    bundle: ModelBundle
    corpus: CorpusData | None
    tasks: Sequence[TaskData]
    parallel_texts: Sequence[ParallelData]
    schedule: MixtureSchedule
    step_count: int

    @property
    def corpus_step_count(self) -> int:
        return self.schedule.count_source_steps(self.step_count)[0] if self.corpus else 0

    @property
    def uses_frequency_bias(self) -> bool:
        return self.corpus is not None and self.initial_model.uses_frequency_bias


def run_pipeline(
    request: PretrainRequest, directory: TrainingDirectory, ranks: DistributedContext
) -> TrainingState:
    """Train to the last step, unless the run is finished, and return its state. The caller holds the lock."""
    arguments = request.arguments
    device = _select_device(request, ranks)
    with ExitStack() as exit_stack:
        if device.type == "cuda":
            exit_stack.enter_context(torch.cuda.device(device))
        exit_stack.enter_context(handle_out_of_memory(directory))
        plan = _plan_run(request, device, ranks, exit_stack)
        settings = _build_settings(plan)
        ranks.check_same_values({"their hash": hash_json(settings)}, "corpora, models or settings")
        saved_state = ranks.run_on_rank_zero(lambda: directory.read_matching_state(settings))
        if saved_state and ranks.run_on_rank_zero(lambda: directory.is_finished):
            ranks.run_on_rank_zero(directory.remove_superseded)
            if arguments.progress and ranks.is_rank_zero:
                logger.info(f"{directory.path} is finished already, with these settings.")
            return saved_state

        batch_builder = _create_batch_builder(plan)
        if batch_builder and plan.uses_frequency_bias:
            init_frequency_bias(plan.bundle, batch_builder.count_tokens())
        metadata = _build_metadata(plan, batch_builder)
        state = TrainingState(
            settings=settings,
            progress=saved_state.progress if saved_state else TrainingProgress(),
            metadata={"name": directory.path.name} | metadata | get_saved_fallback(saved_state),
        )
        job = _build_job(plan, batch_builder, state, ranks)
        if plan.corpus and batch_builder and ranks.is_rank_zero:
            plan.corpus.save_artifacts(batch_builder, directory.path)
            if arguments.progress:
                logger.info(metadata["text"])
        train(job, state, directory, arguments.select(MonitoringConfig), ranks)
        return state


def _select_device(request: PretrainRequest, ranks: DistributedContext) -> torch.device:
    """Return the requested device. With "auto", a single process stays on the GPU of a model in memory."""
    source, device_name = request.source, request.arguments.device
    if source and source.in_memory and source.in_memory[0].device.type != "cpu" and ranks.world_size == 1:
        return source.select_device(device_name)
    return resolve_device(device_name)


def _plan_run(
    request: PretrainRequest, device: torch.device, ranks: DistributedContext, exit_stack: ExitStack
) -> _RunPlan:
    """Load the models and the data. The corpus's tokens stay valid until `exit_stack` is closed."""
    arguments, source = request.arguments, request.source
    objective = request.objective or create_objective(arguments.objective)
    precision = resolve_precision(arguments.precision, device)
    if arguments.compile:
        _check_compiler(device)
    objective.resolve_masking(arguments.arm, arguments)  # rejects invalid options before any work
    corpus_tokenizer = resolve_tokenizer(objective, source, arguments.tokenizer, arguments.runs_directory)
    initial_model, recipe = _prepare_model(request, objective, corpus_tokenizer, device)
    bundle = initial_model.bundle

    tasks = prepare_tasks(request.tasks, bundle, source, recipe.batch_size, arguments.seed)
    parallel_texts = [
        ParallelData(
            number, paths, bundle.tokenizer, recipe, arguments.seed, get_text_version(request.corpus)
        )
        for number, paths in enumerate(arguments.parallel_files, start=1)
    ]
    corpus = _load_corpus_data(request, recipe, corpus_tokenizer, bundle, ranks, exit_stack)
    schedule = MixtureSchedule(corpus, [*tasks, *parallel_texts], arguments, recipe.batch_size)
    task_heads = {name: head for task in tasks for name, head in task.auxiliary_modules.items()}
    return _RunPlan(
        arguments=arguments,
        objective=objective,
        recipe=recipe,
        device=device,
        precision=precision,
        initial_model=initial_model,
        bundle=replace(bundle, auxiliary_modules={**bundle.auxiliary_modules, **task_heads}),
        corpus=corpus,
        tasks=tasks,
        parallel_texts=parallel_texts,
        schedule=schedule,
        step_count=recipe.optimizer_config.resolve_step_count(
            arguments.steps, recipe.epochs, schedule.steps_per_epoch
        ),
    )


def _check_compiler(device: torch.device) -> None:
    # Triton builds a small C module when it first runs.
    has_c_compiler = any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"]))
    if not (device.type == "cuda" and find_spec("triton") and has_c_compiler):
        raise InputError("--compile needs a CUDA GPU, Triton and a C compiler. Omit it on this machine.")


def _prepare_model(
    request: PretrainRequest, objective: Objective, corpus_tokenizer: Any, device: torch.device
) -> tuple[InitialModel, PretrainRecipe]:
    """Load or initialize the models, and return them with the recipe that applies to them."""
    arguments, source = request.arguments, request.source
    size = arguments.size or ("mini" if device.type == "cpu" else "base")
    recipe = arguments.resolve_recipe(None if source else size)
    tokenizer = copy_model_tokenizer(objective, corpus_tokenizer, recipe.length, from_scratch=source is None)
    if source:
        initial_model = load_initial_model(
            objective, source, tokenizer, dropout=arguments.dropout, seed=arguments.seed
        )
    else:
        initial_model = create_initial_model(
            objective, size, tokenizer, arguments.architecture, dropout=arguments.dropout, seed=arguments.seed
        )
        if not arguments.learning_rate:
            recipe = replace(recipe, learning_rate=recipe.learning_rate * objective.learning_rate_factor)
    if arguments.steps != 0:  # the probes may use every position that is trained
        model_tokenizer = initial_model.bundle.tokenizer
        model_tokenizer.model_max_length = max(model_tokenizer.model_max_length, recipe.length)
    return initial_model, recipe


def _load_corpus_data(
    request: PretrainRequest,
    recipe: PretrainRecipe,
    corpus_tokenizer: Any,
    bundle: ModelBundle,
    ranks: DistributedContext,
    exit_stack: ExitStack,
) -> CorpusData | None:
    if request.corpus is None:
        return None
    arguments = request.arguments
    progress = arguments.progress and ranks.is_rank_zero
    check_length(recipe.length, bundle.tokenizer, min(get_max_positions(bundle.model), MAX_LENGTH))
    user_table = None
    if arguments.relevance is not None:
        user_table = load_matching_table(arguments.relevance, corpus_tokenizer)
    dataset = exit_stack.enter_context(
        load_pretraining_dataset(
            request.corpus, corpus_tokenizer, recipe, arguments.held_out, progress=progress
        )
    )
    parallel_paths = [path for paths in arguments.parallel_files for path in paths]
    return CorpusData(
        corpus=request.corpus,
        dataset=exclude_parallel_text(dataset, parallel_paths, bundle.tokenizer),
        table=resolve_relevance_table(arguments.arm, user_table, dataset, ranks, progress=progress),
        has_user_table=user_table is not None,
    )


def _build_settings(plan: _RunPlan) -> dict[str, Any]:
    """Return the stored settings. A run resumes only if they are unchanged."""
    arguments, corpus_settings = plan.arguments, _TASKS_ONLY_SETTINGS
    if plan.corpus:
        masking = plan.objective.resolve_masking(arguments.arm, arguments)
        corpus_settings = {
            "arm": arguments.arm,
            **plan.corpus.build_settings(masking, arguments.smoothing_exponent),
        }
    return {
        **corpus_settings,
        **plan.objective.get_extra_settings(),
        **plan.schedule.settings,
        "start": plan.initial_model.identity,
        "seed": arguments.seed,
        "steps": plan.step_count,
        "batch_size": plan.recipe.batch_size,
        **asdict(plan.recipe.optimizer_config),
        "dropout": plan.initial_model.dropout,
        "frozen": plan.initial_model.frozen_summary,
        "precision": plan.precision,
    }


def _create_batch_builder(plan: _RunPlan) -> BatchBuilder | None:
    if plan.corpus is None:
        return None
    return BatchBuilder(
        plan.arguments.arm,
        plan.arguments,
        plan.recipe,
        plan.objective,
        plan.corpus.dataset,
        plan.corpus.table,
        plan.bundle.tokenizer,
        max_positions=get_max_positions(plan.bundle.model),
        model_config=plan.bundle.model.config,
        step_count=plan.corpus_step_count,
    )


def _build_metadata(plan: _RunPlan, batch_builder: BatchBuilder | None) -> dict[str, Any]:
    """Return the descriptions that are stored under `about`, and that do not affect resuming."""
    metadata = {}
    if plan.corpus and batch_builder:
        metadata = plan.corpus.build_metadata(batch_builder, plan.corpus_step_count)
        metadata["held_out_asked"] = plan.arguments.held_out
    if plan.initial_model.revision:
        metadata["start_revision"] = plan.initial_model.revision
    return metadata | {
        "start": plan.initial_model.description,
        "starts_at_frequencies": plan.uses_frequency_bias,
        "auto_class": plan.objective.auto_class,
        "parameters": sum(weight.numel() for weight in plan.bundle.get_named_parameters().values()),
        "versions": get_library_versions(),
    }


def _build_job(
    plan: _RunPlan, batch_builder: BatchBuilder | None, state: TrainingState, ranks: DistributedContext
) -> TrainingJob:
    """Move the models to the device, and bind the data sources and the evaluations to them."""
    arguments, bundle = plan.arguments, plan.bundle.to(plan.device)
    mixture = SourceMixture(plan.schedule, _create_step_sources(plan, batch_builder, ranks))
    backends, evaluations = list(mixture.backends), []
    if batch_builder and len(batch_builder.dataset.held_out):
        criterion = plan.objective.create_criterion(bundle, plan.precision, compiled=arguments.compile)
        backends += criterion.backends
        interval = arguments.eval_every or max(
            _MIN_EVALUATION_INTERVAL, ceil_div(plan.step_count, _DEFAULT_EVALUATION_COUNT)
        )
        evaluations.append(
            create_held_out_evaluation(criterion, batch_builder.build_held_out_batch(), interval)
        )
    if arguments.lama_every:
        language_model = plan.objective.get_language_model(bundle)
        evaluations.append(
            create_lama_evaluation(language_model, bundle.tokenizer, arguments, arguments.lama_every)
        )

    def run_self_check() -> None:
        progress = state.progress
        samples = mixture.iterate_loss_samples(progress.step)
        select_training_path(samples, backends, bundle.get_named_parameters().values(), state, ranks)
        if arguments.progress and ranks.is_rank_zero:
            name, hardware = state.metadata["name"], progress.hardware[-1]
            resuming = f", resuming after step {progress.step:,}" if progress.step else ""
            logger.info(f"Training {name} for {plan.step_count:,} steps on {hardware}{resuming}.")

    return TrainingJob(
        bundle=bundle,
        step_count=plan.step_count,
        build_step=mixture.build_step,
        seed=arguments.seed,
        optimizer_config=plan.recipe.optimizer_config,
        build_model_card=build_model_card,
        prepare=run_self_check,
        evaluations=evaluations,
    )


def _create_step_sources(
    plan: _RunPlan, batch_builder: BatchBuilder | None, ranks: DistributedContext
) -> list[StepSource]:
    """Return a source for each entry of `plan.schedule.sources`, in the same order."""
    bundle, precision = plan.bundle, plan.precision
    compiled, micro_batch_count = plan.arguments.compile, plan.arguments.accumulate
    sources: list[StepSource] = []
    if batch_builder:
        criterion = plan.objective.create_criterion(bundle, precision, compiled=compiled)
        sources.append(CorpusSource(batch_builder, criterion, ranks, micro_batch_count))
    sources += [task.create_source(bundle, precision, ranks) for task in plan.tasks]
    for parallel_text in plan.parallel_texts:
        assert batch_builder
        criterion = TranslationCriterion(bundle, precision, compiled=compiled)
        sources.append(
            ParallelSource(parallel_text, batch_builder.context, criterion, ranks, micro_batch_count)
        )
    return sources
