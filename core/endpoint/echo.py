"""Scoring with `echo` and `logprobs`, which vLLM and SGLang implement."""

import sys
from collections.abc import Sequence
from itertools import batched, chain
from typing import Any, NamedTuple

from .dialect import ScoringDialect, ServedPrompt, create_missing_logprobs_error, select_alphanumerics
from .errors import EndpointError
from .responses import CompletionChoice, CompletionResponse, get_token_count
from .served_model import ServedModel

PROMPTS_PER_REQUEST = 16
# Some servers reject `max_tokens=0`. SGLang skips the prompt with `logprobs=0`. At temperature 1, a server
# that scales log-probabilities returns the model's own.
_ECHO_OPTIONS = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 1.0, "top_p": 1.0}


class EchoedPrompt(NamedTuple):
    tokens: list[str]
    log_probabilities: list[float]  # of all tokens but the first
    text: str  # as the server decodes it, with the generated token; "" unless the token count is confirmed


def request_echo(model: ServedModel, prompts: Sequence[ServedPrompt]) -> CompletionResponse:
    prompt: Any = prompts[0] if len(prompts) == 1 else prompts
    return model.request_completion({"prompt": prompt, **_ECHO_OPTIONS}, choice_count=len(prompts))


class EchoDialect(ScoringDialect):
    name = "echo"

    def __init__(self, model: ServedModel) -> None:
        super().__init__(model)
        self.max_tokens = (model.card.get("max_model_len") or sys.maxsize) - 1  # one token is generated

    def compute_log_probabilities(self, prompts: Sequence[ServedPrompt]) -> list[list[float]]:
        # `usage` separates a text's tokens from the generated one, and it is a total over the request.
        batch_size = 1 if any(isinstance(prompt, str) for prompt in prompts) else PROMPTS_PER_REQUEST
        batches = batched(prompts, batch_size, strict=False)
        echoes = chain.from_iterable(self.model.client.map_requests(self.echo_prompts, batches))
        return [echo.log_probabilities for echo in echoes]

    def is_encoding(self, prompt: ServedPrompt, text: str) -> bool:
        (echo,) = self.echo_prompts([prompt])
        expected = select_alphanumerics(text)
        if select_alphanumerics("".join(echo.tokens[1:])) == expected:
            return True
        # vLLM can be configured to spell tokens as "token_id:N".
        return not isinstance(prompt, str) and expected in select_alphanumerics(echo.text)

    def echo_prompts(self, prompts: Sequence[ServedPrompt]) -> list[EchoedPrompt]:
        """Send one request, with either a single text or sequences of token ids."""
        response = request_echo(self.model, prompts)
        reported_count = get_token_count(response, "prompt")
        if isinstance(text := prompts[0], str):
            return [self._read_text_echo(text, response["choices"][0], reported_count)]
        if reported_count not in (None, sent_count := sum(map(len, prompts))):
            raise self._create_length_error(sent_count, reported_count)
        return [
            self._read_echo(choice, len(prompt), is_count_confirmed=reported_count is not None)
            for choice, prompt in zip(response["choices"], prompts, strict=True)
        ]

    def _read_text_echo(self, text: str, choice: CompletionChoice, token_count: int | None) -> EchoedPrompt:
        if token_count is None:
            raise EndpointError(f"{self.model.label} does not report `usage`. Pass --tokenizer.")
        echo = self._read_echo(choice, token_count, is_count_confirmed=True)
        echoed_characters = iter(select_alphanumerics("".join(echo.tokens)))
        if not all(character in echoed_characters for character in select_alphanumerics(text)):
            raise EndpointError(
                f"{self.model.label} truncated or changed the prompt {text[:60]!r}. "
                "Increase its context length, or pass --tokenizer."
            )
        return echo

    def _read_echo(self, choice: CompletionChoice, length: int, *, is_count_confirmed: bool) -> EchoedPrompt:
        logprobs = choice.get("logprobs") or {}
        values = logprobs.get("token_logprobs")
        if not values or values[0]:  # the first token has no context, so its value is null
            raise create_missing_logprobs_error(self.model, "its values do not start at the first token")
        # A server may omit a generated end token, which looks like a truncation unless `usage` is reported.
        if len(values) != length + 1 and not (len(values) == length and is_count_confirmed):
            raise self._create_length_error(length, len(values) - 1)
        return EchoedPrompt(
            (logprobs.get("tokens") or [])[:length],
            list(map(self._check_log_probability, values[1:length])),
            (choice.get("text") or "") if is_count_confirmed else "",
        )

    def _create_length_error(self, expected: int, actual: int | None) -> EndpointError:
        return EndpointError(
            f"{self.model.label} scored {actual} prompt tokens instead of {expected}, "
            "so it truncates prompts or adds tokens to them. Increase its context length, or disable that."
        )
