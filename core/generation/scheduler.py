"""Continuous batching: each step has one token of every running sequence, and is filled up with prompts."""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from .continuation import Continuation
from .drafts import draft_repetition
from .slot_pool import SlotPool

_INITIAL_RESERVED_SLOTS = 8  # for each running sequence; most answers end long before `max_new_tokens`


class TokenSpan(NamedTuple):
    """The consecutive tokens of one sequence that a step computes."""

    token_ids: tuple[int, ...]
    slots: np.ndarray  # of the entire sequence, up to the last of `token_ids`
    continuation: Continuation | None  # receives the next token; None if the prompt is incomplete
    draft_count: int = 0  # the last tokens, which are guesses

    @property
    def output_count(self) -> int:
        """The number of last tokens whose successors are needed."""
        return self.draft_count + 1 if self.continuation else 0

    def accept_predictions(self, predictions: Sequence[tuple[int, float]]) -> None:
        """Append `output_count` tokens with their log-probabilities, up to the first after a wrong guess."""
        continuation = self.continuation
        guesses = self.token_ids[len(self.token_ids) - self.draft_count :]
        for prediction, guess in zip_longest(predictions, guesses):
            assert continuation
            continuation.append(*prediction)
            if continuation.generation or continuation.token_ids[-1] != guess:
                return


class _RunningSequence:
    def __init__(self, continuation: Continuation, prompt_slots: list[int], computed_count: int) -> None:
        self.continuation = continuation
        self.slots = np.array(prompt_slots, np.int32)
        self.computed_count = computed_count


class Scheduler:
    """Plans the steps that finish `continuations`. `pool` must have slots for the longest of them.

    Prompts start in sorted order, so that each shares the slots of the most tokens with the previous one.
    When the pool is exhausted, the newest sequences are preempted, and restart later. A sequence that
    repeats itself gets draft tokens, so a model that never stops does not add hundreds of small steps.
    """

    def __init__(self, continuations: Iterable[Continuation], pool: SlotPool, max_tokens: int) -> None:
        self._waiting = deque(sorted(continuations, key=lambda continuation: continuation.prompt))
        self._running: list[_RunningSequence] = []
        self._pool = pool
        self._max_tokens = max_tokens
        self._reserved_slot_count = _INITIAL_RESERVED_SLOTS

    def plan_step(self) -> list[TokenSpan]:
        """Return at most `max_tokens` tokens, or none at the end. The previous step must have been run."""
        for sequence in self._running:
            self._release_unused_slots(sequence)
        self._running = [sequence for sequence in self._running if not sequence.continuation.generation]
        self._preempt_sequences()
        spans: list[TokenSpan] = []
        token_budget = self._max_tokens
        while token_budget and (len(spans) < len(self._running) or self._start_sequence()):
            sequence = self._running[len(spans)]
            if sequence.continuation.token_ids:
                spans.append(self._decode_sequence(sequence, token_budget, len(self._running) - len(spans)))
            else:
                spans.append(self._prefill_sequence(sequence, token_budget))
            token_budget -= len(spans[-1].token_ids)
        return spans

    def _release_unused_slots(self, sequence: _RunningSequence) -> None:
        """Release the slots of wrong guesses, or all those of a finished sequence."""
        continuation = sequence.continuation
        used_count = len(continuation.prompt) + max(0, len(continuation.token_ids) - 1)
        used_count = 0 if continuation.generation else used_count
        if used_count < len(sequence.slots):
            self._pool.release_slots(sequence.slots[used_count:])
            sequence.slots = sequence.slots[:used_count]

    def _preempt_sequences(self) -> None:
        """Free one slot for each running sequence."""
        running = self._running
        initial_count = len(running)
        while not self._pool.ensure_free_slots(len(running), keep_newest=len(running) > 1):
            sequence = running.pop()
            self._pool.release_slots(sequence.slots)
            sequence.continuation.restart()
            self._waiting.appendleft(sequence.continuation)
        if len(running) < initial_count:
            self._reserved_slot_count *= 2

    def _start_sequence(self) -> bool:
        """Move the next prompt to the running sequences, and return whether one was waiting and fits."""
        if not self._waiting:
            return False
        continuation = self._waiting[0]
        shared_slots = self._pool.acquire_prefix(continuation.prompt)
        new_count = len(continuation.prompt) - len(shared_slots)
        reserved_count = min(self._reserved_slot_count, continuation.max_new_tokens) * len(self._running)
        if not self._pool.ensure_free_slots(new_count + reserved_count, keep_newest=bool(self._running)):
            self._pool.release_slots(shared_slots)
            return False
        slots = shared_slots.tolist() + self._pool.allocate_slots(new_count)
        self._running.append(_RunningSequence(self._waiting.popleft(), slots, len(shared_slots)))
        return True

    def _decode_sequence(
        self, sequence: _RunningSequence, token_budget: int, pending_count: int
    ) -> TokenSpan:
        """Each of the `pending_count` sequences from this one on is owed a token and a slot."""
        continuation = sequence.continuation
        max_count = min(
            min(token_budget, self._pool.free_count) - pending_count,
            continuation.max_new_tokens - len(continuation.token_ids) - 1,
        )
        token_ids = (continuation.token_ids[-1], *draft_repetition(continuation.token_ids, max_count))
        new_slots = self._pool.allocate_slots(len(token_ids))
        sequence.slots = np.concatenate([sequence.slots, new_slots], dtype=np.int32)
        return TokenSpan(token_ids, sequence.slots, continuation, len(token_ids) - 1)

    def _prefill_sequence(self, sequence: _RunningSequence, token_budget: int) -> TokenSpan:
        continuation = sequence.continuation
        token_ids = continuation.prompt[sequence.computed_count : sequence.computed_count + token_budget]
        sequence.computed_count += len(token_ids)
        if sequence.computed_count < len(continuation.prompt):
            return TokenSpan(token_ids, sequence.slots[: sequence.computed_count], None)
        self._pool.cache_prompt(continuation.prompt, sequence.slots)
        return TokenSpan(token_ids, sequence.slots, continuation)
