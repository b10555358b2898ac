"""Saves a copy of a masked model with fewer layers, heads or units, or with low-rank embeddings."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

lazy import torch

from ...core.config import expand_arguments
from ...core.corpus.sources import Corpus, to_corpus
from ...core.errors import InputError
from ...core.io.atomic import atomic_directory
from ...core.models.fingerprint import compute_fingerprint
from ...core.models.loading import silence_transformers
from ...core.models.source import ModelSource
from ...core.runs import Run
from ...core.system import prefer_huge_pages
from ...core.training.bundle import ModelBundle
from ...core.training.directory import TrainingDirectory
from ..api import lock_run, resolve_start_source
from .config import PruningConfig, ShrinkConfig
from .summary import ShrinkSummary, write_summary
lazy from ..model_init import load_initial_model, resolve_tokenizer
lazy from ..objectives.mlm import MaskedLM
lazy from . import pruning
lazy from .importance import measure_importance


@expand_arguments(ShrinkConfig)
def shrink(config: ShrinkConfig) -> dict[str, Any]:
    """Save a compressed copy of a masked model as `runs/NAME/model`, and return its summary.

    `start_from` is a Hub id, a directory, a run's name, or a model in memory with its `tokenizer`. It is not
    modified. `corpus` is a `Corpus`, a path or an iterable of documents.
    """
    return create_shrunk_run(config)


def create_shrunk_run(config: ShrinkConfig) -> dict[str, Any]:
    """Return the saved `ShrinkSummary`, with the run's name as "run" and the model's path as "model"."""
    source = resolve_start_source(config.start_from, config.tokenizer, config.runs_directory)
    if source is None:
        raise InputError("Pass the model to shrink as `start_from`.")
    corpus = None if config.corpus is None else to_corpus(config.corpus)
    name = "-".join([source.default_name, *config.name_parts]) if config.name is None else config.name
    run = Run(config.runs_directory, name)
    directory = TrainingDirectory(run.directory)
    prefer_huge_pages()
    with lock_run(run, directory):
        if directory.is_finished or directory.list_checkpoints():
            raise InputError(
                f"{run.directory} has a model already, and none is ever replaced. Choose another --name."
            )
        bundle, summary = _compress_model(source, corpus, config)
        with silence_transformers(), atomic_directory(directory.model_path) as temporary_directory:
            bundle.save(temporary_directory)
            write_summary(temporary_directory, run.name, summary)
    return {"run": run.name, "model": str(directory.model_path), **summary}


def _compress_model(
    source: ModelSource, corpus: Corpus | Iterable[str] | None, config: ShrinkConfig
) -> tuple[ModelBundle, ShrinkSummary]:
    objective = MaskedLM()
    tokenizer = resolve_tokenizer(
        objective, source, None, config.runs_directory, error_prefix="Shrinking takes"
    )
    initial = load_initial_model(objective, source, tokenizer, dropout=None, seed=0)
    model = initial.bundle.model
    initial_parameter_count = model.num_parameters()
    embedding_size = model.get_input_embeddings().weight.shape[1]
    if config.rank and config.rank > embedding_size:
        raise InputError(f"--rank {config.rank} is above the model's embedding size, {embedding_size}.")

    layer_indices = None
    redundant_count = 0  # parameters that are still stored, but are zeroed or determined by the others
    with torch.random.fork_rng([]):  # rebuilding a model draws initial weights
        if config.layers is not None:
            layer_indices = pruning.select_evenly_spaced(model.config.num_hidden_layers, config.layers)
            model = pruning.prune_layers(model, layer_indices)
        if corpus is not None:
            model, redundant_count = _prune_by_importance(model, tokenizer, corpus, config)
    if config.rank:
        redundant_count += pruning.truncate_embedding_rank(model, config.rank)

    settings = asdict(config.select(PruningConfig)) | {
        "start": initial.identity,
        "kept_layers": layer_indices,
    }
    summary = ShrinkSummary(
        start=initial.description,
        settings=settings,
        fingerprint=compute_fingerprint(model, tokenizer)[:16],
        parameters_before=initial_parameter_count,
        parameters=model.num_parameters(),
        free_parameters=model.num_parameters() - redundant_count,
    )
    return replace(initial.bundle, model=model), summary


def _prune_by_importance(
    model: Any, tokenizer: Any, corpus: Corpus | Iterable[str], config: ShrinkConfig
) -> tuple[Any, int]:
    """Return the model with its heads and units pruned, and the number of zeroed parameters."""
    blocks = pruning.get_unique_blocks(model)
    total_heads = len(blocks) * model.config.num_attention_heads
    head_count = _resolve_keep_count("--keep-heads", config.keep_heads, total_heads)
    unit_count = _resolve_keep_count("--keep-units", config.keep_units, blocks[0].contract.weight.shape[1])
    importance = measure_importance(model, tokenizer, corpus, config)
    zeroed_count = pruning.zero_heads(model, importance.heads, head_count) if head_count else 0
    if unit_count:
        model = pruning.prune_units(model, importance.units, unit_count)
    return model, zeroed_count


def _resolve_keep_count(flag: str, fraction: float | None, total: int) -> int | None:
    if fraction is None:
        return None
    keep_count = round(fraction * total)
    if not keep_count:
        raise InputError(f"{flag} {fraction:g} keeps none of {total:,}. Pass a larger fraction.")
    return keep_count
