"""The self-checks of the inference backends, with kernels that are deliberately faulty."""

import copy
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from factlab.core.backends.base import OPTIMIZED_PATH, REFERENCE_PATH
from factlab.core.backends.checks import cache
from factlab.core.backends.checks.prediction import PredictionCheck
from factlab.core.backends.heads import HeadPredictor
from factlab.core.backends.predictor import Predictor
from factlab.core.data.encoding import SpecialTokenTemplate, TokenizedTexts
from factlab.core.errors import ModelError
from factlab.core.models.source import ModelSource
from factlab.core.nn import attention, frozen_decoder, log_softmax, weights
from factlab.core.nn.kernels import cpu_attention
from factlab.core.tokenization.cloze import Prompt
from factlab.core.tokenization.trigger_templates import TriggerTemplate
from factlab.probes.autoprompt.frozen_model import FrozenModel, LabeledExamples
from factlab.probes.autoprompt.objectives import ClassificationObjective
from factlab.probes.config import ProbeConfig
from factlab.probes.model_handle import ModelHandle
from support.builders import (
    CAUSAL_FAMILIES,
    INT16,
    OPTIMIZED_FAMILIES,
    build_tiny_decoder,
    build_tiny_model,
    generate_documents,
    needs_gpu,
)

CPU = torch.device("cpu")
PROMPTS = [Prompt(tuple(range(20, end)), end - 21) for end in (26, 31, 50)]
CLASSIFIER, SPANS = "ForSequenceClassification", "ForQuestionAnswering"


def build_model(family, **config):
    return (build_tiny_decoder if family in CAUSAL_FAMILIES else build_tiny_model)(family, **config)


def break_attention(monkeypatch):
    """Shift the values by one position. The reference is eager, so it does not call this function."""
    attend = F.scaled_dot_product_attention

    def attend_shifted(query, key, value, *args, **kwargs):
        return attend(query, key, value.roll(1, 2), *args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", attend_shifted)


def build_eager_model(family="bert", **config):
    model, tokenizer = build_model(family, **config)
    model.set_attn_implementation("eager")
    return model, tokenizer


def build_raising_function(error):
    def raise_error(*_args, **_kwargs):
        raise error

    return raise_error


def list_cache_files():
    return sorted(Path(os.environ["FACTLAB_CACHE"], "self-checks").glob("*.json"))


def assert_fallback(backend, reason, warnings):
    assert (backend.path, backend.precision) == (REFERENCE_PATH, "fp32")
    assert reason in backend.fallback_reason
    assert backend.fallback_reason in warnings.pop()


@torch.no_grad()
def assert_matches_model(predictor, model):
    expected = [model(torch.tensor([prompt.ids])).logits[0, prompt.position] for prompt in PROMPTS]
    actual = predictor.compute_log_probabilities(PROMPTS, [9] * len(PROMPTS))
    torch.testing.assert_close(actual, torch.stack(expected).log_softmax(1)[:, 9], atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", INT16, "bf16"])
@pytest.mark.parametrize("family", ["bert", "modernbert", "llama"])
def test_predictor_falls_back_on_wrong_attention(monkeypatch, self_check_warnings, family, precision):
    model, tokenizer = build_eager_model(family)
    break_attention(monkeypatch)
    predictor = Predictor(model, tokenizer, device=CPU, precision=precision)
    assert_fallback(predictor, "in the logits", self_check_warnings)
    assert_matches_model(predictor, model)


@pytest.mark.parametrize(
    ("config", "token_ids"),
    [({}, [9]), ({}, [9, 30]), ({"family": "electra", "head": "ForPreTraining"}, None)],
)
def test_predictor_checks_few_columns(monkeypatch, self_check_warnings, config, token_ids):
    model, tokenizer = build_eager_model(**config)
    options = {"device": CPU, "precision": "bf16", "token_ids": token_ids}
    assert Predictor(model, tokenizer, **options).fallback_reason is None
    list_cache_files()[0].unlink()
    break_attention(monkeypatch)
    assert_fallback(Predictor(model, tokenizer, **options), "in the logits", self_check_warnings)


@pytest.mark.slow
def test_predictor_check_reaches_avx512_attention(monkeypatch, self_check_warnings):
    monkeypatch.setattr(attention, "has_cpu_feature", lambda _: True)
    monkeypatch.setattr(cpu_attention, "attend_packed", lambda qkv, _: qkv[:, 2].flatten(1))
    predictor = Predictor(*build_tiny_model(num_attention_heads=2), device=CPU, precision="bf16")
    assert_fallback(predictor, "in the logits", self_check_warnings)


def test_predictor_check_reaches_past_attention_window(monkeypatch, self_check_warnings):
    attend = attention._attend_equal_lengths
    monkeypatch.setattr(attention, "_attend_equal_lengths", lambda rows, _, rate: attend(rows, None, rate))
    model, tokenizer = build_tiny_model("modernbert", local_attention=300, max_position_embeddings=512)
    predictor = Predictor(model, tokenizer, device=CPU, precision="fp32")
    assert_fallback(predictor, "in the logits", self_check_warnings)


def test_predictor_check_reaches_tree_branches(monkeypatch, self_check_warnings):
    """A causal mask is correct for a single prompt, and wrong for a row with branches."""
    monkeypatch.setattr(
        frozen_decoder,
        "to_additive_mask",
        lambda mask: attention.to_additive_mask(torch.ones_like(mask).tril()),
    )
    predictor = Predictor(*build_tiny_decoder("llama"), device=CPU, precision="fp32")
    assert_fallback(predictor, "in the logits", self_check_warnings)


@pytest.mark.parametrize(
    ("family", "module", "function_name"),
    [
        ("bert", weights, "build_frozen_linear"),
        ("gpt2", weights, "build_frozen_linear"),
        ("bert", attention, "attend_dense"),
    ],
)
@pytest.mark.slow
def test_predictor_falls_back_on_exception(monkeypatch, self_check_warnings, family, module, function_name):
    model, tokenizer = build_model(family)
    monkeypatch.setattr(module, function_name, build_raising_function(RuntimeError("no kernel image")))
    predictor = Predictor(model, tokenizer, device=CPU)
    assert_fallback(predictor, "RuntimeError: no kernel image", self_check_warnings)
    assert_matches_model(predictor, model)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_scoring_check_reaches_log_softmax(monkeypatch, self_check_warnings, family):
    monkeypatch.setattr(log_softmax, "compute_row_log_sum_exp", lambda logits: logits.amax(1))
    model, tokenizer = build_model(family)
    predictor = Predictor(model, tokenizer, device=CPU, precision="bf16", for_scoring=True)
    assert_fallback(predictor, "in the log-probabilities", self_check_warnings)
    assert_matches_model(predictor, model)


def test_predictor_falls_back_on_nan_from_kernel(monkeypatch, self_check_warnings):
    monkeypatch.setattr(attention, "attend_dense", lambda query, *_: query * torch.nan)
    assert_fallback(Predictor(*build_tiny_model(), device=CPU), "error of inf", self_check_warnings)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_model_with_nan_raises_and_is_not_cached(family):
    model, tokenizer = build_model(family)
    model.get_output_embeddings().weight.data[3] = torch.nan
    predictor = Predictor(model, tokenizer, device=CPU, precision="fp32")
    with pytest.raises(ModelError, match="NaN or infinite"):
        predictor.compute_log_probabilities(PROMPTS, [9] * len(PROMPTS))
    assert (predictor.fallback_reason, list_cache_files()) == (None, [])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_check_preserves_model_and_random_state(dtype):
    model, tokenizer = build_tiny_model()
    original_weights = copy.deepcopy(model.to(dtype).train().state_dict())
    rng_state = torch.get_rng_state()
    with torch.autocast("cpu"):
        predictor = Predictor(model, tokenizer, device=CPU, precision="fp32")
    assert (predictor.path, len(list_cache_files())) == (OPTIMIZED_PATH, 1)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), original_weights, atol=0, rtol=0)


def test_cached_pass_skips_comparison_until_key_changes(monkeypatch):
    compute_expected, calls = PredictionCheck.compute_expected, []
    monkeypatch.setattr(
        PredictionCheck, "compute_expected", lambda check: calls.append(1) or compute_expected(check)
    )
    model, tokenizer = build_tiny_model()

    def count_comparisons(precision="fp32", **options):
        calls.clear()
        for _ in range(2):
            assert (
                Predictor(model, tokenizer, device=CPU, precision=precision, **options).path == OPTIMIZED_PATH
            )
        return len(calls)

    assert (count_comparisons(), count_comparisons()) == (1, 0)
    assert count_comparisons("bf16") == count_comparisons(token_ids=[8, 9]) == 1
    model.bert.encoder.layer[1].output.dense.weight.data *= 1.01
    assert count_comparisons() == 1
    model.config.layer_norm_eps = 1e-6
    assert count_comparisons() == 1
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "another CPU"})
    assert count_comparisons() == 1
    software = cache._describe_software()
    for name in ("torch", "nn/attention.py", "nn/kernels/int16.py", "backends/packed.py"):
        monkeypatch.setitem(software, name, software[name] + "changed")
        assert count_comparisons() == 1


def test_cached_failure_does_not_run_backend_again(monkeypatch, self_check_warnings):
    model, tokenizer = build_tiny_model()
    for error in (RuntimeError("illegal memory access"), pytest.fail.Exception("built again")):
        monkeypatch.setattr(weights, "build_frozen_linear", build_raising_function(error))
        predictor = Predictor(model, tokenizer, device=CPU)
        assert str(list_cache_files()[0]) in self_check_warnings[-1]
        assert_fallback(predictor, "illegal memory access", self_check_warnings)


@pytest.mark.parametrize(
    "error", [OSError("No space left"), MemoryError("full"), RuntimeError("CUDA error: out of memory")]
)
def test_transient_failure_is_not_cached(monkeypatch, self_check_warnings, error):
    monkeypatch.setattr(weights, "build_frozen_linear", build_raising_function(error))
    assert_fallback(Predictor(*build_tiny_model(), device=CPU), str(error), self_check_warnings)
    assert not list_cache_files()


def test_out_of_memory_in_check_warns_and_is_not_cached(monkeypatch, self_check_warnings):
    monkeypatch.setattr(attention, "attend_dense", build_raising_function(torch.OutOfMemoryError("full")))
    assert Predictor(*build_tiny_model(), device=CPU).path == OPTIMIZED_PATH
    assert "without its self-check" in self_check_warnings.pop()
    assert not list_cache_files()


@pytest.mark.parametrize("content", [b"", b"\xff{", b"[]", b'{"fallback_reason": 3}'])
def test_corrupt_cache_file_is_replaced(content):
    Predictor(*build_tiny_model(), device=CPU, precision="fp32")
    (path,) = list_cache_files()
    path.write_bytes(content)
    assert Predictor(*build_tiny_model(), device=CPU, precision="fp32").path == OPTIMIZED_PATH
    assert json.loads(path.read_bytes()) == {"fallback_reason": None}


def test_unwritable_cache_still_checks(monkeypatch, self_check_warnings):
    Path(os.environ["FACTLAB_CACHE"]).write_text("a file where the directory should be")
    model, tokenizer = build_eager_model()
    assert Predictor(model, tokenizer, device=CPU).path == OPTIMIZED_PATH
    break_attention(monkeypatch)
    assert_fallback(Predictor(model, tokenizer, device=CPU), "in the logits", self_check_warnings)


@pytest.mark.parametrize(("head", "label_count"), [(CLASSIFIER, 1), (CLASSIFIER, 3), (SPANS, 2)])
def test_head_predictor_falls_back_on_wrong_attention(monkeypatch, self_check_warnings, head, label_count):
    """The head's weights are so small that its logits alone would not show the fault."""
    model, tokenizer = build_eager_model("roberta", head=head, num_labels=label_count)
    (model.qa_outputs if head == SPANS else model.classifier.out_proj).weight.data *= 0.01
    texts = TokenizedTexts.encode(generate_documents(0, 6, 8), tokenizer)
    inputs = SpecialTokenTemplate(tokenizer, 1).join([texts], [texts.starts], [texts.counts.clip(max=30)])
    expected = HeadPredictor(model, tokenizer, CPU, "fp32").compute_logits(
        inputs, id, per_token=head == SPANS
    )
    break_attention(monkeypatch)
    predictor = HeadPredictor(model, tokenizer, CPU, "bf16")
    assert_fallback(predictor, "in the hidden states", self_check_warnings)
    assert predictor.compute_logits(inputs, id, per_token=head == SPANS) == pytest.approx(expected, abs=1e-5)


def build_frozen_model(precision, device="cpu"):
    source = ModelSource.find(build_eager_model(), None)
    return FrozenModel(
        ModelHandle.prepare(source, "tiny", ProbeConfig(device=device), keep_model=True), precision
    )


@pytest.mark.parametrize("fault", ["backward", "prediction"])
def test_autoprompt_model_falls_back_for_gradients_and_logits_together(
    monkeypatch, self_check_warnings, fault
):
    healthy_model, objective = build_frozen_model("fp32"), ClassificationObjective([[200], [300]])
    rows = [{"text": text} for text in generate_documents(0, 6, 6)]
    examples = LabeledExamples(
        TriggerTemplate("{text} [T] [P] .").encode(rows, healthy_model.tokenizer, 32), np.arange(6) % 2
    )
    expected_gradient = healthy_model.compute_trigger_gradient([150], examples, objective)
    expected_scores = healthy_model.score_triggers([[150]], examples, objective)
    if fault == "backward":
        attend = attention.attend_dense
        monkeypatch.setattr(attention, "attend_dense", lambda *args: attend(*args).detach())
    else:
        monkeypatch.setattr(
            weights, "build_frozen_linear", build_raising_function(RuntimeError("no kernel image"))
        )
    frozen_model = build_frozen_model("bf16")
    assert_fallback(
        frozen_model, "gradients" if fault == "backward" else "no kernel image", self_check_warnings
    )
    torch.testing.assert_close(
        frozen_model.compute_trigger_gradient([150], examples, objective),
        expected_gradient,
        atol=1e-4,
        rtol=0,
    )
    assert frozen_model.score_triggers([[150]], examples, objective) == pytest.approx(
        expected_scores, abs=1e-4
    )


@needs_gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", [*OPTIMIZED_FAMILIES, *CAUSAL_FAMILIES])
def test_gpu_backend_passes_check(family, precision):
    predictor = Predictor(*build_model(family), device=torch.device("cuda", 0), precision=precision)
    assert (predictor.path, predictor.fallback_reason, len(list_cache_files())) == (OPTIMIZED_PATH, None, 1)


@needs_gpu
def test_gpu_predictor_falls_back_on_wrong_flash_attention(monkeypatch, self_check_warnings):
    monkeypatch.setattr(attention, "_has_flash_attention", lambda *_: True)
    monkeypatch.setattr(attention, "_attend_variable_length", lambda qkv, *_: qkv[:, 2].flatten(1))
    model, tokenizer = build_tiny_model()
    predictor = Predictor(model, tokenizer, device=torch.device("cuda", 0), precision="bf16")
    assert_fallback(predictor, "in the logits", self_check_warnings)
    assert_matches_model(predictor, model)


@needs_gpu
def test_gpu_reference_of_half_precision_model_allocates_nothing_on_gpu():
    device, (model, tokenizer) = torch.device("cuda", 0), build_tiny_model()
    check = PredictionCheck(model.to(device, torch.bfloat16), tokenizer, None, device, "bf16")
    torch.cuda.reset_peak_memory_stats(device)
    check.compute_expected()
    assert torch.cuda.max_memory_allocated(device) == torch.cuda.memory_allocated(device)
