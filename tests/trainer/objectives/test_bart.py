from collections import Counter
from dataclasses import replace
from itertools import pairwise, permutations

import numpy as np
import pytest

from support.builders import generate_sentences


@pytest.fixture
def apply_noise(replay_first_step):
    """Return a function that returns the tokenizer, the (original, corrupted) texts and their batch."""

    def corrupt_texts(noise, **options):
        replay, text, batch = replay_first_step(
            "bart", noise=noise, texts=generate_sentences(3, 400, 3), batch_size=400, **options
        )
        assert np.array_equal(batch.targets.values, text.rows.values)
        pairs = []
        for original, corrupted in zip(text.rows.split(), batch.inputs.split(), strict=True):
            assert (original[0], original[-1]) == (corrupted[0], corrupted[-1])
            pairs.append((original[1:-1].tolist(), corrupted[1:-1].tolist()))
        return replay.context.tokenizer, pairs, batch

    return corrupt_texts


def is_subsequence(shorter, longer):
    remaining = iter(longer)
    return all(id_ in remaining for id_ in shorter)


def remove_token(ids, token_id):
    return [id_ for id_ in ids if id_ != token_id]


@pytest.mark.parametrize(
    ("noise", "length_change", "mask_fraction"),
    [("mask", 0, 0.3), ("delete", -0.3, 0), ("insert", 0.3, 0), ("mask,delete", -0.15, 0.15)],
)
def test_token_noise_applies_at_mask_rate(apply_noise, noise, length_change, mask_fraction):
    tokenizer, pairs, batch = apply_noise(noise)
    mask_id, token_count = tokenizer.mask_token_id, sum(len(original) for original, _ in pairs)
    corrupted_count = sum(len(corrupted) for _, corrupted in pairs)
    assert corrupted_count / token_count == pytest.approx(1 + length_change, abs=0.02)
    assert batch.counts["selected"] / token_count == pytest.approx(0 if noise == "insert" else 0.3, abs=0.02)
    assert (batch.inputs.values == mask_id).sum() / token_count == pytest.approx(mask_fraction, abs=0.02)
    for original, corrupted in pairs:
        if noise == "insert":
            assert is_subsequence(original, corrupted)
        else:
            assert is_subsequence(remove_token(corrupted, mask_id), original)


def test_infill_puts_one_mask_for_each_span_including_empty_spans(apply_noise):
    tokenizer, pairs, batch = apply_noise("infill")
    mask_id, retained_count, has_empty_span = tokenizer.mask_token_id, 0, False
    for original, corrupted in pairs:
        retained = remove_token(corrupted, mask_id)
        assert is_subsequence(retained, original)
        assert (mask_id, mask_id) not in pairwise(corrupted)
        retained_count += len(retained)
        has_empty_span |= mask_id in corrupted and retained == original
    assert retained_count == batch.counts["maskable"] - batch.counts["selected"]
    assert has_empty_span
    assert 2.5 < batch.counts["selected"] / (batch.inputs.values == mask_id).sum() < 5


def test_shuffle_permutes_sentences(apply_noise):
    tokenizer, pairs, _ = apply_noise("shuffle", length=64)
    period_id, orders = tokenizer.get_vocab()["."], Counter()
    for original, corrupted in pairs:
        sentences = np.split(original, np.flatnonzero(np.equal(original, period_id))[:-1] + 1)
        order = next(
            order
            for order in permutations(range(len(sentences)))
            if np.concatenate([sentences[index] for index in order]).tolist() == corrupted
        )
        orders[order] += 1
    assert len([order for order in orders if len(order) == 3]) == 6


def test_rotate_starts_at_word_boundary(apply_noise):
    tokenizer, pairs, _ = apply_noise("rotate")
    for original, corrupted in pairs:
        assert any(corrupted == original[start:] + original[:start] for start in range(len(original)))
        assert not tokenizer.convert_ids_to_tokens(corrupted[0]).startswith("##")
    assert np.mean([original == corrupted for original, corrupted in pairs]) < 0.2


def test_insert_does_not_exceed_max_positions(replay_first_step):
    replay, text, _ = replay_first_step("bart", noise="insert", mask_rate=0.9)
    context = replace(replay.context, max_positions=32)
    lengths = replay.objective.build_batch(context, text, np.random.default_rng(0)).inputs.lengths
    assert lengths.sum() > text.rows.lengths.sum()
    assert lengths.max() <= 32
