"""The fine-tuning baselines: transformers' `Trainer` with dynamic padding, and length-sorted evaluation.

Takes `train` or `score` and a JSON file that describes the job, and prints the examples per second.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from .pretrain_baseline import is_bf16_faster

BATCH_SIZES = {"cpu": (8, 16, 32, 64), "cuda": (64, 256, 1024)}
WINDOW_OPTIONS = {"truncation": "only_second", "stride": 128, "return_overflowing_tokens": True}


class StepTimer(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.step_end_times: list[float] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.device.type == "cuda" and state.global_step in (1, state.max_steps):
            torch.cuda.synchronize()
        self.step_end_times.append(time.perf_counter())


def time_training(job: dict[str, Any], model: Any, tokenizer: Any, use_bf16: bool) -> dict[str, Any]:
    """Time every step but the first."""
    timer = StepTimer()
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = transformers.TrainingArguments(
            output_directory,
            per_device_train_batch_size=job["batch_size"],
            learning_rate=job["learning_rate"],
            weight_decay=job["weight_decay"],
            num_train_epochs=1,
            train_sampling_strategy="sequential",  # the examples are already shuffled
            optim="adamw_torch_fused",
            bf16=use_bf16,
            use_cpu=job["device"] == "cpu",
            save_strategy="no",
            disable_tqdm=True,
        )
        transformers.Trainer(
            model, arguments, train_dataset=job["examples"], processing_class=tokenizer, callbacks=[timer]
        ).train()
    seconds = timer.step_end_times[-1] - timer.step_end_times[0]
    summary = {"per_second": (len(job["examples"]) - job["batch_size"]) / seconds}
    if job["device"] == "cuda":
        summary["peak_gpu_bytes"] = torch.cuda.max_memory_allocated()
    return summary


@torch.inference_mode()
def time_evaluation(job: dict[str, Any], model: Any, tokenizer: Any, use_bf16: bool) -> dict[str, Any]:
    """Time tokenization and the forward passes, at the fastest batch size in untimed trials."""
    model.to(job["device"], torch.bfloat16 if use_bf16 else torch.float32)
    start_time = time.perf_counter()
    encoding = tokenizer(
        *map(list, zip(*job["texts"], strict=True)),
        max_length=job["length"],
        **(WINDOW_OPTIONS if job["head"] == "ForQuestionAnswering" else {"truncation": True}),
    )
    names = [name for name in tokenizer.model_input_names if name in encoding]
    rows = [{name: encoding[name][index] for name in names} for index in range(len(encoding["input_ids"]))]
    rows.sort(key=lambda row: len(row["input_ids"]))
    tokenization_seconds = time.perf_counter() - start_time

    def time_forward(timed_rows: list[dict[str, Any]], batch_size: int) -> float:
        forward_start_time = time.perf_counter()
        batches = (
            tokenizer.pad(timed_rows[start : start + batch_size], return_tensors="pt")
            for start in range(0, len(timed_rows), batch_size)
        )
        logits = [model(**batch.to(model.device))[0] for batch in batches]
        logits[-1].cpu()  # waits for the device
        return time.perf_counter() - forward_start_time

    batch_sizes = BATCH_SIZES[job["device"]]
    median_rows = rows[max(0, len(rows) - batch_sizes[-1]) // 2 :][: batch_sizes[-1]]
    time_forward(median_rows[:8], 8)  # warm-up
    best_batch_size = min(batch_sizes, key=lambda batch_size: time_forward(median_rows, batch_size))
    return {"per_second": len(job["texts"]) / (tokenization_seconds + time_forward(rows, best_batch_size))}


def main(mode: str, job: dict[str, Any]) -> None:
    use_bf16 = is_bf16_faster(torch.device(job["device"]))
    model = getattr(transformers, f"AutoModel{job['head']}").from_pretrained(job["model"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    summary = {"train": time_training, "score": time_evaluation}[mode](job, model, tokenizer, use_bf16)
    print(json.dumps(summary | {"precision": "bf16" if use_bf16 else "fp32"}))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(Path(sys.argv[2]).read_text()))
