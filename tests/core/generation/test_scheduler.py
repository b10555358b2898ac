import random

import numpy as np
import pytest

from factlab.core.generation.continuation import Continuation, StopCriteria
from factlab.core.generation.drafts import draft_repetition
from factlab.core.generation.scheduler import Scheduler
from factlab.core.generation.slot_pool import SlotPool
from support.builders import build_tokenizer
from support.generation import sample_prompts

END_ID = 2


def predict_token(ids):
    """A stub model that mostly repeats itself, and sometimes depends on its entire context."""
    value = hash(tuple(ids)) % 23
    return END_ID if value == 0 else 10 + value if value < 3 else ids[-2:][0]


def run_scheduler(prompts, pool, stored_ids, max_tokens, max_new_tokens, predict=predict_token):
    """Return the generated tokens and each step's token count. The stub reads its context from the slots."""
    options = {"max_new_tokens": max_new_tokens, "stop": (), "continues_prompt": False}
    criteria = StopCriteria(build_tokenizer("cased"), frozenset([END_ID]), **options)
    continuations = [Continuation(tuple(prompt), criteria, lambda: None) for prompt in prompts]
    scheduler, token_counts = Scheduler(continuations, pool, max_tokens), []
    while spans := scheduler.plan_step():
        token_counts.append(sum(len(span.token_ids) for span in spans))
        for span in spans:
            stored_ids[span.slots[-len(span.token_ids) :]] = span.token_ids
        for span in spans:
            ids = stored_ids[span.slots].tolist()
            lengths = range(len(ids) - span.output_count + 1, len(ids) + 1)
            span.accept_predictions([(predict(ids[:length]), -1.0) for length in lengths])
    return [continuation.token_ids for continuation in continuations], token_counts


@pytest.mark.parametrize("seed", range(12))
def test_scheduler_matches_sequential_decoding(seed):
    rng = random.Random(seed)
    max_tokens, slot_count = rng.choice([1, 7, 60, 500]), rng.choice([99, 150, 400, 5000])
    pool, stored_ids = SlotPool(slot_count), np.zeros(slot_count, int)
    for _ in range(2):
        prompts = sample_prompts(25, (0, 20, 55, 60), seed)
        prompts += [prompt[:-1] or prompt for prompt in prompts[:5]]
        generated, token_counts = run_scheduler(prompts, pool, stored_ids, max_tokens, 30)
        assert max(token_counts) <= max_tokens
        for prompt, actual in zip(prompts, generated, strict=True):
            expected = []
            while len(expected) < 30 and END_ID not in expected:
                expected.append(predict_token(prompt + expected))
            assert actual == expected
    assert pool.ensure_free_slots(slot_count, keep_newest=False)


def test_scheduler_computes_each_prefix_once_across_calls():
    pool, stored_ids = SlotPool(1000), np.zeros(1000, int)
    for first_id, expected_count in [(10, 2 * 60 + 20), (20, 20)]:
        prompts = [[prefix_id] * 60 + [first_id + index] for prefix_id in (5, 6) for index in range(10)]
        assert sum(run_scheduler(prompts, pool, stored_ids, 50, 1)[1]) == expected_count


def test_scheduler_verifies_repetition_in_few_steps():
    pool, stored_ids = SlotPool(1000), np.zeros(1000, int)
    (generated,), token_counts = run_scheduler([[5, 6, 7]], pool, stored_ids, 500, 255, lambda ids: ids[-3])
    assert generated == [5, 6, 7] * 85
    assert len(token_counts) < 20


@pytest.mark.parametrize(
    ("token_ids", "max_count", "expected"),
    [([1, 2, 3, 1, 2], 9, []), ([9, 1, 2, 1, 2, 1], 9, [2, 1, 2]), ([4] * 9, 2, [4, 4]), ([4] * 9, -1, [])],
)
def test_draft_continues_repetition(token_ids, max_count, expected):
    assert draft_repetition(token_ids, max_count) == expected
