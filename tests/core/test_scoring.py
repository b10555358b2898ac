import numpy as np
import pytest
import torch

from factlab.core import scoring
from factlab.core.backends import memory, tree_blocks
from factlab.core.backends.base import OPTIMIZED_PATH, REFERENCE_PATH
from factlab.core.errors import ModelError
from factlab.core.models.fingerprint import compute_fingerprint
from factlab.core.nn.lazy_weight import load_stored
from factlab.core.scoring import make_scorer
from factlab.core.tokenization.words import get_boundary
from support import reference
from support.builders import CAUSAL_FAMILIES, build_tiny_decoder, build_tiny_model, needs_avx2, needs_gpu

CLOZES = [("Dante was born in ", " today"), ("Dante is in ", " ."), ("Kafka was born in ", " today")]
ANSWERS = ["Paris", "New York", "New", "Ouagadougou", "Rome", "New Yorkshire"]


def assert_scores_match_reference(model, tokenizer, clozes=CLOZES, **options):
    scorer = make_scorer(model, tokenizer, precision="fp32", **options)
    expected = [
        [
            reference.score_statement(model, tokenizer, before, answer, after, scorer.name)
            for answer in ANSWERS
        ]
        for before, after in clozes
    ]
    assert scorer.scores(clozes, ANSWERS) == pytest.approx(np.array(expected), abs=1e-3)
    return scorer


@pytest.mark.parametrize("has_start_token", [True, False])
@pytest.mark.parametrize("family", [*CAUSAL_FAMILIES, "bloom"])
def test_causal_scores_match_reference(family, has_start_token, monkeypatch):
    monkeypatch.setattr(memory, "CPU_BATCH_TOKENS", 48)  # so that the tree spans several rows and blocks
    monkeypatch.setattr(tree_blocks, "BLOCK_TOKENS", 4)
    monkeypatch.setattr(scoring, "STATEMENTS_PER_CHUNK", 17)
    scorer = assert_scores_match_reference(
        *build_tiny_decoder(family, has_start_token), [*CLOZES, ("", " is in Italy")]
    )
    assert scorer.predictor.path == (REFERENCE_PATH if family == "bloom" else OPTIMIZED_PATH)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["within-word", "original", "masks"])
@pytest.mark.parametrize("family", ["bert", "roberta", "albert", "ernie"])
def test_masked_scores_match_reference(family, name):
    assert_scores_match_reference(*build_tiny_model(family), scoring=name)


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_text_to_text_scores_match_reference(family):
    assert_scores_match_reference(*build_tiny_decoder(family))


@needs_gpu
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_gpu_scores_match_reference(family):
    assert_scores_match_reference(*build_tiny_decoder(family), device=torch.device("cuda"))


@pytest.mark.parametrize("build_model", [lambda: build_tiny_decoder("gpt2"), build_tiny_model])
def test_bf16_scorer_has_same_top_answer_as_fp32(build_model):
    clozes = [(f"{number} is in ", " .") for number in range(150)]
    model, tokenizer = build_model()
    fp32_scores, bf16_scores = (
        make_scorer(model, tokenizer, precision=precision).scores(clozes, list("abcdef"))
        for precision in ("fp32", "bf16")
    )
    assert not np.array_equal(fp32_scores, bf16_scores)
    assert fp32_scores.argmax(1).tolist() == bf16_scores.argmax(1).tolist()


@pytest.mark.parametrize("name", ["within-word", "masks"])
def test_scorer_ties_equal_tokens_and_gives_nan_for_long_statement(name, monkeypatch):
    monkeypatch.setattr(scoring, "STATEMENTS_PER_CHUNK", 2)
    scorer = make_scorer(*build_tiny_model("distilbert"), scoring=name, precision="bf16")
    scores = scorer.scores([CLOZES[0], ("a " * 70, ".")], ["Paris", "Rome", "Oslo", "PARIS"])
    assert scores[0, 0] == scores[0, 3]
    assert np.isnan(scores[1]).all()


def test_scorer_does_not_modify_model():
    model, tokenizer = build_tiny_decoder("gpt2")
    model.train().to(torch.bfloat16)
    original_state = compute_fingerprint(model, tokenizer), str(model), model.config._attn_implementation
    first, second = (make_scorer(model, tokenizer).scores(CLOZES, ANSWERS) for _ in range(2))
    assert np.array_equal(first, second)
    assert (
        compute_fingerprint(model, tokenizer),
        str(model),
        model.config._attn_implementation,
    ) == original_state
    assert (model.training, model.dtype) == (True, torch.bfloat16)


def test_make_scorer_rejects_non_causal_decoder():
    from transformers import XLMConfig, XLMWithLMHeadModel

    tokenizer = build_tiny_decoder("gpt2")[1]
    config = XLMConfig(
        vocab_size=len(tokenizer), emb_dim=32, n_layers=2, n_heads=4, init_std=0.5, is_decoder=True
    )
    with pytest.raises(ModelError, match="not causal"):
        make_scorer(XLMWithLMHeadModel(config), tokenizer)


@pytest.mark.parametrize("separator", ["\n", "\n\n", " ", ""])
def test_masks_prompt_matches_statement_tokens(separator):
    model, tokenizer = build_tiny_model("roberta")
    before, scorer = f"The city is:{separator}", make_scorer(model, tokenizer, scoring="masks")
    ((ids, position, _),) = scorer._encode_clozes([(before, ".")])
    answer_ids = scorer.encode_option("Paris", get_boundary(before))
    assert [*ids[:position], *answer_ids, *ids[position + 1 :]] == tokenizer.encode(f"{before}Paris.")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "tolerance"), [pytest.param("int16", 0.03, marks=needs_avx2), ("bf16", 0.5)]
)
@pytest.mark.parametrize("family", ["bert", "gpt2", "gemma2"])
def test_reduced_precision_scores_are_close_to_fp32(family, precision, tolerance):
    model, tokenizer = build_tiny_model() if family == "bert" else build_tiny_decoder(family)
    expected = make_scorer(model, tokenizer, precision="fp32").scores(CLOZES, ANSWERS)
    actual = make_scorer(model, tokenizer, precision=precision).scores(CLOZES, ANSWERS)
    assert 0 < np.abs(actual - expected).max() < tolerance


def test_rescoring_copies_no_host_matrix_to_device(monkeypatch):
    model, tokenizer = build_tiny_decoder("llama")
    scorer = make_scorer(model, tokenizer, precision="fp32")
    scorer.predictor.device = torch.device("meta")
    monkeypatch.setattr(scoring, "Predictor", lambda view, *arguments, **options: view)
    for weight, original in zip(scorer._fp32_predictor.parameters(), model.parameters(), strict=True):
        assert weight.is_meta
        assert weight.ndim < 2 or load_stored(weight).data_ptr() == original.data_ptr()
