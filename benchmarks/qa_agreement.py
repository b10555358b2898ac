"""Compares `probe qa nq-open` with transformers' `generate` in fp32, and prints Markdown.

Example: python -m benchmarks.qa_agreement --data path/to/nq-open
"""

from collections import defaultdict
from itertools import batched
from operator import eq
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from factlab.core.generation.outputs import truncate_at_stop_string
from factlab.core.markdown import format_table
from factlab.probes.qa.api import probe_qa
from factlab.probes.qa.protocols import NQ_OPEN

HEADER = ["Model", "Precision", "Equal predictions"]
_BATCH_SIZE = 32


def generate_reference(model: Any, tokenizer: Any, prompts: list[str], max_new_tokens: int) -> list[str]:
    """Return the answers of `generate`. A batch has prompts of one length, so it has no padding."""
    prompts_by_length = defaultdict(list)
    for prompt in prompts:
        prompts_by_length[len(tokenizer.encode(prompt))].append(prompt)
    answers: dict[str, str] = {}
    for length, group in prompts_by_length.items():
        for batch in batched(group, _BATCH_SIZE, strict=False):
            output_ids = model.generate(
                **tokenizer(list(batch), return_tensors="pt"),
                do_sample=False,
                max_new_tokens=max_new_tokens,
                stop_strings=NQ_OPEN.stop_strings,
                tokenizer=tokenizer,
                pad_token_id=tokenizer.eos_token_id,
            )
            texts = tokenizer.decode(output_ids[:, length:], skip_special_tokens=True)
            answers.update(zip(batch, texts, strict=True))
    return [truncate_at_stop_string(answers[prompt], NQ_OPEN.stop_strings) for prompt in prompts]


def main(
    data: Annotated[Path, typer.Option(help="NQ-open's directory.")],
    name: Annotated[str, typer.Option("--model")] = "HuggingFaceTB/SmolLM2-135M",
    limit: int = 500,
    num_fewshot: int = 2,
    max_new_tokens: int = 15,
) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    options: dict[str, Any] = {"limit": limit, "num_fewshot": num_fewshot, "max_new_tokens": max_new_tokens}
    results = [
        probe_qa(
            "nq-open",
            model,
            tokenizer,
            data=data,
            chat_template=False,
            precision=precision,
            **options,
        )
        for precision in ("fp32", "auto")
    ]
    expected = generate_reference(model, tokenizer, results[0].items["prompt"].tolist(), max_new_tokens)
    rows = [
        [
            Path(name).name,
            result.settings["precision"],
            f"{sum(map(eq, result.items['prediction'], expected, strict=True))} of {len(expected)}",
        ]
        for result in results
    ]
    print(format_table(HEADER, rows, text_column_count=2))


if __name__ == "__main__":
    typer.run(main)
