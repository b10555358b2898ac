"""Allocation of the key-value cache's slots, and the prompts whose slots later prompts can share."""

from bisect import bisect, insort

import numpy as np

from ..tokenization.cloze import count_shared_tokens

_MAX_CACHED_PROMPTS = 256
_MIN_DISTINCT_TOKENS = 48  # a cached prompt that differs from a new one by fewer tokens is replaced


class SlotPool:
    """Reference-counted slots, each of which holds the keys and values of one token."""

    def __init__(self, slot_count: int) -> None:
        self.slot_count = slot_count
        self._reference_counts = np.zeros(slot_count, np.int32)
        self._free_slots = list(range(slot_count))[::-1]  # a stack, so that few memory pages are ever touched
        self._slots_by_prompt: dict[tuple[int, ...], np.ndarray] = {}  # oldest first
        self._sorted_prompts: list[tuple[int, ...]] = []

    @property
    def free_count(self) -> int:
        return len(self._free_slots)

    def allocate_slots(self, count: int) -> list[int]:
        """Return `count` slots with one reference each. `ensure_free_slots` must have succeeded."""
        slots = [self._free_slots.pop() for _ in range(count)]
        self._reference_counts[slots] = 1
        return slots

    def release_slots(self, slots: np.ndarray) -> None:
        self._reference_counts[slots] -= 1
        self._free_slots += slots[self._reference_counts[slots] == 0][::-1].tolist()

    def ensure_free_slots(self, count: int, *, keep_newest: bool) -> bool:
        """Evict cached prompts, oldest first, and return whether `count` slots are free."""
        while self.free_count < count and len(self._slots_by_prompt) > keep_newest:
            self._evict_prompt(next(iter(self._slots_by_prompt)))
        return self.free_count >= count

    def acquire_prefix(self, prompt: tuple[int, ...]) -> np.ndarray:
        """Add a reference to the slots of the longest cached prefix of `prompt[:-1]`, and return them."""
        shared_count, nearest_prompt = self._find_nearest_prompt(prompt)
        if not shared_count:
            return np.zeros(0, np.int32)
        slots = self._slots_by_prompt[nearest_prompt][: min(shared_count, len(prompt) - 1)]
        self._reference_counts[slots] += 1
        return slots

    def cache_prompt(self, prompt: tuple[int, ...], slots: np.ndarray) -> None:
        """Keep a reference to `slots`, which hold `prompt` by the end of the current step."""
        self._reference_counts[slots] += 1
        shared_count, nearest_prompt = self._find_nearest_prompt(prompt)
        if nearest_prompt and len(nearest_prompt) - shared_count < _MIN_DISTINCT_TOKENS:
            self._evict_prompt(nearest_prompt)
        elif len(self._sorted_prompts) == _MAX_CACHED_PROMPTS:
            self._evict_prompt(next(iter(self._slots_by_prompt)))
        self._slots_by_prompt[prompt] = slots
        insort(self._sorted_prompts, prompt)

    def _find_nearest_prompt(self, prompt: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
        """Return the longest common prefix's length with a cached prompt, and that prompt or ()."""
        index = bisect(self._sorted_prompts, prompt)
        neighbors = self._sorted_prompts[max(0, index - 1) : index + 1]
        matches = [(count_shared_tokens(prompt, neighbor), neighbor) for neighbor in neighbors]
        return max(matches, key=lambda match: match[0], default=(0, ()))  # an equal prompt comes first

    def _evict_prompt(self, prompt: tuple[int, ...]) -> None:
        del self._sorted_prompts[bisect(self._sorted_prompts, prompt) - 1]
        self.release_slots(self._slots_by_prompt.pop(prompt))
