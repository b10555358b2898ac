"""Scoring on llama.cpp, which ignores `echo` and has log-probabilities for generated tokens only.

Each token is generated after its prefix, forced by `logit_bias`. The server reports its probability before
sampling, which the bias does not affect. Its prompt cache makes each request cost about one token.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import batched, chain
from urllib.parse import urlencode

from .dialect import ScoringDialect, ServedPrompt, create_missing_logprobs_error, select_alphanumerics
from .errors import EndpointError
from .responses import (
    DetokenizeResponse,
    GeneratedToken,
    ServerProperties,
    TokenizeResponse,
    get_token_count,
)
from .served_model import ServedModel

type _Prefix = tuple[int, ...]

_FORCING_BIAS = 1000
_REQUESTS_PER_BATCH = 16
_TOP_COUNTS = (256, 8192, 2**24)  # the last exceeds any vocabulary
_FORCING_OPTIONS = {
    "max_tokens": 1,
    "temperature": 0,
    "cache_prompt": True,
    "post_sampling_probs": False,
    "backend_sampling": False,  # it would report probabilities after the bias
}


class LlamaCppDialect(ScoringDialect):
    name = "forced tokens"

    def __init__(self, model: ServedModel) -> None:
        super().__init__(model)
        query = urlencode({"model": model.card["id"]})
        try:
            self.properties = model.client.request(f"{model.client.root_url}/props?{query}", ServerProperties)
        except EndpointError as error:
            if not error.is_unsupported_route:
                raise
            raise create_missing_logprobs_error(model, "it has them for generated tokens only") from None
        context_length = self.properties["default_generation_settings"]["n_ctx"]
        trained_length = (model.card.get("meta") or {}).get("n_ctx_train")
        self.max_tokens = min(context_length, trained_length or context_length)
        self._is_complete_text: dict[int, bool] = {}  # by token id: whether its bytes are valid UTF-8

    def tokenize(self, text: str, *, parse_special: bool) -> tuple[int, ...]:
        body = {"model": self.model.card["id"], "content": text, "add_special": False}
        url = f"{self.model.client.root_url}/tokenize"
        response = self.model.client.request(url, TokenizeResponse, body | {"parse_special": parse_special})
        return tuple(response["tokens"])

    def is_encoding(self, prompt: ServedPrompt, text: str) -> bool:
        assert isinstance(prompt, tuple)
        if max(prompt) >= (self.model.card.get("meta") or {}).get("n_vocab", math.inf):
            return False
        return select_alphanumerics(self._detokenize(prompt[1:])) == select_alphanumerics(text)

    def compute_log_probabilities(self, prompts: Sequence[ServedPrompt]) -> list[list[float]]:
        sequences = [prompt for prompt in prompts if isinstance(prompt, tuple)]
        assert len(sequences) == len(prompts)
        client = self.model.client
        new_ids = list(set(chain.from_iterable(sequences)) - self._is_complete_text.keys())
        texts = client.map_requests(lambda token_id: self._detokenize([token_id]), new_ids)
        self._is_complete_text |= {
            id_: "\ufffd" not in text for id_, text in zip(new_ids, texts, strict=True)
        }

        # Sorted, so that consecutive requests share a prefix. Partial characters share one request.
        tasks: dict[tuple[_Prefix, int | None], set[int]] = defaultdict(set)
        for ids in sorted(sequences):
            for end, token_id in enumerate(ids[1:], start=1):
                tasks[ids[:end], token_id if self._is_complete_text[token_id] else None].add(token_id)
        # A slot caches one prompt, so each thread sends consecutive requests, and has a slot to itself.
        results = client.map_requests(
            lambda batch: [self._score_tokens(*task, tasks[task]) for task in batch],
            batched(tasks, _REQUESTS_PER_BATCH, strict=False),
            max_concurrency=self.properties.get("total_slots"),
        )
        values = {
            (prefix, token_id): value
            for (prefix, _), result in zip(tasks, chain.from_iterable(results), strict=True)
            for token_id, value in result.items()
        }
        return [[values[ids[:end], ids[end]] for end in range(1, len(ids))] for ids in sequences]

    def _detokenize(self, token_ids: Sequence[int]) -> str:
        client, body = self.model.client, {"model": self.model.card["id"], "tokens": token_ids}
        return client.request(f"{client.root_url}/detokenize", DetokenizeResponse, body)["content"]

    def _score_tokens(
        self, prefix: _Prefix, forced_id: int | None, token_ids: Collection[int]
    ) -> dict[int, float]:
        if forced_id is not None:
            return {
                forced_id: self._check_log_probability(self._force_token(prefix, forced_id, 1)["logprob"])
            }
        # The server reports nothing for a generated partial character, but lists it among the top tokens.
        for top_count in _TOP_COUNTS:
            top_tokens = self._force_token(prefix, prefix[0], top_count).get("top_logprobs") or []
            values = {token.get("id"): token["logprob"] for token in top_tokens}
            if values.keys() >= set(token_ids):
                break
        return {token_id: self._check_log_probability(values.get(token_id)) for token_id in token_ids}

    def _force_token(self, prefix: _Prefix, token_id: int, top_count: int) -> GeneratedToken:
        body = {"prompt": prefix, "logit_bias": {str(token_id): _FORCING_BIAS}, "n_probs": top_count}
        response = self.model.request_completion(body | _FORCING_OPTIONS)
        if (token_count := get_token_count(response, "prompt")) != len(prefix):
            raise EndpointError(
                f"{self.model.label} read {token_count} prompt tokens instead of {len(prefix)}. "
                "Increase its context length."
            )
        tokens = (response["choices"][0].get("logprobs") or {}).get("content") or []
        if [token.get("id") for token in tokens] != [token_id]:
            raise create_missing_logprobs_error(
                self.model, f"`logit_bias` did not force the token {token_id}"
            )
        (token,) = tokens
        # A server that fails to look up the forced token reports the probability 1.
        values = {
            entry.get("id"): entry["logprob"] for entry in [*(token.get("top_logprobs") or [])[:1], token]
        }
        if sum(math.exp(min(value, 1)) for value in values.values() if value is not None) > 1.001:
            raise create_missing_logprobs_error(self.model, "its probabilities add up to more than 1")
        return token
