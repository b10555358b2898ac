"""`Predictor` on seq2seq models, against transformers' forward pass on one prompt at a time."""

import random

import pytest
import torch

from factlab.core.backends import memory, packed_seq2seq
from factlab.core.backends.base import OPTIMIZED_PATH, REFERENCE_PATH
from factlab.core.backends.checks import cache, self_check
from factlab.core.backends.predictor import Predictor
from factlab.core.nn import attention
from factlab.core.nn.encoder import Encoder
from factlab.core.tokenization.cloze import Prompt
from support.builders import INT16, build_tiny_decoder, needs_avx2, needs_gpu

CPU = torch.device("cpu")
TOLERANCES = {"fp32": 3e-4, "int16": 2e-2, "bf16": 1.0}


def generate_prompts(source_count, prompts_per_source, seed=0):
    """Return shuffled prompts. Decoder inputs have few distinct tokens, so that their tries branch."""
    rng = random.Random(seed)
    sources = [tuple(rng.choices(range(8, 200), k=rng.randint(1, 30))) for _ in range(source_count)]
    prompts = [
        Prompt(source, 0, (0, *rng.choices(range(8, 11), k=rng.randint(0, 12))))
        for source in sources
        for _ in range(rng.randint(1, prompts_per_source))
    ]
    return rng.sample(prompts, len(prompts))


@torch.no_grad()
def assert_matches_model(predictor, model, prompts, columns=slice(None)):
    actual = {}
    for indices, logits in predictor.compute_logits(prompts):
        actual.update(zip(indices.tolist(), logits.cpu(), strict=True))
    for index, (ids, _, decoder_ids) in enumerate(prompts):
        outputs = model(torch.tensor([ids]), decoder_input_ids=torch.tensor([decoder_ids]), use_cache=False)
        expected = outputs.logits[0, -1, columns]
        torch.testing.assert_close(actual[index], expected, atol=TOLERANCES[predictor.precision], rtol=0)


def build_seq2seq_model(family, **config):
    model, tokenizer = build_tiny_decoder(family, **config)
    if family == "bart":  # a buffer, which the builder leaves at 0
        model.final_logits_bias.normal_(generator=torch.Generator().manual_seed(0))
    return model, tokenizer


@pytest.mark.parametrize(
    ("family", "config", "precision"),
    [
        ("t5", {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10}, "fp32"),
        ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}, "fp32"),
        ("t5", {"num_decoder_layers": 1, "d_kv": 6}, "fp32"),
        ("mt5", {}, "fp32"),
        ("bart", {"scale_embedding": True}, "fp32"),
        pytest.param("t5", {}, "int16", marks=INT16.marks),
        ("bart", {}, "bf16"),
    ],
)
def test_seq2seq_logits_match_transformers(family, config, precision):
    model, tokenizer = build_seq2seq_model(family, **config)
    predictor = Predictor(model, tokenizer, device=CPU, precision=precision)
    assert (predictor.path, predictor.precision) == (OPTIMIZED_PATH, precision)
    assert_matches_model(predictor, model, generate_prompts(6, 20))


@pytest.mark.parametrize("max_tokens", [1, 50])
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_seq2seq_logits_match_across_small_batches(monkeypatch, family, max_tokens):
    monkeypatch.setattr(memory, "CPU_BATCH_TOKENS", max_tokens)
    monkeypatch.setattr(packed_seq2seq, "ROW_TOKENS", 4)
    model, tokenizer = build_seq2seq_model(family)
    token_ids = [90, 7, 33]
    predictor = Predictor(model, tokenizer, device=CPU, precision="fp32", token_ids=token_ids)
    assert_matches_model(predictor, model, generate_prompts(4, 15, seed=1), token_ids)


@pytest.mark.parametrize(("family", "dtype"), [("t5", torch.float16), ("bart", torch.bfloat16)])
def test_16_bit_seq2seq_model_scores_as_its_fp32_copy(family, dtype):
    model, tokenizer = build_seq2seq_model(family)
    predictor = Predictor(model.to(dtype), tokenizer, device=CPU, precision="fp32")
    assert predictor.path == OPTIMIZED_PATH
    assert_matches_model(predictor, build_seq2seq_model(family)[0].to(dtype).float(), generate_prompts(4, 5))


@needs_avx2
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_seq2seq_int16_log_probabilities_match_reference_path(family):
    model, tokenizer = build_seq2seq_model(family)
    prompts = generate_prompts(5, 10)
    actual, expected = (
        Predictor(
            model, tokenizer, device=CPU, precision="int16", use_reference=use_reference, for_scoring=True
        ).compute_log_probabilities(prompts, range(len(prompts)))
        for use_reference in (False, True)
    )
    torch.testing.assert_close(actual, expected, atol=TOLERANCES["int16"], rtol=0)


def test_encoder_runs_once_for_each_source(monkeypatch):
    predictor = Predictor(*build_seq2seq_model("t5"), device=CPU, precision="fp32")
    source_lengths = []
    run_body = Encoder.run_body

    def record_lengths(encoder, batch, *arguments):
        source_lengths.extend(batch.lengths.tolist())
        return run_body(encoder, batch, *arguments)

    monkeypatch.setattr(Encoder, "run_body", record_lengths)
    prompts = generate_prompts(5, 30)
    list(predictor.compute_logits(prompts))
    assert sorted(source_lengths) == sorted(map(len, {prompt.ids for prompt in prompts}))


def test_seq2seq_check_reaches_tree_branches(monkeypatch, self_check_warnings):
    def build_causal_mask(subtree_ends):
        return torch.ones(*subtree_ends.shape, subtree_ends.shape[1], dtype=torch.bool).tril()

    monkeypatch.setattr(packed_seq2seq, "build_ancestor_mask", build_causal_mask)
    predictor = Predictor(*build_seq2seq_model("t5"), device=CPU, precision="fp32")
    assert predictor.path == REFERENCE_PATH
    assert "in the logits" in predictor.fallback_reason
    self_check_warnings.clear()


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_seq2seq_gpu_inference_never_synchronizes(monkeypatch, family):
    """A meta tensor has a shape and no values, so reading one raises."""
    monkeypatch.setattr(attention, "_has_flash_attention", lambda *_: True)
    monkeypatch.setattr(self_check, "read_result", lambda _: cache.CheckResult(None))
    model, tokenizer = build_seq2seq_model(family)
    predictor = Predictor(model, tokenizer, device=torch.device("meta"), precision="bf16")
    prompts = generate_prompts(5, 4)
    ((_, logits),) = predictor.compute_logits(prompts)
    assert (logits.shape, logits.dtype) == ((len(prompts), len(tokenizer)), torch.float32)


@needs_gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_seq2seq_gpu_logits_match_transformers(family, precision):
    model, tokenizer = build_seq2seq_model(family)
    predictor = Predictor(model, tokenizer, device=torch.device("cuda", 0), precision=precision)
    assert predictor.path == OPTIMIZED_PATH
    assert_matches_model(predictor, model, generate_prompts(6, 20))
