"""Against a real llama-server."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from benchmarks.gguf_export import write_gguf
from benchmarks.llama_server import run_llama_server
from factlab.core.endpoint.client import EndpointClient
from factlab.core.endpoint.config import EndpointConfig
from factlab.core.endpoint.errors import EndpointError
from factlab.core.endpoint.generation import ServedGenerator
from factlab.core.endpoint.served_model import ServedModel
from factlab.probes.choice import probe_facts
from support.builders import build_tiny_decoder, build_tokenizer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's llama-server on PATH"),
]

KEY = "test-key"
# The last two have tokens that are a part of a character.
FACTS = [
    {"subject": subject, "object": answer}
    for subject, answer in [("Rome", "Italy"), ("Paris", "New York"), ("Gödel", "Wien"), ("Tokyo", "東")]
]
OPTIONS = {"templates": ["[X] is in [Y].", "[Y] has [X]"], "progress": False}


@pytest.fixture(scope="module")
def model_and_tokenizer():
    model, tokenizer = build_tiny_decoder("llama")
    for token_id in range(len(tokenizer)):  # llama.cpp answers HTTP 500 if it generates invalid UTF-8
        model.lm_head.weight.data[token_id] *= 1 if tokenizer.decode([token_id]).isascii() else 0.1
    tokenizer.chat_template = "{% for message in messages %}<s>{{ message.content }}{% endfor %} is"
    return model, tokenizer


@pytest.fixture(scope="module")
def server_url(model_and_tokenizer, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "tiny-f32.gguf"
    write_gguf(*model_and_tokenizer, path)
    # An fp32 cache without flash attention has the local arithmetic. The samplers must not affect a score.
    arguments = f"--threads 1 --poll 0 -ctk f32 -ctv f32 -fa off --repeat-penalty 2 --top-k 2 --api-key {KEY}"
    with run_llama_server(path, *arguments.split()) as url:
        yield url


@pytest.fixture
def url(server_url, monkeypatch):
    monkeypatch.setenv("FACTLAB_API_KEY", KEY)
    return server_url


def test_probe_facts_on_llama_cpp_matches_local(url, model_and_tokenizer):
    model, tokenizer = model_and_tokenizer
    expected = probe_facts(FACTS, model, tokenizer, precision="fp32", **OPTIONS)
    results = [
        probe_facts(FACTS, "tiny", choice, endpoint=url, runs="runs", **OPTIONS)
        for choice in (None, tokenizer)
    ]
    for result in results:
        np.testing.assert_allclose(result.items["score"], expected.items["score"], atol=1e-3)
        assert result.items["predictions"].tolist() == expected.items["predictions"].tolist()
        pd.testing.assert_frame_equal(result.table, expected.table, atol=1e-3)
        assert result.provenance["endpoint"]["method"] == "forced tokens"
    assert len(list(Path("runs/tiny/signatures").iterdir())) == 1


def test_fewshot_facts_on_llama_cpp_match_local(url, model_and_tokenizer):
    options = OPTIONS | {"num_fewshot": 1, "examples": [{"subject": "Q", "object": "Bern"}], "limit": 1}
    expected = probe_facts(FACTS, *model_and_tokenizer, precision="fp32", **options)
    result = probe_facts(FACTS, "tiny", endpoint=url, **options)
    np.testing.assert_allclose(result.items["score"], expected.items["score"], atol=1e-3)


def test_llama_cpp_refusals_name_cause(url, monkeypatch):
    with pytest.raises(EndpointError, match=r"no model 'other'.*tiny-f32\.gguf"):
        probe_facts(FACTS, "other", endpoint=url, **OPTIONS)
    with pytest.raises(EndpointError, match="does not accept the token ids"):
        probe_facts(FACTS, "tiny", build_tokenizer("sentencepiece"), endpoint=url, **OPTIONS)
    monkeypatch.setenv("FACTLAB_API_KEY", "wrong")
    with pytest.raises(EndpointError, match="unauthorized"):
        probe_facts(FACTS, "tiny", endpoint=url, **OPTIONS)


def test_generate_on_llama_cpp_matches_greedy_decoding(url, model_and_tokenizer):
    model, tokenizer = model_and_tokenizer
    prompt = "<s>Paris is"
    prompt_ids = tokenizer.encode(prompt, add_special_tokens=False)
    output = model.generate(
        torch.tensor([prompt_ids]), max_new_tokens=4, return_dict_in_generate=True, output_logits=True
    )
    tokens = [tokenizer.decode([token_id]) for token_id in output.sequences[0, len(prompt_ids) :]]
    values = torch.cat(output.logits).log_softmax(1).amax(1).tolist()

    generator = ServedGenerator(ServedModel(EndpointClient(EndpointConfig(endpoint=url)), "tiny"))
    prompts = [prompt, prompt_ids, [{"role": "user", "content": "Paris"}]]
    generations = generator.generate(prompts, max_new_tokens=4)
    assert [generation.text for generation in generations] == ["".join(tokens)] * 3
    for generation in generations:
        assert generation.finish_reason == "length"
        assert generation.token_log_probabilities == pytest.approx(values, abs=1e-3)
    (stopped,) = generator.generate([prompt], max_new_tokens=4, stop=[tokens[2]])
    assert stopped.text == "".join(tokens).partition(tokens[2])[0]
    assert stopped.finish_reason in ("stop", "stop_string")
