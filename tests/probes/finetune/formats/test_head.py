"""Classification and span heads: their initialization, and the models that they reject."""

import json
from pathlib import Path

import pytest
import torch

from factlab.core.errors import ModelError
from factlab.core.models.source import ModelSource
from factlab.probes.finetune import FinetuneConfig, probe_squad
from factlab.probes.finetune.formats.head import ClassificationFormat
from factlab.probes.finetune.tasks.glue import GlueTask
from support.builders import build_tiny_decoder, build_tiny_model, save_model


def test_build_model_keeps_pooler_and_resets_output_layer():
    model, tokenizer = build_tiny_model(head="ForSequenceClassification")
    source = ModelSource.find(save_model(Path("classifier"), model, tokenizer), None)
    task_format = ClassificationFormat(GlueTask("rte", FinetuneConfig(data="sample")))
    first, same_seed, other_seed = (task_format.build_model(source, tokenizer, seed) for seed in (0, 0, 1))
    assert torch.equal(first.bert.pooler.dense.weight, model.bert.pooler.dense.weight)
    assert torch.equal(first.classifier.weight, same_seed.classifier.weight)
    assert not torch.equal(first.classifier.weight, other_seed.classifier.weight)


def test_build_model_rejects_checkpoint_with_missing_layer(probe):
    model, tokenizer = build_tiny_model()
    model.config.num_hidden_layers += 1
    directory = save_model(Path("incomplete"), model, tokenizer)
    assert "of its encoder's weights" in probe("glue", "rte", "--model", directory, "--data=sample").stderr


def test_eval_only_rejects_other_head_with_same_tensor_names(probe):
    directory = save_model(
        Path("modernbert"), *build_tiny_model("modernbert", head="ForSequenceClassification")
    )
    cli_result = probe("squad", "v1", "--model", directory, "--eval-only", "--data=sample")
    assert "saved as a ModernBertFor" in cli_result.stderr


def test_span_format_rejects_causal_model():
    with pytest.raises(ModelError, match="SQuAD takes a masked model"):
        probe_squad("v1", *build_tiny_decoder("gpt2"), data="sample")


@pytest.mark.slow
def test_span_format_applies_no_answer_threshold(probe):
    directory = save_model(Path("reader"), *build_tiny_model(head="ForQuestionAnswering"))

    def evaluate_threshold(threshold):
        return probe_squad("v2", directory, threshold=threshold, data="sample", eval_only=True, runs="runs")

    always_span, never_span = evaluate_threshold(99), evaluate_threshold(-99)
    entry = always_span.scores["v2"]
    assert (always_span.items["prediction"] == always_span.items["span"]).all()
    assert (entry["no_answer"]["f1"], never_span.scores["v2"]["no_answer"]["f1"]) == (0, 1)
    best = entry["best_threshold_on_dev"]
    assert evaluate_threshold(best["f1_threshold"]).scores["v2"]["f1"] == pytest.approx(best["f1"])
    predictions_path = always_span.provenance["predictions"]
    cli_result = probe("squad", "v2", "--predictions", predictions_path, "--data=sample", "--json")
    assert json.loads(cli_result.stdout)["scores"]["v2"]["f1"] == entry["f1"]
