"""Compares `probe bear` through llama.cpp with one local fp32 process, and prints Markdown.

Example: python -m benchmarks.endpoint --data path/to/BEAR

It needs `llama-server` on PATH. The server has its default settings, and its own tokenizer is used.
"""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from factlab.core.markdown import format_table
from factlab.core.models.source import ModelSource
from factlab.probes.choice import probe_bear

from .gguf_export import write_gguf
from .llama_server import run_llama_server

MODEL = "HuggingFaceTB/SmolLM2-135M"
HEADER = ["Relations", "Statements", "Equal predictions", "Equal ranks", "Max score difference"]


def main(
    data: Annotated[Path, typer.Option(help="BEAR's directory.")],
    relations: str = "P30,P19",
    limit: Annotated[int, typer.Option(help="Facts of each relation.")] = 8,
    threads: Annotated[int, typer.Option(help="The server's threads.")] = 1,
) -> None:
    source = replace(ModelSource.find(MODEL, None), allows_any_kind=True)
    model, tokenizer = source.load_model(), source.load_tokenizer(None)
    options: dict[str, Any] = {
        "data": data,
        "relations": relations,
        "limit": limit,
        "template_index": 0,
        "progress": False,
    }
    local = probe_bear(model, tokenizer, precision="fp32", device="cpu", **options).items
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "served.gguf")
        write_gguf(model, tokenizer, path, pre_tokenizer="smollm")
        with run_llama_server(path, "--threads", str(threads), "--ctx-size", "1024") as url:
            served = probe_bear("served", endpoint=url, **options).items
    row = [
        relations,
        f"{local['options'].sum():,}",
        f"{(served['predictions'].str[0] == local['predictions'].str[0]).sum()} of {len(local)}",
        f"{(served['rank'] == local['rank']).sum()} of {len(local)}",
        f"{(served['score'] - local['score']).abs().max():.1g}",
    ]
    print(format_table(HEADER, [row]))


if __name__ == "__main__":
    typer.run(main)
