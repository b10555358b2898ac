"""Inference when a layer raises `torch.OutOfMemoryError` above a token count."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from factlab.core.backends.heads import HeadPredictor
from factlab.core.backends.predictor import Predictor
from factlab.core.data.encoding import SpecialTokenTemplate, TokenizedTexts
from factlab.core.errors import ModelError
from factlab.core.models.source import ModelSource
from factlab.core.nn import weights
from factlab.core.tokenization.cloze import Prompt
from factlab.core.tokenization.trigger_templates import TriggerTemplate
from factlab.probes.autoprompt.frozen_model import FrozenModel, LabeledExamples
from factlab.probes.autoprompt.objectives import ClassificationObjective
from factlab.probes.config import ProbeConfig
from factlab.probes.finetune import probe_squad
from factlab.probes.model_handle import ModelHandle
from support.builders import build_tiny_decoder, build_tiny_model, generate_documents, needs_gpu

CPU = torch.device("cpu")


def raise_out_of_memory(*_args, **_kwargs):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@pytest.fixture
def limit_tokens(monkeypatch):
    """Return a function that sets the limit, and returns the growing list of rejected token counts."""

    def set_limit(max_tokens, function_name="layer_norm"):
        function, rejected_counts = getattr(F, function_name), []

        def run_with_limit(hidden, *args, **kwargs):
            if (token_count := math.prod(hidden.shape[:-1])) > max_tokens:
                rejected_counts.append(token_count)
                raise_out_of_memory()
            return function(hidden, *args, **kwargs)

        monkeypatch.setattr(F, function_name, run_with_limit)
        return rejected_counts

    return set_limit


def generate_prompts(family):
    """With duplicates and shared prefixes. Longer prompts sort last, so an error comes after some output."""
    rng = random.Random(0)
    sequences = [(20 + length, *rng.choices(range(8, 99), k=length)) for length in [3] * 4 + [9, 19, 30] * 8]
    if family == "bart":
        prompts = [Prompt(ids, 0, ids[:end]) for ids in sequences for end in (1, 3)]
    elif family in ("gpt2", "bloom"):
        prompts = [Prompt(ids[:end], end - 1) for ids in sequences for end in (2, len(ids))]
    else:
        prompts = [Prompt(ids, position) for ids in sequences for position in (0, 2)]
    return rng.sample(prompts + prompts[::5], len(prompts) + len(prompts[::5]))


def collect_logits(chunks):
    indices, logits = zip(*chunks, strict=True)
    indices = np.concatenate(indices)
    assert sorted(indices) == list(range(len(indices)))
    return torch.cat(logits)[indices.argsort()]


def build_predictor(family, device=CPU):
    build_model = build_tiny_model if family in ("bert", "ernie") else build_tiny_decoder
    return Predictor(*build_model(family), device=device, precision="fp32")


@pytest.mark.parametrize("family", ["bert", "gpt2", "ernie", "bloom", "bart"])
@pytest.mark.parametrize("max_tokens", [48, 100])
def test_predictor_halves_batch_and_returns_each_row_once(limit_tokens, family, max_tokens):
    prompts, predictor = generate_prompts(family), build_predictor(family)
    expected = collect_logits(predictor.compute_logits(prompts))
    rejected_counts = limit_tokens(max_tokens)
    torch.testing.assert_close(collect_logits(predictor.compute_logits(prompts)), expected, atol=1e-4, rtol=0)
    assert rejected_counts
    rejected_counts.clear()
    log_probabilities = predictor.compute_log_probabilities(prompts, [7] * len(prompts))
    torch.testing.assert_close(log_probabilities, expected.log_softmax(1)[:, 7], atol=1e-4, rtol=0)
    assert not rejected_counts  # the reduced limit persists


@pytest.mark.parametrize("family", ["bert", "gpt2", "ernie", "bloom"])
def test_predictor_raises_remedy_at_smallest_batch(limit_tokens, family):
    predictor = build_predictor(family)
    limit_tokens(10)
    with pytest.raises(ModelError, match=r"batch of one sequence.*--device cpu") as caught:
        list(predictor.compute_logits(generate_prompts(family)))
    assert isinstance(caught.value.__cause__, torch.OutOfMemoryError)


@pytest.mark.parametrize("head", ["ForMaskedLM", "ForSequenceClassification"])
def test_backend_raises_remedy_when_weights_do_not_fit(monkeypatch, head):
    monkeypatch.setattr(weights, "build_frozen_linear", raise_out_of_memory)
    backend_class = Predictor if head == "ForMaskedLM" else HeadPredictor
    with pytest.raises(ModelError, match=r"weights do not fit.*--device cpu") as caught:
        backend_class(*build_tiny_model(head=head), device=CPU, precision="fp32")
    assert isinstance(caught.value.__cause__, torch.OutOfMemoryError)


@pytest.mark.parametrize("family", ["bert", "ernie"])
@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForQuestionAnswering"])
def test_head_predictor_halves_batch_and_reports_each_token_once(limit_tokens, family, head):
    model, tokenizer = build_tiny_model(family, head=head)
    texts = TokenizedTexts.encode(generate_documents(0, 40, 12), tokenizer)
    inputs = SpecialTokenTemplate(tokenizer, 1).join([texts], [texts.starts], [texts.counts.clip(max=15)])
    predictor = HeadPredictor(model, tokenizer, CPU, "fp32")
    per_token = head == "ForQuestionAnswering"
    expected = predictor.compute_logits(inputs, id, per_token=per_token)
    rejected_counts, token_counts = limit_tokens(48), []
    assert predictor.compute_logits(inputs, token_counts.append, per_token=per_token) == pytest.approx(
        expected, abs=1e-4
    )
    assert rejected_counts
    assert sum(token_counts) == inputs.lengths.sum()


@pytest.mark.parametrize("method", ["gradient", "states"])
def test_autoprompt_halves_batch_and_counts_each_example_once(limit_tokens, method):
    source = ModelSource.find(build_tiny_model(), None)
    frozen_model = FrozenModel(
        ModelHandle.prepare(source, "tiny", ProbeConfig(device="cpu"), keep_model=True), "fp32"
    )
    rows = [{"text": text} for text in generate_documents(0, 30, 6)]
    examples = LabeledExamples(
        TriggerTemplate("{text} [T] [P] .").encode(rows, frozen_model.tokenizer, 32), np.arange(30) % 2
    )

    def compute_output():
        if method == "gradient":
            return frozen_model.compute_trigger_gradient(
                [150], examples, ClassificationObjective([[200], [300]])
            )
        return frozen_model.compute_hidden_states(
            [example.build_prompt([150]) for example in examples.inputs]
        )[0]

    expected = compute_output()
    rejected_counts = limit_tokens(48)
    torch.testing.assert_close(compute_output(), expected, atol=1e-4, rtol=0)
    assert rejected_counts


@pytest.mark.slow
def test_squad_generation_halves_batch(limit_tokens):
    model = build_tiny_decoder("t5")
    options = {"eval_only": True, "limit": 3, "data": "sample", "progress": False, "device": "cpu"}
    expected = probe_squad("v1", *model, **options).items["prediction"].tolist()
    rejected_counts = limit_tokens(64, "linear")
    assert probe_squad("v1", *model, **options).items["prediction"].tolist() == expected
    assert rejected_counts


def test_out_of_memory_outside_backend_exits_2(probe, bert_directory, monkeypatch):
    monkeypatch.setattr("factlab.probes.facts.ranks.rank_rows", raise_out_of_memory)
    result = probe("lama", "--model", bert_directory, "--data", "sample")
    assert result.exit_code == 2
    assert "ran out of memory" in result.stderr
    assert "--device cpu" in result.stderr


@needs_gpu
def test_predictor_recovers_from_gpu_memory_limit():
    device, rng = torch.device("cuda", 0), random.Random(0)
    predictor = Predictor(*build_tiny_model(intermediate_size=8192), device=device, precision="fp32")
    prompts = [Prompt(tuple(rng.choices(range(8, 99), k=60)), 1) for _ in range(800)]
    expected = collect_logits(predictor.compute_logits(prompts)).cpu()
    torch.cuda.empty_cache()
    # A full batch's feed-forward activations take 1.5 GB.
    max_bytes = torch.cuda.memory_reserved(device) + 300e6
    torch.cuda.set_per_process_memory_fraction(max_bytes / torch.cuda.mem_get_info(device)[1], device)
    try:
        actual = collect_logits(predictor.compute_logits(prompts)).cpu()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
