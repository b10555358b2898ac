"""Runs every benchmark in turn, and prints their Markdown under a line about the machine.

Example: python -m benchmarks path/to/data > figures.md
DATA holds lama, bear, nq-open, pararel, glue, squad, sick, autoprompt-facts and wikipedia.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer
lazy import torch

from factlab.core.identity import get_library_versions
from factlab.core.models.precision import resolve_device, resolve_precision
from factlab.core.system import count_usable_cores

from .measure import measure_command
from .workloads import BenchmarkInputs


def build_benchmark_commands(data: Path, scratch: Path) -> dict[str, list[str | Path]]:
    """Create the shared inputs in `scratch`, and return each benchmark's module and arguments by name."""
    lama, corpus, tokenizer = data / "lama", data / "wikipedia", scratch / "tokenizer-mini"
    corpora = [BenchmarkInputs(data, scratch).prepare_corpus(documents) for documents in (2000, 4000)]
    measure_command("pretrain", "tokenizer", corpus, "--vocab-size=30000", "--out", tokenizer)
    return {
        "commands": ["commands", data],
        "lama": ["lama", "--data", lama],
        "agreement": ["agreement"],
        "bear": ["bear", "--data", data / "bear"],
        "qa": ["qa", "--data", data / "nq-open"],
        "qa-agreement": ["qa_agreement", "--data", data / "nq-open"],
        "seq2seq": ["seq2seq", data],
        "sweep": ["sweep", data / "bear", lama],
        "memory": ["memory", scratch / "llama"],
        "endpoint": ["endpoint", "--data", data / "bear"],
        "relevance": ["relevance", corpus],
        "pretrain": ["pretrain", corpus, "--tokenizers", scratch],
        "objectives": ["pretrain", corpus, "--tokenizers", scratch, "--size=mini", "--objective=all"],
        "corruption": ["corruption", corpus, tokenizer],
        "compression": ["compression", corpus, lama],
        "mixing": ["mixing", tokenizer, data / "glue", *corpora],
        "autoprompt": ["autoprompt", "speed", data],
        "finetune": ["finetune", data],
        "report": ["report", "--data", lama, "--corpus", corpus, "--runs", scratch / "runs"],
        "report-scaling": ["report_scaling", data, "--runs", scratch / "runs"],
    }


def describe_machine() -> str:
    versions = ", ".join(f"{name} {version}" for name, version in get_library_versions().items())
    processor = torch.cpu.get_capabilities()["cpu_name"]
    precision = resolve_precision("auto", resolve_device("cpu"))
    return f"{count_usable_cores()} cores of {processor}, where auto is {precision}; {versions}."


def main(
    data: Path, only: Annotated[list[str] | None, typer.Option(help="A benchmark to run. Repeatable.")] = None
) -> None:
    """Run the benchmarks. One that fails does not stop the others."""
    failed_names = []
    with tempfile.TemporaryDirectory() as scratch:
        commands = build_benchmark_commands(data.resolve(), Path(scratch))
        if unknown_names := set(only or ()) - commands.keys():
            raise typer.BadParameter(f"{min(unknown_names)} is not one of {', '.join(commands)}.")
        print(describe_machine())
        for name in only or commands:
            print(f"\n## {name}\n", flush=True)
            module, *arguments = commands[name]
            start_time = time.perf_counter()
            if subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *arguments]).returncode:
                failed_names.append(name)
            print(f"\n{(time.perf_counter() - start_time) / 60:.1f} minutes.")
    if failed_names:
        raise SystemExit(f"Failed: {', '.join(failed_names)}")


if __name__ == "__main__":
    typer.run(main)
