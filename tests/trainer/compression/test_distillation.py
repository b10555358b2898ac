import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForMaskedLM

from benchmarks.batch_replay import replay_batches
from benchmarks.reference_losses import build_reference_loss
from factlab.core.distributed import DistributedContext
from factlab.core.errors import FactlabError
from factlab.core.training.bundle import ModelBundle
from factlab.probes.lama import probe_lama
from factlab.reports import build_report
from factlab.trainer import distil
from factlab.trainer.objectives.distillation import Distil, Teacher
from support.builders import (
    build_tiny_decoder,
    build_tiny_model,
    disable_dropout,
    generate_sentences,
    save_model,
)

RUNTIME_OPTIONS = {"progress": False, "device": "cpu"}
RUN_OPTIONS = RUNTIME_OPTIONS | {"steps": 2, "length": 32, "batch_size": 4}


def build_criterion_and_batch(student, teacher, tokenizer):
    objective = Distil(
        Teacher(model=teacher, tokenizer=tokenizer, identity="", temperature=2.0, student_layers=None)
    )
    options = {"size": "tiny", "batch_size": 7, "length": 48}
    with replay_batches("uu", generate_sentences(0), tokenizer, objective, **options) as replay:
        batch = objective.build_batch(replay.context, replay.build_text(0), np.random.default_rng(0))
    return objective.create_criterion(ModelBundle(student, tokenizer), "fp32"), batch


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_distillation_losses_are_zero_for_copy_of_teacher(family):
    teacher, tokenizer = build_tiny_model(family)
    criterion, batch = build_criterion_and_batch(copy.deepcopy(teacher), teacher, tokenizer)
    losses = criterion.compute_losses(batch.with_normalized_weights(), training=False)
    assert [losses["teacher"].item(), losses["cosine"].item()] == pytest.approx([0, 0], abs=1e-5)
    assert losses["tokens"] > 1


def test_distillation_loss_and_gradient_match_distilbert_reference():
    teacher, tokenizer = build_tiny_model()
    student = disable_dropout(build_tiny_model("bert", seed=1, num_hidden_layers=2)[0])
    criterion, batch = build_criterion_and_batch(student, teacher, tokenizer)
    step = criterion.build_step(batch, len(batch.inputs.values), DistributedContext(), 3)
    actual_loss = sum(compute_loss() for compute_loss in step.micro_batches)
    expected_loss = build_reference_loss("distil", ModelBundle(student, tokenizer), batch, teacher)()
    torch.testing.assert_close(actual_loss, expected_loss, atol=1e-4, rtol=1e-4)
    actual_gradient, expected_gradient = (
        torch.autograd.grad(loss, student.get_input_embeddings().weight)[0].to_dense()
        for loss in (actual_loss, expected_loss)
    )
    torch.testing.assert_close(actual_gradient, expected_gradient, atol=1e-4, rtol=1e-4)
    assert all(parameter.grad is None for parameter in teacher.parameters())


@pytest.mark.slow
def test_distil_command_lowers_teacher_loss_and_report_lists_size(pretrain, arguments, bert_directory):
    command = ["distil", "vw", f"--teacher={bert_directory}", "--layers=2", "--steps=20", "--held-out=20"]
    command += [argument for argument in arguments if not argument.startswith(("--from", "--steps"))]
    result = pretrain(*command)
    assert result.exit_code == 0, result.stderr
    lines = map(json.loads, Path("runs/vw-distil/log.jsonl").read_text().splitlines())
    initial_loss, final_loss = (line["held_out_teacher_loss"] for line in lines if "held_out_loss" in line)
    assert final_loss < 0.9 * initial_loss
    assert "temperature was 2.0" in pretrain(*command, "--temperature=3").stderr

    for model in (bert_directory, "vw-distil"):
        probe_lama(model, data="sample", runs="runs", **RUNTIME_OPTIONS)
    report = build_report(["tiny-bert", "vw-distil"], tables="size")
    assert report.sizes["parameters"].tolist() == [
        AutoModelForMaskedLM.from_pretrained(directory).num_parameters()
        for directory in (bert_directory, "runs/vw-distil/model")
    ]
    assert "Prompts a second" in report.render()
    assert report.plots()["size"].axes[0].get_ylabel() == "T-REx MRR (lama)"


def test_distil_has_no_cosine_loss_for_narrower_student(corpus):
    teacher, tokenizer = build_tiny_model()
    student, _ = build_tiny_model("bert", hidden_size=16)
    run = distil("uu", corpus, teacher, tokenizer, start_from=student, **RUN_OPTIONS)
    assert run.log["held_out_cosine_loss"][0] == 0


def test_distil_rejects_other_vocabulary_and_causal_teacher(bert_directory, roberta_directory, corpus):
    with pytest.raises(FactlabError, match="different vocabularies"):
        distil("uw", corpus, bert_directory, start_from=roberta_directory, **RUN_OPTIONS)
    with pytest.raises(FactlabError, match="Distillation takes a masked"):
        distil("uw", corpus, save_model(Path("gpt2"), *build_tiny_decoder("gpt2")), **RUN_OPTIONS)
