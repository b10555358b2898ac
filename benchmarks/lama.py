"""Times `probe lama` and `probe fill` against a transformers baseline, and prints Markdown.

Example: python -m benchmarks.lama --data path/to/lama
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Annotated

import typer

from factlab.core.markdown import format_table
from factlab.probes.lama.config import LamaConfig
from factlab.probes.lama.data import locate_data

from .measure import measure_command

# Every fifth T-REx relation by number, one of Google-RE, and sentences of uneven length.
RELATIONS = "P17,P31,P101,P131,P176,P279,P413,P527,P1303,place_of_death,Squad"
SENTENCE = "Photosynthesis releases [MASK]."
PIPELINE_SCRIPT = f"""
import sys, transformers
fill = transformers.pipeline("fill-mask", sys.argv[1], device=sys.argv[2])
print(fill({SENTENCE!r}.replace("[MASK]", fill.tokenizer.mask_token)))
"""


def measure_throughput(model: str, probe_command: list[str], word_list: Path, device: str) -> list[list[str]]:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for precision in ("auto", "fp32"):
            runs = Path(scratch, precision)
            environment = {"NUMBA_CACHE_DIR": str(runs / "numba")}  # so that compiling is counted
            measurement = measure_command(
                *probe_command, "--precision", precision, "--runs", runs, "--json", environment=environment
            )
            result = json.loads(measurement.output)
            datasets = [entry for key, entry in result["scores"].items() if "/" not in key and entry["n"]]
            prompt_count = result["timing"]["items"]
            mrr = sum(entry["over_facts"]["mrr"] * entry["n"] for entry in datasets) / prompt_count
            label = f"factlab, {precision}" + (
                f" ({result['settings']['precision']})" if precision == "auto" else ""
            )
            rows.append((label, result["timing"]["seconds"], measurement.peak_gb, mrr))
        items_path = next(runs.glob("*/results/*.parquet"))
        baseline = measure_command(
            Path(sys.executable).name, "-m", "benchmarks.lama_baseline", model, items_path, word_list, device
        )
    baseline_summary = json.loads(baseline.output)
    label = f"transformers, {baseline_summary['precision']}, batch {baseline_summary['batch_size']}"
    rows.append((label, baseline_summary["seconds"], baseline.peak_gb, baseline_summary["mrr"]))
    return [
        [
            f"{model}: {label}",
            f"{prompt_count:,}",
            f"{prompt_count / seconds:.1f}",
            f"{baseline_summary['seconds'] / seconds:.2f}",
            f"{peak_gb:.2f}",
            f"{mrr:.4f}",
        ]
        for label, seconds, peak_gb, mrr in rows
    ]


def measure_cold_starts(model: str, probe_command: list[str], device: str) -> list[list[str]]:
    with tempfile.TemporaryDirectory() as runs:
        commands = {
            "probe lama --relations P463": [*probe_command, "--relations", "P463", "--runs", runs],
            "probe fill": ["probe", "fill", SENTENCE, "--model", model, "--device", device],
            "transformers' fill-mask pipeline": [
                Path(sys.executable).name,
                "-c",
                PIPELINE_SCRIPT,
                model,
                device,
            ],
        }
        timings = {
            label: [measure_command(*command) for _ in range(3)] for label, command in commands.items()
        }
    return [
        [
            f"{model}: {label}",
            f"{median(run.wall_seconds for run in measurements):.1f}",
            f"{max(run.peak_gb for run in measurements):.2f}",
        ]
        for label, measurements in timings.items()
    ]


def main(
    models: Annotated[list[str] | None, typer.Option("--model")] = None,
    data: Annotated[str | None, typer.Option(help="LAMA's directory; downloaded if not given.")] = None,
    relations: str = RELATIONS,
    device: str = "cpu",
) -> None:
    directory, word_list = locate_data(LamaConfig(data=data))
    assert word_list
    throughput, cold_starts = [], []
    for model in models or ["google-bert/bert-base-cased", "FacebookAI/roberta-base"]:
        probe_command = ["probe", "lama", "--model", model, "--data", str(directory), "--device", device]
        throughput += measure_throughput(model, [*probe_command, "--relations", relations], word_list, device)
        cold_starts += measure_cold_starts(model, probe_command, device)
    print(
        format_table(
            ["Throughput", "Prompts", "Prompts/s", "Speedup", "Peak GB", "MRR over facts"], throughput
        ),
        end="\n\n",
    )
    print(format_table(["Cold start, median of 3", "Seconds", "Peak GB"], cold_starts))


if __name__ == "__main__":
    typer.run(main)
