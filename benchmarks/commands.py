"""Times every command and its Python call on a small input, a typical one and ten times that.

Example: python -m benchmarks.commands path/to/data --command "probe lama"
"""

import json
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Annotated

import typer

from factlab.core.config import format_flags
from factlab.core.markdown import format_table

from .measure import measure_command
from .workloads import BenchmarkInputs, Workload, list_workloads

HEADER = ["Command", "Sizes", "CLI seconds", "Python seconds", "Scaling", "Peak GB"]
# The first call warms the process up, as in a notebook. Each gets a new directory and corpus cache.
PYTHON_CALLS_SCRIPT = """
import contextlib, json, os, pkgutil, sys, tempfile, time
function, seconds = pkgutil.resolve_name("factlab." + sys.argv[1]), []
for arguments, options in json.load(open(sys.argv[2])):
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        os.environ["FACTLAB_CACHE"], start_time = directory, time.perf_counter()
        function(*arguments, **options)
        seconds.append(time.perf_counter() - start_time)
print(json.dumps(seconds[1:]))
"""


def time_workload(workload: Workload) -> list[str]:
    sizes = [*workload.sizes, 10 * workload.sizes[1]]
    measurements, calls = [], []
    for arguments, options in map(workload.build_arguments, sizes):
        positionals = [
            value
            for argument in arguments
            for value in (argument if isinstance(argument, list) else [argument])
        ]
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            command = *workload.command.split(), *positionals, *format_flags(options)
            measurements.append(measure_command(*command, environment={"FACTLAB_CACHE": directory}))
        renamed = {workload.keyword_names.get(name, name): value for name, value in options.items()}
        calls.append([arguments, {name: value for name, value in renamed.items() if name}])
    with tempfile.TemporaryDirectory() as directory:
        job_path = Path(directory, "calls.json")
        job_path.write_text(json.dumps([calls[0], *calls]))
        seconds = json.loads(
            measure_command(
                Path(sys.executable).name, "-c", PYTHON_CALLS_SCRIPT, workload.function, job_path
            ).output
        )
    return [
        workload.command,
        f"{' / '.join(f'{size:,}' for size in sizes)} {workload.unit}",
        " / ".join(f"{run.wall_seconds:.1f}" for run in measurements),
        " / ".join(f"{value:.1f}" for value in seconds),
        f"{seconds[2] / seconds[1]:.1f}x",
        " / ".join(f"{run.peak_gb:.1f}" for run in measurements),
    ]


def main(data: Path, commands: Annotated[list[str] | None, typer.Option("--command")] = None) -> None:
    with tempfile.TemporaryDirectory() as directory:
        workloads = list_workloads(data.resolve(), BenchmarkInputs(data.resolve(), Path(directory)))
        rows = [
            time_workload(workload) for workload in workloads if not commands or workload.command in commands
        ]
    print(format_table(HEADER, rows, text_column_count=2))


if __name__ == "__main__":
    typer.run(main)
