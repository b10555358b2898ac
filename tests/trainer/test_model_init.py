"""The weights that a run starts from."""

from pathlib import Path

import pytest
import torch

from factlab.core.errors import InputError
from factlab.core.models.source import ModelSource
from factlab.trainer import shrink
from support.builders import build_tiny_model, build_tokenizer, save_model


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "albert"])
@pytest.mark.parametrize("command", ["pretrain", "shrink"])
def test_saved_model_keeps_source_pooler(train, family, command):
    model, tokenizer = build_tiny_model(family, head="ForPreTraining")
    source = save_model(Path("source"), model, tokenizer)
    if command == "pretrain":
        train(start_from=source, name="result", save_every=3)
    else:
        shrink(source, rank=4, name="result")
    encoder, random_names = ModelSource.find("result", Path("runs")).load_with_head("")
    assert random_names == []
    torch.testing.assert_close(encoder.pooler.state_dict(), model.base_model.pooler.state_dict())


def test_saved_model_gains_no_random_pooler(train, weights):
    train()
    assert [name for name in weights("uu") if "pooler" in name] == []


def test_output_bias_of_small_model_starts_at_token_frequencies(train, weights):
    tokenizer, texts = build_tokenizer("cased"), ["Paris Paris Paris Rome"] * 3
    train(text=texts, start_from=None, tokenizer=tokenizer, size="tiny", steps=0)
    counts = torch.ones(len(tokenizer))
    counts[tokenizer.convert_tokens_to_ids(["Paris", "Rome"])] += torch.tensor([9, 3])
    torch.testing.assert_close(weights("uu")["cls.predictions.bias"].exp(), counts / counts.sum())


@pytest.mark.slow
def test_untied_and_frozen_weights_are_preserved(train, weights):
    model, tokenizer = build_tiny_model("albert")
    model.predictions.decoder.bias = torch.nn.Parameter(torch.ones(len(tokenizer)))
    train(start_from=model, tokenizer=tokenizer, dropout=0.2, steps=0)
    assert torch.equal(weights("uu")["predictions.bias"], model.predictions.bias)
    assert weights("uu")["predictions.decoder.bias"].eq(1).all()

    model.albert.requires_grad_(False)
    with pytest.raises(InputError, match="frozen was None"):
        train(start_from=model, tokenizer=tokenizer, dropout=0.2, steps=0)
    train(start_from=model, tokenizer=tokenizer, name="head")
    initial_weights = model.state_dict()
    changed_names = [
        name for name, weight in weights("head").items() if not weight.equal(initial_weights[name])
    ]
    assert {name.partition(".")[0] for name in changed_names} == {"predictions"}
