"""`ModelSource` with weights that are offloaded or on the Hub."""

import pytest

from factlab.core.errors import ModelError
from factlab.core.models.source import ModelSource
from support.builders import build_tiny_model


def test_offloaded_model_is_rejected():
    model, tokenizer = build_tiny_model()
    model.bert.encoder.to("meta")
    with pytest.raises(ModelError, match="offloaded"):
        ModelSource.find((model, tokenizer), None).load_tokenizer(None)


def test_hub_model_has_revision(hub):
    source = ModelSource.find("distilbert/distilbert-base-uncased", None)
    source.load_config(None)
    assert len(source.get_revision()) == 40
