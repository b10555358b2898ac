"""Times `probe lama` and `probe bear` on T5 and BART against a transformers loop, and prints Markdown.

Example: python -m benchmarks.seq2seq path/to/data
DATA holds lama and bear.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
import typer

from factlab.core.markdown import format_table
from factlab.probes.lama.config import LamaConfig
from factlab.probes.lama.data import locate_data

from .bear import write_subset
from .measure import measure_command

LAMA_RELATIONS = "P17,P19,P20,P27,P31,P101,P106,P131,P176,P279,P413,P527"
BEAR_RELATION = "P36"
MAX_COMPARED_RANK = 10  # tokens far down the ranking have nearly equal logits
HEADER = ["Model", "Probe", "Sequences", "Baseline per s (dtype, batch)", "Peak GB"]
HEADER += ["Precision", "Speedup", "Peak GB", f"Equal ranks up to {MAX_COMPARED_RANK}"]


class ProbeRun(NamedTuple):
    result: dict[str, Any]
    items_path: Path
    peak_gb: float


def run_probe_command(arguments: list[str], runs: Path) -> ProbeRun:
    """Time a probe, after a small run that compiles the kernels and caches the self-checks."""
    measure_command("probe", *arguments, "--limit=3", "--runs", runs.with_suffix(".warm-up"))
    measurement = measure_command("probe", *arguments, "--runs", runs, "--json")
    items_path = next(runs.glob("*/results/*.parquet"))
    return ProbeRun(json.loads(measurement.output), items_path, measurement.peak_gb)


def run_baseline(*arguments: str | Path) -> dict[str, Any]:
    measurement = measure_command(Path(sys.executable).name, "-m", "benchmarks.seq2seq_baseline", *arguments)
    return json.loads(measurement.output) | {"peak_gb": measurement.peak_gb}


def format_comparison(run: ProbeRun, baseline: dict[str, Any], expected_ranks: np.ndarray) -> list[str]:
    ranks = pd.read_parquet(run.items_path)["rank"].to_numpy(float, na_value=np.nan)
    is_compared = expected_ranks <= MAX_COMPARED_RANK
    sequence_count = len(baseline["values"])
    return [
        f"{sequence_count:,}",
        f"{sequence_count / baseline['seconds']:.0f} ({baseline['setting']})",
        f"{baseline['peak_gb']:.1f}",
        run.result["settings"]["precision"],
        f"{baseline['seconds'] / run.result['timing']['seconds']:.1f}x",
        f"{run.peak_gb:.1f}",
        f"{(ranks == expected_ranks)[is_compared].sum():,} of {is_compared.sum():,}",
    ]


def compare_lama(model: str, data: Path, relations: str, device: str, scratch: Path) -> list[str]:
    directory, word_list = locate_data(LamaConfig(data=str(data)))
    assert word_list
    arguments = [f"--model={model}", f"--data={directory}", f"--device={device}", f"--relations={relations}"]
    run = run_probe_command(["lama", *arguments], scratch / "lama")
    baseline = run_baseline("lama", model, run.items_path, word_list, device)
    return format_comparison(run, baseline, np.array(baseline["values"]))


def compare_bear(model: str, data: Path, fact_count: int, device: str, scratch: Path) -> list[str]:
    write_subset(data, BEAR_RELATION, fact_count, scratch)
    arguments = [f"--model={model}", f"--data={scratch}", f"--device={device}", "--template-index=0"]
    run = run_probe_command(["bear", *arguments], scratch / "bear")
    baseline = run_baseline("bear", model, scratch, BEAR_RELATION, device)
    answer_indices = pd.read_json(scratch / f"{BEAR_RELATION}.jsonl", lines=True)["answer_idx"]
    losses = np.reshape(baseline["values"], (len(answer_indices), -1))
    answer_losses = losses[np.arange(len(losses)), answer_indices]
    return format_comparison(run, baseline, (losses <= answer_losses[:, None]).sum(1))


def main(
    data: Path,
    models: Annotated[list[str] | None, typer.Option("--model")] = None,
    relations: Annotated[str, typer.Option(help="LAMA's relations.")] = LAMA_RELATIONS,
    facts: Annotated[int, typer.Option(help=f"The number of facts of BEAR's {BEAR_RELATION}.")] = 60,
    device: str = "cpu",
) -> None:
    rows = []
    for model in models or ["google-t5/t5-small", "facebook/bart-base"]:
        with tempfile.TemporaryDirectory() as scratch:
            name = Path(model).name
            rows.append([name, "lama", *compare_lama(model, data / "lama", relations, device, Path(scratch))])
            rows.append([name, "bear", *compare_bear(model, data / "bear", facts, device, Path(scratch))])
    print(format_table(HEADER, rows, text_column_count=2))


if __name__ == "__main__":
    typer.run(main)
