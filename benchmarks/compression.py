"""Times `pretrain distil` against transformers, and LAMA with half of a model's layers.

Example: python -m benchmarks.compression path/to/wikipedia path/to/lama
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import typer

from factlab.core.config import format_flags
from factlab.core.markdown import format_table

from .measure import measure_command

STUDENT_RUN = "uu-distil"


def benchmark_distillation(
    teacher: str, device: str, options: dict[str, Any], common_flags: list[str]
) -> str:
    """Return a table of throughput and peak memory. factlab's student is saved as `STUDENT_RUN`."""
    job = json.dumps(
        options | {"teacher": teacher, "tokenizer": teacher, "device": device, "untimed_steps": 1}
    )
    measurements = {
        "factlab": measure_command(
            "pretrain", "distil", "--teacher", teacher, *format_flags(options), *common_flags
        ),
        "transformers": measure_command(Path(sys.executable).name, "-m", "benchmarks.pretrain_baseline", job),
    }
    baseline_speed = json.loads(measurements["transformers"].output)["tokens_per_second"]
    rows = []
    for name, measurement in measurements.items():
        speed = json.loads(measurement.output)["tokens_per_second"]
        rows.append([name, f"{speed:,.0f}", f"{speed / baseline_speed:.2f}", f"{measurement.peak_gb:.2f}"])
    return format_table(["Implementation", "Tokens/s", "Speedup", "Peak GB"], rows)


def benchmark_probing(models: list[str], flags: list[str]) -> str:
    """Return a table of LAMA's throughput for each model, relative to the first."""
    measurements = [measure_command("probe", "lama", *flags, "--model", model) for model in models]
    results = [json.loads(measurement.output) for measurement in measurements]
    baseline_seconds = results[0]["timing"]["seconds"]
    rows = []
    for result, measurement in zip(results, measurements, strict=True):
        seconds = result["timing"]["seconds"]
        rows.append(
            [
                str(result["provenance"]["layers"]),
                f"{result['timing']['items'] / seconds:,.0f}",
                f"{baseline_seconds / seconds:.2f}",
                f"{measurement.peak_gb:.2f}",
            ]
        )
    return format_table(["Layers", "LAMA prompts/s", "Speedup", "Peak GB"], rows)


def main(
    corpus: Path,
    lama: Path,
    model: str = "google-bert/bert-base-cased",
    device: str = "cpu",
    batch_size: int = 32,
    steps: int = 4,
    limit: int = 250,
) -> None:
    options = {"corpus": str(corpus), "batch_size": batch_size, "steps": steps, "held_out": 0, "cut": "first"}
    with tempfile.TemporaryDirectory() as runs_directory:
        common_flags = format_flags({"runs": runs_directory, "device": device, "json": True})
        print(benchmark_distillation(model, device, options, common_flags), end="\n\n")
        lama_flags = format_flags({"data": lama, "limit": limit})
        print(benchmark_probing([model, STUDENT_RUN], [*lama_flags, *common_flags]))


if __name__ == "__main__":
    typer.run(main)
