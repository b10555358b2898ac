"""Splits SQuAD's contexts into overlapping windows, and maps answer spans to and from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ....core.data.encoding import SpecialTokenTemplate, TokenizedTexts
from ....core.data.samplers import compute_row_positions
from ..tasks.squad_data import SquadExample

MAX_QUESTION_TOKENS = 64  # and at most a third of a window
MAX_ANSWER_TOKENS = 30
_CONTEXT_SEGMENT = 3  # a window's segments: special tokens, question, special tokens, context, ...


@dataclass(frozen=True)
class BestSpans:
    """Each array has one element per example."""

    starts: np.ndarray  # character offsets in the context
    ends: np.ndarray
    null_margins: np.ndarray  # the no-answer score minus the span's


class ContextWindows:
    """An example's windows are consecutive, and adjacent ones overlap by `stride` context tokens.

    Attributes:
        inputs: One sequence per window.
        is_truncated: Whether each example's question was truncated.
        window_counts: The number of windows of each example.
        first_window_indices: The index of each example's first window.
    """

    def __init__(
        self,
        examples: Sequence[SquadExample],
        tokenizer: Any,
        template: SpecialTokenTemplate,
        max_length: int,
        stride: int,
    ) -> None:
        questions = TokenizedTexts.encode([example.question for example in examples], tokenizer)
        contexts = TokenizedTexts.encode([example.context for example in examples], tokenizer, offsets=True)
        question_lengths = questions.counts.clip(max=min(MAX_QUESTION_TOKENS, max_length // 3))
        context_budgets = max_length - template.special_token_count - question_lengths
        steps = context_budgets - stride
        overflows = (contexts.counts - context_budgets).clip(min=0)
        self.stride = stride
        self.is_truncated = question_lengths < questions.counts
        self.window_counts = 1 + (overflows + steps - 1) // steps
        self.first_window_indices = self.window_counts.cumsum() - self.window_counts
        self._examples = examples
        self._contexts = contexts

        # The remaining arrays have one element per window.
        example_indices = np.arange(len(examples)).repeat(self.window_counts)
        skipped_counts = compute_row_positions(self.window_counts) * steps[example_indices]
        self._example_indices = example_indices
        self._context_starts = contexts.starts[example_indices] + skipped_counts  # in `contexts.ids`
        self._context_lengths = np.minimum(
            context_budgets[example_indices], contexts.counts[example_indices] - skipped_counts
        )
        self.inputs = template.join(
            [questions, contexts],
            [questions.starts[example_indices], self._context_starts],
            [question_lengths[example_indices], self._context_lengths],
        )
        self._context_positions = self.inputs.counts[:, :_CONTEXT_SEGMENT].sum(1)  # in the window

    @property
    def work_size(self) -> int:
        return int(self.inputs.lengths.sum())

    def compute_targets(self) -> np.ndarray:
        """Return [windows, 2]: the answer's first and last position, or 0 and 0 unless it is all inside."""
        answer_tokens = np.array([self._find_answer_tokens(index) for index in range(len(self._examples))])
        relative_indices = answer_tokens[self._example_indices] - self._context_starts[:, None]
        first, last = relative_indices.T
        is_inside = (first >= 0) & (first <= last) & (last < self._context_lengths)
        return np.where(is_inside[:, None], relative_indices + self._context_positions[:, None], 0)

    def _find_answer_tokens(self, example_index: int) -> tuple[int, int]:
        """Return the indices in `contexts.ids` of the answer's first and last token, or -1 and -1."""
        example = self._examples[example_index]
        if example.answer_start is None:
            return -1, -1
        answer = example.answers[0]
        start = example.answer_start + len(answer) - len(answer.lstrip())
        end = example.answer_start + len(answer.rstrip())
        base, token_count = self._contexts.starts[example_index], self._contexts.counts[example_index]
        token_starts, token_ends = self._contexts.offsets[base : base + token_count].T
        return base + token_ends.searchsorted(start, "right"), base + token_starts.searchsorted(end) - 1

    def find_best_spans(self, logits: np.ndarray) -> BestSpans:
        """Return each example's best span in any window, from the start and end `logits` [tokens, 2].

        The no-answer score is the sum of the first token's logits, in the window where that is lowest.
        """
        lengths = self._context_lengths
        window_starts = self.inputs.lengths.cumsum() - self.inputs.lengths

        # These arrays have one element per context token of each window.
        positions = compute_row_positions(lengths)
        offsets = self._contexts.offsets[self._context_starts.repeat(lengths) + positions]
        flat_indices = (window_starts + self._context_positions).repeat(lengths) + positions
        start_logits, end_logits = logits[flat_indices].T.copy()
        is_empty = offsets[:, 0] == offsets[:, 1]  # a token that is only a space
        start_logits[is_empty] = end_logits[is_empty] = -np.inf
        best_end_logits, distances = _find_best_ends(end_logits, lengths.repeat(lengths) - positions)
        span_scores = start_logits + best_end_logits

        example_count = len(self._examples)
        bounds = np.append(0, lengths.cumsum())[np.append(self.first_window_indices, len(lengths))]
        null_scores = np.minimum.reduceat(logits[window_starts].sum(1), self.first_window_indices)
        spans = BestSpans(np.zeros(example_count, int), np.zeros(example_count, int), np.zeros(example_count))
        for index, (start, stop) in enumerate(pairwise(bounds)):
            if start == stop:  # the context has no tokens, so its span is empty
                continue
            best = start + span_scores[start:stop].argmax()
            if np.isfinite(span_scores[best]):
                spans.starts[index] = offsets[best, 0]
                spans.ends[index] = offsets[best + distances[best], 1]
                spans.null_margins[index] = null_scores[index] - span_scores[best]
        return spans


def _find_best_ends(end_logits: np.ndarray, remaining_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for a span that starts at each token, the highest end logit and its distance in tokens.

    `remaining_counts` is the number of tokens from each one to the end of its window, itself included.
    """
    best_logits = end_logits.copy()
    distances = np.zeros(len(end_logits), np.int8)
    for distance in range(1, min(MAX_ANSWER_TOKENS, len(end_logits))):
        is_in_window = remaining_counts[:-distance] > distance
        is_better = is_in_window & (end_logits[distance:] > best_logits[:-distance])
        np.copyto(best_logits[:-distance], end_logits[distance:], where=is_better)
        distances[:-distance][is_better] = distance
    return best_logits, distances
