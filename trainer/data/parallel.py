"""Parallel text, for translation language modeling: its files and its training steps."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...core.backends.checks.training import LossSample, select_sample_rows
from ...core.corpus.versions import TEXT_VERSION, normalize_texts
from ...core.data.encoding import SpecialTokenTemplate, TokenizedTexts, truncate_lengths
from ...core.data.ragged import RaggedArray
from ...core.data.samplers import BatchSampler, RandomStream, create_rng
from ...core.distributed import DistributedContext
from ...core.errors import InputError
from ...core.io.hashing import hash_arrays
from ...core.io.text import read_all_lines
from ...core.training.job import TrainStep
from ..config import PretrainRecipe
from ..objectives import Batch, ObjectiveContext
from ..objectives.translation import TranslationCriterion, build_translation_batch


def read_parallel_lines(paths: Sequence[Path]) -> list[tuple[str, ...]]:
    """Return the pairs of lines of two files, except pairs with an empty side.

    Only a line feed ends a line, so that a stray carriage return cannot shift the alignment.
    """
    sides = [[line.strip() for line in read_all_lines(path, "\n")] for path in paths]
    shorter_side, longer_side = sorted(sides, key=len)
    while len(longer_side) > len(shorter_side) and not longer_side[-1]:
        longer_side.pop()
    if len(longer_side) != len(shorter_side):
        counts = " and ".join(f"{path} has {len(lines):,}" for path, lines in zip(paths, sides, strict=True))
        message = f"Parallel files must have the same number of lines, but {counts}."
        if any(len(lines) == 1 and "\r" in lines[0] for lines in sides):
            message += " A carriage return alone does not end a line, so save them with line feeds."
        raise InputError(message)
    pairs = [pair for pair in zip(*sides, strict=True) if all(pair)]
    if not pairs:
        raise InputError(f"{paths[0]} and {paths[1]} have no line with text in both.")
    return pairs


class ParallelData:
    """The `SourceData` of one pair of parallel files. `number` counts a run's pairs of files from 1."""

    def __init__(
        self,
        number: int,
        paths: Sequence[Path],
        tokenizer: Any,
        recipe: PretrainRecipe,
        seed: int,
        text_version: int = TEXT_VERSION,
    ) -> None:
        sides = [
            TokenizedTexts.encode(list(normalize_texts(lines, text_version)), tokenizer)
            for lines in zip(*read_parallel_lines(paths), strict=True)
        ]
        template = SpecialTokenTemplate(tokenizer, 2)
        if recipe.length < template.special_token_count + 2:
            raise InputError(
                f"A pair of texts needs a --length of {template.special_token_count + 2} at least."
            )
        lengths = truncate_lengths(
            [side.counts for side in sides], recipe.length - template.special_token_count
        )
        self._inputs = template.join(sides, [side.starts for side in sides], lengths)
        self._number = number
        self._seed = seed
        self.name = f"parallel {number}"
        self.size = len(self._inputs)
        self.identity = hash_arrays(self._inputs.ids, self._inputs.starts, self._inputs.counts)
        self.sampler = BatchSampler(self.size, recipe.batch_size, seed)

    def get_lengths(self, row_indices: np.ndarray) -> np.ndarray:
        return self._inputs.lengths[row_indices]

    def build_batch(self, context: ObjectiveContext, row_indices: np.ndarray, step_index: int) -> Batch:
        token_ids, lengths, _ = self._inputs.pack(row_indices)
        rows = RaggedArray(token_ids.astype(np.int64), lengths)
        # The first three segments are the prefix, the first text and the separator.
        second_starts = self._inputs.counts[row_indices, :3].sum(1)
        rng = create_rng(self._seed, RandomStream.CORRUPTION, step_index, self._number)
        return build_translation_batch(context, rows, second_starts, rng)


class ParallelSource:
    """The `StepSource` of a parallel text. `context` is the corpus's, so both have the same masking."""

    def __init__(
        self,
        data: ParallelData,
        context: ObjectiveContext,
        criterion: TranslationCriterion,
        ranks: DistributedContext,
        micro_batch_count: int | None,
    ) -> None:
        self.backends = criterion.backends
        self._data = data
        self._context = context
        self._criterion = criterion
        self._ranks = ranks
        self._micro_batch_count = micro_batch_count

    def build_step(self, step_index: int) -> TrainStep:
        row_indices = self._data.sampler.get_batch(step_index)
        lengths = self._data.get_lengths(row_indices)
        sorted_indices = row_indices[np.argsort(-lengths, kind="stable")]
        batch = self._data.build_batch(self._context, sorted_indices, step_index)
        return self._criterion.build_step(batch, int(lengths.sum()), self._ranks, self._micro_batch_count)

    def build_loss_samples(self, step_index: int) -> list[LossSample]:
        row_indices = self._data.sampler.get_batch(step_index)
        compiled = self._criterion.backend.is_compiled
        batches = (
            self._data.build_batch(self._context, row_indices[selection], step_index)
            for selection in select_sample_rows(self._data.get_lengths(row_indices), compiled=compiled)
        )
        return list(filter(None, map(self._criterion.build_loss_sample, batches)))
