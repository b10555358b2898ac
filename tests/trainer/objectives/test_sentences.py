import numpy as np
import pytest

from support.builders import build_tokenizer, generate_sentences


@pytest.mark.parametrize("name", ["mlm+nsp", "mlm+sop"])
def test_pair_labels_are_correct_and_not_revealed_by_surface_features(replay_first_step, name):
    replay, text, batch = replay_first_step(
        name, texts=generate_sentences(4, 2000, 7), batch_size=2500, mask_rate=1e-9
    )
    period_id, separator_id = replay.context.tokenizer.convert_tokens_to_ids([".", "[SEP]"])
    labels, weights = batch.extra["pair_labels"].values, batch.weights["sentences"].values
    features_by_label = {False: [], True: []}
    for original_row, row, token_types, is_negative, weight in zip(
        text.rows.split(),
        batch.inputs.split(),
        batch.extra["token_types"].split(),
        labels,
        weights,
        strict=True,
    ):
        if not weight:
            assert row.tolist() == original_row.tolist()
            assert not token_types.any()
            continue
        first, second = row[token_types == 0][1:-1], row[token_types == 1][:-1]
        original = original_row[1:-1][:29]
        assert len(row) <= 32
        assert (first[-1], row[len(first) + 1]) == (period_id, separator_id)
        is_changed = not np.array_equal(np.append(first, second), original)
        assert is_negative or not is_changed
        if name == "mlm+nsp":
            assert np.array_equal(first, original[: len(first)])
        else:
            assert sorted([*first, *second]) == sorted(original)
        features = [is_changed, second[-1] == period_id, len(row) == 32, len(second) / 30]
        features_by_label[is_negative].append(features)
    assert len(features_by_label[True]) / weights.sum() == pytest.approx(0.5, abs=0.06)
    differences = np.mean(features_by_label[True], 0) - np.mean(features_by_label[False], 0)
    assert differences == pytest.approx([1, 0, 0, 0], abs=0.07)


def test_swap_is_not_revealed_by_leading_space(replay_first_step):
    tokenizer = build_tokenizer("byte-level")
    _, _, batch = replay_first_step("mlm+sop", tokenizer=tokenizer, batch_size=60, length=128, mask_rate=1e-9)
    assert batch.extra["pair_labels"].values.sum() > 10
    assert not any(
        tokenizer.convert_ids_to_tokens(int(row[1])).startswith("Ġ") for row in batch.inputs.split()
    )
