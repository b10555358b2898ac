"""The seq2seq baseline: times a batched transformers loop on LAMA's prompts or BEAR's statements.

Examples are sorted by length, and batched. Batch size and precision are chosen by untimed trials.
"""

import json
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import typer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from factlab.core.models.precision import resolve_precision
from factlab.core.statements import capitalize_statement
from factlab.core.tokenization.prompt_encoders import SpanEncoder, fill_clozes
from factlab.core.tokenization.words import find_single_tokens

CPU_BATCH_SIZES = (32, 64, 128)
GPU_BATCH_SIZES = (128, 256, 512, 1024)

app = typer.Typer()


class TargetExample(NamedTuple):
    source_ids: tuple[int, ...]
    decoder_ids: tuple[int, ...]
    target_ids: tuple[int, ...]  # predicted at the last positions of `decoder_ids`


# Maps logits [targets, vocabulary] and their target ids to a value for each target.
type TargetMetric = Callable[[Tensor, Tensor], Tensor]


@torch.inference_mode()
def evaluate_examples(
    model: Any, examples: Sequence[TargetExample], metric: TargetMetric, batch_size: int
) -> np.ndarray:
    """Return the sum of `metric` over each example's targets."""

    def pad_rows(rows: Sequence[Sequence[int]], pad_value: int = 0) -> Tensor:
        return pad_sequence(list(map(torch.tensor, rows)), True, pad_value).to(model.device)

    order = sorted(range(len(examples)), key=lambda index: tuple(map(len, examples[index])))
    sums = []
    for indices in batched(order, batch_size, strict=False):
        batch = [examples[index] for index in indices]
        source_ids = pad_rows([example.source_ids for example in batch], -1)
        labels = pad_rows([(-1,) * (len(ids) - len(targets)) + targets for _, ids, targets in batch], -1)
        logits = model(
            input_ids=source_ids.clamp(min=0),
            attention_mask=source_ids >= 0,
            decoder_input_ids=pad_rows([example.decoder_ids for example in batch]),
            use_cache=False,
        ).logits
        is_target = labels >= 0
        values = torch.zeros(labels.shape, device=model.device)
        values[is_target] = metric(logits[is_target].float(), labels[is_target])
        sums.append(values.sum(1))
    return torch.cat(sums).cpu().numpy()[np.argsort(order)]


def load_model(name: str, device: str) -> tuple[list[Any], Any, SpanEncoder]:
    """Return the model in fp32 and, if the hardware has it, in bf16; its tokenizer; and its encoder."""
    has_bf16 = resolve_precision("auto", torch.device(device)) == "bf16"
    dtypes = [torch.float32, torch.bfloat16] if has_bf16 else [torch.float32]
    models = [AutoModelForSeq2SeqLM.from_pretrained(name, dtype=dtype).to(device) for dtype in dtypes]
    tokenizer = AutoTokenizer.from_pretrained(name)
    return models, tokenizer, SpanEncoder(tokenizer, models[0].config)


def print_timing(
    models: Sequence[Any], examples: Sequence[TargetExample], metric: TargetMetric, start_time: float
) -> None:
    """Print the values of the fastest setting, and its time with the preparation since `start_time`."""
    preparation_seconds = time.perf_counter() - start_time

    def time_examples(timed: Sequence[TargetExample], model: Any, size: int) -> tuple[float, np.ndarray]:
        start_time = time.perf_counter()
        values = evaluate_examples(model, timed, metric, size)
        return time.perf_counter() - start_time, values

    batch_sizes = CPU_BATCH_SIZES if models[0].device.type == "cpu" else GPU_BATCH_SIZES
    by_length = sorted(examples, key=lambda example: len(example.source_ids))
    trial_examples = by_length[max(0, len(examples) - batch_sizes[-1]) // 2 :][: batch_sizes[-1]]
    time_examples(trial_examples[:16], models[0], 16)  # warm-up
    model, batch_size = min(
        product(models, batch_sizes), key=lambda setting: time_examples(trial_examples, *setting)[0]
    )
    seconds, values = time_examples(examples, model, batch_size)
    setting = f"{str(model.dtype).removeprefix('torch.')}, {batch_size}"
    print(
        json.dumps({"seconds": preparation_seconds + seconds, "setting": setting, "values": values.tolist()})
    )


@app.command("lama")
def time_lama(model_name: str, items_path: Path, word_list: Path, device: str) -> None:
    """Rank the object of each item of a factlab result among the words that are one token."""
    models, tokenizer, encoder = load_model(model_name, device)
    items = pd.read_parquet(items_path)
    words = word_list.read_text(encoding="utf-8").splitlines()

    start_time = time.perf_counter()
    id_by_word = find_single_tokens(tokenizer, words)
    candidate_ids = torch.tensor(sorted(set(id_by_word.values())), device=device)
    prompts = encoder.encode([tuple(text.split("[MASK]")) for text in items["prompt"]])
    examples = [
        TargetExample(prompt.ids, prompt.decoder_ids, (id_by_word[word],))
        for prompt, word in zip(prompts, items["object"], strict=True)
    ]

    def compute_ranks(logits: Tensor, target_ids: Tensor) -> Tensor:
        return (logits[:, candidate_ids] >= logits.gather(1, target_ids[:, None])).sum(1).float()

    print_timing(models, examples, compute_ranks, start_time)


@app.command("bear")
def time_bear(model_name: str, data: Path, relation: str, device: str) -> None:
    """Score every option of each fact of `relation`, with its first template."""
    models, tokenizer, encoder = load_model(model_name, device)
    metadata = json.loads((data / "metadata_relations.json").read_text(encoding="utf-8"))[relation]
    subjects = pd.read_json(data / f"{relation}.jsonl", lines=True, dtype=False)["sub_label"]

    start_time = time.perf_counter()
    before, after = metadata["templates"][0].split("[Y]")
    statements = [
        capitalize_statement(((before.replace("[X]", subject), after.replace("[X]", subject)), option))
        for subject, option in product(subjects, metadata["answer_space_labels"])
    ]
    examples = []
    for ids, spans in fill_clozes(tokenizer, *zip(*statements, strict=True)):
        source_ids, _, decoder_prefix = encoder.insert_sentinels(ids, spans)
        start, end = spans[0]
        target_ids = (*ids[start:end], *(encoder.sentinels[1:2] or ids[end:]))
        examples.append(TargetExample(source_ids, decoder_prefix + target_ids[:-1], target_ids))
    compute_losses = partial(torch.nn.functional.cross_entropy, reduction="none")
    print_timing(models, examples, compute_losses, start_time)


if __name__ == "__main__":
    app()
