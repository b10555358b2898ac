"""One of a server's models, found by its name."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from ..errors import truncate_words
from .client import EndpointClient
from .errors import EndpointError
from .responses import CompletionResponse, ModelCard, ModelList

# What a converted file's name adds to the model's, as in "-Q4_K_M.gguf".
_GGUF_SUFFIX = re.compile(r"([-._](b?f16|f32|i?q\d\w*))?\.gguf$", re.IGNORECASE)


class ServedModel:
    """Sends completion requests to one model.

    Attributes:
        card: Its entry in the server's list of models. Without such a list, it has only the `id`.
    """

    def __init__(self, client: EndpointClient, name: str) -> None:
        """Raise `EndpointError` unless the server lists `name`. Some servers would answer to any name."""
        self.client = client
        self.name = name
        try:
            cards = client.request("models", ModelList)["data"]
        except EndpointError as error:
            if not error.is_unsupported_route:
                raise
            cards = [{"id": name}]
        self.card = self._find_card(cards)
        root = self.card.get("root")  # vLLM answers with the first of a model's names
        self._other_names = [card["id"] for card in cards if root and card.get("root") == root]

    @property
    def label(self) -> str:
        """The subject of an error message."""
        return f"The server at {self.client.base_url}"

    def request_completion(
        self, body: Mapping[str, Any], *, route: str = "completions", choice_count: int = 1
    ) -> CompletionResponse:
        """Return the response to `body`, with its `choice_count` choices in the order of the prompts."""
        model_id = self.card["id"]
        response = self.client.request(route, CompletionResponse, {"model": model_id, **body})
        choices = response["choices"]
        choices.sort(key=lambda choice: choice.get("index", 0))
        if [choice.get("index", index) for index, choice in enumerate(choices)] != list(range(choice_count)):
            raise EndpointError(f"{self.label} returned {len(choices)} choices for {choice_count} prompts.")
        actual_id = response.get("model") or model_id
        is_version = re.fullmatch(rf"{re.escape(model_id)}([:@].*|-[\d-]+)?", actual_id)
        if not is_version and actual_id not in self._other_names:
            raise EndpointError(
                f"{self.label} answered with the model {self.client.redact(actual_id)[:200]!r} instead of "
                f"{self.name!r}. Pass the name of a model that it serves to --model."
            )
        return response

    def _find_card(self, cards: Sequence[ModelCard]) -> ModelCard:
        matches = [card for card in cards if self.name in (card["id"], *(card.get("aliases") or ()))]
        base_name = PurePosixPath(self.name).name.casefold()
        matches = matches or [card for card in cards if base_name in _list_gguf_names(card["id"])]
        if len({card["id"] for card in matches}) != 1:
            listing = truncate_words(self.client.redact(", ".join(card["id"] for card in cards))) or "none"
            raise EndpointError(
                f"{self.label} has no model {self.name!r}. Pass one of its models to --model: {listing}."
            )
        return matches[0]


def _list_gguf_names(model_id: str) -> list[str]:
    """Return a GGUF file's name in full, without the extension, and without the quantization suffix too."""
    path = PurePosixPath(model_id.casefold())
    return [path.name, path.stem, _GGUF_SUFFIX.sub("", path.name)] if path.suffix == ".gguf" else []
