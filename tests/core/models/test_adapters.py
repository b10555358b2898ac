import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file

from factlab.core.errors import ModelError
from factlab.core.models.fingerprint import compute_fingerprint
from factlab.core.models.source import ModelSource
from factlab.core.tokenization.text_tokenizer import TextTokenizer
from factlab.probes.lama import probe_lama
from factlab.trainer import distil, pretrain, shrink
from support.builders import build_tiny_decoder, build_tiny_model, generate_documents, save_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

INPUT_IDS = torch.tensor([[2, 40, 300, 17, 99, 3]])
TRAINING_OPTIONS = {"steps": 2, "batch_size": 4, "length": 16, "device": "cpu", "progress": False}


def save_adapter(model, config, directory="adapted"):
    """Return `model` with an unmerged adapter whose tensors are all random."""
    torch.manual_seed(0)
    adapted = get_peft_model(model, config).eval()
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight += torch.randn_like(weight) * 0.1
    adapted.save_pretrained(directory, save_embedding_layers=False)
    return adapted


def save_adapted_bert(**config):
    save_model(Path("adapted"), *build_tiny_model())
    return save_adapter(build_tiny_model()[0], LoraConfig(**config))


def load_model(directory="adapted"):
    source = ModelSource.find(directory, None)
    return ModelSource(source.location, "adapted", allows_any_kind=True).load_model()


def edit_adapter_config(**changes):
    path = Path("adapted/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("bert", LoraConfig()),
        ("bert", LoraConfig(task_type="TOKEN_CLS", target_modules=["dense"], bias="all", use_dora=True)),
        ("bert", LoraConfig(target_modules=["word_embeddings"])),
        ("bert", LoraConfig(target_modules=["query"], modules_to_save=["decoder"])),
        ("bert", IA3Config()),
        ("gpt2", LoraConfig(task_type="CAUSAL_LM", use_rslora=True)),
        ("gpt2", LoraConfig(target_modules=["c_attn", "lm_head"])),
        ("gpt2", LoraConfig(target_modules=["c_attn"], trainable_token_indices=[17, 40])),
        ("llama", LoraConfig(target_modules="all-linear", alpha_pattern={"o_proj": 32})),
        ("t5", LoraConfig(task_type="SEQ_2_SEQ_LM")),
    ],
)
def test_merged_logits_match_unmerged_peft_model(family, config):
    model, tokenizer = build_tiny_model() if family == "bert" else build_tiny_decoder(family)
    save_model(Path("adapted"), model, tokenizer)
    inputs = {"input_ids": INPUT_IDS} | ({"decoder_input_ids": INPUT_IDS} if family == "t5" else {})
    base_logits = model(**inputs).logits
    expected = save_adapter(model, config)(**inputs).logits
    assert not torch.allclose(base_logits, expected, atol=1e-3)
    merged = load_model()
    torch.testing.assert_close(merged(**inputs).logits, expected, atol=1e-4, rtol=1e-4)
    assert all(weight.requires_grad for weight in merged.parameters())
    save_model(Path("merged"), merged, tokenizer)
    torch.testing.assert_close(load_model("merged")(**inputs).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "head", "config"),
    [
        ("bert", "ForMaskedLM", LoraConfig(target_modules=["dense"], bias="all", use_dora=True)),
        (
            "bert",
            "ForMaskedLM",
            LoraConfig(target_modules=["word_embeddings"], modules_to_save=["transform"]),
        ),
        ("bert", "", LoraConfig(target_modules=["query"])),
        ("gpt2", None, LoraConfig(target_modules=["c_attn"], trainable_token_indices=[17, 40])),
        ("llama", None, LoraConfig(init_lora_weights="pissa")),
        ("t5", None, IA3Config()),
    ],
)
def test_merge_into_16_bit_base_equals_fp32_merge(family, head, config):
    model, tokenizer = build_tiny_model() if family == "bert" else build_tiny_decoder(family)
    save_model(Path("adapted"), model.bfloat16(), tokenizer)
    save_adapter(model.float().base_model if head == "" else model.float(), config)
    merged, expected = ModelSource.find("adapted", None).for_inference("cpu").load_model(), load_model()
    torch.testing.assert_close(merged.state_dict(), expected.state_dict(), rtol=0, atol=0, check_dtype=False)
    assert compute_fingerprint(merged, tokenizer) == compute_fingerprint(expected, tokenizer)
    assert torch.bfloat16 in {weight.dtype for weight in merged.parameters()}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["query", "word_embeddings", "decoder"])
def test_probe_uses_optimized_backend_with_new_fingerprint(bert_directory, target):
    options = {"data": "sample", "precision": "fp32", "progress": False}
    expected = probe_lama(
        save_adapted_bert(target_modules=[target]).base_model.model, build_tiny_model()[1], **options
    )
    result, base = (probe_lama(directory, **options) for directory in ("adapted", bert_directory))
    assert (result.provenance["path"], expected.provenance["path"]) == ("tuned", "plain")
    assert result.provenance["fingerprint"] != base.provenance["fingerprint"]
    assert result.items["rank"].equals(expected.items["rank"])
    assert not result.items["rank"].equals(base.items["rank"])


@pytest.mark.parametrize("trained_head", ["ForMaskedLM", "ForSequenceClassification", ""])
@pytest.mark.parametrize("head", ["ForMaskedLM", "ForSequenceClassification", "ForPreTraining", ""])
@pytest.mark.slow
def test_adapter_reaches_encoder_under_any_head(trained_head, head):
    checkpoint, tokenizer = build_tiny_model(head="ForPreTraining")
    save_model(Path("adapted"), checkpoint, tokenizer)
    model = getattr(transformers, f"AutoModel{trained_head}").from_pretrained("adapted")
    encoder, task_type = model.base_model, "SEQ_CLS" if "Class" in trained_head else None
    save_adapter(model, LoraConfig(target_modules=["query", "output.dense"], task_type=task_type))
    loaded, random_names = ModelSource.find("adapted", None).load_with_head(head)
    torch.testing.assert_close(loaded.base_model(INPUT_IDS)[0], encoder(INPUT_IDS)[0], atol=1e-4, rtol=1e-4)
    has_new_classifier = "Class" in head and head != trained_head
    assert random_names == ["classifier.bias", "classifier.weight"] * has_new_classifier
    if head != "ForMaskedLM":
        assert torch.equal(loaded.base_model.pooler.dense.weight, checkpoint.bert.pooler.dense.weight)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["query", "word_embeddings"])
@pytest.mark.parametrize("command", ["pretrain", "shrink", "distil", "glue"])
def test_training_from_adapter_equals_training_from_merged_model(command, target, probe):
    save_adapted_bert(target_modules=[target])
    save_model(Path("merged"), load_model(), build_tiny_model()[1])
    for name in ("adapted", "merged"):
        if command == "pretrain":
            pretrain("uu", generate_documents(0), start_from=name, name=name, **TRAINING_OPTIONS)
        elif command == "distil":
            distil("uu", generate_documents(0), name, name=name, **TRAINING_OPTIONS)
        elif command == "shrink":
            shrink(name, layers=1, name=name)
        else:
            probe("glue", "rte", "--model", name, "--data=sample", "--epochs=1", "--keep-model")
    (actual,), (expected,) = (Path("runs", name).rglob("model.safetensors") for name in ("adapted", "merged"))
    torch.testing.assert_close(load_file(actual), load_file(expected))
    assert not list(Path("runs").rglob("adapter*"))


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_adapter_only_directory_uses_its_base(bert_directory, has_tokenizer):
    model = transformers.AutoModelForMaskedLM.from_pretrained(bert_directory)
    expected = save_adapter(model, LoraConfig())(INPUT_IDS).logits
    if has_tokenizer:
        transformers.AutoTokenizer.from_pretrained(bert_directory, model_max_length=21).save_pretrained(
            "adapted"
        )
    torch.testing.assert_close(load_model()(INPUT_IDS).logits, expected, atol=1e-4, rtol=1e-4)
    assert (ModelSource.find("adapted", None).load_tokenizer(None).model_max_length == 21) == has_tokenizer
    assert TextTokenizer.load("adapted").tokens == TextTokenizer.load(bert_directory).tokens
    edit_adapter_config(base_model_name_or_path=str(Path("moved").absolute()))
    with pytest.raises(ModelError, match="base_model_name_or_path"):
        load_model()
    edit_adapter_config(base_model_name_or_path=None)
    with pytest.raises(ModelError, match="base model is not named"):
        load_model()


@pytest.mark.parametrize(
    "other_model",
    [{"num_hidden_layers": 1}, {"num_hidden_layers": 5}, {"hidden_size": 16}, {"family": "roberta"}],
)
def test_adapter_of_another_model_is_refused(other_model):
    save_model(Path("adapted"), *build_tiny_model())
    save_adapter(build_tiny_model(**other_model)[0], LoraConfig())
    with pytest.raises(ModelError, match="does not fit"):
        load_model()


def test_prompt_tuning_is_refused():
    model, tokenizer = build_tiny_decoder("gpt2")
    save_model(Path("adapted"), model, tokenizer)
    save_adapter(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(ModelError, match="cannot be merged"):
        load_model()


@pytest.mark.parametrize("fault", ["no config", "no weights", "truncated", "NaN"])
def test_damaged_adapter_is_refused(fault):
    save_adapted_bert()
    weights_path = Path("adapted/adapter_model.safetensors")
    if fault == "truncated":
        os.truncate(weights_path, 100)
    elif fault == "NaN":
        save_file(
            {name: tensor * torch.nan for name, tensor in load_file(weights_path).items()}, weights_path
        )
    else:
        (weights_path if fault == "no weights" else Path("adapted/adapter_config.json")).unlink()
    with pytest.raises(ModelError, match="adapter"):
        load_model()


class DirectoryCreator:
    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.mark.parametrize("vector", ["pickle", "module"])
def test_adapter_files_run_no_code(vector, monkeypatch):
    save_adapted_bert()
    if vector == "pickle":
        Path("adapted/adapter_model.safetensors").unlink()
        torch.save({"weight": DirectoryCreator()}, "adapted/adapter_model.bin")
    else:
        Path("adapted/payload.py").write_text("import os; os.mkdir('executed')")
        monkeypatch.syspath_prepend("adapted")
        edit_adapter_config(megatron_config={"layers": 1}, megatron_core="payload")
    with pytest.raises(ModelError, match="adapter"):
        load_model()
    assert not Path("executed").exists()


def test_unmerged_model_in_memory_is_not_trained():
    save_adapted_bert()
    model, tokenizer = transformers.AutoModelForMaskedLM.from_pretrained("adapted"), build_tiny_model()[1]
    with pytest.raises(ModelError, match="unmerged adapter"):
        pretrain("uu", generate_documents(0), tokenizer, start_from=model, **TRAINING_OPTIONS)
    with pytest.raises(ModelError, match="unmerged adapter"):
        ModelSource.find((model, tokenizer), None).load_with_head("ForSequenceClassification")


@pytest.mark.slow
def test_model_without_adapter_does_not_import_peft(bert_directory):
    script = f"""
import sys
from factlab.probes.cli import app
app(["fill", "Paris is [MASK].", "--model", {str(bert_directory)!r}], standalone_mode=False)
print("peft" in sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.endswith("False\n")
