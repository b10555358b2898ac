"""The sizes and architectures of models that are trained from scratch."""

from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from factlab.core.errors import FactlabError
from factlab.trainer.config import MODEL_DIMENSIONS
from factlab.trainer.objectives.mlm import MaskedLM
from support.builders import build_tokenizer


def test_albert_architecture_shares_layers_and_factorizes_embeddings(train):
    train(start_from=None, tokenizer=build_tokenizer("cased"), size="mini", architecture="albert", steps=2)
    config = AutoConfig.from_pretrained(Path("runs/uu-albert/model"))
    assert (config.model_type, config.num_hidden_groups, config.embedding_size) == ("albert", 1, 128)


def test_albert_architecture_rejects_t5_objective(train):
    options = {"tokenizer": build_tokenizer("cased"), "size": "tiny", "architecture": "albert"}
    with pytest.raises(FactlabError, match="--architecture"):
        train(start_from=None, objective="t5", **options)


def test_large_size_matches_bert_large():
    tokenizer = build_tokenizer("cased")
    with torch.device("meta"):
        model = MaskedLM().init_model(MODEL_DIMENSIONS["large"], tokenizer, 0.1).model
    assert sum(parameter.numel() for parameter in model.bert.encoder.parameters()) == 302_309_376
