"""Times `probe glue` and `probe squad` against transformers on the same examples, and prints Markdown.

Example: python -m benchmarks.finetune path/to/data
DATA has the directories glue and squad.
"""

import json
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
lazy from transformers import AutoTokenizer

from factlab.core.config import format_flags
from factlab.core.data.samplers import BatchSampler
from factlab.core.markdown import format_table
from factlab.probes.finetune.config import FinetuneConfig
from factlab.probes.finetune.tasks.base import FinetuneTask
from factlab.probes.finetune.tasks.glue import GlueTask
from factlab.probes.finetune.tasks.registry import create_task
from factlab.probes.finetune.tasks.squad import SquadTask
lazy from factlab.probes.finetune.formats.base import TokenizationConfig
lazy from factlab.probes.finetune.formats.head import ClassificationFormat, SpanFormat

from .measure import measure_command

CPU_STEPS = {"sst2": 20, "rte": 7, "mrpc": 8, "v1": 6}
GPU_STEPS = 60
CPU_DEV_LIMITS = {"v1": 300}
TRAIN_LIMIT = 2400
HEADER = ["Task", "factlab", "transformers", "Speedup", "Peak GB", "Baseline peak GB", "Precision"]


def build_training_examples(
    task: FinetuneTask[Any, Any], tokenizer: Any, step_count: int
) -> list[dict[str, Any]]:
    """Return the examples of factlab's first steps with seed 0, in order, as `Trainer` takes them."""
    assert isinstance(task, GlueTask | SquadTask)
    task_format = ClassificationFormat(task) if isinstance(task, GlueTask) else SpanFormat(task)
    features = task_format.build_training_features(TokenizationConfig(tokenizer, task.recipe.length, True))
    sampler = BatchSampler(len(features.inputs), task.recipe.batch_size, 0)
    examples = []
    for index in np.concatenate([sampler.get_batch(step) for step in range(step_count)]):
        ids, _, token_types = features.inputs.pack(index[None])
        example = {"input_ids": ids.tolist()}
        if token_types is not None:
            example["token_type_ids"] = token_types.tolist()
        if isinstance(task, SquadTask):
            example["start_positions"], example["end_positions"] = features.targets[index].tolist()
        else:
            example["labels"] = features.targets[index].tolist()
        examples.append(example)
    return examples


def run_factlab(task: FinetuneTask[Any, Any], **options: Any) -> tuple[dict[str, Any], float]:
    """Run `probe` in a subprocess, and return its record and its peak resident memory in GB."""
    process = measure_command("probe", task.probe_name, task.name, *format_flags(options), "--json")
    return json.loads(process.output), process.peak_gb


def run_baseline(mode: str, job: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Run the baseline in a subprocess, and return its `per_second`, `precision` and `peak_gb`."""
    job_path = directory / "job.json"
    job_path.write_text(json.dumps(job))
    process = measure_command(Path(sys.executable).name, "-m", "benchmarks.finetune_baseline", mode, job_path)
    summary = json.loads(process.output.splitlines()[-1])
    return summary | {"peak_gb": summary.get("peak_gpu_bytes", 0) / 1e9 or process.peak_gb}


def format_row(
    task_name: str, speed: float, precision: str, peak_gb: float, baseline: dict[str, Any]
) -> list[str]:
    values = [speed, baseline["per_second"], speed / baseline["per_second"], peak_gb, baseline["peak_gb"]]
    return [task_name, *(f"{value:,.2f}" for value in values), f"{precision}, {baseline['precision']}"]


def benchmark_task(
    task_name: str, data: Path, model: str, tokenizer: Any, device: str, directory: Path
) -> tuple[list[str], list[str]]:
    """Return the task's rows of the training table and of the evaluation table."""
    step_count = CPU_STEPS.get(task_name, 8) if device == "cpu" else GPU_STEPS
    limit = CPU_DEV_LIMITS.get(task_name) if device == "cpu" else None
    is_squad = task_name == "v1"
    data = data / ("squad" if is_squad else "glue")
    task = create_task(task_name, FinetuneConfig(data=data, limit=limit, train_limit=TRAIN_LIMIT))
    options = {"data": data, "device": device, "runs": directory}

    record, peak_gb = run_factlab(
        task, model=model, steps=step_count, limit=1, train_limit=TRAIN_LIMIT, keep_model=True, **options
    )
    summary, trained_model = record["provenance"]["training"], record["provenance"]["kept_model"]
    precision = record["settings"]["precision"]
    head = (SpanFormat if is_squad else ClassificationFormat).model_head
    job = {"model": trained_model, "head": head, "device": device, **asdict(task.recipe)}
    training_examples = build_training_examples(task, tokenizer, step_count)
    baseline = run_baseline("train", job | {"examples": training_examples}, directory)
    peak_gb = (summary["peak_gpu_bytes"] or 0) / 1e9 or peak_gb
    training_row = format_row(task_name, summary["examples_per_second"], precision, peak_gb, baseline)

    record, peak_gb = run_factlab(task, model=trained_model, limit=limit, eval_only=True, **options)
    dev_examples = [example for examples in task.splits.dev.values() for example in examples]
    texts = [(example.question, example.context) if is_squad else example.texts for example in dev_examples]
    baseline = run_baseline("score", job | {"texts": texts}, directory)
    speed = len(dev_examples) / record["timing"]["scoring_seconds"]
    return training_row, format_row(task_name, speed, precision, peak_gb, baseline)


def time_squad_processing(data: Path, tokenizer: Any) -> str:
    """Time everything in SQuAD's evaluation but the model, whose logits are replaced by random ones."""
    start_time = time.perf_counter()
    task = SquadTask("v1", FinetuneConfig(data=data / "squad", eval_only=True))
    task_format, examples = SpanFormat(task), task.splits.dev["v1"]
    windows = task_format.encode_examples(examples, TokenizationConfig(tokenizer, task.recipe.length, True))
    logits = np.random.default_rng(0).random((windows.inputs.lengths.sum(), 2), np.float32)
    task.compute_scores(task.splits, {"v1": task_format.decode_outputs(logits, windows, examples, tokenizer)})
    seconds = time.perf_counter() - start_time
    return f"Loading, windowing, span decoding and scoring of {len(examples):,} questions: {seconds:.1f} s."


def main(
    data: Path,
    task_names: Annotated[list[str] | None, typer.Option("--task")] = None,
    model: str = "google-bert/bert-base-cased",
    device: str = "cpu",
) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model)
    training_rows, evaluation_rows = [], []
    for task_name in task_names or CPU_STEPS:
        with tempfile.TemporaryDirectory() as directory:
            rows = benchmark_task(task_name, data, model, tokenizer, device, Path(directory))
        training_rows.append(rows[0])
        evaluation_rows.append(rows[1])
    print(
        "Training, examples per second",
        format_table(HEADER, training_rows),
        "Evaluation, examples per second",
        format_table(HEADER, evaluation_rows),
        time_squad_processing(data, tokenizer),
        sep="\n\n",
    )


if __name__ == "__main__":
    typer.run(main)
