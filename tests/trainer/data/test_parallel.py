"""Parallel text."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from benchmarks.batch_replay import replay_batches
from factlab.core.errors import InputError
from factlab.core.training.bundle import ModelBundle
from factlab.trainer.data.parallel import ParallelData, read_parallel_lines
from factlab.trainer.objectives.translation import TranslationCriterion
from support.builders import build_tiny_model, generate_sentences

PATHS = [Path("a.txt"), Path("b.txt")]


def test_blank_lines_keep_files_aligned():
    PATHS[0].write_text("\ufeffone\r\n\r\nthree\r\nfour\r\n\r\n\r\n", encoding="utf-8", newline="")
    PATHS[1].write_text("eins\nzw\rei\ndrei\n\n", encoding="utf-8", newline="")
    assert read_parallel_lines(PATHS) == [("one", "eins"), ("three", "drei")]


def test_translation_loss_restarts_positions_in_second_text():
    model, tokenizer = build_tiny_model()
    sides = [generate_sentences(1, 5), generate_sentences(2, 5)]
    for path, lines in zip(PATHS, sides, strict=True):
        path.write_text("\n".join(lines))
    with replay_batches(
        "uu", generate_sentences(0), tokenizer, size="tiny", length=40, mask_rate=0.4
    ) as replay:
        data = ParallelData(1, PATHS, tokenizer, replay.config.resolve_recipe("tiny"), seed=0)
    row_indices = (-data.get_lengths(slice(None))).argsort()
    batch = data.build_batch(replay.context, row_indices, 0).with_normalized_weights()

    encodings = [tokenizer(*pair, truncation=True, max_length=40) for pair in zip(*sides, strict=True)]
    token_types_by_ids = {tuple(encoding["input_ids"]): encoding["token_type_ids"] for encoding in encodings}
    original_ids = batch.inputs.values.copy()
    original_ids[batch.target_indices] = batch.targets.values
    logits = []
    for original_row, row in zip(
        batch.inputs.with_values(original_ids).split(), batch.inputs.split(), strict=True
    ):
        token_types = token_types_by_ids.pop(tuple(original_row))
        inputs = {
            "input_ids": row.tolist(),
            "token_type_ids": token_types,
            "position_ids": [*range(token_types.count(0)), *range(1, token_types.count(1) + 1)],
            "attention_mask": [1] * len(row),  # without it, restarted positions mean packed sequences
        }
        logits.append(model(**{name: torch.tensor([values]) for name, values in inputs.items()}).logits[0])
    expected = F.cross_entropy(torch.cat(logits)[batch.target_indices], torch.tensor(batch.targets.values))
    criterion = TranslationCriterion(ModelBundle(model, tokenizer), "fp32")
    torch.testing.assert_close(criterion.compute_losses(batch, training=False)["tokens"], expected)


@pytest.mark.slow
def test_parallel_text_gets_its_fraction_of_steps(pretrain, arguments, corpus):
    result = pretrain(
        "run", "vw", *arguments, f"--parallel={corpus},{corpus}", "--corpus-share=0.33", "--json"
    )
    summary = json.loads(result.stdout)
    assert summary["run"] == "vw-tlm"
    assert summary["step_shares"] == pytest.approx({"corpus": 1 / 3, "parallel 1": 2 / 3})
    assert "mix was" in pretrain("run", "vw", *arguments, "--name=vw-tlm").stderr


def test_parallel_files_with_carriage_returns_are_refused():
    Path("a").write_bytes(b"one\rtwo\r")
    Path("b").write_bytes(b"eins\nzwei\n")
    with pytest.raises(InputError, match="carriage return"):
        read_parallel_lines([Path("a"), Path("b")])
