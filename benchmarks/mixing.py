"""Times training on a mixture of languages, and of tasks, against the same work unmixed.

Example: python -m benchmarks.mixing path/to/tokenizer path/to/glue texts-a/ texts-b/
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import typer

from factlab.core.corpus import Corpus
from factlab.core.markdown import format_table
from factlab.trainer import multitask, pretrain

TASKS = ("mrpc", "rte")


class TimedTokens(NamedTuple):
    token_count: int
    seconds: float


def main(
    tokenizer: Path, glue: Path, corpora: list[Path], size: str = "mini", steps: int = 10, rounds: int = 4
) -> None:
    """Alternate the variants and use each one's fastest run, since a machine's speed drifts by over 5%."""

    def time_run(train: Callable[..., Any], **options: Any) -> TimedTokens:
        with tempfile.TemporaryDirectory() as runs_directory:
            run = train(tokenizer=tokenizer, size=size, runs=runs_directory, progress=False, **options)
        return TimedTokens(run.state.progress.timed_tokens, run.state.progress.timed_seconds)

    multilingual_corpus = Corpus(*(f"l{index}={path}" for index, path in enumerate(corpora)))
    time_pretraining = partial(time_run, pretrain, arm="uu", steps=steps, held_out=0, cut="first")
    time_tasks = partial(time_run, multitask, data=glue, limit=32 * steps)
    variants = {
        "one corpus": partial(time_pretraining, corpus=Corpus(*corpora)),
        "languages": partial(time_pretraining, corpus=multilingual_corpus, smoothing=1),
        **{task: partial(time_tasks, tasks=task, steps=steps) for task in TASKS},
        "tasks": partial(time_tasks, tasks=TASKS, steps=steps * len(TASKS), sampling="equal"),
    }
    timings: dict[str, list[TimedTokens]] = {name: [] for name in variants}
    for _ in range(rounds):
        for name, time_variant in variants.items():
            timings[name].append(time_variant())

    def compute_throughput(*names: str) -> float:
        fastest = [min(timings[name], key=lambda timing: timing.seconds) for name in names]
        return sum(timing.token_count for timing in fastest) / sum(timing.seconds for timing in fastest)

    rows = []
    for name, unmixed_names in {"languages": ("one corpus",), "tasks": TASKS}.items():
        mixed, unmixed = compute_throughput(name), compute_throughput(*unmixed_names)
        rows.append([name, f"{mixed:,.0f}", f"{unmixed:,.0f}", f"{unmixed / mixed - 1:+.1%}"])
    print(format_table(["Mixture", "Tokens/s", "Unmixed tokens/s", "Overhead"], rows))


if __name__ == "__main__":
    typer.run(main)
