"""Turns statements into the prompts that a local model would get: a start token, then the text's tokens."""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from ..errors import ModelError
from ..identity import hash_tokenizer
from ..models.files import ModelFiles
from ..models.loading import handle_load_errors
from ..tokenization.cloze import Cloze, insert_placeholders
from ..tokenization.prompt_encoders import CausalEncoder
from ..tokenization.text_tokenizer import load_auto_tokenizer
from ..tokenization.words import encode_word
from .config import TokenizerSpec
from .dialect import ServedPrompt
from .echo import EchoDialect
from .llama_cpp import LlamaCppDialect

_SPECIAL_TOKEN_SPELLING = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


class PromptBuilder(ABC):
    """Encodes texts for a served model.

    Attributes:
        origin: The tokenizer's Hub id or directory, or None for the server's own.
        tokenizer: The transformers tokenizer, or None for the server's own.
        identity: Everything about it that determines a prompt.
    """

    origin: str | None = None
    tokenizer: Any = None
    identity: Any
    max_tokens = sys.maxsize

    @abstractmethod
    def prepare_clozes(self, clozes: Sequence[Cloze]) -> Sequence[Cloze]:
        """Return `clozes` ready to be filled and passed to `build_prompts`."""

    @abstractmethod
    def build_prompts(self, texts: Sequence[str]) -> Sequence[ServedPrompt]: ...

    @abstractmethod
    def encode_option(self, answer: str) -> Sequence[int]:
        """Return a sequence that is equal for two answers only if the model cannot tell them apart."""

    def has_unknown_tokens(self, answer: str) -> bool:
        return False


class LocalPromptBuilder(PromptBuilder):
    """Uses a transformers tokenizer, as the local model does."""

    def __init__(self, spec: TokenizerSpec, runs_directory: Path | None) -> None:
        tokenizer: Any = load_auto_tokenizer(spec, runs_directory) if isinstance(spec, str | Path) else spec
        location = tokenizer.name_or_path
        if location and Path(location).is_dir():
            location = str(Path(location).absolute())
        elif isinstance(spec, str):
            location = spec  # with its revision
        self.origin = location or type(tokenizer).__name__
        config = None
        if tokenizer.bos_token_id is None:
            with handle_load_errors(f"Cannot read the start token from the config of {self.origin}"):
                config = ModelFiles(location).load_config()
        self.tokenizer = tokenizer
        self._encoder = CausalEncoder(tokenizer, config)
        self._encode_option = cache(partial(encode_word, tokenizer))
        self.identity = [hash_tokenizer(tokenizer), self._encoder.prefix_ids]
        self.max_tokens = int(min(tokenizer.model_max_length, sys.maxsize))
        if not self._encoder.prefix_ids:
            raise ModelError(
                f"The tokenizer of {self.origin} has no start or end token, which a server needs."
            )

    def prepare_clozes(self, clozes: Sequence[Cloze]) -> Sequence[Cloze]:
        return insert_placeholders(self.tokenizer, clozes, add_special_tokens=False)

    def build_prompts(self, texts: Sequence[str]) -> Sequence[ServedPrompt]:
        return self._encoder.encode_sequences(texts)

    def encode_option(self, answer: str) -> Sequence[int]:
        return self._encode_option(answer)

    def has_unknown_tokens(self, answer: str) -> bool:
        return self.tokenizer.unk_token_id in self.encode_option(answer)


class _ServerPromptBuilder(PromptBuilder):
    """Uses the server's tokenizer, which cannot tell a template's special tokens from a subject's text."""

    def __init__(self) -> None:
        self._plain_spellings: set[str] = set()

    @abstractmethod
    def _is_special_token(self, spelling: str) -> bool: ...

    def prepare_clozes(self, clozes: Sequence[Cloze]) -> Sequence[Cloze]:
        return clozes

    def _check_no_special_tokens(self, texts: Sequence[str]) -> None:
        for spelling in sorted(
            set(_SPECIAL_TOKEN_SPELLING.findall("\n".join(texts))) - self._plain_spellings
        ):
            if self._is_special_token(spelling):
                raise ModelError(
                    f"A statement contains the special token {spelling[:60]!r}, which needs the model's own "
                    "tokenizer. Pass its Hub id or directory to --tokenizer."
                )
            self._plain_spellings.add(spelling)


class LlamaCppPromptBuilder(_ServerPromptBuilder):
    """Uses llama.cpp's `/tokenize`."""

    def __init__(self, dialect: LlamaCppDialect) -> None:
        super().__init__()
        self._dialect = dialect
        self._encode_option = cache(partial(dialect.tokenize, parse_special=False))
        # For a file without a start token, llama.cpp names an ordinary token.
        spellings = [dialect.properties.get("bos_token"), dialect.properties.get("eos_token")]
        start_token = next(filter(self._is_special_token, filter(None, spellings)), None)
        if start_token is None:
            raise ModelError("it has no start or end token")
        self._prefix_ids = dialect.tokenize(start_token, parse_special=True)[-1:]
        self.identity = ["llama.cpp", self._prefix_ids]

    def _is_special_token(self, spelling: str) -> bool:
        tokenize = partial(self._dialect.tokenize, spelling)
        return tokenize(parse_special=True) != tokenize(parse_special=False)

    def build_prompts(self, texts: Sequence[str]) -> Sequence[ServedPrompt]:
        self._check_no_special_tokens(texts)
        tokenize = partial(self._dialect.tokenize, parse_special=False)
        return [self._prefix_ids + ids for ids in self._dialect.model.client.map_requests(tokenize, texts)]

    def encode_option(self, answer: str) -> Sequence[int]:
        return self._encode_option(f" {answer}")


class TextPromptBuilder(_ServerPromptBuilder):
    """Sends text, which is correct only if the server adds a start token."""

    identity = "text"

    def __init__(self, dialect: EchoDialect) -> None:
        super().__init__()
        self._dialect = dialect

    def _is_special_token(self, spelling: str) -> bool:
        (echo,) = self._dialect.echo_prompts([f"a{spelling}"])
        return spelling in echo.tokens[1:]

    def build_prompts(self, texts: Sequence[str]) -> Sequence[ServedPrompt]:
        self._check_no_special_tokens(texts)
        return texts

    def encode_option(self, answer: str) -> Sequence[int]:
        return answer.encode()
