"""Runs a command in a subprocess, and measures its time and peak memory."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Measurement:
    output: str
    wall_seconds: float
    peak_gb: float


def measure_command(*command: str | Path, environment: dict[str, str] | None = None) -> Measurement:
    """Run `command`, whose first element names an executable beside `sys.executable`."""
    program = Path(sys.executable).with_name(str(command[0]))
    start_time = time.perf_counter()
    with subprocess.Popen(
        [program, *command[1:]], stdout=subprocess.PIPE, text=True, env=os.environ | (environment or {})
    ) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {' '.join(map(str, command))}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Measurement(output, time.perf_counter() - start_time, peak_bytes / 1e9)
