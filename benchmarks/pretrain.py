"""Times `pretrain run` against unmodified transformers on the same batches of real text, and prints Markdown.

Example: python -m benchmarks.pretrain path/to/wikipedia --size mini --objective all
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from factlab.core.config import format_flags
from factlab.core.markdown import format_table
from factlab.trainer.masking_config import OBJECTIVES

from .measure import measure_command

VOCABULARY_SIZES = {"mini": 30_000, "base": 100_000}
STEPS = {("mini", "cpu"): 20, ("base", "cpu"): 5, ("mini", "cuda"): 300, ("base", "cuda"): 200}
BASELINE_STEPS = {("mini", "cpu"): 7, ("base", "cpu"): 4, ("mini", "cuda"): 100, ("base", "cuda"): 50}
BASELINE = "transformers"
HEADER = ["Objective", "Run", "Tokens/s", "Speedup", "Peak GB", "Memory ratio", "Wall time, s"]


def compare_runs(options: dict[str, Any], variants: list[str], compile_baseline: bool) -> Iterator[list[str]]:
    """Yield a table row for each variant of `pretrain run`, and for the baseline."""
    size_and_device = options["size"], options["device"]
    with tempfile.TemporaryDirectory() as runs_directory:
        flags = format_flags(
            options | {"steps": STEPS[size_and_device], "runs": runs_directory, "json": True}
        )
        measurements = {
            f"factlab, {variant}": measure_command(
                "pretrain", "run", *variant.split(), *flags, f"--name={index}"
            )
            for index, variant in enumerate(variants)
        }
    job = options | {
        "steps": BASELINE_STEPS[size_and_device],
        "untimed_steps": 1 if options["device"] == "cpu" else 10,
    }
    baseline_command = [Path(sys.executable).name, "-m", "benchmarks.pretrain_baseline"]
    measurements[BASELINE] = measure_command(*baseline_command, json.dumps(job))
    if compile_baseline:
        measurements[f"{BASELINE}, compiled"] = measure_command(
            *baseline_command, json.dumps(job | {"compile": True})
        )

    summaries = {label: json.loads(measurement.output) for label, measurement in measurements.items()}
    peak_bytes = {
        label: summaries[label].get("peak_gpu_bytes") or measurement.peak_gb * 1e9
        for label, measurement in measurements.items()
    }
    for label, summary in summaries.items():
        if "padding" in summary:
            details = f"{summary['precision']}, {summary['padding']:.0%} padding"
        else:
            details = summary["hardware"][0]
        yield [
            options["objective"],
            f"{label}: {details}",
            f"{summary['tokens_per_second']:,.0f}",
            f"{summary['tokens_per_second'] / summaries[BASELINE]['tokens_per_second']:.2f}",
            f"{peak_bytes[label] / 1e9:.2f}",
            f"{peak_bytes[label] / peak_bytes[BASELINE]:.2f}",
            f"{measurements[label].wall_seconds:.0f}",
        ]


def main(
    corpus: Path,
    sizes: Annotated[list[str] | None, typer.Option("--size")] = None,
    objectives: Annotated[
        list[str] | None, typer.Option("--objective", help="An objective's name, or all. Default: mlm.")
    ] = None,
    variants: Annotated[
        list[str] | None, typer.Option("--variant", help="An arm and its options, such as 'uu --compile'.")
    ] = None,
    device: str = "cpu",
    batch_size: Annotated[int | None, typer.Option(help="Default: 32 on a CPU, 128 on a GPU.")] = None,
    cut: str = "first",
    tokenizers: Annotated[Path | None, typer.Option(help="A directory that caches the tokenizers.")] = None,
    compile_baseline: Annotated[
        bool, typer.Option(help="Also time the baseline with torch.compile.")
    ] = False,
) -> None:
    batch_size = batch_size or (32 if device == "cpu" else 128)
    variants = variants or (["uu"] if objectives else ["uu", "uw", "vw", "uu --precision=fp32"])
    objective_names = list(OBJECTIVES) if objectives == ["all"] else objectives or ["mlm"]
    for size in sizes or list(VOCABULARY_SIZES):
        vocabulary_size = VOCABULARY_SIZES[size]
        rows: list[list[str]] = []
        with tempfile.TemporaryDirectory() as scratch:
            tokenizer = (tokenizers or Path(scratch)) / f"tokenizer-{size}"
            if not tokenizer.exists():
                measure_command(
                    "pretrain", "tokenizer", corpus, f"--vocab-size={vocabulary_size}", "--out", tokenizer
                )
            options = {
                "corpus": str(corpus),
                "tokenizer": str(tokenizer),
                "size": size,
                "cut": cut,
                "batch_size": batch_size,
                "held_out": 0,
                "device": device,
            }
            for name in objective_names:
                rows += compare_runs(options | {"objective": name}, variants, compile_baseline)
        print(f"{size}, {vocabulary_size:,} tokens, batch {batch_size}\n")
        print(f"{format_table(HEADER, rows)}\n", flush=True)


if __name__ == "__main__":
    typer.run(main)
