"""Prints the self-checks' largest errors on real checkpoints as Markdown.

Example: python -m benchmarks.self_check DATA/wikipedia/leads DATA/glue
"""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import typer
from torch.utils._python_dispatch import TorchDispatchMode

from factlab.core.backends.checks.self_check import TOLERANCES
from factlab.core.backends.predictor import Predictor
from factlab.core.io.text import read_lines
from factlab.core.markdown import format_table
from factlab.core.models.precision import Precision, has_cpu_feature, resolve_device, resolve_precision
from factlab.core.models.source import ModelSource
from factlab.probes.finetune import probe_glue
from factlab.trainer import pretrain

# Each model's objective, and a GLUE task or None.
MODELS: dict[str, tuple[str | None, Any]] = {
    "google-bert/bert-base-cased": ("mlm+nsp", "mrpc"),
    "distilbert/distilbert-base-uncased": ("mlm", "sst2"),
    "FacebookAI/roberta-base": ("mlm", "stsb"),
    "distilbert/distilgpt2": ("causal", None),
    "openai-community/gpt2": ("causal", None),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (None, None),
    "google-t5/t5-small": ("t5", None),
}


class _ErrorRecorder(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.errors: dict[str, list[float]] = defaultdict(list)

    def emit(self, record: logging.LogRecord) -> None:
        if quantity := vars(record).get("quantity"):
            self.errors[quantity].append(vars(record)["relative_error"])
        elif record.levelno >= logging.WARNING:
            print(record.getMessage())


class _EmulatedBf16(TorchDispatchMode):
    """Multiplies bf16 matrices in fp32 and rounds, as bf16 hardware does. torch's emulation is slower."""

    def __torch_dispatch__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_matmul = function in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        if is_matmul and args[-1].dtype == torch.bfloat16:
            return function(*(tensor.float() for tensor in args), **kwargs or {}).bfloat16()
        return function(*args, **kwargs or {})


@contextmanager
def use_empty_cache() -> Iterator[Path]:
    with TemporaryDirectory() as directory:
        os.environ["FACTLAB_CACHE"] = directory
        yield Path(directory)


def load_model(name: str) -> tuple[Any, Any]:
    source = replace(ModelSource.find(name, None), allows_any_kind=True)
    return source.load_model(), source.load_tokenizer(None)


def run_checks(
    name: str, corpus: list[str], glue_directory: Path, device: torch.device, precision: Precision
) -> None:
    objective, task = MODELS[name]
    options: dict[str, Any] = {"device": str(device), "precision": precision, "progress": False}
    with use_empty_cache() as directory:
        Predictor(*load_model(name), device=device, precision=precision)
        if objective:
            pretrain(
                "uu",
                corpus,
                start_from=name,
                objective=objective,
                steps=0,
                held_out=0,
                runs=directory,
                **options,
            )
        if task:
            probe_glue(task, name, data=glue_directory, limit=32, steps=1, **options)


def print_errors(corpus: list[str], glue_directory: Path, device: torch.device) -> None:
    recorder = _ErrorRecorder()
    logger = logging.getLogger("factlab.core.backends")
    logger.addHandler(recorder)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    is_cpu = device.type == "cpu"
    rows = []
    for precision in TOLERANCES["logits"]:
        if precision == "int16" and not (is_cpu and has_cpu_feature("avx2")):
            continue
        is_emulated = is_cpu and precision == "bf16" and resolve_precision("auto", device) != "bf16"
        for name in MODELS:
            recorder.errors.clear()
            with _EmulatedBf16() if is_emulated else nullcontext():
                run_checks(name, corpus, glue_directory, device, precision)
            errors = [recorder.errors[quantity] for quantity in TOLERANCES]
            rows.append([precision, name, *(f"{max(values):.1e}" if values else "" for values in errors)])
        rows.append([precision, "tolerance", *(f"{bounds[precision]:g}" for bounds in TOLERANCES.values())])
    print(format_table(["Precision", "Model", *TOLERANCES], rows))


def main(corpus_directory: Path, glue_directory: Path, device: str = "cpu") -> None:
    first_file = sorted(corpus_directory.iterdir())[0]
    corpus = [line for _, line in islice(read_lines(first_file), 400)]
    print_errors(corpus, glue_directory, resolve_device(device))


if __name__ == "__main__":
    typer.run(main)
