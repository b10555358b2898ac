"""The LAMA baseline: times transformers on the prompts of a factlab result.

Prompts are sorted by length and batched. Batch size and precision are chosen by untimed trials.
"""

import json
import sys
import time
from typing import Any

import pandas as pd
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

BATCH_SIZES = (16, 32, 64, 128, 256, 512, 1024)
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16}


@torch.inference_mode()
def compute_ranks(
    model: Any, tokenizer: Any, facts: list[tuple[list[int], int]], token_ids: torch.Tensor, batch_size: int
) -> list[int]:
    """Return the ranks of `facts`, which pair prompt ids with an answer token, among `token_ids`."""
    ranks = []
    for start in range(0, len(facts), batch_size):
        ids, answers = zip(*facts[start : start + batch_size], strict=True)
        batch = tokenizer.pad({"input_ids": list(ids)}, return_tensors="pt").to(model.device)
        mask_positions = (batch["input_ids"] == tokenizer.mask_token_id).int().argmax(1)
        logits = model(**batch).logits[range(len(ids)), mask_positions]
        answer_logits = logits[range(len(ids)), list(answers)]
        ranks.append((logits[:, token_ids] >= answer_logits[:, None]).count_nonzero(1))
    return torch.cat(ranks).tolist()


def main(model_name: str, items_path: str, word_list: str, device: str) -> None:
    tokenizer, items = AutoTokenizer.from_pretrained(model_name), pd.read_parquet(items_path)
    models = {
        precision: AutoModelForMaskedLM.from_pretrained(model_name, dtype=dtype).to(device)
        for precision, dtype in PRECISIONS.items()
    }
    words = pd.read_table(word_list, header=None, dtype=str, na_filter=False, quoting=3)[0]

    start_time = time.perf_counter()
    encoded = tokenizer([f" {word}" for word in words], add_special_tokens=False)["input_ids"]
    token_ids = torch.tensor(sorted({ids[0] for ids in encoded if len(ids) == 1}), device=device)
    prompts = tokenizer([text.replace("[MASK]", tokenizer.mask_token) for text in items["prompt"]])[
        "input_ids"
    ]
    answers = tokenizer([f" {word}" for word in items["object"]], add_special_tokens=False)["input_ids"]
    facts = sorted(zip(prompts, (ids[0] for ids in answers), strict=True), key=lambda fact: len(fact[0]))
    preparation_seconds = time.perf_counter() - start_time

    def measure_speed(precision: str, batch_size: int) -> float:
        """Return the tokens per second on prompts of median length, after a warm-up."""
        count = max(batch_size, 256) if batch_size > BATCH_SIZES[0] else 2 * batch_size
        trial_facts = facts[max(0, len(facts) // 2 - count // 2) :][:count]
        compute_ranks(models[precision], tokenizer, trial_facts[:batch_size], token_ids, batch_size)
        trial_start = time.perf_counter()
        compute_ranks(models[precision], tokenizer, trial_facts, token_ids, batch_size)
        return sum(len(ids) for ids, _ in trial_facts) / (time.perf_counter() - trial_start)

    speeds = {
        (precision, BATCH_SIZES[0]): measure_speed(precision, BATCH_SIZES[0]) for precision in PRECISIONS
    }
    fast_precisions = [
        precision for (precision, _), speed in speeds.items() if speed > max(speeds.values()) / 3
    ]
    sizes = [batch_size for batch_size in BATCH_SIZES[1:] if batch_size <= 256 or device != "cpu"]
    speeds |= {
        (precision, batch_size): measure_speed(precision, batch_size)
        for precision in fast_precisions
        for batch_size in sizes
    }
    precision, batch_size = max(speeds, key=speeds.__getitem__)

    start_time = time.perf_counter()
    ranks = compute_ranks(models[precision], tokenizer, facts, token_ids, batch_size)
    seconds = preparation_seconds + time.perf_counter() - start_time
    mrr = sum(1 / rank for rank in ranks if rank <= 10_000) / len(ranks)
    print(json.dumps({"seconds": seconds, "mrr": mrr, "precision": precision, "batch_size": batch_size}))


if __name__ == "__main__":
    main(*sys.argv[1:])
