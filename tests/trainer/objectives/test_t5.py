from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest


@pytest.mark.parametrize("masking", ["token", "word", "phrase", "ngram", "span"])
@pytest.mark.parametrize("sentinel_count", [None, 3])
def test_inputs_and_targets_reconstruct_original(replay_first_step, masking, sentinel_count):
    replay, text, _ = replay_first_step("t5", "vw", masking=masking, batch_size=60, mask_rate=0.3, pack=True)
    context = replace(replay.context, sentinel_ids=replay.context.sentinel_ids[:sentinel_count])
    sentinel_ids = context.sentinel_ids.tolist()
    batch = replay.objective.build_batch(context, text, np.random.default_rng(0))
    for original_ids, input_ids, (*target_ids, end_id) in zip(
        text.rows.split(), batch.inputs.split(), batch.targets.split(), strict=True
    ):
        positions = [position for position, id_ in enumerate(target_ids) if id_ in sentinel_ids]
        assert [target_ids[position] for position in positions] == sentinel_ids[: len(positions)]
        assert (positions[0], positions[-1]) == (0, len(target_ids) - 1)
        assert end_id == context.tokenizer.sep_token_id
        spans = {target_ids[start]: target_ids[start + 1 : stop] for start, stop in pairwise(positions)}
        reconstructed_ids = [token_id for id_ in input_ids for token_id in spans.pop(id_, [id_])]
        assert reconstructed_ids == original_ids.tolist()
        assert not spans
    assert batch.counts["selected"] > 50
