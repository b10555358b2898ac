import random
from collections import Counter

import pytest

from factlab.core.errors import InputError
from factlab.probes.fewshot import (
    FewshotRow,
    hold_out_examples,
    select_examples,
    select_examples_across_groups,
)


def build_row(question, answer, *aliases, **fields):
    return FewshotRow(question=question, answers=[answer, *aliases], shown_answer=answer, **fields)


def generate_rows(seed, row_count, answer_count, group_count=1):
    rng = random.Random(seed)
    return [
        build_row(
            f"Where is thing{number:04}?",
            f"city{rng.randrange(answer_count):06}",
            subject=f"thing{number:04}",
            group=str(number % group_count),
        )
        for number in range(row_count)
    ]


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        (build_row("where is  MUMBAI", "Asia"), True),
        (build_row("Who founded Mumbai?", "Aungier"), True),
        (build_row("What is the largest port?", "Mumbai"), True),
        (build_row("Where is Delhi?", "INDIA"), True),
        (build_row("Who rules the Indian Ocean?", "Nobody"), True),
        (build_row("What follows IND?", "Nothing"), True),
        (build_row("What is wind?", "Air"), False),
        (build_row("Is Rome in India?", "No", subject="Rome"), False),
        (build_row("Is Rome in India?", "No", subject="Rome", is_templated=False), True),
    ],
)
def test_is_leaked_by_detects_question_subject_and_answer(example, expected):
    target = build_row("Where is Mumbai?", "India", "IND", "is", subject="Mumbai")
    assert target.is_leaked_by(example) == expected


def test_is_leaked_by_ignores_yes_and_no():
    assert not build_row("Is ice cold?", "yes").is_leaked_by(build_row("Is fire hot?", "Yes"))


def test_select_examples_replaces_only_leaking_example():
    pool = generate_rows(0, 10, 10**6)
    (shared,) = select_examples([build_row("Why?", "Because")], pool, 3, seed=0)
    (replaced,) = select_examples([build_row("Why?", pool[shared[1]].shown_answer)], pool, 3, seed=0)
    assert replaced[:2] == (shared[0], shared[2])
    assert replaced[2] not in shared
    assert select_examples([build_row("Why?", "Because")], pool, 3, seed=1) != [shared]


@pytest.mark.parametrize("seed", range(20))
def test_hold_out_examples_are_unscored_and_leak_nothing(seed):
    rng = random.Random(seed)
    rows = generate_rows(seed, rng.randint(6, 60), rng.choice([1, 2, 5, 100]))
    selections = hold_out_examples(rows, 5, seed)
    assert 0 < len(selections) <= len(rows) - 5
    for index, examples in selections.items():
        assert len(set(examples)) == len(examples) <= 5
        assert selections.keys().isdisjoint(examples)
        assert rows[index].shown_answer not in [rows[example].shown_answer for example in examples]


def test_hold_out_examples_prefers_rows_with_unique_answers():
    rows = generate_rows(0, 40, 2) + [build_row(f"Who is {name}?", name * 5) for name in "xyz"]
    selections = hold_out_examples(rows, 3, seed=0)
    assert list(selections) == list(range(40))
    assert {frozenset(examples) for examples in selections.values()} == {frozenset([40, 41, 42])}


def test_hold_out_examples_adds_replacements_for_repeated_answers():
    selections = hold_out_examples(generate_rows(0, 100, 4), 5, seed=0)
    assert set(map(len, selections.values())) == {5}
    assert len(selections) >= 90


def test_select_examples_across_groups_takes_one_from_each_other_group():
    rows = generate_rows(0, 200, 30, group_count=4)
    selections = select_examples_across_groups(range(200), rows, 3, seed=0)
    for row, examples in zip(rows, selections, strict=True):
        assert sorted([row.group, *(rows[index].group for index in examples)]) == list("0123")
        assert row.shown_answer not in [rows[index].shown_answer for index in examples]
    assert sum(count for _, count in Counter(selections).most_common(4)) > 160
    assert select_examples_across_groups([7], rows, 3, seed=0) == [selections[7]]


def test_select_examples_across_groups_uses_only_group():
    selections = select_examples_across_groups(range(4), generate_rows(0, 4, 10**6), 3, seed=0)
    assert [sorted([index, *examples]) for index, examples in enumerate(selections)] == [[0, 1, 2, 3]] * 4


def test_more_examples_than_rows_is_refused():
    rows = generate_rows(0, 3, 100)
    with pytest.raises(InputError, match=r"--num-fewshot 3 .* at most 2"):
        hold_out_examples(rows, 3, seed=0)
    with pytest.raises(InputError, match=r"--num-fewshot 4 .* at most 3"):
        select_examples(rows, rows, 4, seed=0)
