"""The options of a probe that can use a server."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from annotated_types import Interval
lazy from transformers import PreTrainedTokenizerBase

from ..config import Config, Flag, get_option_specs
from ..errors import InputError
from .urls import API_KEY_VARIABLE, normalize_base_url

type TokenizerSpec = str | Path | PreTrainedTokenizerBase  # an alias does not import transformers


@dataclass(frozen=True, kw_only=True)
class EndpointConfig(Config):
    help_group = "Server"

    endpoint: Annotated[
        str | None,
        Flag(f"An OpenAI-compatible server that serves --model. Its key: ${API_KEY_VARIABLE}.", "URL"),
    ] = None
    endpoint_tokenizer: Annotated[
        TokenizerSpec | None,
        Flag("The served model's Hub id or directory. Default: from its name.", "MODEL", name="--tokenizer"),
    ] = None
    concurrency: Annotated[int, Flag("The maximum number of open requests.", "N"), Interval(ge=1, le=512)] = 8
    timeout: Annotated[float, Flag("The timeout of a request.", "SECONDS"), Interval(gt=0, le=86_400)] = 60
    max_retries: Annotated[
        int,
        Flag("Retries after a timeout, a lost connection, HTTP 429 or 5xx.", "N"),
        Interval(ge=0, le=1000),
    ] = 5

    def validate(self) -> None:
        super().validate()
        if self.endpoint is not None:
            object.__setattr__(self, "endpoint", normalize_base_url(self.endpoint))
            return
        for spec in get_option_specs(EndpointConfig):
            if getattr(self, spec.name) != spec.default:
                raise InputError(f"{spec.label} applies to a server. Pass --endpoint, or omit it.")
