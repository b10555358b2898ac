import numpy as np
import pytest

from factlab.core.rescoring import TOKEN_MARGINS, rescore_near_ties


@pytest.mark.parametrize("term_count", [2, 200])
@pytest.mark.parametrize("error_factor", [0.1, 3])
def test_rescoring_restores_top_answer(term_count, error_factor):
    """With `error_factor` 3, the errors exceed the initial margin."""
    generator = np.random.default_rng(0)
    error_scale = error_factor * TOKEN_MARGINS["int16"] * term_count**0.5
    exact = generator.normal(0, 20 * error_scale, (2000, 6))
    rounded = exact + generator.normal(0, error_scale, exact.shape)
    rescored_cells = []

    def score_in_fp32(rows, columns):
        rescored_cells.extend(zip(rows, columns, strict=True))
        return exact[rows, columns]

    actual = rescore_near_ties(rounded, np.full(len(exact), term_count), "int16", score_in_fp32)
    assert (rounded.argmax(1) != exact.argmax(1)).any()
    assert (actual.argmax(1) == exact.argmax(1)).all()
    assert len(set(rescored_cells)) == len(rescored_cells) < exact.size / 2


def test_rescoring_skips_clear_winners_and_invalid_rows():
    scores = np.array([[-1, -3, -3], [-1, -1, np.nan]])
    actual = rescore_near_ties(scores, np.array([8, 8]), "bf16", lambda *_: pytest.fail("rescored"))
    np.testing.assert_array_equal(actual, scores)
