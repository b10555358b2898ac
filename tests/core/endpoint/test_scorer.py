import copy

import numpy as np
import pytest

from factlab.core.endpoint.client import EndpointClient
from factlab.core.endpoint.config import EndpointConfig
from factlab.core.endpoint.errors import EndpointError
from factlab.core.endpoint.scorer import ServedScorer
from factlab.core.endpoint.served_model import ServedModel
from factlab.core.endpoint.signature import is_same_model
from factlab.core.errors import ModelError
from factlab.core.scoring import make_scorer
from factlab.core.tokenization.cloze import TemplateCloze
from support.builders import build_tiny_decoder, build_tokenizer, save_model
from support.completion_server import MODEL_NAME

CLOZES = [("the Louvre is in ", "."), ("", " has Gödel")]
ANSWERS = ["Paris", "new York", "東京"]


def create_scorer(server, tokenizer=None):
    return ServedScorer(
        ServedModel(EndpointClient(EndpointConfig(endpoint=server.url)), MODEL_NAME), tokenizer
    )


def assert_matches_local(scorer, model, tokenizer, clozes=CLOZES):
    expected = make_scorer(model, tokenizer, precision="fp32").scores(clozes, ANSWERS, capitalize=True)
    np.testing.assert_allclose(scorer.scores(clozes, ANSWERS, capitalize=True), expected, atol=1e-3)


def rewrite_logprobs(function, keys=("tokens", "token_logprobs")):
    def rewrite(completion):
        for choice in completion["choices"]:
            choice["logprobs"] |= {key: function(choice["logprobs"][key]) for key in keys}

    return rewrite


def rewrite_values(function):
    return rewrite_logprobs(lambda values: [None, *map(function, values[1:])], ["token_logprobs"])


def truncate_without_usage(completion):
    rewrite_logprobs(lambda values: values[:1] + values[2:])(completion)
    del completion["usage"]


def test_served_scorer_matches_local_with_text_prompts(server, llama):
    scorer = create_scorer(server)
    assert_matches_local(scorer, *llama)
    with pytest.raises(ModelError, match=r"special token '</s>'.*--tokenizer"):
        scorer.scores([("a </s> is ", "")], ANSWERS)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda completion: completion["choices"].reverse(),
        lambda completion: completion.pop("usage"),
        rewrite_logprobs(lambda values: values[:-1]),
        rewrite_logprobs(lambda tokens: ["token_id:1"] * len(tokens), ["tokens"]),
    ],
    ids=["unordered", "no-usage", "no-generated-token", "tokens-as-ids"],
)
def test_served_scorer_matches_local_with_token_ids(server, llama, rewrite):
    server.rewrite = rewrite
    special_cloze = TemplateCloze("<s>[X] is</s> [Y]", {"[X]": "</s>"})
    assert_matches_local(create_scorer(server, llama[1]), *llama, [*CLOZES, special_cloze, ("zq " * 99, "")])


def test_served_scorer_finds_tokenizer_and_start_token_at_root(server, tmp_path):
    server.model, server.tokenizer = build_tiny_decoder("llama", start=False)
    server.adds_start_token = False
    server.card["root"] = str(save_model(tmp_path / "tiny", server.model, server.tokenizer))
    assert_matches_local(create_scorer(server), server.model, server.tokenizer)


def test_served_scorer_refuses_text_without_start_token(server):
    server.adds_start_token = False
    server.card["id"] = "a name"  # not a valid Hub id
    model = ServedModel(EndpointClient(EndpointConfig(endpoint=server.url)), "a name")
    with pytest.raises(EndpointError, match=r"adds no start token.*--tokenizer"):
        ServedScorer(model)


def test_served_scorer_refuses_other_vocabulary(server):
    with pytest.raises(EndpointError, match="does not accept the token ids"):
        create_scorer(server, build_tokenizer("sentencepiece"))


@pytest.mark.parametrize(
    ("rewrite", "message"),
    [
        (lambda completion: completion["choices"][0].update(logprobs=None), "ignores `logprobs`"),
        (rewrite_logprobs(lambda values: values[-1:]), "ignores `echo`"),
        (rewrite_logprobs(lambda values: values[1:]), "do not start at the first token"),
        (rewrite_logprobs(lambda values: values[:1] + values), "adds tokens"),
        (truncate_without_usage, "truncates prompts"),
        (lambda completion: completion["usage"].update(prompt_tokens=3), "scored 3 prompt tokens"),
        (rewrite_values(lambda value: -9999.0), "-9999.0 as a token's log-probability"),
        (rewrite_values(lambda value: None), "null as a token's log-probability"),
        (rewrite_values(lambda value: float("nan")), "nan as a token's log-probability"),
        (rewrite_values(abs), "returns logits"),
        (rewrite_values(lambda value: 0.0), "near 0"),
        (lambda completion: completion.update(model="served-chat"), "answered with the model 'served-chat'"),
        (lambda completion: completion["choices"].clear(), "0 choices for 1 prompts"),
    ],
)
def test_served_scorer_refuses_inexact_server(server, llama, rewrite, message):
    server.rewrite = rewrite
    with pytest.raises(EndpointError, match=message):
        create_scorer(server, llama[1])


def test_served_scorer_refuses_rejected_echo(server):
    server.intercept = lambda path, body: "echo" in body and (422, {"detail": "Unsupported fields: echo"})
    with pytest.raises(EndpointError, match=r"does not return the log-probabilities.*Unsupported fields"):
        create_scorer(server)


@pytest.mark.parametrize(
    ("has_properties", "is_forced", "top_logprobs", "message"),
    [
        (False, True, [], "generated tokens only"),
        (True, False, [], "did not force the token"),
        (True, True, [], "near 0"),  # probabilities after sampling
        (True, True, [{"id": 1, "logprob": -1.0}], "add up to more than 1"),
    ],
)
def test_served_scorer_refuses_inexact_forced_tokens(
    server, llama, has_properties, is_forced, top_logprobs, message
):
    def answer_as_llama_cpp(path, body):
        if path.startswith("/props") and has_properties:
            return 200, {"default_generation_settings": {"n_ctx": 64}}
        if path == "/detokenize":
            return 200, {"content": llama[1].decode(body["tokens"])}
        if path == "/v1/completions":
            token_id = int(*body.get("logit_bias", ["1"])) if is_forced else 1
            logprobs = {"content": [{"id": token_id, "logprob": 0.0, "top_logprobs": top_logprobs}]}
            return 200, {"choices": [{"logprobs": logprobs}], "usage": {"prompt_tokens": len(body["prompt"])}}
        return None

    server.intercept = answer_as_llama_cpp
    with pytest.raises(EndpointError, match=message):
        create_scorer(server, llama[1])


def test_served_scorer_detects_replaced_model(server, llama):
    scorer = create_scorer(server, llama[1])
    server.model = copy.deepcopy(server.model)
    server.model.lm_head.weight.data *= 1.1
    with pytest.raises(EndpointError, match="changed the model"):
        scorer.scores(CLOZES, ANSWERS)


def test_signature_tolerates_measured_noise(server, llama):
    exact = create_scorer(server, llama[1]).signature
    rng = np.random.default_rng(0)
    server.rewrite = rewrite_values(lambda value: value + rng.normal(0, 0.03))
    assert is_same_model(exact, create_scorer(server, llama[1]).signature)
    server.rewrite = rewrite_values(lambda value: value - 0.03)
    assert not is_same_model(exact, create_scorer(server, llama[1]).signature)
