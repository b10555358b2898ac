"""Compares the optimized path with transformers' forward pass on real checkpoints, and prints Markdown.

Example: python -m benchmarks.agreement
"""

from typing import Annotated

import torch
import typer

from factlab.core.backends.base import OPTIMIZED_PATH
from factlab.core.backends.predictor import Predictor
from factlab.core.markdown import format_table
from factlab.core.models.precision import Precision, has_cpu_feature, resolve_device
from factlab.core.models.source import ModelSource
from factlab.core.tokenization.cloze import Cloze, ClozeEncoder, Prompt
from factlab.probes.lama import LamaConfig
from factlab.probes.lama.data import load_benchmark, locate_data
from factlab.probes.lama.protocols import PROTOCOLS

MODELS = [
    "google-bert/bert-base-cased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "distilbert/distilbert-base-uncased",
    "albert/albert-base-v2",
    "answerdotai/ModernBERT-base",
]


def compute_log_probabilities(predictor: Predictor, prompts: list[Prompt]) -> torch.Tensor:
    rows = {
        int(index): row
        for indices, logits in predictor.compute_logits(prompts)
        for index, row in zip(indices, logits, strict=True)
    }
    return torch.stack([rows[index] for index in sorted(rows)]).log_softmax(1)


def load_clozes() -> list[Cloze]:
    """Return five clozes of each sample relation, and one that is longer than a local attention window."""
    config = LamaConfig(data="sample", protocol="paper")
    clozes = [
        example.cloze
        for relation in load_benchmark(*locate_data(config), config).relations
        for example in PROTOCOLS["paper"].build_examples(relation, 5).examples
    ]
    long_context = " ".join("it".join(cloze) for cloze in clozes[:20])
    return [*clozes, (f"{long_context} Rome is in ", ".")]


def main(models: Annotated[list[str] | None, typer.Option("--model")] = None, device: str = "cpu") -> None:
    torch_device = resolve_device(device)
    clozes = load_clozes()
    precisions: list[Precision] = ["fp32", "bf16"]
    if torch_device.type == "cpu" and has_cpu_feature("avx2"):
        precisions.insert(1, "int16")
    rows = []
    for name in models or MODELS:
        source = ModelSource.find(name, None)
        tokenizer, model = source.load_tokenizer(None), source.load_model()
        prompts = ClozeEncoder(tokenizer).encode(clozes)
        expected = compute_log_probabilities(
            Predictor(model, tokenizer, device=torch_device, use_reference=True), prompts
        )
        rows.append([name])
        for precision in precisions:
            predictor = Predictor(model, tokenizer, device=torch_device, precision=precision)
            error = compute_log_probabilities(predictor, prompts) - expected
            is_optimized = predictor.path == OPTIMIZED_PATH
            rows[-1].append(f"{error.square().mean().sqrt():.1e}" if is_optimized else "reference")
    print(format_table([f"RMS error of log-probabilities, {len(clozes)} prompts", *precisions], rows))


if __name__ == "__main__":
    typer.run(main)
