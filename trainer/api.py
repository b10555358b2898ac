"""The functions behind `pretrain run`, `preview`, `distil` and `multitask`.

Everything that can be validated without torch is validated before it is imported.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.config import expand_arguments
from ..core.corpus.sources import Corpus, to_corpus, with_text_version
from ..core.corpus.versions import LEGACY_TEXT_VERSION, get_text_version, read_text_version
from ..core.distributed import DistributedContext, init_distributed
from ..core.errors import InputError
from ..core.io.atomic import check_writable
from ..core.logs import get_logger
from ..core.models.source import ModelSource
from ..core.runs import Run
from ..core.system import prefer_huge_pages
from ..core.training.directory import TrainingDirectory
from ..core.training.log import check_tensorboard
from ..probes.finetune.config import FinetuneConfig
from ..probes.finetune.tasks.base import FinetuneTask
from ..probes.finetune.tasks.registry import create_task
from .arguments import DistilArguments, MultitaskArguments, PretrainArguments, PreviewArguments
from .config import PretrainConfig
from .examples import PreviewExample, build_examples
from .trained_run import TrainedRun
lazy from ..core.training.corpus_reference import read_recorded_commits
lazy from .model_init import find_supporting_objective, load_initial_model, resolve_tokenizer
lazy from .objectives import Objective
lazy from .objectives.distillation import Distil, Teacher
lazy from .objectives.mlm import MaskedLM
lazy from .pipeline import PretrainRequest, run_pipeline

logger = get_logger(__name__)


@expand_arguments(PretrainArguments)
def pretrain(arguments: PretrainArguments) -> TrainedRun:
    """Train one arm into `runs/NAME/model`. An interrupted run resumes, and a finished one is returned.

    `corpus` is a `Corpus`, one path or any iterable of documents; with `tasks` it may be None. `start_from`
    may be a model in memory, which needs its `tokenizer` and is not modified.
    """
    return train_model(arguments)


@expand_arguments(PreviewArguments)
def preview(arguments: PreviewArguments) -> list[PreviewExample]:
    """Return the first batch of `examples` sequences, as `pretrain` would corrupt it. No model is loaded."""
    return preview_batch(arguments)


@expand_arguments(DistilArguments)
def distil(arguments: DistilArguments) -> TrainedRun:
    """Train a student on the predictions of `teacher`.

    The student is `start_from`, or else `layers` of the teacher's layers. Models in memory need their
    `tokenizer`, and are not modified.
    """
    return train_student(arguments)


@expand_arguments(MultitaskArguments)
def multitask(arguments: MultitaskArguments) -> TrainedRun:
    """Train one model on several tasks and, with a `corpus`, on a pretraining objective too."""
    return train_on_tasks(arguments)


def train_model(arguments: PretrainArguments, objective: Objective | None = None) -> TrainedRun:
    """Run `pretrain`. `objective` is the instance to use, for a class whose constructor takes arguments."""
    if arguments.tensorboard:
        check_tensorboard()
    corpus = None if arguments.corpus is None else to_corpus(arguments.corpus)
    run = Run(arguments.runs_directory, arguments.get_run_name(None if corpus is None else arguments.arm))
    tasks = _load_tasks(arguments)
    is_smoothed = arguments.resolved_sampling == "smoothed" or getattr(corpus, "languages", None)
    if arguments.smoothing is not None and not is_smoothed:
        raise InputError(
            "--smoothing is for corpora with languages, as in de=texts/, and for --sampling smoothed."
        )
    source = resolve_start_source(arguments.start_from, arguments.tokenizer, arguments.runs_directory)
    prefer_huge_pages()
    directory = TrainingDirectory(run.directory)
    with init_distributed(arguments.device) as ranks, ExitStack() as exit_stack:
        ranks.run_on_rank_zero(lambda: exit_stack.enter_context(lock_run(run, directory)))
        request = PretrainRequest(
            arguments=arguments,
            corpus=None if corpus is None else _restore_read_options(corpus, directory, ranks),
            source=source,
            tasks=tasks,
            objective=objective,
        )
        return TrainedRun(run.directory, run_pipeline(request, directory, ranks))


def preview_batch(arguments: PreviewArguments) -> list[PreviewExample]:
    source = resolve_start_source(arguments.start_from, arguments.tokenizer, arguments.runs_directory)
    return build_examples(replace(arguments, batch_size=arguments.examples), source)


def train_student(arguments: DistilArguments) -> TrainedRun:
    student = arguments.teacher if arguments.start_from is None else arguments.start_from
    pretrain_arguments = arguments.select(
        PretrainArguments,
        corpus=to_corpus(arguments.corpus),
        tokenizer=None if isinstance(student, str | Path) else copy.deepcopy(arguments.tokenizer),
        start_from=student,
    )
    teacher = _load_teacher(arguments)
    objective = Distil(teacher)
    return train_model(replace(pretrain_arguments, objective=type(objective)), objective)


def train_on_tasks(arguments: MultitaskArguments) -> TrainedRun:
    pretrain_arguments = arguments.select(
        PretrainArguments,
        objective=arguments.objective or "mlm",
        data=None,
        task_data=arguments.data,
        task_limit=arguments.limit,
    )
    if arguments.objective is None and arguments.start_from is not None:
        source = resolve_start_source(arguments.start_from, arguments.tokenizer, arguments.runs_directory)
        assert source
        prefer_huge_pages()
        objective_name = find_supporting_objective(source.get_config(arguments.runs_directory))
        pretrain_arguments = replace(pretrain_arguments, objective=objective_name or "mlm")
    return train_model(pretrain_arguments)


@contextmanager
def lock_run(run: Run, directory: TrainingDirectory) -> Iterator[None]:
    """Hold the run's lock. Raise `InputError` if the run has results that belong to another model."""
    if run.read_records() and not directory.is_finished:
        raise InputError(f"{run.directory} contains another model's results. Choose another --name.")
    check_writable(directory.model_path)
    with directory.lock():
        yield


def resolve_start_source(start_from: Any, tokenizer: Any, runs_directory: Path) -> ModelSource | None:
    """Return the source of `start_from`. Any model kind is allowed, because the objective checks it."""
    if start_from is None:
        return None
    is_saved = isinstance(start_from, str | Path)
    if not is_saved and (tokenizer is None or isinstance(tokenizer, str | Path)):
        raise InputError("A model in memory needs its tokenizer too, also in memory.")
    source = ModelSource.find(start_from if is_saved else (start_from, tokenizer), runs_directory)
    return replace(source, allows_any_kind=True)


def _load_tasks(config: PretrainConfig) -> list[FinetuneTask]:
    """Read the tasks that are trained on, and no others."""
    return [
        create_task(
            name,
            FinetuneConfig(
                data=config.task_data,
                length=config.length,
                train_limit=config.task_limit,
                accumulate=config.accumulate,
            ),
        )
        for name in config.task_names
    ]


def _load_teacher(arguments: DistilArguments) -> Teacher:
    source = resolve_start_source(arguments.teacher, arguments.tokenizer, arguments.runs_directory)
    if source is None:
        raise InputError("Pass a --teacher.")
    prefer_huge_pages()
    objective = MaskedLM()
    tokenizer = resolve_tokenizer(
        objective, source, None, arguments.runs_directory, error_prefix="Distillation takes"
    )
    initial_model = load_initial_model(objective, source, tokenizer, dropout=None, seed=0)
    model, student_layers = initial_model.bundle.model, None
    if arguments.start_from is None:
        student_layers = int(arguments.layers or max(1, model.config.num_hidden_layers // 2))
    return Teacher(
        model=model,
        tokenizer=tokenizer,
        identity=initial_model.identity,
        temperature=float(arguments.temperature),
        student_layers=student_layers,
    )


def _restore_read_options(
    corpus: Corpus | Iterable[str], directory: TrainingDirectory, ranks: DistributedContext
) -> Corpus | Iterable[str]:
    """Return `corpus` with the text version and the dataset commits with which the run started."""
    state, commits = ranks.run_on_rank_zero(
        lambda: (directory.read_latest_state(), read_recorded_commits(directory.path))
    )
    text_version = read_text_version(state.settings) if state else get_text_version(corpus)
    if text_version == LEGACY_TEXT_VERSION and ranks.is_rank_zero:
        logger.warning(
            f"{directory.path} keeps the preprocessing of factlab 0.5: text is not normalized or unwrapped, "
            "and copies of held-out documents are trained on. A new run has none of these faults."
        )
    if isinstance(corpus, Corpus):
        return corpus.with_read_options(text_version, commits)
    return with_text_version(corpus, text_version)
