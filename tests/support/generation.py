"""Prompts and a naive reference for the tests of generation."""

import random

import pytest
import torch

from factlab.core.generation.continuation import Continuation, StopCriteria

CPU = torch.device("cpu")


def sample_prompts(count, prefix_lengths=(0, 20, 37), seed=0):
    rng = random.Random(seed)
    prefixes = [rng.choices(range(5, 250), k=length) for length in prefix_lengths]
    return [rng.choice(prefixes) + rng.choices(range(5, 250), k=rng.randint(1, 9)) for _ in range(count)]


@torch.no_grad()
def generate_naively(model, prompt, token_count):
    """Return the greedy tokens and their log-probabilities, with one uncached forward pass for each."""
    token_ids, values = [], []
    for _ in range(token_count):
        if model.config.is_encoder_decoder:
            decoder_ids = torch.tensor([[model.config.decoder_start_token_id, *token_ids]])
            logits = model(torch.tensor([prompt]), decoder_input_ids=decoder_ids).logits
        else:
            logits = model(torch.tensor([prompt + token_ids]), use_cache=False).logits
        value, token_id = logits[0, -1].log_softmax(0).max(0)
        if token_id == model.config.get_text_config().eos_token_id:
            break
        token_ids.append(int(token_id))
        values.append(float(value))
    return token_ids, values


def assert_matches_naive(model, tokenizer, prompts, generations, max_new_tokens, tolerance=3e-4):
    for prompt, generation in zip(prompts, generations, strict=True):
        token_ids, values = generate_naively(model, prompt, max_new_tokens)
        assert generation.text.strip() == tokenizer.decode(token_ids, skip_special_tokens=True).strip()
        assert generation.token_log_probabilities == pytest.approx(values, abs=tolerance)


@torch.no_grad()
def run_backend(backend, model, tokenizer, prompts, max_new_tokens, stop=()):
    end_token_ids = frozenset([model.config.get_text_config().eos_token_id])
    criteria = StopCriteria(
        tokenizer, end_token_ids, max_new_tokens=max_new_tokens, stop=stop, continues_prompt=True
    )
    continuations = [Continuation(tuple(prompt), criteria, lambda: None) for prompt in prompts]
    backend.complete(continuations)
    return [continuation.generation for continuation in continuations]
