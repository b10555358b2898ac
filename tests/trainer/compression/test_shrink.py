import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForMaskedLM

from factlab.core.errors import FactlabError
from factlab.core.io.hashing import hash_file
from factlab.trainer import shrink
from factlab.trainer.compression.importance import compute_importance
from factlab.trainer.compression.pruning import get_unique_blocks, select_evenly_spaced
from support.builders import OPTIMIZED_FAMILIES, build_tiny_model, generate_sentences

INPUT_IDS = torch.tensor([[2, 30, 41, 52, 4, 63, 3]])
RUNTIME_OPTIONS = {"progress": False, "device": "cpu"}


def shrink_and_load(model, tokenizer, name="small", **options):
    if "keep_heads" in options or "keep_units" in options:
        options |= {"corpus": generate_sentences(0), "sequences": 8, "precision": "fp32"}
    summary = shrink(model, tokenizer, name=name, **RUNTIME_OPTIONS, **options)
    shrunk_model, loading_info = AutoModelForMaskedLM.from_pretrained(
        summary["model"], output_loading_info=True
    )
    assert not any(loading_info.values())
    assert shrunk_model.num_parameters() == summary["parameters"]
    return shrunk_model, summary


@pytest.mark.parametrize("family", OPTIMIZED_FAMILIES)
def test_shrink_preserves_source_and_is_identity_at_full_size(family):
    model, tokenizer = build_tiny_model(family, **{"num_hidden_groups": 1} if family == "albert" else {})
    expected_logits = model(INPUT_IDS).logits
    full_rank = model.get_input_embeddings().embedding_dim

    full, summary = shrink_and_load(
        model, tokenizer, "full", layers=3, keep_heads=1, keep_units=1, rank=full_rank
    )
    torch.testing.assert_close(full(INPUT_IDS).logits, expected_logits, atol=1e-5, rtol=1e-5)
    assert summary["parameters"] == summary["free_parameters"] == summary["parameters_before"]

    small, summary = shrink_and_load(model, tokenizer, layers=2, keep_heads=0.5, keep_units=0.4, rank=4)
    assert summary["free_parameters"] < summary["parameters"] < summary["parameters_before"]
    assert torch.linalg.matrix_rank(small.get_input_embeddings().weight) == 4
    assert small.get_output_embeddings().weight is small.get_input_embeddings().weight
    assert torch.equal(model(INPUT_IDS).logits, expected_logits)


def test_shrink_keeps_evenly_spaced_layers():
    assert select_evenly_spaced(12, 6) == [0, 2, 4, 7, 9, 11]
    model, tokenizer = build_tiny_model()
    small, summary = shrink_and_load(model, tokenizer, layers=2)
    del model.bert.encoder.layer[1]
    torch.testing.assert_close(small(INPUT_IDS).logits, model(INPUT_IDS).logits)
    settings = summary["settings"]
    assert list(settings) == [
        "layers",
        "keep_heads",
        "keep_units",
        "rank",
        "arm",
        "sequences",
        "start",
        "kept_layers",
    ]
    assert settings["kept_layers"] == [0, 2]


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_shrink_prunes_unused_heads_and_units_first(family):
    model, tokenizer = build_tiny_model(family)
    with torch.no_grad():
        for index, block in enumerate(get_unique_blocks(model)):
            block.attention_out.weight[:, 8 * index : 8 * (index + 1)] = 0
            block.contract.weight[:, index % 2 :: 2] = 0
    small, _ = shrink_and_load(model, tokenizer, keep_heads=0.75, keep_units=0.5)
    assert small.config.intermediate_size == 25
    torch.testing.assert_close(small(INPUT_IDS).logits, model(INPUT_IDS).logits, atol=1e-5, rtol=1e-5)


def test_importance_equals_gate_gradient():
    model, _ = build_tiny_model()
    importance = compute_importance(model, (model(ids, labels=ids).loss for ids in [INPUT_IDS]))
    head_gates = torch.ones(4, requires_grad=True)
    unit_gates = torch.ones(50, requires_grad=True)
    layer = model.bert.encoder.layer[1]
    layer.attention.output.dense.register_forward_pre_hook(
        lambda _, inputs: inputs[0] * head_gates.repeat_interleave(8)
    )
    layer.output.dense.register_forward_pre_hook(lambda _, inputs: inputs[0] * unit_gates)
    model(INPUT_IDS, labels=INPUT_IDS).loss.backward()
    torch.testing.assert_close(importance.heads[1], head_gates.grad.abs())
    torch.testing.assert_close(importance.units[1], unit_gates.grad.abs())


def test_shrink_rank_matches_truncated_svd():
    model, tokenizer = build_tiny_model()
    u, singular_values, vh = torch.linalg.svd(
        model.get_input_embeddings().weight.detach(), full_matrices=False
    )
    small, _ = shrink_and_load(model, tokenizer, rank=5)
    expected = u[:, :5] * singular_values[:5] @ vh[:5]
    torch.testing.assert_close(small.get_input_embeddings().weight, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_pruned_heads_stay_zero_in_continued_pretraining(pretrain, train, bert_directory, corpus, weights):
    source_hash = hash_file(bert_directory / "model.safetensors")
    result = pretrain(
        "shrink", f"--from={bert_directory}", "--keep-heads=0.5", f"--corpus={corpus}", "--arm=vw", "--json"
    )
    summary = json.loads(result.stdout)
    assert summary["run"] == "tiny-bert-heads0.5"
    train(start_from=summary["run"])
    for run_name in (summary["run"], "uu"):
        zero_count = sum(int((weight == 0).sum()) for weight in weights(run_name).values())
        assert zero_count == summary["parameters"] - summary["free_parameters"]
    assert hash_file(bert_directory / "model.safetensors") == source_hash


def test_shrink_command_does_not_replace_a_model(pretrain, bert_directory):
    arguments = ["shrink", f"--from={bert_directory}", "--name=small"]
    assert "Parameters stored" in pretrain(*arguments, "--layers=2").stdout
    assert "has a model already" in pretrain(*arguments, "--layers=1").stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "at least one of"),
        ({"layers": 0}, "--layers must be at least 1"),
        ({"layers": 4}, "the model's 3"),
        ({"rank": 33}, "embedding size, 32"),
        ({"keep_heads": 0, "corpus": ["a"]}, "--keep-heads must be above 0"),
        ({"keep_units": 0.001, "corpus": ["a"]}, "keeps none of 50"),
        ({"keep_units": 0.5}, "Pass a --corpus"),
        ({"keep_units": 0.5, "corpus": ["a"], "arm": "xx"}, "--arm is one of"),
        ({"layers": 2, "corpus": ["a"]}, "are for --keep-heads"),
    ],
)
def test_shrink_rejects_invalid_options(bert_directory, options, message):
    with pytest.raises(FactlabError, match=message):
        shrink(bert_directory, **RUNTIME_OPTIONS, **options)
    assert not list(Path().glob("runs/*/model"))
