"""Greedy generation through a server."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from ..generation.outputs import FinishReason, Generation, normalize_stop_strings, truncate_at_stop_string
from ..tokenization.chat import NO_REASONING_VARIABLES, REASONING_START
from .errors import EndpointError
from .responses import CompletionChoice, CompletionResponse, ResponseMessage, get_token_count
from .served_model import ServedModel

# A text, to which the server adds its tokenizer's start token; token ids, which it takes as they are; or
# chat messages, to which it applies its chat template.
type GenerationPrompt = str | Sequence[int] | Sequence[Mapping[str, str]]

_MAX_SENT_STOP_STRINGS = 4  # OpenAI's limit; the others are applied to the response
_GREEDY_OPTIONS = {"temperature": 0, "frequency_penalty": 0, "presence_penalty": 0}
# By `owned_by`. These servers take a default penalty from the model's files, and others reject the keys.
_NO_PENALTY_OPTIONS: dict[str | None, dict[str, float]] = {
    "vllm": {"repetition_penalty": 1.0},
    "sglang": {"repetition_penalty": 1.0},
    "llamacpp": {"repeat_penalty": 1.0, "dry_multiplier": 0.0},
}
_TEMPLATE_VARIABLE_SERVERS = ("vllm", "sglang", "llamacpp")  # others reject `chat_template_kwargs`


class ServedGenerator:
    """Generates from any server, also one without log-probabilities."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._requests_logprobs = True

    def generate(
        self, prompts: Sequence[GenerationPrompt], *, max_new_tokens: int, stop: Sequence[str] = ()
    ) -> list[Generation]:
        """Return each prompt's greedy continuation, or raise `EndpointError`."""
        stop_strings = normalize_stop_strings(stop)
        options: dict[str, Any] = {"max_tokens": max_new_tokens, **_GREEDY_OPTIONS}
        options |= _NO_PENALTY_OPTIONS.get(self._model.card.get("owned_by"), {})
        options |= {"stop": stop_strings[:_MAX_SENT_STOP_STRINGS]} if stop_strings else {}
        responses = self._model.client.map_requests(lambda prompt: self._request(prompt, options), prompts)
        return [_read_generation(response, stop_strings) for response in responses]

    def _request(self, prompt: GenerationPrompt, options: dict[str, Any]) -> CompletionResponse:
        is_chat = bool(prompt) and isinstance(prompt[0], Mapping)
        route = "chat/completions" if is_chat else "completions"
        body = options | {"messages" if is_chat else "prompt": prompt}
        if is_chat and self._model.card.get("owned_by") in _TEMPLATE_VARIABLE_SERVERS:
            body["chat_template_kwargs"] = NO_REASONING_VARIABLES
        response = None
        if self._requests_logprobs:
            logprob_options = {"logprobs": True, "top_logprobs": 1} if is_chat else {"logprobs": 1}
            try:
                response = self._model.request_completion(body | logprob_options, route=route)
            except EndpointError as error:
                if not error.is_rejected_body:
                    raise
        if response is None:
            response = self._model.request_completion(body, route=route)
            self._requests_logprobs = False  # only now is it known that `logprobs` caused the rejection
        token_count = get_token_count(response, "prompt")
        if not is_chat and not isinstance(prompt, str) and token_count not in (None, len(prompt)):
            raise EndpointError(
                f"{self._model.label} read {token_count} prompt tokens instead of {len(prompt)}. "
                "Increase its context length."
            )
        return response


def _read_generation(response: CompletionResponse, stop_strings: Sequence[str]) -> Generation:
    (choice,) = response["choices"]
    full_text = choice.get("text") or _read_message(choice.get("message", {}))
    text = truncate_at_stop_string(full_text, stop_strings)
    finish_reason = _read_finish_reason(choice, stop_strings) if text == full_text else "stop_string"
    return Generation(text, finish_reason, _read_log_probabilities(response, text))


def _read_message(message: ResponseMessage) -> str:
    """Return the content. A reply that ends during reasoning gets the text that a local model would have."""
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    return message.get("content") or (REASONING_START + reasoning if reasoning else "")


def _read_finish_reason(choice: CompletionChoice, stop_strings: Sequence[str]) -> FinishReason:
    if choice.get("finish_reason") == "length":
        return "length"
    if isinstance(choice.get("stop_reason") or choice.get("matched_stop"), str):
        return "stop_string"
    is_reported = "stop_reason" in choice or "matched_stop" in choice
    return "end_token" if is_reported or not stop_strings else "stop"


def _read_log_probabilities(response: CompletionResponse, text: str) -> list[float] | None:
    logprobs = response["choices"][0].get("logprobs") or {}
    content = logprobs.get("content") or []
    tokens = logprobs.get("tokens") or [token.get("token", "") for token in content]
    values = logprobs.get("token_logprobs") or [token["logprob"] for token in content]
    # llama.cpp omits the tokens of a character but the last, and may omit tokens before a stop string.
    may_lack_tokens = not text.isascii() and len(tokens) != get_token_count(response, "completion")
    if not tokens or len(tokens) != len(values) or may_lack_tokens or not "".join(tokens).startswith(text):
        return None
    starts = accumulate(map(len, tokens), initial=0)
    kept_values = [value for start, value in zip(starts, values, strict=False) if start < len(text)]
    known_values = [value for value in kept_values if value is not None]
    return known_values if len(known_values) == len(kept_values) else None
