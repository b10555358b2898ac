"""Times `probe qa nq-open` against lm-evaluation-harness and llama.cpp, and prints Markdown.

Example: pip install lm-eval==0.4.13 && python -m benchmarks.qa --data path/to/nq-open

Each program answers the same prompts in a process of its own. llama.cpp runs for Llama models, and needs
`llama-server` and `llama-quantize` on PATH. No time includes imports or loading the model. factlab's is
`timing.seconds` from its record: reading the data, loading the kernels, packing the weights, tokenizing,
generating and scoring. An untimed run at the default precision first fills its disk caches.
"""

import json
import sys
import tempfile
from operator import eq
from pathlib import Path
from statistics import fmean
from typing import Annotated, NamedTuple

import pandas as pd
import typer

from factlab.core.markdown import format_table
from factlab.probes.qa.protocols import NQ_OPEN

from .measure import Measurement, measure_command

# MODEL:EXAMPLES:QUESTIONS. The baselines are too slow for every question.
CASES = [
    "HuggingFaceTB/SmolLM2-135M:5:128",
    "HuggingFaceTB/SmolLM2-135M:0:128",
    "openai-community/gpt2:5:128",
    "openai-community/gpt2:0:128",
]
# With the task's own 256, one answer that never stops holds up a batch of the harness for a minute.
MAX_NEW_TOKENS = 32
PROGRAMS = ["lm-eval", "llama.cpp"]
HEADER = [
    *("Model", "Program", "Settings", "Examples", "Seconds"),
    *("Speedup of factlab", "Equal to fp32", "Exact match", "Peak GB"),
]


class QaProgramResult(NamedTuple):
    program: str
    settings: str
    seconds: float
    predictions: list[str]
    accuracy: float
    peak_gb: float


def run_factlab(flags: list[str]) -> tuple[QaProgramResult, pd.DataFrame]:
    """Return the result, and the items."""
    with tempfile.TemporaryDirectory() as runs:
        command = ["probe", "qa", "nq-open", *flags, "--no-chat-template", "--runs", runs, "--json"]
        measurement = measure_command(*command)
        items = pd.read_parquet(next(Path(runs).glob("*/results/*.parquet")))
    record = json.loads(measurement.output)
    result = QaProgramResult(
        "factlab",
        record["settings"]["precision"],
        record["timing"]["seconds"],
        items["prediction"].str.strip().tolist(),
        record["scores"][NQ_OPEN.dataset]["accuracy"],
        measurement.peak_gb,
    )
    return result, items


def run_baseline(items: pd.DataFrame, program: str, *arguments: str | Path) -> QaProgramResult:
    """Run a command of `qa_baseline` on the prompts of `items`."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "items.json")
        items[["question", "answers", "prompt"]].to_json(path, orient="records")
        measurement = run_baseline_command(program, path, str(MAX_NEW_TOKENS), *arguments)
    output = json.loads(measurement.output.splitlines()[-1])
    if "accuracy" not in output:
        output["accuracy"] = fmean(map(NQ_OPEN.match, output["predictions"], items["answers"], strict=True))
    return QaProgramResult(program, **output, peak_gb=measurement.peak_gb)


def compare_programs(case: str, data: Path, device: str, programs: list[str]) -> list[list[str]]:
    """Return a row of the table for each program."""
    model, example_count, question_count = case.rsplit(":", 2)
    flags = [f"--model={model}", f"--data={data}", f"--device={device}"]
    run_factlab([*flags, "--limit=1", "--max-new-tokens=1"])
    flags += [f"--limit={question_count}", f"--num-fewshot={example_count}"]
    flags.append(f"--max-new-tokens={MAX_NEW_TOKENS}")
    results = []
    for precision in ("auto", "fp32"):
        result, items = run_factlab([*flags, f"--precision={precision}"])
        results.append(result)
    if "lm-eval" in programs:
        results.append(run_baseline(items, "lm-eval", model, device))
    if "llama.cpp" in programs:
        with tempfile.TemporaryDirectory() as directory:
            run_baseline_command("export", model, directory)
            results += [run_baseline(items, "llama.cpp", path) for path in sorted(Path(directory).iterdir())]
    return [
        [
            Path(model).name,
            result.program,
            result.settings,
            example_count,
            f"{result.seconds:.1f}",
            f"{result.seconds / results[0].seconds:.1f}x",
            f"{sum(map(eq, result.predictions, results[1].predictions, strict=True))} of {len(items)}",
            f"{result.accuracy:.2%}",
            f"{result.peak_gb:.1f}",
        ]
        for result in results
    ]


def run_baseline_command(*arguments: str | Path) -> Measurement:
    return measure_command(Path(sys.executable).name, "-m", "benchmarks.qa_baseline", *arguments)


def main(
    data: Annotated[Path, typer.Option(help="NQ-open's directory.")],
    cases: Annotated[list[str], typer.Option("--case", help="MODEL:EXAMPLES:QUESTIONS; repeatable.")] = CASES,
    programs: Annotated[list[str], typer.Option("--program", help="A baseline; repeatable.")] = PROGRAMS,
    device: str = "cpu",
) -> None:
    rows = [row for case in cases for row in compare_programs(case, data, device, programs)]
    print(format_table(HEADER, rows, text_column_count=3))


if __name__ == "__main__":
    typer.run(main)
