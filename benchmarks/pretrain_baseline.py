"""The pretraining baseline: the unmodified transformers model and fused AdamW, at the faster precision.

Takes a run's options as JSON, and prints its throughput in tokens per second, not counting padding.
"""

import copy
import json
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForMaskedLM

from factlab.trainer.compression.pruning import prune_layers, select_evenly_spaced

from .batch_replay import replay_batches
from .reference_losses import build_reference_loss


def is_bf16_faster(device: torch.device) -> bool:
    def time_matmul(dtype: torch.dtype) -> float:
        matrix = torch.randn(4096 if device.type == "cuda" else 768, 768, dtype=dtype, device=device)
        (matrix @ matrix.T).sum().item()
        start_time = time.perf_counter()
        sum((matrix @ matrix.T)[0, 0] for _ in range(5)).item()  # type: ignore[union-attr]
        return time.perf_counter() - start_time

    return time_matmul(torch.bfloat16) < time_matmul(torch.float32)


def time_training(
    loss_functions: Sequence[Callable[[], Tensor]],
    parameters: list[Tensor],
    untimed_steps: int,
    use_bf16: bool,
) -> float:
    """Take a step for each loss function, and return the seconds of all but the first `untimed_steps`."""
    optimizer = torch.optim.AdamW(parameters, lr=5e-5, fused=True)
    for step_index, compute_loss in enumerate(loss_functions):
        with torch.autocast(parameters[0].device.type, torch.bfloat16, enabled=use_bf16):
            loss = compute_loss()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step_index == untimed_steps - 1:
            loss.item()  # waits for the device
            start_time = time.perf_counter()
    loss.item()
    return time.perf_counter() - start_time


def main(untimed_steps: int, teacher: str | None = None, **options: Any) -> None:
    device = torch.device(options["device"])
    use_bf16 = is_bf16_faster(device)
    with replay_batches("uu", **options) as replay:
        bundle = replay.init_model().to(device)
        batches = [replay.build_batch(step_index) for step_index in range(options["steps"])]
        timed_rows = [
            replay.build_text(step_index).rows for step_index in range(untimed_steps, options["steps"])
        ]
    teacher_model = None
    if teacher:
        teacher_model = AutoModelForMaskedLM.from_pretrained(teacher).to(device)
        layer_count = teacher_model.config.num_hidden_layers
        layer_indices = select_evenly_spaced(layer_count, layer_count // 2)
        bundle = replace(bundle, model=prune_layers(copy.deepcopy(teacher_model), layer_indices))
    for module in bundle.modules.values():
        module.train()
        if options.get("compile"):
            module.compile()
    loss_functions = [
        build_reference_loss(replay.config.objective_name, bundle, batch, teacher_model) for batch in batches
    ]
    seconds = time_training(
        loss_functions, list(bundle.get_named_parameters().values()), untimed_steps, use_bf16
    )
    token_count = sum(len(rows.values) for rows in timed_rows)
    padded_token_count = sum(len(rows) * int(rows.lengths.max()) for rows in timed_rows)
    summary = {
        "tokens_per_second": token_count / seconds,
        "precision": "bf16" if use_bf16 else "fp32",
        "padding": 1 - token_count / padded_token_count,
    }
    if device.type == "cuda":
        summary["peak_gpu_bytes"] = torch.cuda.max_memory_allocated()
    print(json.dumps(summary))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
