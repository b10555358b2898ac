"""Prints the time of a sweep over checkpoints relative to as many warm probes, and its peak memory.

A warm probe repeats one checkpoint in a process that has imported everything and cached its self-check. The
sweep's checkpoints are new to the cache.

Example: python -m benchmarks.sweep DATA/bear DATA/lama
"""

import json
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import typer
lazy import torch
lazy from transformers import AutoModelForCausalLM, AutoTokenizer

from factlab.core.markdown import format_table
from factlab.probes.base import Probe
from factlab.probes.choice.bear import BearConfig, BearProbe
from factlab.probes.config import MultiModelArguments
from factlab.probes.lama.config import LamaConfig
from factlab.probes.lama.probe import LamaProbe
from factlab.probes.runner import run_probe

from .measure import measure_command

_WORKER_FLAG = "--worker"
_WARM_PROBE_COUNT = 3


def save_checkpoints(model_name: str, directory: Path, checkpoint_count: int) -> None:
    """Save bf16 copies of a causal model, each with its own noise. The one named `warm` is an extra."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model: Any = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16)
    torch.manual_seed(0)
    for name in ["warm", *(f"checkpoint-{index}" for index in range(checkpoint_count))]:
        for weight in model.requires_grad_(False).parameters():
            if weight.ndim == 1:
                weight *= 1 + 0.01 * torch.randn_like(weight)
        model.save_pretrained(directory / name)
        tokenizer.save_pretrained(directory / name)


def time_probe(job: dict[str, Any], pattern: str) -> float:
    clock = time.process_time if job["cpu_time"] else time.perf_counter
    with TemporaryDirectory() as runs_directory:
        options = {"data": job["data"], "runs": runs_directory, "progress": False, **job["options"]}
        start_time = clock()
        probe: Probe[Any, Any] = (
            BearProbe(BearConfig(**options)) if job["probe"] == "bear" else LamaProbe(LamaConfig(**options))
        )
        list(run_probe(probe, MultiModelArguments([str(Path(job["directory"], pattern))])))
        return clock() - start_time


def run_worker(job: dict[str, Any]) -> None:
    """Print the seconds for each of the job's patterns, in order."""
    print(json.dumps([time_probe(job, pattern) for pattern in job["patterns"]]))


def main(
    bear_directory: Path,
    lama_directory: Path,
    model: str = "distilbert/distilgpt2",
    checkpoint_count: int = 10,
    relation: str = "P36",
    limit: int = 10,
    cpu_time: bool = False,
) -> None:
    """`limit` is BEAR's fact count, and a tenth of LAMA's. Fewer facts give set-up costs more weight."""
    rows = []
    with TemporaryDirectory() as directory:
        save_checkpoints(model, Path(directory), checkpoint_count)
        for probe, data, options in [
            ("bear", bear_directory, {"relations": [relation], "template_index": 0, "limit": limit}),
            ("lama", lama_directory, {"relations": [relation], "limit": 10 * limit}),
        ]:
            job: dict[str, Any] = {
                "probe": probe,
                "data": str(data),
                "options": options,
                "directory": directory,
            }
            job["cpu_time"] = cpu_time
            warm_patterns = ["warm"] * (1 + _WARM_PROBE_COUNT)
            warm, sweep = (
                measure_command(
                    *("python", "-m", __spec__.name, _WORKER_FLAG, json.dumps(job | {"patterns": patterns})),
                    environment={"FACTLAB_CACHE": f"{directory}/cache"},
                )
                for patterns in (warm_patterns, ["warm", "checkpoint-*"])
            )
            warm_seconds, sweep_seconds = median(json.loads(warm.output)[1:]), json.loads(sweep.output)[1]
            ratio = sweep_seconds / (checkpoint_count * warm_seconds)
            figures = [warm_seconds, sweep_seconds, ratio, warm.peak_gb, sweep.peak_gb]
            rows.append([probe, *(f"{figure:.2f}" for figure in figures)])
    header = ["Probe", "Warm probe (s)", "Sweep (s)", "Ratio", "Warm probe (GB)", "Sweep (GB)"]
    print(format_table(header, rows))


if __name__ == "__main__":
    if sys.argv[1:2] == [_WORKER_FLAG]:
        run_worker(json.loads(sys.argv[2]))
    else:
        typer.run(main)
