"""A fine-tuning reads its weights once, and gets the same models as `from_pretrained` does."""

import gc
import weakref
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import GenerationConfig

from factlab.core.errors import ModelError
from factlab.core.identity import hash_model_setup
from factlab.core.models.files import ModelFiles
from factlab.core.models.loading import use_seed
from factlab.core.models.source import ModelSource
from factlab.probes.finetune import probe_finetuned, probe_glue, probe_squad, training, weight_cache
from factlab.probes.finetune.probe import FinetuneProbe
from factlab.probes.finetune.weight_cache import CachedModelSource
from support.builders import OPTIMIZED_FAMILIES, build_tiny_decoder, build_tiny_model, save_model

OPTIONS = {"data": "sample", "limit": 2, "precision": "fp32", "progress": False}


@pytest.fixture
def reads(monkeypatch):
    """Record each read of a checkpoint, and how many tensors of earlier reads are still in memory."""
    read_state_dict, load_base_model = weight_cache.read_state_dict, ModelFiles.load_base_model
    references = []

    def count_live_tensors():
        gc.collect(1)
        return sum(reference() is not None for reference in references)

    def record_cached_read(paths):
        assert count_live_tensors() == 0
        log.names.append(paths[0].parent.name)
        state_dict = read_state_dict(paths)
        references.extend(weakref.ref(tensor.untyped_storage()) for tensor in state_dict.values())
        return state_dict

    def record_uncached_read(files, *args, **kwargs):
        log.names.append(Path(files.base.location).name)
        return load_base_model(files, *args, **kwargs)

    log = SimpleNamespace(names=[], count_live_tensors=count_live_tensors)
    monkeypatch.setattr(weight_cache, "read_state_dict", record_cached_read)
    monkeypatch.setattr(ModelFiles, "load_base_model", record_uncached_read)
    return log


@pytest.mark.parametrize(
    ("family", "function", "task_name", "options"),
    [
        ("bert", probe_glue, "rte", {"steps": 1, "runs": "runs", "keep_model": True}),
        ("bert", probe_squad, "v2", {"steps": 1}),
        ("bert", probe_glue, "sst2", {"zero_shot": True, "label_words": "Rome,Paris"}),
        ("t5", probe_glue, "sst2", {"steps": 1}),
    ],
)
def test_one_finetuning_reads_weights_once(reads, family, function, task_name, options):
    model, tokenizer = build_tiny_decoder(family) if family == "t5" else build_tiny_model(family)
    function(task_name, save_model(Path("start"), model, tokenizer), **OPTIONS, **options)
    assert reads.names == ["start"]


def test_cached_weights_are_freed_before_training(monkeypatch, reads, bert_directory):
    train, live_counts = training.train, []

    def count_and_train(*args):
        live_counts.append(reads.count_live_tensors())
        train(*args)

    monkeypatch.setattr(training, "train", count_and_train)
    probe_finetuned(["rte"], [bert_directory], seeds=[0, 1], steps=1, **OPTIONS)
    assert live_counts == [0, 0]
    assert reads.names == ["tiny-bert"] * 2


@pytest.mark.slow
def test_all_models_are_validated_before_training(reads, bert_directory, roberta_directory):
    probe_finetuned(["rte"], [bert_directory, roberta_directory], steps=1, **OPTIONS)
    assert reads.names == ["tiny-bert", "tiny-roberta"] * 2


def test_checkpoint_modified_after_validation_is_rejected(monkeypatch, bert_directory):
    directory = save_model(Path("second"), *build_tiny_model(seed=1))

    def modify_checkpoint(_, data, handles):
        build_tiny_model(seed=2)[0].save_pretrained(directory)
        return data

    monkeypatch.setattr(FinetuneProbe, "filter_data", modify_checkpoint)
    with pytest.raises(ModelError, match="second was modified after validation"):
        probe_finetuned(["rte"], [bert_directory, directory], steps=1, **OPTIONS)


def assert_cached_models_match(directory):
    """Compare the saved model and a seeded classifier with those of an uncached source."""
    source = replace(ModelSource.find(directory, None), allows_any_kind=True, needs_lm_head=False)
    cached_source = CachedModelSource.from_source(source)
    tokenizer = source.load_tokenizer(None)

    def load_models(model_source):
        saved_model = model_source.load_model()
        with use_seed(3):
            classifier, random_names = model_source.load_with_head(
                "ForSequenceClassification", id2label=dict(enumerate("abc"))
            )
        return [saved_model, classifier], random_names

    expected_models, expected_names = load_models(source)
    actual_models, actual_names = load_models(cached_source)
    assert cached_source.state_dicts
    assert actual_names == expected_names
    for actual, expected in zip(actual_models, expected_models, strict=True):
        assert type(actual) is type(expected)
        assert actual.config.to_dict() == expected.config.to_dict()
        assert hash_model_setup(actual.config, tokenizer) == hash_model_setup(expected.config, tokenizer)
        assert source.compute_fingerprint(actual, tokenizer) == source.compute_fingerprint(
            expected, tokenizer
        )
        torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(
            dict(actual.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0
        )


@pytest.mark.parametrize("family", [*OPTIMIZED_FAMILIES, "gpt2", "t5", "bart"])
def test_cached_models_match_from_pretrained(family):
    build_model = build_tiny_model if family in OPTIMIZED_FAMILIES else build_tiny_decoder
    assert_cached_models_match(save_model(Path("model"), *build_model(family)))


@pytest.mark.parametrize("layout", ["shards", "bfloat16", "pickle", "other head"])
def test_cached_models_match_for_checkpoint_layout(layout):
    model, tokenizer = (
        build_tiny_model(head="ForSequenceClassification") if layout == "other head" else build_tiny_model()
    )
    directory = save_model(Path("model"), model.bfloat16() if layout == "bfloat16" else model, tokenizer)
    if layout in ("shards", "pickle"):
        (directory / "model.safetensors").unlink()
    if layout == "shards":
        model.save_pretrained(directory, max_shard_size="20KB")
    if layout == "pickle":
        torch.save(model.state_dict(), directory / "pytorch_model.bin")
    assert_cached_models_match(directory)


def test_cached_model_has_saved_generation_config():
    directory = save_model(Path("t5"), *build_tiny_decoder("t5"))
    GenerationConfig(num_beams=3).save_pretrained(directory)
    model, _ = CachedModelSource.from_source(ModelSource.find(directory, None)).load_with_head("ForSeq2SeqLM")
    assert model.generation_config.num_beams == 3
