"""Times `probe autoprompt` against the original's procedure, and prints Markdown.

Example: python -m benchmarks.autoprompt speed path/to/data
DATA holds glue/SST-2, sick, autoprompt-facts and lama.
"""

import json
import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean, stdev
from typing import Annotated, Any, NamedTuple, cast

import typer
lazy from transformers import AutoTokenizer

from factlab.core.config import format_flags
from factlab.core.markdown import format_table
from factlab.core.tokenization.words import find_single_tokens
from factlab.probes.autoprompt import AutoPromptConfig, probe_autoprompt_each
from factlab.probes.autoprompt.config import TaskName
from factlab.probes.autoprompt.data import load_splits
from factlab.probes.autoprompt.fact_data import load_fact_data

from .measure import measure_command

BERT = "google-bert/bert-base-cased"
DATA_DIRECTORIES = {"sst2": "glue/SST-2", "nli3": "sick", "facts": "autoprompt-facts"}
# Fixed, so that their selection is not timed.
LABEL_WORDS = {
    "sst2": {"negative": "worse,bad", "positive": "partnership,good"},
    "nli3": {"contradiction": "Nobody,nor", "entailment": "found,ways", "neutral": "perhaps,also"},
}

app = typer.Typer()


class IterationCost(NamedTuple):
    seconds: float
    peak_gb: float


def build_baseline_job(config: AutoPromptConfig, model: str) -> dict[str, Any]:
    """Return the encoded examples and the search settings for `autoprompt_baseline`."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    if config.task == "facts":
        (facts,) = load_fact_data(config).train.values()
        rows = [({"subject": subject}, [answer]) for subject, answer in facts]
    else:
        train = random.Random(0).sample(load_splits(config, []).train, 1000)
        rows = [(example.fields, LABEL_WORDS[config.task][example.label].split(",")) for example in train]
    ids_by_word = find_single_tokens(tokenizer, {word for _, words in rows for word in words})
    inputs = config.pattern.encode([fields for fields, _ in rows], tokenizer, 512)
    examples = [
        (encoded.ids, encoded.mask_position, [ids_by_word[word] for word in words])
        for encoded, (_, words) in zip(inputs, rows, strict=True)
        if ids_by_word.keys() >= set(words)
    ]
    return {"model": model, "examples": examples, "device": config.device} | vars(config.search)


def time_baseline(config: AutoPromptConfig, model: str, max_timed_batches: int) -> IterationCost:
    job = build_baseline_job(config, model) | {"timed_batches": max_timed_batches}
    with tempfile.TemporaryDirectory() as directory:
        job_path = Path(directory, "job.json")
        job_path.write_text(json.dumps(job))
        run = measure_command(Path(sys.executable).name, "-m", "benchmarks.autoprompt_baseline", job_path)
    return IterationCost(json.loads(run.output)["seconds"], run.peak_gb)


def time_search(task: str, model: str, options: dict[str, Any]) -> IterationCost:
    """Time `probe autoprompt`. The time includes the held-out evaluations, except with `exact`."""
    label_words = [f"{name}={words}" for name, words in LABEL_WORDS.get(task, {}).items()]
    with tempfile.TemporaryDirectory() as runs:
        flags = format_flags({**options, "model": model, "label_words": label_words, "runs": runs})
        run = measure_command("probe", "autoprompt", task, *flags, "--json")
    search = json.loads(run.output)["provenance"]["search"]
    if task == "facts":
        (search,) = search.values()
    seconds = search["seconds"] - (search["held_out_seconds"] if options.get("exact") else 0)
    return IterationCost(seconds / search["iterations"], run.peak_gb)


@app.command("speed")
def compare_speed(
    data: Path,
    tasks: Annotated[list[str] | None, typer.Option("--task")] = None,
    model: str = BERT,
    device: str = "cpu",
    iterations: Annotated[int, typer.Option(help="Iterations of the default search.")] = 5,
    all_batches: Annotated[
        bool, typer.Option("--whole", help="Time all batches of the baseline and of --exact.")
    ] = False,
) -> None:
    """Compare the seconds per iteration. Without --whole, --exact runs one batch and is extrapolated."""
    rows = []
    for task in tasks or DATA_DIRECTORIES:
        options: dict[str, Any] = {"data": data / DATA_DIRECTORIES[task], "limit": 1, "device": device}
        if task == "facts":
            options |= {"relations": "P27", "lama_data": data / "lama"}
        config = AutoPromptConfig(cast(TaskName, task), **options)
        baseline = time_baseline(config, model, 10**9 if all_batches else 16)
        batches = config.search.batches if all_batches else 1
        exact_options = {"exact": True, "batches": batches, "iterations": 1 if task == "sst2" else 2}
        exact = time_search(task, model, options | exact_options)
        costs = {
            "the original's procedure": baseline,
            "--exact": exact._replace(seconds=exact.seconds * config.search.batches / batches),
            "default": time_search(task, model, options | {"iterations": iterations}),
        }
        rows += [
            [f"{task}: {label}", f"{seconds:.2f}", f"{baseline.seconds / seconds:.1f}", f"{peak_gb:.2f}"]
            for label, (seconds, peak_gb) in costs.items()
        ]
    print(format_table(["Search", "Seconds per iteration", "Speedup", "Peak GB"], rows))


@app.command("accuracy")
def compare_accuracy(
    data: Path,
    model: str = "distilbert/distilbert-base-uncased",
    seeds: int = 4,
    iterations: int = 8,
    candidates: int = 12,
    batches: int = 2,
    device: str = "auto",
) -> None:
    """Compare the default search with --exact on SST-2, with settings that are small enough for both."""
    rows = []
    for exact in (False, True):
        results = probe_autoprompt_each(
            "sst2",
            [model],
            seeds=range(seeds),
            data=data / DATA_DIRECTORIES["sst2"],
            label_words=LABEL_WORDS["sst2"],
            iterations=iterations,
            candidates=candidates,
            batches=batches,
            exact=exact,
            device=device,
        )
        accuracies = [result.scores["sst2"]["accuracy"] for result in results]
        seconds = fmean(result.provenance["search"]["seconds"] for result in results)
        rows.append(
            [
                "--exact" if exact else "default",
                f"{fmean(accuracies):.3f}",
                f"{stdev(accuracies):.3f}",
                " ".join(f"{accuracy:.3f}" for accuracy in accuracies),
                f"{seconds:.0f}",
            ]
        )
    print(format_table(["Search", "Mean accuracy", "Standard deviation", "By seed", "Seconds"], rows))


if __name__ == "__main__":
    app()
