"""The parts of a server's responses that are read. Keys that a schema does not list are allowed."""

from typing import Any, NotRequired, Required, TypedDict

from ..schema import Count


class ModelCard(TypedDict, total=False):
    id: Required[str]
    owned_by: str | None
    root: str | None  # vLLM, SGLang: the Hub id or path that was loaded
    max_model_len: int | None
    aliases: list[str] | None  # this and `meta`: llama.cpp
    meta: dict[str, Any] | None


class ModelList(TypedDict):
    data: list[ModelCard]


class TopToken(TypedDict):
    logprob: float | None
    token: NotRequired[str]
    id: NotRequired[int]  # llama.cpp only


class GeneratedToken(TopToken):
    top_logprobs: NotRequired[list[TopToken] | None]


class TokenLogprobs(TypedDict, total=False):
    tokens: list[str] | None  # this and `token_logprobs`: a completion
    token_logprobs: list[float | None] | None
    content: list[GeneratedToken] | None  # a chat completion, and any completion of llama.cpp


class ResponseMessage(TypedDict, total=False):
    content: str | None
    reasoning_content: str | None  # llama.cpp, SGLang
    reasoning: str | None  # vLLM


class CompletionChoice(TypedDict, total=False):
    index: int
    text: str | None
    message: ResponseMessage
    logprobs: TokenLogprobs | None
    finish_reason: str | None
    stop_reason: str | int | None  # vLLM: the stop string or token, or None for the end token
    matched_stop: str | int | None  # SGLang: the same


class TokenUsage(TypedDict, total=False):
    prompt_tokens: int | None
    completion_tokens: int | None


class CompletionResponse(TypedDict):
    choices: list[CompletionChoice]
    model: NotRequired[str | None]
    usage: NotRequired[TokenUsage | None]


# llama.cpp's own routes.


class SlotSettings(TypedDict):
    n_ctx: int


class ServerProperties(TypedDict):
    default_generation_settings: SlotSettings
    total_slots: NotRequired[Count]
    bos_token: NotRequired[str]
    eos_token: NotRequired[str]


class TokenizeResponse(TypedDict):
    tokens: list[int]


class DetokenizeResponse(TypedDict):
    content: str


def get_token_count(response: CompletionResponse, kind: str) -> int | None:
    """Return the number of "prompt" or "completion" tokens, or None if the server does not report it."""
    usage: Any = response.get("usage") or {}
    return usage.get(f"{kind}_tokens") or None
