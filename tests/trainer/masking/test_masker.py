import numpy as np
import pytest

from factlab.core.data.ragged import RaggedArray
from factlab.trainer.masking.masker import Masker
from support.builders import build_tokenizer


def test_masker_selects_at_token_rates_and_corrupts_80_10_10(table):
    tokenizer = build_tokenizer("cased")
    rates = table.tokens["rate"].to_numpy()
    draw_count = 4000
    ids = np.tile(np.arange(len(rates)), (draw_count, 1))
    outputs = Masker(tokenizer, rates).corrupt(
        RaggedArray.from_scalars(ids.ravel()), np.random.default_rng(0)
    )
    input_ids, is_selected = (output.reshape(ids.shape) for output in outputs)
    assert rates.max() > 0.25
    assert (abs(is_selected.mean(0) - rates) <= 4.5 * np.sqrt(rates * (1 - rates) / draw_count)).all()
    assert not is_selected[:, tokenizer.all_special_ids].any()
    assert (input_ids == ids)[~is_selected].all()

    is_masked = input_ids[is_selected] == tokenizer.mask_token_id
    is_unchanged = (input_ids == ids)[is_selected]
    is_replaced = ~is_masked & ~is_unchanged
    fractions = [is_masked.mean(), is_replaced.mean(), is_unchanged.mean()]
    assert fractions == pytest.approx([0.8, 0.1, 0.1], abs=0.003)
    assert set(input_ids[is_selected][is_replaced]) == set(range(len(rates))) - set(tokenizer.all_special_ids)


def test_masker_with_higher_rates_selects_a_superset(table):
    tokenizer = build_tokenizer("cased")
    ids = np.random.default_rng(0).choice(np.flatnonzero(table.tokens["count"]), 5000)

    def corrupt_ids(rate):
        return Masker(tokenizer, rate).corrupt(RaggedArray.from_scalars(ids), np.random.default_rng(1))

    uniform_ids, uniform_selection = corrupt_ids(0.15)
    variable_ids, variable_selection = corrupt_ids(table.tokens["rate"].to_numpy())
    assert variable_selection[uniform_selection].all()
    assert variable_selection.sum() > uniform_selection.sum()
    assert (uniform_ids == variable_ids)[uniform_selection].all()
