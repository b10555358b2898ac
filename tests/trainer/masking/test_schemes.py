"""Properties of every masking scheme, on the batches of a run."""

from collections import Counter

import numpy as np
import pytest

from benchmarks.batch_replay import replay_batches
from support.builders import build_tokenizer, generate_sentences

SCHEMES = ["token", "word", "phrase", "ngram", "span"]


@pytest.mark.parametrize("tokenizer_type", ["cased", "byte-level", "sentencepiece"])
@pytest.mark.parametrize("scheme", SCHEMES[1:])
def test_units_do_not_split_words_or_cross_documents(tokenizer_type, scheme):
    tokenizer = build_tokenizer(tokenizer_type)
    options = {"masking": scheme, "pack": True, "batch_size": 60, "length": 64, "mask_rate": 0.4}
    with replay_batches("uu", generate_sentences(1, 60, 3), tokenizer, **options) as replay:
        rows = replay.build_text(0).rows
        is_selected, unit_starts = replay.context.masker.select(rows, replay.batch_builder.create_step_rng(0))
    is_start = unit_starts == np.arange(len(unit_starts))
    is_special = np.isin(rows.values, tokenizer.all_special_ids)
    assert is_special.sum() > 2 * len(rows)  # documents were joined
    assert (rows.lengths[:-1] == 64).all()
    assert is_selected.any()
    assert not is_selected[is_special].any()
    assert (is_start & np.roll(is_start, -1))[is_special].all()
    for index in np.flatnonzero(is_start & ~is_special & ~np.roll(is_special, 1)):
        previous_token, token = tokenizer.convert_ids_to_tokens(rows.values[index - 1 : index + 1].tolist())
        if tokenizer_type == "cased":
            assert not token.startswith("##")
        else:
            assert token[0] in "Ġ▁." or previous_token == "."


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("arm", "mask_rate", "expected_rate"),
    [("uu", None, 0.15), ("uu", 0.8, 0.8), ("vw", None, 0.19), ("vw", 0.4, 0.4)],
)
def test_scheme_reaches_its_mask_rate(scheme, arm, mask_rate, expected_rate):
    options = {"masking": scheme, "mask_rate": mask_rate, "batch_size": 300, "held_out": 0}
    with replay_batches(arm, generate_sentences(2, 300), build_tokenizer("cased"), **options) as replay:
        counts = sum((Counter(replay.build_batch(step_index).counts) for step_index in range(40)), Counter())
        rates = replay.context.masker.rates[replay.build_text(0).rows.values]
    assert rates[rates > 0].mean() == pytest.approx(expected_rate)
    assert counts["selected"] / counts["maskable"] == pytest.approx(expected_rate, abs=0.006)
