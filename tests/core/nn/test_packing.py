import random

import pytest
import torch

from factlab.core.nn.packing import ROW_MULTIPLE, PackedBatch, split_by_tokens
from factlab.core.tokenization.cloze import Prompt


@pytest.mark.parametrize("seed", range(20))
def test_batches_cover_each_prompt_once_within_limit(seed):
    rng = random.Random(seed)
    prompts = [Prompt((1,) * rng.randint(1, 50), 0) for _ in range(rng.randint(1, 60))]
    max_tokens = rng.randint(1, 300)
    batches = [prompts[span] for span in split_by_tokens([len(prompt.ids) for prompt in prompts], max_tokens)]
    assert [prompt for batch in batches for prompt in batch] == prompts
    for batch in batches:
        assert len(batch) == 1 or 0 < sum(len(prompt.ids) for prompt in batch) <= max_tokens
    packed = PackedBatch.from_prompts(batches[0], torch.device("cpu"))
    assert len(packed.ids) % ROW_MULTIPLE == len(packed.target_positions) % ROW_MULTIPLE == 0
