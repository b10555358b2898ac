"""Times `probe bear` against lm-pub-quiz and lm-evaluation-harness, compares answers, and prints Markdown.

Example: pip install lm-pub-quiz==0.3.3 lm-eval==0.4.13 && python -m benchmarks.bear --data path/to/BEAR

Each program scores the first template in a process of its own. No time includes imports or loading the model.
factlab's is `timing.seconds` from its record: reading the data, building the predictors, loading the kernels,
packing the weights, tokenizing, scoring, rescoring and aggregating. Its first run also runs the self-checks.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd
import typer
from transformers import AutoConfig

from factlab.core.markdown import format_table
from factlab.core.models.kinds import get_model_kind

from .measure import measure_command

# MODEL:RELATION:FACTS. The baselines are too slow for every fact.
CASES = [
    "openai-community/gpt2:P105:150",
    "google-bert/bert-base-cased:P105:20",
    "HuggingFaceTB/SmolLM2-135M:P176:40",
]
HEADER = [
    *("Model", "Relation", "Program", "Settings", "Statements", "Seconds"),
    *("Speedup of factlab", "Equal predictions", "Max score difference", "Peak GB"),
]


class ProgramResult(NamedTuple):
    program: str
    settings: str
    seconds: float
    predictions: list[str]
    scores: list[float]  # of the true statements
    peak_gb: float


def write_subset(data: Path, relation: str, fact_count: int, directory: Path) -> int:
    """Write a copy of BEAR with evenly spaced facts of one relation, and return its statement count."""
    metadata_path = Path(shutil.copy(data / "metadata_relations.json", directory))
    lines = (data / f"{relation}.jsonl").read_bytes().splitlines()
    indices = np.unique(np.linspace(0, len(lines) - 1, fact_count).astype(int))
    (directory / f"{relation}.jsonl").write_bytes(b"\n".join(lines[index] for index in indices))
    return len(indices) * len(json.loads(metadata_path.read_bytes())[relation]["answer_space_labels"])


def run_baseline(program: str, model: str, data: Path, relation: str, device: str) -> ProgramResult:
    measurement = measure_command(
        Path(sys.executable).name, "-m", "benchmarks.bear_baseline", program, model, data, relation, device
    )
    return ProgramResult(
        program, **json.loads(measurement.output.splitlines()[-1]), peak_gb=measurement.peak_gb
    )


def run_factlab(model: str, data: Path, device: str, precision: str) -> ProgramResult:
    """Run `probe bear`, with the cache of self-check results in `data`, where it starts empty."""
    flags = [f"--model={model}", f"--data={data}", f"--device={device}", f"--precision={precision}"]
    with tempfile.TemporaryDirectory() as runs:
        command = ["probe", "bear", *flags, "--template-index=0", "--runs", runs, "--json"]
        measurement = measure_command(*command, environment={"FACTLAB_CACHE": str(data / "cache")})
        items = pd.read_parquet(next(Path(runs).glob("*/results/*.parquet")))
    record = json.loads(measurement.output)
    return ProgramResult(
        "factlab",
        record["settings"]["precision"],
        record["timing"]["seconds"],
        items["predictions"].str[0].tolist(),
        items["score"].tolist(),
        measurement.peak_gb,
    )


def compare_programs(case: str, data: Path, device: str, precision: str) -> list[list[str]]:
    """Return a row of the table for each program."""
    model, relation, fact_count = case.rsplit(":", 2)
    with tempfile.TemporaryDirectory() as directory:
        subset = Path(directory)
        statement_count = write_subset(data, relation, int(fact_count), subset)
        first_run = run_factlab(model, subset, device, precision)
        factlab = run_factlab(model, subset, device, precision)
        programs = ["lm-pub-quiz", "lm-eval"] if is_causal(model) else ["lm-pub-quiz"]
        baselines = [run_baseline(program, model, subset, relation, device) for program in programs]
    return [
        [
            Path(model).name,
            relation,
            result.program,
            result.settings,
            f"{statement_count:,}",
            f"{result.seconds:.1f}",
            f"{result.seconds / factlab.seconds:.1f}x",
            f"{np.equal(result.predictions, factlab.predictions).sum()} of {len(factlab.predictions)}",
            f"{np.abs(np.subtract(result.scores, factlab.scores)).max():.1g}",
            f"{result.peak_gb:.1f}",
        ]
        for result in [factlab, first_run._replace(program="factlab, first run"), *baselines]
    ]


def is_causal(model: str) -> bool:
    """Return whether lm-evaluation-harness can score `model`."""
    return get_model_kind(AutoConfig.from_pretrained(model)) == "causal"


def main(
    data: Annotated[Path, typer.Option(help="BEAR's directory.")],
    cases: Annotated[list[str], typer.Option("--case", help="MODEL:RELATION:FACTS; repeatable.")] = CASES,
    device: str = "cpu",
    precision: Annotated[str, typer.Option(help="factlab's precision.")] = "auto",
) -> None:
    rows = [row for case in cases for row in compare_programs(case, data, device, precision)]
    print(format_table(HEADER, rows, text_column_count=4))


if __name__ == "__main__":
    typer.run(main)
