"""Fine-tuning against a reference loop, and after a kill."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from factlab.core.data.samplers import BatchSampler
from factlab.core.errors import InputError
from factlab.core.models.fingerprint import compute_fingerprint
from factlab.core.models.source import ModelSource
from factlab.core.training.directory import TrainingDirectory
from factlab.probes.finetune import FinetuneConfig, probe_finetuned, probe_glue
from factlab.probes.finetune.formats.base import TokenizationConfig
from factlab.probes.finetune.formats.registry import select_format
from factlab.probes.finetune.tasks.registry import create_task
from support.builders import (
    OPTIMIZED_FAMILIES,
    REFERENCE_FAMILIES,
    build_tiny_model,
    disable_dropout,
    needs_gpu,
    save_model,
)

OPTIONS = {"data": "sample", "device": "cpu", "precision": "fp32", "progress": False}
KEEP_MODEL_OPTIONS = OPTIONS | {"runs": "runs", "keep_model": True, "learning_rate": 1e-3, "batch_size": 7}


def load_kept_weights(provenance):
    return load_file(Path(provenance["kept_model"], "model.safetensors"))


def assert_weights_close(actual, expected):
    # The gradient of these is only rounding error, which Adam scales up.
    ignored_suffixes = ("key.bias", "qa_outputs.bias")
    if "qa_outputs.bias" in expected:
        ignored_suffixes += ("2.output.LayerNorm.bias",)
    for name, weight in expected.items():
        if not name.endswith(ignored_suffixes):
            assert (actual[name] - weight).abs().mean() < 1e-5, name  # training moves each by about 2e-3


@pytest.fixture
def no_dropout_directory():
    model, tokenizer = build_tiny_model()
    return save_model(Path("no-dropout"), disable_dropout(model), tokenizer)


def compute_reference_loss(model, task_name, features, index):
    ids, _, token_types = (
        torch.tensor(array).long()[None] for array in features.inputs.pack(np.array([index]))
    )
    target = torch.tensor(features.targets[index : index + 1])
    if task_name == "v2":
        labels = {"start_positions": target[:, 0], "end_positions": target[:, 1]}
    else:
        labels = {"labels": target.float() if task_name == "stsb" else target}
    return model(ids, token_type_ids=token_types, **labels).loss


@pytest.mark.parametrize("task_name", ["mrpc", "stsb", "v2"])
@pytest.mark.slow
def test_weights_match_reference_loop(no_dropout_directory, task_name):
    seed, step_count = 3, 6
    source = ModelSource.find(no_dropout_directory, None)
    tokenizer = source.load_tokenizer(None)
    task_format = select_format(
        create_task(task_name, FinetuneConfig(data="sample")), source.get_config(None)
    )
    model = task_format.build_model(source, tokenizer, seed)
    features = task_format.build_training_features(TokenizationConfig(tokenizer, 64, use_token_types=True))
    parameter_groups = [
        {"params": [parameter], "weight_decay": 0 if "bias" in name or "LayerNorm" in name else 0.01}
        for name, parameter in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(parameter_groups, lr=1e-3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / step_count)
    sampler = BatchSampler(len(features.inputs), 7, seed)
    for step in range(step_count):
        indices = sampler.get_batch(step)
        for index in indices:
            (compute_reference_loss(model, task_name, features, index) / len(indices)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    (result,) = probe_finetuned(
        [task_name],
        [no_dropout_directory],
        seeds=[seed],
        steps=step_count,
        accumulate=2,
        **KEEP_MODEL_OPTIONS,
    )
    assert_weights_close(load_kept_weights(result.provenance), model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("family", [*OPTIMIZED_FAMILIES, REFERENCE_FAMILIES[0]])
def test_training_lowers_loss_and_leaves_in_memory_model_unchanged(family):
    model, tokenizer = build_tiny_model(family)
    fingerprint, config_json = compute_fingerprint(model, tokenizer), model.config.to_json_string()
    options = {"precision": "auto", "steps": 30, "batch_size": 4, "train_limit": 4, "learning_rate": 3e-3}
    for result in probe_finetuned(["rte", "v1"], [(model, tokenizer)], **OPTIONS | options):
        losses = result.provenance["training"]["losses"]
        assert losses[-1][1] < losses[0][1]
        assert result.provenance["path"] == ("tuned" if family in OPTIMIZED_FAMILIES else "plain")
    assert compute_fingerprint(model, tokenizer) == fingerprint
    assert model.config.to_json_string() == config_json
    assert set(Path().iterdir()) <= {Path("cache")}


@pytest.mark.slow
def test_resume_after_sigkill_gives_identical_weights(bert_directory):
    options = {"steps": 120, "batch_size": 2, "learning_rate": 1e-3}
    options |= {"precision": "fp32", "data": "sample", "device": "cpu"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "factlab.probes", "glue", "cola", f"--model={bert_directory}"]
    with subprocess.Popen([*command, "--save-every=3", *flags], stderr=subprocess.DEVNULL) as process:
        while not list(Path().glob("runs/*/finetuned/*/checkpoint-*")):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    (directory,) = Path().glob("runs/*/finetuned/*")
    options = KEEP_MODEL_OPTIONS | options
    with TrainingDirectory(directory).lock(), pytest.raises(InputError, match="Another process"):
        probe_glue("cola", bert_directory, **options)
    resumed = probe_glue("cola", bert_directory, **options).provenance
    uninterrupted = probe_glue("cola", bert_directory, name="uninterrupted", **options).provenance
    assert not list(directory.glob("log-earlier*"))
    assert resumed["training"]["losses"] == uninterrupted["training"]["losses"]
    torch.testing.assert_close(load_kept_weights(resumed), load_kept_weights(uninterrupted), rtol=0, atol=0)


@needs_gpu
@pytest.mark.parametrize("task_name", ["mrpc", "v2"])
def test_gpu_losses_match_cpu(no_dropout_directory, task_name):
    def compute_losses(**overrides):
        (result,) = probe_finetuned([task_name], [no_dropout_directory], steps=20, **OPTIONS | overrides)
        return np.array(result.provenance["training"]["losses"])

    expected = compute_losses()
    for precision in ("fp32", "bf16"):
        assert compute_losses(device="cuda", precision=precision) == pytest.approx(expected, rel=0.03)
