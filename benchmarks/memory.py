"""Measures the peak memory of probing a bf16 Llama of 1.7B parameters, beside transformers. Prints Markdown.

Example: python -m benchmarks.memory DIRECTORY
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
lazy import torch
lazy import transformers

from factlab.core.markdown import format_table

from .measure import Measurement, measure_command

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
SMOLLM2_SHAPE = {
    "vocab_size": 49_152,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "tie_word_embeddings": True,
}
WEIGHT_STD = 0.002  # so small that answers nearly tie, and are rescored in fp32
TEMPLATE = "The capital of [X] is [Y]."
CAPITALS = {"France": "Paris", "Italy": "Rome", "England": "London", "Germany": "Berlin"}
FILE_SIZE_FACTOR, OVERHEAD_GB = 1.3, 1.0  # the target


def save_random_model(directory: str) -> None:
    config = transformers.AutoConfig.for_model("llama", **SMOLLM2_SHAPE)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    # Each matrix is a different window of one sample, which is much faster than drawing every value.
    weights = list(model.parameters())
    value_count = max(weight.numel() for weight in weights) + len(weights)
    values = torch.randn(value_count, generator=torch.Generator().manual_seed(0)).mul_(WEIGHT_STD)
    for offset, weight in enumerate(weights):
        weight.data.copy_(values[offset : offset + weight.numel()].view_as(weight) + (weight.ndim == 1))
    model.save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(directory)


def run_transformers(directory: str, dtype: str) -> None:
    """Score the statements of `probe facts` in one batch."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=getattr(torch, dtype))
    statements = [
        TEMPLATE.replace("[X]", country).replace("[Y]", city)
        for country in CAPITALS
        for city in CAPITALS.values()
    ]
    with torch.inference_mode():
        inputs = tokenizer(statements, padding=True, return_tensors="pt")
        model(**inputs, use_cache=False).logits.log_softmax(2)


def measure_function(name: str, *arguments: str) -> Measurement:
    """Call a function of this module in a subprocess. A child's peak memory includes its parent's."""
    return measure_command("python", "-c", f"from benchmarks.memory import {name}; {name}(*{arguments!r})")


def measure_probe(probe: str, model_directory: Path, precision: str) -> Measurement:
    """Run `probe` with an empty cache, so that every self-check runs."""
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        facts_path = directory / "facts.csv"
        facts_path.write_text("subject,object\n" + "".join(f"{x},{y}\n" for x, y in CAPITALS.items()))
        probe_arguments = {
            "lama": ["--data", "sample", "--limit", "1"],
            "facts": [str(facts_path), "--template", TEMPLATE],
        }
        return measure_command(
            *["probe", probe, *probe_arguments[probe], "--model", str(model_directory), "--device", "cpu"],
            *["--precision", precision, "--runs", str(directory / "runs")],
            environment={"FACTLAB_CACHE": str(directory / "cache")},
        )


def main(
    directory: Annotated[Path, typer.Argument(help="Holds the model, which is created if it is missing.")],
    precisions: Annotated[list[str] | None, typer.Option("--precision")] = None,
    probes: Annotated[list[str] | None, typer.Option("--probe")] = None,
    baseline: bool = True,
) -> None:
    if not (directory / "tokenizer.json").exists():
        measure_function("save_random_model", str(directory))
    file_gb = sum(path.stat().st_size for path in directory.glob("*.safetensors")) / 1e9
    measurements = {
        f"`probe {probe} --precision {precision}`": measure_probe(probe, directory, precision)
        for probe in probes or ["lama", "facts"]
        for precision in precisions or ["auto", "fp32", "bf16"]
    }
    for dtype in ["bfloat16", "float32"] if baseline else []:
        measurements[f"transformers, {dtype}"] = measure_function("run_transformers", str(directory), dtype)
    target_gb = FILE_SIZE_FACTOR * file_gb + OVERHEAD_GB
    rows = [
        [
            name,
            f"{result.peak_gb:.2f}",
            f"{result.peak_gb / file_gb:.2f}",
            f"{result.peak_gb / target_gb:.2f}",
        ]
        for name, result in measurements.items()
    ]
    print(
        format_table(
            [
                "Command",
                "Peak GB",
                f"Over the file ({file_gb:.2f} GB)",
                f"Over the target ({target_gb:.2f} GB)",
            ],
            rows,
        )
    )


if __name__ == "__main__":
    typer.run(main)
