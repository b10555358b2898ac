"""Reproduces the initial models and the batches of a run from scratch, without training."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from factlab.core.corpus.sources import to_corpus
from factlab.core.training.bundle import ModelBundle
from factlab.trainer import PretrainConfig
from factlab.trainer.config import MAX_POSITIONS, Arm
from factlab.trainer.data.batch_builder import BatchBuilder, open_batch_builder
from factlab.trainer.model_init import copy_model_tokenizer, create_initial_model, load_tokenizer
from factlab.trainer.objectives import Batch, Objective, ObjectiveContext, TextBatch, create_objective


@dataclass(frozen=True)
class BatchReplay:
    config: PretrainConfig
    batch_builder: BatchBuilder

    @property
    def objective(self) -> Objective:
        return self.batch_builder.objective

    @property
    def context(self) -> ObjectiveContext:
        return self.batch_builder.context

    def build_text(self, step_index: int) -> TextBatch:
        return self.batch_builder.select_text(step_index)

    def build_batch(self, step_index: int) -> Batch:
        return self.batch_builder.build_batch(step_index)

    def init_model(self) -> ModelBundle:
        config = self.config
        return create_initial_model(
            self.objective,
            config.size or "mini",
            self.context.tokenizer,
            config.architecture,
            dropout=config.dropout,
            seed=config.seed,
        ).bundle


@contextmanager
def replay_batches(
    arm: Arm, corpus: Any, tokenizer: Any, objective: str | type | Objective = "mlm", **options: Any
) -> Iterator[BatchReplay]:
    """Yield the replay of the run with these `options`, which are fields of `PretrainConfig`."""
    if isinstance(objective, Objective):
        config = PretrainConfig(objective=type(objective), progress=False, **options)
    else:
        config = PretrainConfig(objective=objective, progress=False, **options)
        objective = create_objective(objective)
    recipe = config.resolve_recipe(config.size)
    corpus_tokenizer = load_tokenizer(tokenizer, config.runs_directory)
    with open_batch_builder(
        arm,
        to_corpus(corpus),
        config,
        recipe,
        objective,
        corpus_tokenizer,
        max_positions=MAX_POSITIONS,
        model_tokenizer=copy_model_tokenizer(objective, corpus_tokenizer, recipe.length, from_scratch=True),
    ) as batch_builder:
        yield BatchReplay(config, batch_builder)
