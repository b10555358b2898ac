"""Times `relevance build` against tokenizing alone and against pure Python, and prints Markdown.

Example: python -m benchmarks.relevance path/to/wikipedia
"""

import json
import shutil
import sys
import tempfile
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import typer

from factlab.core.corpus import Corpus
from factlab.core.markdown import format_table

from .measure import measure_command


class BuildTiming(NamedTuple):
    seconds: float
    token_count: int
    peak_gb: float | None = None

    @property
    def tokens_per_second(self) -> float:
        return self.token_count / self.seconds


def time_builds(
    corpus: Path, tokenizer: str, memory: str, copies: int, scratch: Path
) -> dict[str, BuildTiming]:
    """Return timings by label. Each covers an entire process, imports included."""

    def time_build(source: Path, cache_name: str) -> BuildTiming:
        environment = {"FACTLAB_CACHE": str(scratch / cache_name), "NUMBA_CACHE_DIR": str(scratch / "numba")}
        flags = [f"--tokenizer={tokenizer}", f"--out={scratch / 'table.parquet'}", f"--memory={memory}"]
        run = measure_command("relevance", "build", source, *flags, "--json", environment=environment)
        return BuildTiming(run.wall_seconds, json.loads(run.output)["corpus"]["tokens"], run.peak_gb)

    timings = {
        "relevance build, first run (with compilation)": time_build(corpus, "first"),
        "relevance build, cold corpus cache": time_build(corpus, "second"),
        "relevance build, warm corpus cache": time_build(corpus, "second"),
    }
    small_corpus = scratch / "small.jsonl"
    small_corpus.write_text(
        "".join(json.dumps({"text": text}) + "\n" for text in islice(Corpus(corpus), 100))
    )
    timings["relevance build, 100 documents"] = time_build(small_corpus, "second")
    for index in range(copies):
        shutil.copytree(corpus, scratch / "large" / str(index), copy_function=shutil.copyfile)
    if copies:
        timings[f"relevance build, {copies} copies, cold cache"] = time_build(scratch / "large", "second")
    return timings


def main(
    corpus: Path, tokenizer: str = "google-bert/bert-base-cased", memory: str = "2GB", copies: int = 10
) -> None:
    """CORPUS is a directory. --copies 0 omits the run on a larger corpus."""
    run = measure_command(
        Path(sys.executable).name, "-m", "benchmarks.relevance_baselines", tokenizer, corpus
    )
    baselines = json.loads(run.output)
    tokenizer_timing = BuildTiming(*baselines["tokenizer"])
    timings = {
        "encode_batch_fast alone": tokenizer_timing,
        "Pure Python, on a subset": BuildTiming(*baselines["reference"]),
    }
    with tempfile.TemporaryDirectory() as scratch:
        timings |= time_builds(corpus, tokenizer, memory, copies, Path(scratch))
    rows = [
        [
            label,
            f"{timing.token_count:,}",
            f"{timing.seconds:.1f}",
            f"{timing.tokens_per_second:,.0f}",
            f"{timing.tokens_per_second / tokenizer_timing.tokens_per_second:.2f}",
            f"{timing.peak_gb:.2f}" if timing.peak_gb else "-",
        ]
        for label, timing in timings.items()
    ]
    headers = [f"{tokenizer}, --memory {memory}", "Tokens", "Seconds", "Tokens/s", "Speedup", "Peak GB"]
    print(format_table(headers, rows))


if __name__ == "__main__":
    typer.run(main)
