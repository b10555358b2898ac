import pytest
import torch
from peft import LoraConfig, get_peft_model

from factlab.core.backends.base import OPTIMIZED_PATH, REFERENCE_PATH
from factlab.core.errors import InputError, ModelError
from factlab.core.generation import key_value_cache
from factlab.core.generation.generator import Generator
from factlab.core.generation.greedy_head import GreedyHead
from factlab.core.models.precision import resolve_device
from support.builders import INT16, MAX_POSITIONS, build_tiny_decoder, build_tiny_model, needs_gpu
from support.generation import CPU, assert_matches_naive, sample_prompts


@pytest.mark.parametrize("family", ["llama", "bloom", "t5", "bart"])
def test_reference_path_ignores_generation_config(family):
    model, tokenizer = build_tiny_decoder(family)
    model.generation_config.update(
        do_sample=True, repetition_penalty=5.0, no_repeat_ngram_size=1, num_beams=2
    )
    prompts = sample_prompts(3) * 2
    counts = []
    generator = Generator(model, tokenizer, device=CPU, use_reference=family != "bloom")
    generations = generator.generate(prompts, max_new_tokens=4, on_progress=counts.append)
    assert (generator.path, generator.precision, counts) == (REFERENCE_PATH, "fp32", [2, 2, 2])
    assert model.generation_config.do_sample
    assert_matches_naive(model, tokenizer, prompts, generations, 4)


@pytest.mark.slow
def test_reference_path_applies_peft_adapter():
    model, tokenizer = build_tiny_decoder("llama")
    model.generation_config.repetition_penalty = 5.0
    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model, prompts = get_peft_model(model, config).eval(), sample_prompts(3)
    generations = Generator(model, tokenizer, device=CPU).generate(prompts, max_new_tokens=4)
    assert_matches_naive(model, tokenizer, prompts, generations, 4)


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "bart"])
def test_optimized_path_matches_reference_with_stop_strings(family):
    model, tokenizer = build_tiny_decoder(family)
    prompts, options = sample_prompts(30), {"max_new_tokens": 8}
    reference = Generator(model, tokenizer, device=CPU, use_reference=True)
    # These end the prompts at different steps.
    options["stop"] = [item.text[3:7] for item in reference.generate(prompts[:4], **options)]
    generator = Generator(model, tokenizer, device=CPU, precision="fp32")
    assert generator.path == OPTIMIZED_PATH
    actual, expected = generator.generate(prompts, **options), reference.generate(prompts, **options)
    assert "stop_string" in {item.finish_reason for item in expected}
    for first, second in zip(actual, expected, strict=True):
        assert (first.text, first.finish_reason) == (second.text, second.finish_reason)
        assert first.token_log_probabilities == pytest.approx(second.token_log_probabilities, abs=3e-4)


@pytest.mark.parametrize("precision", [INT16, "bf16"])
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_reduced_precision_stays_close_to_fp32(family, precision):
    model, tokenizer = build_tiny_decoder(family)
    expected, actual = (
        Generator(model.bfloat16(), tokenizer, device=CPU, precision=name).generate(
            sample_prompts(20), max_new_tokens=1
        )
        for name in ("fp32", precision)
    )
    assert [item.log_probability for item in actual] == pytest.approx(
        [item.log_probability for item in expected], abs=0.01 if precision == "int16" else 0.5
    )


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_generate_recovers_from_out_of_memory(monkeypatch, family):
    model, tokenizer = build_tiny_decoder(family)
    generator = Generator(model, tokenizer, device=CPU, precision="fp32")
    select_tokens, max_rows = GreedyHead.select_tokens, 3

    def select_or_fail(head, states):
        if len(states) > max_rows:
            raise torch.OutOfMemoryError
        return select_tokens(head, states)

    monkeypatch.setattr(GreedyHead, "select_tokens", select_or_fail)
    prompts, counts = sample_prompts(8), []
    generations = generator.generate(prompts, max_new_tokens=3, on_progress=counts.append)
    assert sum(counts) == len(prompts)
    assert_matches_naive(model, tokenizer, prompts, generations, 3)
    max_rows = 0
    with pytest.raises(ModelError, match="ran out of memory"):
        generator.generate(prompts, max_new_tokens=3)


def test_faulty_attention_falls_back_to_reference(monkeypatch, self_check_warnings):
    def attend_without_scale(query, keys, values, group, options, out):
        key_value_cache.attend_gathered(query, keys, values, group, options._replace(scale=1.0), out)

    monkeypatch.setattr(key_value_cache, "attend_without_copy", attend_without_scale)
    generator = Generator(*build_tiny_decoder("llama"), device=CPU, precision="fp32")
    assert generator.describe_backend()["path"] == REFERENCE_PATH
    assert "relative error" in generator.fallback_reason
    self_check_warnings.clear()


def test_generate_refuses_invalid_input():
    generator = Generator(*build_tiny_decoder("gpt2"), device=CPU, precision="fp32")
    assert generator.generate([], max_new_tokens=4) == []
    assert generator.get_max_prompt_length(4) == MAX_POSITIONS - 4
    assert len(generator.generate([[7] * (MAX_POSITIONS - 4)], max_new_tokens=4)) == 1
    for prompt in ([], [7] * (MAX_POSITIONS - 3)):
        with pytest.raises(InputError, match=f"Prompt 1 has {len(prompt)} tokens"):
            generator.generate([[7], prompt], max_new_tokens=4)
    with pytest.raises(InputError, match="at least 1"):
        generator.generate([[7]], max_new_tokens=0)
    with pytest.raises(ModelError, match="causal or text-to-text"):
        Generator(*build_tiny_model(), device=CPU)


@pytest.mark.parametrize("use_reference", [False, True])
def test_generate_reports_nan_weights(use_reference):
    model, tokenizer = build_tiny_decoder("llama")
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    generator = Generator(model, tokenizer, device=CPU, precision="fp32", use_reference=use_reference)
    with pytest.raises(ModelError, match="NaN"):
        generator.generate([[7, 8]], max_new_tokens=2)


@needs_gpu
@pytest.mark.parametrize("family", ["llama", "gemma2", "t5"])
def test_gpu_generation_matches_transformers(family):
    model, tokenizer = build_tiny_decoder(family)
    generator = Generator(model, tokenizer, device=resolve_device("cuda"), precision="fp32")
    prompts = sample_prompts(40)
    assert_matches_naive(model, tokenizer, prompts, generator.generate(prompts, max_new_tokens=4), 4, 1e-3)
