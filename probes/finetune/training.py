"""Fine-tunes a model with the shared training loop."""

from contextlib import nullcontext
from typing import Any, cast

import numpy as np
import torch

from ...core.backends.checks.training import get_saved_fallback, select_training_path
from ...core.distributed import DistributedContext
from ...core.errors import InputError
from ...core.io.text import read_json_lines
from ...core.logs import get_logger
from ...core.markdown import escape_markdown, format_table
from ...core.models.layout import LOG_FILE
from ...core.result_schemas import FinetuneTrainingSummary
from ...core.training.bundle import ModelBundle
from ...core.training.job import TrainingJob
from ...core.training.loop import handle_out_of_memory, train
from ...core.training.state import TrainingProgress, TrainingState
from .config import FinetuneRecipe
from .directory import FinetuneDirectory
from .formats.base import TrainingFeatures
from .job import FinetuneJob
from .steps import TaskStepSource

logger = get_logger(__name__)

_MAX_LOSS_CURVE_POINTS = 100


def finetune_model(
    job: FinetuneJob,
    features: TrainingFeatures,
    directory: FinetuneDirectory,
    distributed: DistributedContext,
) -> tuple[TrainingState, Any | None]:
    """Train from the latest checkpoint in the locked `directory`, and save the final model there.

    Returns:
        The final state, and the trained model on the CPU. The model is None if training was already finished.
    """
    handle, task = job.handle, job.task
    settings = directory.training_settings | {"start": handle.fingerprint[:16]}
    saved_state = distributed.run_on_rank_zero(lambda: directory.read_matching_state(settings))
    if saved_state and distributed.run_on_rank_zero(lambda: directory.is_finished):
        distributed.run_on_rank_zero(directory.remove_superseded)
        job.source.clear_cache()
        return saved_state, None
    metadata = {
        "start": handle.name,
        "task": f"{task.probe_name} {task.name}",
        "head": job.trainable_format.model_head,
        "rows": len(task.splits.train),
    }
    state = TrainingState(
        settings=settings,
        progress=saved_state.progress if saved_state else TrainingProgress(),
        metadata=metadata | get_saved_fallback(saved_state),
    )
    with (
        torch.cuda.device(handle.device) if handle.device.type == "cuda" else nullcontext(),
        handle_out_of_memory(directory),
    ):
        model = job.load_model(state.settings["seed"]).to(handle.device).requires_grad_()
        training_job = _build_training_job(job, model, features, state, distributed)
        train(training_job, state, directory, task.config.build_monitoring_config(), distributed)
    model.zero_grad()
    return state, model.cpu().eval()  # evaluation makes its own copy on a GPU, in its own precision


def _build_training_job(
    job: FinetuneJob,
    model: Any,
    features: TrainingFeatures,
    state: TrainingState,
    distributed: DistributedContext,
) -> TrainingJob:
    recipe, tokenizer = job.task.recipe, job.handle.tokenizer
    seed, label = state.settings["seed"], state.metadata["task"]
    step_source = TaskStepSource(
        task_format=job.trainable_format,
        features=features,
        backend=job.trainable_format.create_backend(model, tokenizer, job.precision),
        batch_size=recipe.batch_size,
        seed=seed,
        distributed=distributed,
    )
    step_count = _count_steps(recipe, step_source.sampler.steps_per_epoch)

    def select_backend() -> None:
        progress = state.progress
        samples = step_source.build_loss_samples(progress.step)
        select_training_path(samples, step_source.backends, model.parameters(), state, distributed)
        if job.task.config.progress and distributed.is_rank_zero:
            resumption = f", resuming after step {progress.step:,}" if progress.step else ""
            logger.info(
                f"Fine-tuning {job.handle.name} on {label}, seed {seed}: "
                f"{step_count:,} steps on {progress.hardware[-1]}{resumption}."
            )

    return TrainingJob(
        bundle=ModelBundle(model, tokenizer),
        step_count=step_count,
        build_step=step_source.build_step,
        seed=seed,
        optimizer_config=recipe.build_optimizer_config(),
        build_model_card=_build_model_card,
        prepare=select_backend,
        label=label,
    )


def _count_steps(recipe: FinetuneRecipe, steps_per_epoch: int) -> int:
    step_count = recipe.build_optimizer_config().resolve_step_count(
        recipe.steps, recipe.epochs, steps_per_epoch
    )
    if step_count == 0:
        raise InputError(f"--epochs {recipe.epochs:g} rounds to 0 steps. Raise it.")
    return step_count


def summarize_training(
    state: TrainingState, features: TrainingFeatures, directory: FinetuneDirectory
) -> FinetuneTrainingSummary:
    progress = state.progress
    example_count, speed = progress.counts["examples"], progress.tokens_per_second
    summary = {
        "rows": state.metadata["rows"],
        "sequences": len(features.inputs),
        **features.truncation_counts,
        "steps": progress.step,
        "epochs": example_count / len(features.inputs),
        "losses": _read_loss_curve(directory),
        "seconds": round(progress.seconds, 3),
        "tokens_per_second": speed,
        "examples_per_second": speed and speed * example_count / progress.counts["tokens"],
        "peak_gpu_bytes": progress.peak_gpu_bytes,
        "hardware": progress.hardware,
    }
    return cast(FinetuneTrainingSummary, summary)


def _read_loss_curve(directory: FinetuneDirectory) -> list[list[float]]:
    """Return [last step, mean loss] for each of up to `_MAX_LOSS_CURVE_POINTS` segments of the log."""
    path = directory.path / LOG_FILE
    entries = [(entry["step"], entry["loss"]) for _, entry in read_json_lines(path)] if path.exists() else []
    if not entries:
        return []
    segments = np.array_split(np.array(entries), min(len(entries), _MAX_LOSS_CURVE_POINTS))
    return [[int(segment[-1, 0]), round(float(segment[:, 1].mean()), 5)] for segment in segments]


def _build_model_card(state: TrainingState) -> str:
    metadata = state.metadata
    rows = [
        [name.replace("_", " "), escape_markdown(str(value))]
        for name, value in state.settings.items()
        if value is not None
    ]
    paragraphs = [
        "---\nlibrary_name: transformers\ntags:\n- factlab\n---",
        f"# {escape_markdown(metadata['start'])}, fine-tuned on {metadata['task']}",
        f"Trained with factlab on {metadata['rows']:,} rows for {state.progress.step:,} steps, with AdamW "
        f"and linear decay. It loads with `AutoModel{metadata['head']}` and `AutoTokenizer`.",
        format_table(["Setting", "Value"], rows),
        escape_markdown(f"Trained on {'; then on '.join(state.progress.hardware)}."),
    ]
    return "\n\n".join(paragraphs) + "\n"
