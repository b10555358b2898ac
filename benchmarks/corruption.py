"""Times each corruption scheme against a `mini` step, and whole-word masking against transformers' collator.

Example: python -m benchmarks.corruption path/to/wikipedia path/to/tokenizer
"""

import json
import tempfile
import time
import timeit
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import typer
lazy from transformers import AutoTokenizer, DataCollatorForLanguageModeling

from factlab.core.config import format_flags
from factlab.core.corpus import Corpus
from factlab.core.markdown import format_table
from factlab.trainer.masking_config import OBJECTIVES
lazy from factlab.trainer import MaskingCollator

from .measure import measure_command
lazy from .batch_replay import replay_batches

BATCH_COUNT = 100
BATCH_SIZE = 32
MAX_LENGTH = 128
RUN_OPTIONS: dict[str, Any] = {
    "size": "mini",
    "cut": "first",
    "batch_size": BATCH_SIZE,
    "length": MAX_LENGTH,
    "held_out": 0,
}
SCHEME_OPTIONS: list[dict[str, Any]] = [
    *({"masking": scheme} for scheme in ("token", "word", "phrase", "ngram", "span")),
    {"pack": True},
    *({"objective": objective} for objective in OBJECTIVES if objective != "mlm"),
    {"objective": "bart", "noise": "mask,delete,infill,shuffle,rotate,insert"},
]


def measure_call_milliseconds(function: Callable[[Any], object], inputs: Sequence[Any]) -> float:
    """Return the mean time of a call on one of `inputs`, in the fastest of three passes."""
    seconds = min(timeit.repeat(lambda: deque(map(function, inputs), 0), number=1, repeat=3))
    return seconds / len(inputs) * 1e3


def measure_step_milliseconds(corpus: Path, tokenizer_directory: Path) -> float:
    with tempfile.TemporaryDirectory() as runs_directory:
        options = {"corpus": corpus, "tokenizer": tokenizer_directory, "steps": 12, "runs": runs_directory}
        flags = format_flags(RUN_OPTIONS | options)
        summary = json.loads(measure_command("pretrain", "run", "uu", *flags, "--json").output)
    return summary["tokens"] / summary["steps"] / summary["tokens_per_second"] * 1e3


def benchmark_schemes(corpus: Path, tokenizer_directory: Path) -> str:
    step_ms = measure_step_milliseconds(corpus, tokenizer_directory)
    rows = []
    for options in SCHEME_OPTIONS:
        start_time = time.perf_counter()
        with replay_batches("uu", corpus, tokenizer_directory, **RUN_OPTIONS | options) as replay:
            setup_seconds = time.perf_counter() - start_time
            batch_ms = measure_call_milliseconds(replay.build_batch, range(BATCH_COUNT))
        label = " ".join(format_flags(options))
        rows.append([label, f"{batch_ms:.2f}", f"{batch_ms / step_ms:.2%}", f"{setup_seconds:.1f}"])
    return format_table(
        ["Options", "ms per batch", f"Fraction of a {step_ms:.0f} ms step", "Setup seconds"], rows
    )


def benchmark_collators(corpus: Path, tokenizer_directory: Path) -> str:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_directory)
    # transformers' collator cannot pad the offsets that it needs, so both get padded examples.
    examples = [
        dict(
            tokenizer(
                text,
                truncation=True,
                padding="max_length",
                max_length=MAX_LENGTH,
                return_offsets_mapping=True,
                return_special_tokens_mask=True,
            )
        )
        for text in islice(Corpus(corpus).read_documents(), BATCH_COUNT * BATCH_SIZE)
    ]
    batches = [examples[start : start + BATCH_SIZE] for start in range(0, len(examples), BATCH_SIZE)]
    baseline = DataCollatorForLanguageModeling(
        tokenizer, whole_word_mask=True, mask_replace_prob=1, random_replace_prob=0
    )
    baseline_ms = measure_call_milliseconds(baseline, batches)
    factlab_ms = measure_call_milliseconds(MaskingCollator(tokenizer, masking="word"), batches)
    rows = [
        ["transformers' DataCollatorForLanguageModeling", f"{baseline_ms:.2f}", "1.0"],
        ["MaskingCollator", f"{factlab_ms:.2f}", f"{baseline_ms / factlab_ms:.1f}"],
    ]
    return format_table(["Whole-word collator", "ms per batch", "Speedup"], rows)


def main(corpus: Path, tokenizer: Path) -> None:
    print(benchmark_schemes(corpus, tokenizer), end="\n\n")
    print(benchmark_collators(corpus, tokenizer))


if __name__ == "__main__":
    typer.run(main)
