import json

import pytest
import torch

from factlab.core.errors import ModelError
from factlab.probes.fill import probe_fill
from support import reference
from support.builders import build_tiny_model


@pytest.mark.parametrize("precision", ["auto", "fp32"])
@pytest.mark.parametrize("family", ["bert", "roberta", "albert", "ernie"])
def test_fill_matches_reference_forward(family, precision):
    model, tokenizer = build_tiny_model(family)
    sentence = "Dante was born in [MASK]."
    best = reference.compute_mask_logits(model, tokenizer, sentence).softmax(0).topk(3)
    predictions = probe_fill(sentence, [(model, tokenizer)], top=3, precision=precision)
    assert predictions["token"].tolist() == [tokenizer.decode([token]).strip() for token in best.indices]
    assert predictions["probability"].tolist() == pytest.approx(best.values.tolist(), rel=1e-3)


def test_fill_predicts_each_mask_of_long_sentence():
    predictions = probe_fill("[MASK] " + "a " * 300 + "[MASK]", [build_tiny_model()], top=2)
    assert predictions[["mask", "rank"]].to_numpy().tolist() == [[1, 1], [1, 2], [2, 1], [2, 2]]


def test_fill_prints_models_side_by_side(probe, bert_directory, roberta_directory):
    command = [
        "fill",
        "[red]It[/red] :cat: \x1b[2J is [MASK].",
        "--model",
        bert_directory,
        "--model",
        roberta_directory,
    ]
    lines = probe(*command).stdout.splitlines()
    first, second = (
        json.loads(line)["predictions"][0] for line in probe(*command, "--json").stdout.splitlines()
    )
    assert lines[0] == "[red]It[/red] :cat: \\x1b[2J is [MASK]."
    assert lines[1].split() == ["tiny-bert", "prob.", "tiny-roberta", "prob."]
    assert lines[3].split() == [
        "1",
        *(
            part
            for prediction in (first, second)
            for part in (prediction["token"], f"{prediction['probability']:.3f}")
        ),
    ]


def test_fill_requires_mask(probe, bert_directory):
    result = probe("fill", "It is <mask>.", "--model", bert_directory)
    assert result.exit_code == 2
    assert "has no [MASK]" in result.stderr


def test_fill_rejects_nan_logits():
    model, tokenizer = build_tiny_model()
    model.cls.predictions.decoder.bias.data[9] = torch.nan
    with pytest.raises(ModelError, match="NaN"):
        probe_fill("[MASK]", [(model, tokenizer)])
