"""Times `report compare`, `probe exposure` and the smoke study, each from a cold start, and prints Markdown.

Example: python -m benchmarks.report --data path/to/lama --corpus path/to/wikipedia
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from factlab.core.markdown import format_table

from .measure import Measurement, measure_command

ARMS = ("uu", "uw", "vu", "vw")


def prepare_runs(runs: Path, data: Path, corpus: Path, model: str) -> None:
    """Train and probe any missing arm. A tiny model with a real vocabulary gives results of full size."""
    for arm in ARMS:
        if len(list(runs.glob(f"{arm}/results/*.json"))) >= 3:
            continue
        options = ["--corpus", str(corpus), "--tokenizer", model, "--size=tiny", "--cut=first", "--steps=20"]
        measure_command("pretrain", "run", arm, *options, "--runs", runs)
        for probe in (["lama"], ["lama", "--protocol=paper"], ["exposure"]):
            measure_command("probe", *probe, "--model", arm, "--data", data, "--runs", runs)


def format_row(label: str, timing: Measurement, baseline: Measurement | None = None) -> list[str]:
    cells = [label, f"{timing.wall_seconds:.1f}", f"{timing.peak_gb:.2f}"]
    if baseline is None:
        return [*cells, "", "", ""]
    speedup = baseline.wall_seconds / timing.wall_seconds
    return [*cells, f"{baseline.wall_seconds:.1f}", f"{baseline.peak_gb:.2f}", f"{speedup:.1f}x"]


def measure_median(*command: str | Path) -> Measurement:
    """Return the median of three runs of `command`, by time."""
    return sorted((measure_command(*command) for _ in range(3)), key=lambda timing: timing.wall_seconds)[1]


def main(
    data: Annotated[Path, typer.Option(help="LAMA's data directory.")],
    corpus: Annotated[Path, typer.Option(help="The corpus in which T-REx's facts are counted.")],
    runs: Annotated[Path, typer.Option(help="The directory of the four runs.")] = Path("runs-benchmark"),
    model: str = "google-bert/bert-base-cased",
) -> None:
    prepare_runs(runs, data, corpus, model)
    baseline_command = Path(sys.executable).name, "-m", "benchmarks.report_baselines"
    with tempfile.TemporaryDirectory() as scratch:
        compare_command = "report", "compare", *ARMS, "--runs", runs
        rows = [
            format_row(
                "report compare, one protocol",
                measure_median(*compare_command, "--protocol=lama"),
                measure_command(*baseline_command, "intervals", runs),
            ),
            format_row("report compare, both protocols", measure_median(*compare_command)),
            format_row(
                "report compare, both protocols, as HTML with plots",
                measure_median(*compare_command, "--format=html"),
            ),
        ]
        empty_caches = {"FACTLAB_CACHE": f"{scratch}/cache", "NUMBA_CACHE_DIR": f"{scratch}/numba"}
        exposure_command = (
            "probe",
            "exposure",
            "--model",
            model,
            "--corpus",
            corpus,
            "--data",
            data,
            "--relations=TREx",
        )
        cold, warm = (
            measure_command(*exposure_command, "--runs", scratch, "--json", environment=empty_caches)
            for _ in range(2)
        )
        exposure_baseline = measure_command(
            *baseline_command, "exposure", next(Path(scratch).glob("*/results/*.parquet")), corpus
        )
        rows += [
            format_row("probe exposure, with tokenization and compilation", cold, exposure_baseline),
            format_row("probe exposure, with warm caches", warm, exposure_baseline),
        ]
        smoke = measure_command(
            "pretrain", "study", "--preset=smoke", "--runs", f"{scratch}/smoke", environment=empty_caches
        )
        rows.append(format_row("pretrain study --preset smoke", smoke))
    print(format_table(["Command", "Seconds", "Peak GB", "Baseline seconds", "Baseline GB", "Speedup"], rows))
    result = json.loads(cold.output)
    print(
        f"\n{result['timing']['items']:,} facts in {result['provenance']['tokens']:,} tokens. "
        f"{exposure_baseline.output}"
    )


if __name__ == "__main__":
    typer.run(main)
