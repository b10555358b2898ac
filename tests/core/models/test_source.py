import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from factlab.core.errors import ModelError
from factlab.core.models.context_length import get_max_tokens
from factlab.core.models.fingerprint import compute_fingerprint
from factlab.core.models.source import ModelSource
from support.builders import MAX_POSITIONS, build_tiny_model, save_model


def load_source(spec):
    source = ModelSource.find(spec, None)
    return source.load_tokenizer(None), source.load_model()


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def model_directory(bert_directory, tmp_path):
    return shutil.copytree(bert_directory, tmp_path / "copy")


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "albert", "modernbert"])
def test_load_rejects_missing_head(tmp_path, family):
    model, tokenizer = build_tiny_model(family)
    with pytest.raises(ModelError, match="masked-LM head"):
        load_source(save_model(tmp_path, model.base_model, tokenizer))
    with pytest.raises(ModelError, match="no masked-LM head"):
        load_source((model.base_model, tokenizer))


@pytest.mark.parametrize("keep_config", [False, True])
@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "albert", "modernbert"])
def test_load_rejects_missing_tokenizer(tmp_path, family, keep_config):
    save_model(tmp_path, *build_tiny_model(family))
    for path in tmp_path.glob("tokenizer.json" if keep_config else "tokenizer*"):
        path.unlink()
    with pytest.raises(ModelError, match="tokenizer"):
        load_source(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 4}, "would be random"),
        ({"intermediate_size": 60}, "would be random"),
        ({"vocab_size": 50}, "Use the tokenizer that the model was trained with"),
        ({"is_decoder": True}, "not a masked language model"),
        ({"position_embedding_type": "relative_key"}, "would ignore"),
    ],
)
def test_load_rejects_mismatched_config(model_directory, changes, message):
    edit_config(model_directory, **changes)
    with pytest.raises(ModelError, match=message):
        load_source(model_directory)


def test_load_rejects_lowercased_cased_vocabulary(model_directory):
    (model_directory / "tokenizer_config.json").unlink()
    with pytest.raises(ModelError, match="do_lower_case"):
        load_source(model_directory)
    with pytest.raises(ModelError, match="do_lower_case"):
        load_source((build_tiny_model()[0], transformers.AutoTokenizer.from_pretrained(model_directory)))


def test_load_rejects_smaller_tokenizer_of_other_model():
    with pytest.raises(ModelError, match="Use the tokenizer that the model was trained with"):
        load_source((build_tiny_model("roberta")[0], build_tiny_model("bert")[1]))


def test_fingerprint_depends_on_layer_order_and_head_count():
    model, tokenizer = build_tiny_model()
    original = compute_fingerprint(model, tokenizer)
    layers = model.bert.encoder.layer
    layers[0], layers[1] = layers[1], layers[0]
    reordered = compute_fingerprint(model, tokenizer)
    two_heads = compute_fingerprint(*build_tiny_model(num_attention_heads=2))
    assert len({original, reordered, two_heads}) == 3


def test_load_rejects_causal_model(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"\(gpt2\) is not a masked"):
        load_source(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_load_rejects_truncated_file(model_directory, name):
    os.truncate(model_directory / name, (model_directory / name).stat().st_size // 2)
    with pytest.raises(ModelError, match="Cannot"):
        load_source(model_directory)


class MkdirOnUnpickle:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_load_does_not_unpickle_objects(model_directory):
    (model_directory / "model.safetensors").unlink()
    torch.save({"weight": MkdirOnUnpickle()}, model_directory / "pytorch_model.bin")
    with pytest.raises(ModelError, match="Cannot load the weights"):
        load_source(model_directory)
    assert not Path("ran").exists()


def test_load_does_not_run_custom_code(model_directory):
    (model_directory / "custom.py").write_text("import os; os.mkdir('ran')")
    edit_config(model_directory, model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    with pytest.raises(ModelError, match="custom code"):
        load_source(model_directory)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("path", "spec", "name"),
    [
        ("a/bert", "a/bert/", "bert"),
        ("trial/model", "trial/model", "trial-model"),
        ("trial/checkpoint-500", "trial/checkpoint-500", "trial-checkpoint-500"),
        ("runs/uu/model", "uu", "uu"),
        ("runs/uu/model", "runs/uu/model", "uu"),
    ],
)
def test_find_resolves_directory_and_default_name(bert_directory, tmp_path, path, spec, name):
    shutil.copytree(bert_directory, path)
    assert ModelSource.find(spec, Path("runs")) == ModelSource(str(tmp_path / path), name)


def test_fingerprint_depends_on_weights_not_location(bert_directory):
    model, tokenizer = build_tiny_model()
    loaded_tokenizer, loaded = load_source(bert_directory)
    assert compute_fingerprint(model, tokenizer) == compute_fingerprint(loaded, loaded_tokenizer)
    loaded.bert.encoder.layer[1].output.dense.weight.data[3, 3] += 1e-6
    assert compute_fingerprint(model, tokenizer) != compute_fingerprint(loaded, tokenizer)


@pytest.mark.parametrize(("family", "reserved"), [("bert", 0), ("roberta", 2), ("modernbert", 0)])
def test_get_max_tokens_excludes_reserved_positions(family, reserved):
    assert get_max_tokens(*build_tiny_model(family)) == MAX_POSITIONS - reserved
