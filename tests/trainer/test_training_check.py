"""The self-check before training's first step, with kernels that are deliberately faulty."""

import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import distributed

from factlab.core.backends.checks import training
from factlab.core.backends.trainable import EncoderTrainingBackend
from factlab.core.distributed import DistributedContext
from factlab.core.nn import attention, blocks, output_head, weights
from factlab.core.nn.kernels import cpu_attention, dropout
from factlab.core.training.state import TrainingProgress, TrainingState
from factlab.probes.finetune import probe_glue, probe_squad
from factlab.trainer import distil, pipeline, pretrain
from factlab.trainer.masking_config import OBJECTIVES
from support.builders import (
    INT16,
    build_tiny_decoder,
    build_tiny_model,
    build_tokenizer,
    generate_sentences,
    needs_gpu,
)

pytestmark = pytest.mark.slow

OPTIONS = {"steps": 2, "batch_size": 4, "length": 32, "device": "cpu", "precision": "fp32", "progress": False}
FINETUNING = OPTIONS | {"data": "sample", "runs": "runs", "name": "run", "precision": "bf16"}
REFERENCE_HARDWARE = "1 x CPU (fp32, plain path)"


def raise_kernel_error(*_args, **_kwargs):
    raise RuntimeError("no kernel image")


def break_backward(monkeypatch):
    """The forward pass stays correct, and the residual branches get no gradient."""
    add = blocks._add_residual
    monkeypatch.setattr(blocks, "_add_residual", lambda hidden, update: add(hidden, update.detach()))


def use_new_cache(monkeypatch):
    monkeypatch.setenv("FACTLAB_CACHE", "new-cache")


def run_variant(variant, name, **options):
    options = OPTIONS | {"name": name, "dropout": 0.0, "held_out": 4} | options
    tokenizer = build_tokenizer("cased")
    if variant == "distil":
        return distil("uu", generate_sentences(0), *build_tiny_model(), **options)
    if variant == "multitask":
        options |= {"tasks": ["mrpc", "stsb"], "task_data": "sample", "steps": 4}
        return pretrain("uu", generate_sentences(0), tokenizer, start_from=build_tiny_model()[0], **options)
    if variant == "parallel":
        Path("pairs.txt").write_text("\n".join(generate_sentences(1, 8)))
        options |= {"parallel": ["pairs.txt,pairs.txt"], "corpus_share": 0.5}
        return pretrain("uu", generate_sentences(0), tokenizer, start_from=build_tiny_model()[0], **options)
    return pretrain("uu", generate_sentences(0), tokenizer, objective=variant, size="tiny", **options)


def assert_fallback(run, reason, warnings):
    assert reason in run.state.metadata["fallback"]
    assert reason in warnings.pop()
    assert run.state.progress.hardware[-1] == REFERENCE_HARDWARE


def assert_same_weights(first_run, second_run):
    first, second = (load_file(run.model_folder / "model.safetensors") for run in (first_run, second_run))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize("variant", [*OBJECTIVES, "distil", "multitask", "parallel"])
def test_reference_path_trains_as_optimized_path_does(monkeypatch, self_check_warnings, variant):
    """No optimized kernel is left in training or in the held-out loss, since each would raise."""
    healthy_run = run_variant(variant, "healthy")
    assert "fallback" not in healthy_run.state.metadata
    use_new_cache(monkeypatch)
    monkeypatch.setattr(weights.TrainableWeights, "build_linear", raise_kernel_error)
    monkeypatch.setattr(weights, "build_frozen_linear", raise_kernel_error)
    monkeypatch.setattr(output_head, "_compute_softmax_loss", raise_kernel_error)
    run = run_variant(variant, "fallback")
    assert_fallback(run, "RuntimeError: no kernel image", self_check_warnings)
    assert run.state.settings == healthy_run.state.settings
    for metric in ("loss", "gradient_norm", "held_out_loss"):
        assert run.state.progress.latest[metric] == pytest.approx(
            healthy_run.state.progress.latest[metric], rel=1e-3
        )


@pytest.mark.parametrize("precision", ["fp32", INT16, "bf16"])
def test_wrong_backward_falls_back_to_fp32(monkeypatch, self_check_warnings, precision):
    break_backward(monkeypatch)
    run = run_variant("mlm", "run", precision=precision)
    assert_fallback(run, "in the gradients", self_check_warnings)
    assert run.state.settings["precision"] == precision


def test_wrong_loss_falls_back(monkeypatch, self_check_warnings):
    softmax = output_head._compute_softmax_loss
    monkeypatch.setattr(
        output_head, "_compute_softmax_loss", lambda logits, targets: softmax(logits * 1.2, targets)
    )
    assert_fallback(run_variant("causal", "run"), "in the loss", self_check_warnings)


def test_check_reaches_cpu_dropout_kernel(monkeypatch, self_check_warnings):
    monkeypatch.setattr(dropout._CpuDropout, "backward", staticmethod(lambda _, gradient: (-gradient, None)))
    assert_fallback(run_variant("mlm", "run", dropout=0.1), "in the gradients", self_check_warnings)


def test_check_reaches_attention_kernel_of_held_out_loss(monkeypatch, self_check_warnings):
    monkeypatch.setattr(attention, "has_cpu_feature", lambda _: True)
    monkeypatch.setattr(cpu_attention, "attend_packed", lambda qkv, _: qkv[:, 2].flatten(1))
    model, tokenizer = build_tiny_model(num_attention_heads=2)
    options = OPTIONS | {"steps": 0, "batch_size": 40, "precision": "bf16"}
    run = pretrain("uu", generate_sentences(0), tokenizer, start_from=model, **options)
    assert_fallback(run, "in the hidden states", self_check_warnings)


def test_check_reaches_compiled_blocks(monkeypatch, self_check_warnings):
    def compile_wrongly(function):
        return (lambda *args: -function(*args)) if function is blocks.TransformerBlock.forward else function

    monkeypatch.setattr(pipeline, "_check_compiler", lambda _: None)
    monkeypatch.setattr(torch, "compile", compile_wrongly)
    assert_fallback(run_variant("mlm", "run", compile=True), "relative error", self_check_warnings)


def test_check_covers_every_source_of_steps(monkeypatch, self_check_warnings):
    """The fault is in the output layer of the last task alone, which is a regression."""
    compute_logits = output_head.OutputHead.compute_logits

    def compute_wrong_logits(self, states):
        logits = compute_logits(self, states)
        return logits + 1 if type(self) is output_head.OutputHead and logits.shape[1] == 1 else logits

    monkeypatch.setattr(output_head.OutputHead, "compute_logits", compute_wrong_logits)
    assert_fallback(run_variant("multitask", "run"), "in the loss", self_check_warnings)


def test_cached_check_gives_identical_weights(monkeypatch):
    checked_run = run_variant("mlm", "checked", dropout=0.1)
    monkeypatch.setattr(training, "_compute_gradients", lambda *_: pytest.fail("checked again"))
    assert_same_weights(run_variant("mlm", "cached", dropout=0.1), checked_run)


def test_gradient_mismatch_that_does_not_recur_changes_nothing(monkeypatch):
    healthy_run = run_variant("mlm", "healthy")
    compute_gradients = training._compute_gradients
    modes = []

    def compute_wrongly_once(sample, trainable_weights, mode):
        modes.append(mode)
        gradients = compute_gradients(sample, trainable_weights, mode)
        return gradients._replace(values=-gradients.values) if len(modes) == 2 else gradients

    use_new_cache(monkeypatch)
    monkeypatch.setattr(training, "_compute_gradients", compute_wrongly_once)
    assert_same_weights(run_variant("mlm", "retried"), healthy_run)
    assert modes == ["check reference", "check optimized"] * 2


def test_resumed_run_stays_on_reference_path(monkeypatch, self_check_warnings, after_update):
    with monkeypatch.context() as patch:
        break_backward(patch)
        uninterrupted_run = run_variant("mlm", "uninterrupted", steps=4, dropout=0.1)
        after_update(2, lambda _: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            run_variant("mlm", "resumed", steps=4, dropout=0.1)
    self_check_warnings.clear()
    run = run_variant("mlm", "resumed", steps=4, dropout=0.1)
    assert_fallback(run, "in the gradients", self_check_warnings)
    assert_same_weights(run, uninterrupted_run)


def test_resumed_run_is_checked_again(monkeypatch, self_check_warnings, after_update):
    after_update(2, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run_variant("mlm", "run", steps=4)
    break_backward(monkeypatch)
    run = run_variant("mlm", "run", steps=4)
    assert_fallback(run, "in the gradients", self_check_warnings)
    assert run.state.progress.hardware == ["1 x CPU (fp32, tuned path)", REFERENCE_HARDWARE]
    assert run.state.metadata["fallback_step"] == 2


def test_failure_on_one_rank_moves_all_ranks_to_reference_path(monkeypatch):
    monkeypatch.setattr(training, "check_samples", lambda reason, _: reason)
    store = distributed.HashStore()
    backends = [EncoderTrainingBackend(*build_tiny_model(), "bf16") for _ in range(2)]

    def run_rank(rank):
        context = DistributedContext(
            rank, 2, distributed.ProcessGroupGloo(store, rank, 2, timedelta(seconds=60))
        )
        state = TrainingState(settings={}, progress=TrainingProgress(), metadata={})
        training.select_training_path([None, "wrong kernel"][rank], [backends[rank]], [], state, context)
        return state.metadata["fallback"], state.progress.hardware

    with ThreadPoolExecutor(2) as executor:
        assert (
            list(executor.map(run_rank, range(2))) == [("wrong kernel", ["2 x CPU (fp32, plain path)"])] * 2
        )


@pytest.mark.parametrize(
    ("lengths", "compiled", "expected"),
    [
        ([5, 9], False, [[9, 5]]),
        ([128] * 31 + [20], False, [[128] * 5 + [20]]),
        ([4000, 300, 280], False, [[300, 280]]),
        ([4000, 900], False, [[900]]),
        ([500, 400, 100, 90], True, [[500, 90], [100, 90]]),
    ],
)
def test_sample_is_bounded_and_spans_lengths(lengths, compiled, expected):
    samples = training.select_sample_rows(np.array(lengths), compiled=compiled)
    assert [np.take(lengths, rows).tolist() for rows in samples] == expected


@pytest.mark.parametrize(("task", "family"), [("mrpc", "bert"), ("v2", "bert"), ("rte", "t5")])
def test_finetuning_records_fallback_and_is_not_repeated(monkeypatch, self_check_warnings, task, family):
    model = build_tiny_decoder("t5") if family == "t5" else build_tiny_model()
    probe = probe_squad if task == "v2" else probe_glue
    break_backward(monkeypatch)
    result = probe(task, *model, limit=4, **FINETUNING)
    assert "in the gradients" in self_check_warnings.pop()
    assert "in the gradients" in result.provenance["fallback"]
    assert (result.settings["precision"], result.provenance["requested_precision"]) == ("fp32", "bf16")
    assert result.provenance["training"]["hardware"] == [REFERENCE_HARDWARE]
    assert probe(task, *model, limit=4, **FINETUNING).created == result.created


@pytest.mark.parametrize("task", ["mrpc", "v1"])
def test_finetuning_check_passes_where_loss_gradients_cancel(task):
    """In a deep random model, all tokens have nearly the same last hidden state."""
    probe = probe_squad if task == "v1" else probe_glue
    result = probe(task, *build_tiny_model(num_hidden_layers=8), limit=4, **FINETUNING)
    assert result.provenance["fallback"] is None


@pytest.mark.parametrize(
    ("head", "options", "precision"),
    [
        ("ForSequenceClassification", {"eval_only": True, "labels": "negative,positive"}, "fp32"),
        ("ForMaskedLM", {"zero_shot": True, "label_words": ["Paris", "Rome"]}, "fp32"),
        ("ForMaskedLM", {"steps": 1}, "bf16"),
    ],
)
def test_scoring_fallback_is_recorded(monkeypatch, self_check_warnings, head, options, precision):
    """A model that was trained in bf16 keeps that precision in its settings."""
    monkeypatch.setattr(weights, "build_frozen_linear", raise_kernel_error)
    result = probe_glue(
        "sst2",
        *build_tiny_model(head=head),
        data="sample",
        device="cpu",
        precision="bf16",
        progress=False,
        **options,
    )
    assert result.provenance["fallback"] in self_check_warnings.pop()
    assert (result.settings["precision"], result.provenance["path"]) == (precision, "plain")


@needs_gpu
@pytest.mark.parametrize(
    ("variant", "compiled"), [*((variant, False) for variant in [*OBJECTIVES, "distil"]), ("mlm", True)]
)
def test_gpu_training_passes_check(variant, compiled):
    run = run_variant(variant, "run", device="cuda", precision="bf16", compile=compiled, dropout=0.1)
    assert run.state.progress.hardware[0].endswith("(bf16, tuned path)")


@needs_gpu
def test_gpu_training_falls_back_on_wrong_triton_backward(monkeypatch, self_check_warnings):
    from factlab.core.nn.kernels import short_attention

    attend = short_attention.attend_short
    monkeypatch.setattr(short_attention, "attend_short", lambda *args: attend(*args).detach())
    run = run_variant("mlm", "run", device="cuda", precision="bf16", compile=True)
    assert "in the gradients" in self_check_warnings.pop()
    assert run.state.progress.hardware[0].endswith("(fp32, plain path)")
