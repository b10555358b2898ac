import pytest

from factlab.core.endpoint.client import EndpointClient
from factlab.core.endpoint.config import EndpointConfig
from factlab.core.endpoint.errors import EndpointError
from factlab.core.endpoint.generation import ServedGenerator
from factlab.core.endpoint.served_model import ServedModel
from factlab.core.generation.outputs import Generation
from support.completion_server import MODEL_NAME


@pytest.fixture
def generator(server):
    return ServedGenerator(ServedModel(EndpointClient(EndpointConfig(endpoint=server.url)), MODEL_NAME))


def test_generate_cuts_text_and_values_at_first_stop_string(server, generator):
    logprobs = {"tokens": [" New", " York", ".\n", "Q"], "token_logprobs": [-1.0, -2.0, -3.0, -4.0]}
    server.rewrite = lambda completion: completion["choices"][0].update(
        text=" New York.\nQ", logprobs=logprobs
    )
    stop = ["Q", "1", "2", "3", "."]
    assert generator.generate(["a"], max_new_tokens=4, stop=stop) == [
        Generation(" New York", "stop_string", [-1, -2])
    ]
    assert (
        server.requests[-1][2].items()
        >= {"temperature": 0, "repetition_penalty": 1, "stop": stop[:4]}.items()
    )


def test_generate_omits_incomplete_log_probabilities(server, generator):
    logprobs = {"tokens": [" New"], "token_logprobs": [-1.0]}
    server.rewrite = lambda completion: completion["choices"][0].update(text=" New York", logprobs=logprobs)
    assert generator.generate(["a"], max_new_tokens=2) == [Generation(" New York", "length", None)]


def test_generate_works_where_logprobs_are_rejected(server, generator):
    (expected,) = generator.generate(["Paris is"], max_new_tokens=3)
    server.intercept = lambda path, body: "logprobs" in body and (422, {"detail": "Unsupported fields"})
    for _ in range(2):
        assert generator.generate(["Paris is"], max_new_tokens=3) == [
            Generation(expected.text, "length", None)
        ]
    assert ["logprobs" in body for _, _, body in server.requests[2:]] == [True, False, False]


def test_generate_refuses_truncated_prompt(server, generator):
    server.rewrite = lambda completion: completion["usage"].update(prompt_tokens=2)
    with pytest.raises(EndpointError, match="read 2 prompt tokens instead of 3"):
        generator.generate([[0, 5, 6]], max_new_tokens=1)


@pytest.mark.parametrize(
    ("fields", "stop", "expected"),
    [
        ({"stop_reason": "."}, ["."], "stop_string"),
        ({"stop_reason": None}, ["."], "end_token"),
        ({"matched_stop": 2}, ["."], "end_token"),
        ({}, ["."], "stop"),
        ({}, [], "end_token"),
    ],
)
def test_generate_reads_finish_reason(server, generator, fields, stop, expected):
    server.rewrite = lambda completion: completion["choices"][0].update(
        text=" Paris", finish_reason="stop", **fields
    )
    assert generator.generate(["a"], max_new_tokens=4, stop=stop)[0].finish_reason == expected


@pytest.mark.parametrize(("content", "expected"), [("Rome", "Rome"), (None, "<think>Okay")])
def test_generate_disables_and_reveals_reasoning(server, generator, content, expected):
    message = {"content": content, "reasoning_content": "Okay"}
    server.intercept = lambda path, body: (200, {"choices": [{"message": message}]})
    (generation,) = generator.generate([[{"role": "user", "content": "a"}]], max_new_tokens=4)
    assert generation.text == expected
    assert server.requests[-1][2]["chat_template_kwargs"]["enable_thinking"] is False
