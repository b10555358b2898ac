"""Seeded few-shot examples that do not leak a question's answer. The selection depends on no model."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Annotated

from annotated_types import Interval

from ..core.config import Flag
from ..core.data.samplers import RandomStream, create_rng
from ..core.errors import InputError
from ..core.io.tables import TableSource
from ..core.options import SEED_RANGE

type ExampleIndices = tuple[int, ...]  # in the order of the prompt

MAX_EXAMPLE_COUNT = 1000
EXAMPLE_COUNT_RANGE = Interval(ge=0, le=MAX_EXAMPLE_COUNT)
ExamplesOption = Annotated[
    TableSource | None, Flag("A table from which to draw the few-shot examples.", "FILE", cli_type=Path)
]
FewshotSeedOption = Annotated[int, Flag("The seed of the few-shot examples.", "S"), SEED_RANGE]

_MAX_EXTRA_CANDIDATES = 200  # bounds each search for examples
_MIN_SUBSTRING_LENGTH = 4  # a shorter ASCII text, such as the alias "US", leaks only as a whole word
# Without the examples that have a question's answer, all of the others would have its opposite.
_BINARY_ANSWERS = frozenset([" yes ", " no ", " true ", " false "])
_WORD = re.compile(r"\w+")


@dataclass(frozen=True, kw_only=True)
class FewshotRow:
    """A question or a fact, either as an example or as the target for which examples are selected.

    Attributes:
        question: For a fact, any text that identifies it, such as its subject.
        answers: All spellings of all true answers.
        shown_answer: The answer that it shows as an example.
        subject: Empty if it is unknown.
        group: Its relation.
        is_templated: Whether `question` is a fixed template around `subject`, which leaks nothing.
    """

    question: str
    answers: Sequence[str]
    shown_answer: str
    subject: str = ""
    group: str = ""
    is_templated: bool = True

    @cached_property
    def _normalized_question(self) -> str:
        return _normalize_words(self.question)

    @cached_property
    def _shown_text(self) -> str:
        text = self.subject if self.subject and self.is_templated else self.question
        return f"{_normalize_words(text)}\n{_normalize_words(self.shown_answer)}"

    @cached_property
    def _leaking_texts(self) -> list[str]:
        """The substrings that an example must not contain."""
        texts = set(map(_normalize_words, filter(None, self.answers))) - _BINARY_ANSWERS
        texts = {text for text in texts if not (_is_short(text) and text in self._normalized_question)}
        texts.add(_normalize_words(self.subject or self.question))
        return [text if _is_short(text) else text.strip() for text in texts]

    def is_leaked_by(self, example: FewshotRow) -> bool:
        """Return whether `example` contains this row's question, its subject or one of its answers."""
        return example._normalized_question == self._normalized_question or any(
            map(example._shown_text.__contains__, self._leaking_texts)
        )


def _normalize_words(text: str) -> str:
    """Return the case-folded words, with a space on both sides of each."""
    return f" {' '.join(_WORD.findall(text.casefold())) or text.strip()} "


def _is_short(normalized_text: str) -> bool:
    return normalized_text.isascii() and len(normalized_text.strip()) < _MIN_SUBSTRING_LENGTH


def _shuffle_indices(count: int, seed: int, *key: int) -> list[int]:
    return create_rng(seed, RandomStream.FEWSHOT, *key).permutation(count).tolist()


def _select_safe_examples(
    target: FewshotRow, pool: Sequence[FewshotRow], candidates: Iterable[int], count: int
) -> ExampleIndices:
    candidates = islice(candidates, count + _MAX_EXTRA_CANDIDATES)
    return tuple(islice((index for index in candidates if not target.is_leaked_by(pool[index])), count))


def _check_row_count(count: int, available_count: int, description: str) -> None:
    if count > available_count:
        raise InputError(
            f"--num-fewshot {count:,} needs more rows: {description}. "
            f"Pass at most {available_count:,}, or a larger table to --examples."
        )


def select_examples(
    targets: Sequence[FewshotRow], pool: Sequence[FewshotRow], count: int, seed: int
) -> list[ExampleIndices]:
    """Return each target's examples, as indices into `pool`.

    All targets get the first `count` rows of one permutation, so their prompts share a prefix. A row that
    leaks a target's answer is dropped for the next one. If `pool` has too few others, the target gets fewer.

    Raises:
        InputError: If `pool` has fewer than `count` rows.
    """
    _check_row_count(count, len(pool), f"the table of examples has {len(pool):,}")
    order = _shuffle_indices(len(pool), seed)
    return [_select_safe_examples(target, pool, order, count) for target in targets]


def hold_out_examples(rows: Sequence[FewshotRow], count: int, seed: int) -> dict[int, ExampleIndices]:
    """Return the examples of each row that is not held out as one. Keys and values index `rows`.

    Rows that leak no other row's answer are preferred, so usually exactly `count` are held out. Otherwise,
    more are held out as replacements.

    Raises:
        InputError: If no row would remain.
    """
    _check_row_count(count, len(rows) - 1, f"there are {len(rows):,}, and one must remain to be scored")
    order = _shuffle_indices(len(rows), seed)
    candidates = order[: count + _MAX_EXTRA_CANDIDATES]

    def is_safe_for_all(example_index: int) -> bool:
        example = rows[example_index]
        return not any(row.is_leaked_by(example) for index, row in enumerate(rows) if index != example_index)

    held_out = dict.fromkeys(islice(filter(is_safe_for_all, candidates), count))
    if len(held_out) < count:
        held_out = dict.fromkeys(list(dict.fromkeys([*held_out, *candidates]))[:count])
        remaining = [index for index in reversed(order) if index not in held_out]
        kept_indices: set[int] = set()  # never held out, so that at least one row remains
        for index in remaining:
            if index not in held_out:
                kept_indices.add(index)
                spare = (other for other in candidates if other not in held_out and other not in kept_indices)
                held_out |= dict.fromkeys(
                    _select_safe_examples(rows[index], rows, chain(held_out, spare), count)
                )
    return {
        index: _select_safe_examples(row, rows, held_out, count)
        for index, row in enumerate(rows)
        if index not in held_out
    }


def select_examples_across_groups(
    target_indices: Sequence[int], rows: Sequence[FewshotRow], count: int, seed: int
) -> list[ExampleIndices]:
    """Return each target's examples from the other groups in turn, as indices into `rows`.

    There is one draw for each group. An example that leaks a target's answer is replaced from the example's
    own group. The target's group is used only if the others have too few rows.

    Raises:
        InputError: If there are fewer than `count` other rows.
    """
    _check_row_count(count, len(rows) - 1, f"each question has {len(rows) - 1:,} others")
    indices_by_group = defaultdict(list)
    for index, row in enumerate(rows):
        indices_by_group[row.group].append(index)
    groups = sorted(indices_by_group)

    def draw_candidates(group_index: int) -> list[list[int]]:
        """Return the shuffled rows of each other group, in shuffled order, and lastly the group's own."""
        rng = create_rng(seed, RandomStream.FEWSHOT, group_index)
        others = [index for index in rng.permutation(len(groups)).tolist() if index != group_index]
        return [
            rng.permutation(indices_by_group[groups[index]])[: count + _MAX_EXTRA_CANDIDATES].tolist()
            for index in [*others, group_index]
        ]

    candidates_by_group = {group: draw_candidates(index) for index, group in enumerate(groups)}

    def select_for_target(target: FewshotRow) -> ExampleIndices:
        *others, same_group = (
            (index for index in indices if not target.is_leaked_by(rows[index]))
            for indices in candidates_by_group[target.group]
        )
        return tuple(islice(chain(_interleave(others), same_group), count))

    return [select_for_target(rows[index]) for index in target_indices]


def _interleave(iterators: Sequence[Iterator[int]]) -> Iterator[int]:
    """Yield from each iterator in turn, until all are exhausted."""
    miss_count = 0
    for iterator in cycle(iterators):
        index = next(iterator, None)
        miss_count = miss_count + 1 if index is None else 0
        if miss_count == len(iterators):
            return
        if index is not None:
            yield index
