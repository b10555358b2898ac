"""The baseline: the original AutoPrompt in transformers, with padding and logits at every position.

An iteration on SST-2 is 1,020 batches, so by default only a sample is timed. The argument is a JSON file that
describes the job. The output is the seconds of one iteration, without the evaluation on held-out examples.
"""

import json
import random
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

from .pretrain_baseline import is_bf16_faster


def main(job: dict[str, Any]) -> None:
    device = torch.device(job["device"])
    rng = random.Random(0)
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    model: Any = AutoModelForMaskedLM.from_pretrained(job["model"])
    model.to(device)
    use_bf16 = is_bf16_faster(device)

    def time_batch(*, backward: bool) -> float:
        ids, mask_positions, word_ids = zip(*rng.sample(job["examples"], job["batch_size"]), strict=True)
        batch = tokenizer.pad({"input_ids": list(ids)}, return_tensors="pt").to(device)
        start_time = time.perf_counter()
        with torch.set_grad_enabled(backward), torch.autocast(device.type, torch.bfloat16, enabled=use_bf16):
            logits = model(**batch).logits[range(len(ids)), list(mask_positions)]
            loss = -logits.log_softmax(1).gather(1, torch.tensor(word_ids, device=device)).logsumexp(1).mean()
        if backward:
            loss.backward()
        loss.item()  # synchronizes a GPU
        return time.perf_counter() - start_time

    def estimate_seconds(batch_count: int, max_timed_count: int, *, backward: bool) -> float:
        timed_count = min(batch_count, max_timed_count)
        return sum(time_batch(backward=backward) for _ in range(timed_count)) * batch_count / timed_count

    time_batch(backward=True)  # warm-up
    seconds = estimate_seconds(job["batches"], job["timed_batches"] // 4, backward=True)
    seconds += estimate_seconds(
        job["batches"] * (1 + job["candidates"]), job["timed_batches"], backward=False
    )
    print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
