"""The batches of a corpus, as a pure function of the seed and the step. No model is needed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from ...core.corpus import Corpus
from ...core.data.mixing import create_sampler
from ...core.data.ragged import RaggedArray
from ...core.data.samplers import RandomStream, create_rng
from ...core.distributed import DistributedContext
from ...core.relevance.table import RelevanceTable
from ...core.tokenization.encoding import get_special_token_ids
from ...core.tokenization.prompt_encoders import find_sentinels, find_start_token_id
from ..config import Arm, PretrainConfig, PretrainRecipe
from ..masking.boundaries import TextBoundaries
from ..masking.masker import Masker
from ..masking.schemes import create_segmenter, load_phrases
from ..masking_config import MaskingConfig
from ..objectives import Batch, Objective, ObjectiveContext, TextBatch
from .dataset import PretrainingDataset, load_pretraining_dataset
from .relevance import resolve_relevance_table
from .weighting import TokenWeighting, compute_token_weighting


class BatchBuilder:
    """Samples sequences from a dataset, and corrupts them with an objective.

    Attributes:
        weighting: The arm's masking rates and loss weights.
        phrases: The token ids of the phrases of `--masking phrase`, and otherwise None.
    """

    def __init__(
        self,
        arm: Arm,
        config: PretrainConfig,
        recipe: PretrainRecipe,
        objective: Objective,
        dataset: PretrainingDataset,
        table: RelevanceTable | None,
        tokenizer: Any,
        *,
        max_positions: int,
        model_config: Any = None,
        step_count: int = 0,
    ) -> None:
        """Raise a `FactlabError` if `objective` cannot train on `dataset`.

        `tokenizer` is the model's. Mean rates are taken over `step_count` steps, or if that is 0 an epoch.
        """
        self.objective = objective
        self.dataset = dataset
        self.sampler = create_sampler(
            dataset.training, dataset.languages, config.smoothing_exponent, recipe.batch_size, config.seed
        )
        self._seed = config.seed
        self._step_count = step_count or self.sampler.steps_per_epoch
        self._tokenizer = tokenizer
        self._vocabulary_size = max(tokenizer.get_vocab().values()) + 1
        self._get_boundaries = cache(partial(TextBoundaries, tokenizer))

        masking = objective.resolve_masking(arm, config)
        self.weighting = self._compute_weighting(arm, masking, table)
        self.phrases = None
        if masking.masking == "phrase":
            self.phrases = load_phrases(masking, tokenizer, self._get_boundaries(), dataset.training)
        prefix_ids, suffix_ids = get_special_token_ids(tokenizer)
        self.context = ObjectiveContext(
            tokenizer=tokenizer,
            masking=masking,
            masker=self._create_masker(masking, self.weighting, self.phrases),
            token_weights=self.weighting.loss_weights,
            get_boundaries=self._get_boundaries,
            languages=dataset.languages,
            length=recipe.length,
            max_positions=max_positions,
            prefix_ids=prefix_ids,
            suffix_ids=suffix_ids,
            start_token_id=find_start_token_id(tokenizer, model_config),
            sentinel_ids=np.array(find_sentinels(tokenizer), np.int64),
        )
        objective.check_corpus(self.context, dataset.training)

    def select_text(self, step_index: int) -> TextBatch:
        return self.context.select_text(self.dataset.training, self.sampler.get_batch(step_index))

    def create_step_rng(self, step_index: int) -> np.random.Generator:
        return create_rng(self._seed, RandomStream.CORRUPTION, step_index)

    def corrupt_text(self, text: TextBatch, step_index: int) -> Batch:
        return self.objective.build_batch(self.context, text, self.create_step_rng(step_index))

    def build_batch(self, step_index: int) -> Batch:
        return self.corrupt_text(self.select_text(step_index), step_index)

    def build_held_out_batch(self) -> Batch:
        """Return all held-out sequences as one batch, which no arm, seed or masking option changes."""
        masking = self.objective.resolve_masking(
            "uu", MaskingConfig(objective=self.context.masking.objective)
        )
        weighting = self._compute_weighting("uu", masking, None)
        context = replace(
            self.context,
            masking=masking,
            masker=self._create_masker(masking, weighting, None),
            token_weights=weighting.loss_weights,
        )
        sequences = self.dataset.held_out
        text = context.select_text(sequences, np.arange(len(sequences)))
        return self.objective.build_batch(context, text, create_rng(0, RandomStream.HELD_OUT, 0))

    def count_tokens(self) -> np.ndarray:
        """Return how often each token id occurs in the training sequences."""
        sequences = self.dataset.training
        return sequences.count_tokens(np.ones(len(sequences)), self._vocabulary_size)

    def _compute_weighting(
        self, arm: Arm, masking: MaskingConfig, table: RelevanceTable | None
    ) -> TokenWeighting:
        return compute_token_weighting(
            arm, masking, self._vocabulary_size, table, self._count_maskable_tokens
        )

    def _count_maskable_tokens(self) -> np.ndarray:
        visit_counts = self.sampler.count_visits(self._step_count)
        token_counts = self.dataset.training.count_tokens(visit_counts, self._vocabulary_size)
        return token_counts * Masker(self._tokenizer, 0).is_maskable

    def _create_masker(
        self, masking: MaskingConfig, weighting: TokenWeighting, phrases: RaggedArray | None
    ) -> Masker:
        segmenter = create_segmenter(
            masking, self._get_boundaries, phrases, self.objective.compute_span_probabilities
        )
        return Masker(self._tokenizer, weighting.mask_rates, segmenter)


@contextmanager
def open_batch_builder(
    arm: Arm,
    corpus: Corpus | Iterable[str],
    config: PretrainConfig,
    recipe: PretrainRecipe,
    objective: Objective,
    tokenizer: Any,
    *,
    max_positions: int,
    model_tokenizer: Any = None,
    table: RelevanceTable | None = None,
) -> Iterator[BatchBuilder]:
    """Tokenize `corpus` and yield its batch builder, for use outside a training run.

    `model_tokenizer` defaults to `tokenizer`, and `table` to one built from the corpus.
    """
    progress = config.progress
    with load_pretraining_dataset(corpus, tokenizer, recipe, config.held_out, progress=progress) as dataset:
        yield BatchBuilder(
            arm,
            config,
            recipe,
            objective,
            dataset,
            resolve_relevance_table(arm, table, dataset, DistributedContext(), progress=progress),
            tokenizer if model_tokenizer is None else model_tokenizer,
            max_positions=max_positions,
        )
