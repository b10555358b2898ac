"""One rank of a `Cluster` job. It runs many commands in one process, because start-up is slow.

commands.json maps a name to {"line": "PACKAGE ARGUMENTS"}. Optionally, "rank_1" has further arguments for
that rank, and "fault" names an entry of `FAULTS` that is injected on it.
"""

import io
import itertools
import json
import os
import runpy
import shlex
import signal
import sys
import time
import traceback
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch

from factlab.core.errors import InputError
from factlab.probes import registry, shards
from factlab.probes.base import Evaluation, Probe

RANK = int(os.environ.get("RANK", 0))
_LAMA_SHARD = "factlab.probes.lama.probe.evaluate_relation"
# Small enough that the samples have several shards.
SHARD_SIZES = {
    "factlab.probes.autoprompt.frozen_model.CPU_SHARD_PROMPTS": 16,
    "factlab.probes.finetune.evaluation._SHARD_EXAMPLES": 3,
}


def build_typed_items(index):
    """Return items with the types that a conversion to Arrow or JSON would change."""
    return pd.DataFrame(
        {
            "index": np.array([index], np.int8),
            "missing": pd.array([None], "Int64"),
            "category": pd.Categorical(["b"], ["b", "a"]),
            "pair": [(index, 0)],
        }
    )


class UserProbe(Probe):
    """A probe with no distributed code."""

    name = "user"

    def load_data(self):
        return [1, 1, 1, 9]

    def evaluate(self, sizes, context):
        def evaluate_shard(index, on_progress):
            on_progress(sizes[index])
            return build_typed_items(index).assign(process=RANK)

        all_shards = [shards.Shard(size, partial(evaluate_shard, index)) for index, size in enumerate(sizes)]
        amounts = []
        with patch.object(shards, "progress_bar", lambda *_, **__: nullcontext(amounts.append)):
            all_items = context.run_shards("types", {}, all_shards)
        for index, items in enumerate(all_items):
            pd.testing.assert_frame_equal(items.drop(columns="process"), build_typed_items(index))
        items = pd.concat(all_items)[["process"]]
        yield Evaluation(task="types", settings={}, scores={"all": {"progress": sum(amounts)}}, items=items)

    def print_result(self, result):
        print(result.scores)


def _kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def _raise_error(error):
    raise error


@contextmanager
def _fail_call(target, call_number, fail, rank_zero_delay=0):
    """Make a call of `target` fail on rank 1. The delay keeps rank 0 from taking all of the shards."""
    function, call_numbers = resolve_name(target), itertools.count(1)

    def call_function(*arguments, **options):
        if RANK == 0:
            time.sleep(rank_zero_delay)
        elif next(call_numbers) == call_number:
            fail()
        return function(*arguments, **options)

    with patch(target, call_function):
        yield


def _emulate_other_cpu():
    """Make `--precision auto` resolve to fp32 on rank 0, and to bf16 on rank 1."""
    return patch("factlab.core.models.precision.has_cpu_feature", lambda *names: RANK and "amx_bf16" in names)


FAULTS = {
    None: nullcontext,
    "kill_shard": partial(_fail_call, _LAMA_SHARD, 2, _kill_process, 2),
    "input_error": partial(_fail_call, _LAMA_SHARD, 2, partial(_raise_error, InputError("Bad row.")), 2),
    "out_of_memory": partial(
        _fail_call, _LAMA_SHARD, 1, partial(_raise_error, torch.OutOfMemoryError("CUDA out of memory"))
    ),
    "kill_update": partial(_fail_call, "factlab.core.training.optimizer.Optimizer.update", 4, _kill_process),
    "other_cpu": _emulate_other_cpu,
}


def _run_command(line, rank_1="", fault=None):
    package, *arguments = shlex.split(f"{line} {rank_1}" if RANK == 1 else line)
    sys.argv = [package, *arguments]
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr, FAULTS[fault]():
        try:
            runpy.run_module(f"factlab.{package}", run_name="__main__")
        except SystemExit as error:
            exit_code = error.code
        except Exception:
            exit_code = 1
            traceback.print_exc()
    return exit_code, stdout.getvalue(), stderr.getvalue()


if __name__ == "__main__":
    registry.COMMANDS["user"] = "support.rank_driver:UserProbe"
    for target_name, size in SHARD_SIZES.items():
        patch(target_name, size).start()
    Path("outputs").mkdir(exist_ok=True)
    for name, command in json.loads(Path("commands.json").read_text()).items():
        result = _run_command(**command)
        Path("outputs", f"{name}.json").write_text(json.dumps(result))
    sys.exit(result[0])  # after a success, torchrun would wait for the other node
