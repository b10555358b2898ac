"""The interface that hides how a server is asked for the log-probabilities of a given text."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

from .errors import EndpointError
from .served_model import ServedModel

# Token ids that begin with the start token, or a text to which the server adds it.
type ServedPrompt = tuple[int, ...] | str

_CLAMPED_LOG_PROBABILITY = -9999.0  # vLLM and OpenAI send this for an unknown or infinite value
_MAX_LOG_PROBABILITY = 1e-3  # above 0 by more than rounding error, a value is a logit


class ScoringDialect(ABC):
    """Reads exact log-probabilities from one kind of server.

    Attributes:
        name: The method, as results record it.
        max_tokens: The maximum length of a prompt that can be scored.
    """

    name: str
    max_tokens: int

    def __init__(self, model: ServedModel) -> None:
        self.model = model

    @abstractmethod
    def compute_log_probabilities(self, prompts: Sequence[ServedPrompt]) -> list[list[float]]:
        """Return, for each prompt, the log-probability of each token after the start token."""

    @abstractmethod
    def is_encoding(self, prompt: ServedPrompt, text: str) -> bool:
        """Return whether the server reads `prompt` as one start token followed by the ASCII `text`."""

    def _check_log_probability(self, value: float | None) -> float:
        if value is None or not _CLAMPED_LOG_PROBABILITY < value <= _MAX_LOG_PROBABILITY:
            raise EndpointError(
                f"{self.model.label} returned {'null' if value is None else value} as a token's "
                "log-probability, so it returns logits, clamps values or covers only the top tokens. "
                "Scoring needs the exact value for every token."
            )
        return value


def create_missing_logprobs_error(model: ServedModel, cause: str) -> EndpointError:
    return EndpointError(
        f"{model.label} does not return the log-probabilities of a prompt (`echo` with `logprobs`): "
        f"{cause.rstrip('.')}. Serve the model with vLLM, SGLang or llama.cpp, or omit --endpoint."
    )


def select_alphanumerics(text: str) -> str:
    """Return the ASCII letters and digits. Servers differ in how they spell spaces and partial characters."""
    return re.sub(r"[^a-z0-9]", "", text.lower())
