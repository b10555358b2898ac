"""Times `report compare` on increasing numbers of runs, and prints Markdown.

Each run is a copy of one probed run's results, with its items shuffled within each relation.

Example: python -m benchmarks.report_scaling path/to/data
"""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from factlab.core.markdown import format_table
from factlab.core.records import Result, load_result

from .measure import measure_command

RUN_COUNTS = (20, 60, 125, 250, 500)
_SCORE_COLUMNS = ["rank", "p@1", "mrr", "p@10", "accuracy"]


def write_shuffled_copy(result: Result, runs: Path, seed: int) -> None:
    rng, order = np.random.default_rng(seed), np.arange(len(result.items))
    for rows in result.items.groupby("relation").indices.values():
        order[rows] = rng.permutation(rows)
    columns = {name: result.items[name].array[order] for name in _SCORE_COLUMNS if name in result.items}
    provenance = result.provenance | {"fingerprint": str(seed)}
    copy = replace(result, run=f"run{seed}", provenance=provenance, items=result.items.assign(**columns))
    copy.write(runs / copy.run / "results")


def main(
    data: Annotated[Path, typer.Argument(help="A directory with `lama` and `bear`.")],
    model: str = "distilbert/distilbert-base-uncased",
    runs: Annotated[Path, typer.Option(help="The directory of the probed run.")] = Path("runs-benchmark"),
) -> None:
    if not (runs / "scaling").exists():
        for probe in (["lama"], ["bear", "--scoring=masks"]):
            measure_command(
                "probe", *probe, "--model", model, "--name=scaling", "--data", data, "--runs", runs
            )
    rows = []
    for path in sorted(runs.glob("scaling/results/*.json")):
        result = load_result(path)
        with tempfile.TemporaryDirectory() as copies_directory:
            for seed in range(RUN_COUNTS[-1]):
                write_shuffled_copy(result, Path(copies_directory), seed)
            timings = [
                measure_command(
                    "report", "compare", *(f"run{seed}" for seed in range(count)), "--runs", copies_directory
                )
                for count in RUN_COUNTS
            ]
        cells = [f"{timing.wall_seconds:.1f}" for timing in timings]
        label = f"{result.probe} {result.task}, {len(result.items):,} items"
        rows.append([label, *cells, f"{timings[-1].peak_gb:.2f}"])
    print(format_table(["Result", *(f"{count} runs, s" for count in RUN_COUNTS), "Peak GB"], rows))


if __name__ == "__main__":
    typer.run(main)
