"""The gradient-guided search for triggers (Shin et al. 2020). It has no access to the test set."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypedDict

import numpy as np
from torch import Tensor

from ...core.data.samplers import RandomStream, create_rng
from ...core.system import ceil_div
from .config import SearchSettings
from .frozen_model import FrozenModel, LabeledExamples
from .objectives import METRIC_COLUMN, SMOOTH_COLUMN, ClassificationObjective, SearchObjective
from .selection import (
    FIRST_ROUND_SIZE,
    sample_stratified,
    select_by_successive_halving,
    sort_by_length_within_labels,
)


class SearchHistoryEntry(TypedDict):
    iteration: int
    triggers: list[int]
    held_out: float  # the objective's metric on the held-out examples


@dataclass(kw_only=True)
class SearchState:
    """The state of a search, whose fields are the keys in the resume cache.

    It has no RNG state, since each iteration's random numbers derive from the seed and its index.
    """

    triggers: list[int]
    iteration: int = 0  # the number of completed iterations
    seconds: float = 0.0
    held_out_seconds: float = 0.0  # included in `seconds`
    changed_at: int = 0  # the first iteration that had these triggers
    tried: list[int] = field(default_factory=list)  # the trigger position of each iteration since then
    history: list[SearchHistoryEntry] = field(default_factory=list)  # each eligible prompt so far

    @property
    def best(self) -> SearchHistoryEntry:
        """The entry with the highest held-out score. A tie goes to the later one."""
        return max(reversed(self.history), key=lambda entry: entry["held_out"])


@dataclass(kw_only=True)
class TriggerSearch:
    model: FrozenModel
    objective: SearchObjective
    train: LabeledExamples
    held_out: LabeledExamples
    is_candidate: np.ndarray  # by id: whether a token may become a trigger
    settings: SearchSettings
    seed: int
    allows_masks: bool = True  # whether a prompt that still has a mask as a trigger is eligible
    _cached_gradient: tuple[int, Tensor] | None = field(default=None, init=False)  # with its sample's index

    def run(
        self, state: SearchState, time_limit_seconds: float, on_iteration: Callable[[SearchState], None]
    ) -> None:
        """Update `state` until either limit is reached and at least one prompt is eligible.

        All ranks take the same steps. They divide the scoring, and use rank 0's gradient and clock.
        """

        def run_step(step: Callable[[SearchState], None]) -> None:
            start_time = time.perf_counter()
            step(state)
            state.seconds += self.model.distributed.broadcast_object(time.perf_counter() - start_time)
            on_iteration(state)

        if not state.history and not state.iteration:
            run_step(self._record_held_out_score)
        while not state.history or (
            state.iteration < self.settings.iterations and state.seconds < time_limit_seconds
        ):
            run_step(self._run_iteration)

    def _run_iteration(self, state: SearchState) -> None:
        rng = create_rng(self.seed, RandomStream.CANDIDATES, state.iteration)
        position = self._select_position(state, rng)
        tokens = self.model.distributed.run_on_rank_zero(lambda: self._propose_tokens(state, position))
        candidates = [
            [*state.triggers[:position], token, *state.triggers[position + 1 :]] for token in tokens
        ]
        trigger_sets = [state.triggers, *candidates]
        best_index = self._select_best(trigger_sets, self._sample_examples(rng)) if candidates else 0
        state.iteration += 1
        if best_index == 0:
            state.tried.append(position)
            return
        state.triggers = trigger_sets[best_index]
        state.changed_at = state.iteration
        state.tried = []
        self._record_held_out_score(state)

    def _record_held_out_score(self, state: SearchState) -> None:
        """Append the current triggers to the history, if they are eligible."""
        if self._has_forbidden_mask(state.triggers):
            return
        start_time = time.perf_counter()
        score = next(
            (entry["held_out"] for entry in state.history if entry["triggers"] == state.triggers), None
        )
        if score is None:
            scores = self.model.score_triggers([state.triggers], self.held_out, self.objective)
            score = float(scores[0, :, METRIC_COLUMN].mean())
        state.held_out_seconds += time.perf_counter() - start_time
        state.history.append({"iteration": state.iteration, "triggers": state.triggers, "held_out": score})

    def _has_forbidden_mask(self, triggers: list[int]) -> bool:
        return not self.allows_masks and self.model.tokenizer.mask_token_id in triggers

    def _select_position(self, state: SearchState, rng: np.random.Generator) -> int:
        """Return the position to replace: a forbidden mask, or else one with the fewest attempts.

        An exact search samples it uniformly.
        """
        positions = np.arange(len(state.triggers))
        if self.settings.exact:
            return int(rng.choice(positions))
        if self._has_forbidden_mask(state.triggers):
            is_preferred = np.array(state.triggers) == self.model.tokenizer.mask_token_id
        else:
            attempt_counts = np.bincount(state.tried, minlength=len(positions))
            is_preferred = attempt_counts == attempt_counts.min()
        return int(rng.choice(positions[is_preferred]))

    def _sample_examples(self, rng: np.random.Generator) -> LabeledExamples:
        size = self.settings.batch_size * self.settings.batches
        if self.settings.exact:
            return self.train.select(rng.permutation(len(self.train))[:size])
        indices = sample_stratified(self.train.labels, size, rng)
        lengths = np.array([len(self.train.inputs[index].ids) for index in indices])
        return self.train.select(sort_by_length_within_labels(indices, self.train.labels[indices], lengths))

    def _propose_tokens(self, state: SearchState, position: int) -> list[int]:
        """Return the tokens with the largest first-order decrease of the loss at `position`.

        While the triggers are unchanged, the default search reuses its gradient and continues down the
        ranking. The original would propose nearly the same tokens again.
        """
        sample_index = state.iteration if self.settings.exact else state.changed_at
        gradient = self._compute_gradient(state.triggers, sample_index)
        loss_changes = (self.model.input_embeddings @ gradient[position]).cpu().numpy()
        ranking = np.argsort(loss_changes, kind="stable")
        ranking = ranking[self.is_candidate[ranking]]
        if not self.settings.exact:
            tried_count = self.settings.candidates * state.tried.count(position)
            ranking = np.roll(ranking[ranking != state.triggers[position]], -tried_count)
        return ranking[: self.settings.candidates].tolist()

    def _compute_gradient(self, triggers: list[int], sample_index: int) -> Tensor:
        """Return the gradient on the sample with this index, which is cached until the index changes."""
        if self._cached_gradient is None or self._cached_gradient[0] != sample_index:
            sample = self._sample_examples(create_rng(self.seed, RandomStream.GRADIENT, sample_index))
            gradient = self.model.compute_trigger_gradient(triggers, sample, self.objective)
            self._cached_gradient = sample_index, gradient
        return self._cached_gradient[1]

    def _select_best(self, trigger_sets: list[list[int]], examples: LabeledExamples) -> int:
        """Return an index into `trigger_sets`, the first of which is the incumbent."""
        must_replace = self._has_forbidden_mask(trigger_sets[0])
        if self.settings.exact:
            totals = self.model.score_triggers(trigger_sets, examples, self.objective)[
                ..., METRIC_COLUMN
            ].sum(1)
            first_index = 1 if must_replace else 0
            return first_index + int(totals[first_index:].argmax())

        def compute_scores(indices: np.ndarray, span: slice) -> np.ndarray:
            selected_sets = [trigger_sets[index] for index in indices]
            selected_examples = examples.select(range(len(examples))[span])
            return self.model.score_triggers(selected_sets, selected_examples, self.objective)[
                ..., SMOOTH_COLUMN
            ]

        # The first round is a multiple of the class count, or it would favor a prompt biased to one class.
        is_classification = isinstance(self.objective, ClassificationObjective)
        class_count = int(self.train.labels.max()) + 1 if is_classification else 1
        return select_by_successive_halving(
            compute_scores,
            len(trigger_sets) - 1,
            len(examples),
            first_round_size=class_count * ceil_div(FIRST_ROUND_SIZE, class_count),
            must_replace=must_replace,
        )
