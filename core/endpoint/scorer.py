"""Scores statements through a server, with the numbers of `scoring.CausalScorer`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ModelError
from ..logs import get_logger
from ..statements import Statement, capitalize_statement
from ..tokenization.cloze import Cloze
from ..tokenization.contexts import encode_statements, get_context
from .config import TokenizerSpec
from .dialect import ScoringDialect, ServedPrompt, create_missing_logprobs_error
from .echo import EchoDialect, request_echo
from .errors import EndpointError, TokenizerMismatchError
from .llama_cpp import LlamaCppDialect
from .prompt_builders import LlamaCppPromptBuilder, LocalPromptBuilder, PromptBuilder, TextPromptBuilder
from .served_model import ServedModel
from .signature import CALIBRATION_TEXTS, is_same_model, measure_signature, score_together

logger = get_logger(__name__)


class ServedScorer:
    """The log-likelihood of each entire statement. It implements `OptionScorer`.

    Attributes:
        signature: The model's behavior on construction.
    """

    name = "log-likelihood"

    def __init__(
        self, model: ServedModel, tokenizer: TokenizerSpec | None = None, runs_directory: Path | None = None
    ) -> None:
        """Raise `EndpointError` or `ModelError` unless the server can give a local model's numbers."""
        self.dialect = _detect_dialect(model)
        self.prompt_builder = _select_prompt_builder(self.dialect, tokenizer, runs_directory)
        self.max_tokens = min(self.dialect.max_tokens, self.prompt_builder.max_tokens)
        self._calibration_prompts = self.prompt_builder.build_prompts(CALIBRATION_TEXTS)
        self.signature = measure_signature(self.dialect, self._calibration_prompts)

    def encode_option(self, answer: str) -> Sequence[int]:
        return self.prompt_builder.encode_option(answer)

    def has_unknown_tokens(self, answer: str) -> bool:
        return self.prompt_builder.has_unknown_tokens(answer)

    def scores(
        self, clozes: Sequence[Cloze], answers: Sequence[str], *, capitalize: bool = False
    ) -> np.ndarray:
        """Return [clozes, answers], with NaN for a statement that is too long.

        Raises:
            EndpointError: If a request fails, or the server's model is no longer that of `signature`.
        """
        statements = [
            (cloze, answer) for cloze in self.prompt_builder.prepare_clozes(clozes) for answer in answers
        ]
        if capitalize:
            statements = list(map(capitalize_statement, statements))
        prompts = self._build_prompts(statements)
        # Equal prompts are sent once, so that they tie exactly.
        sent_prompts = list(filter(self._fits_model, dict.fromkeys(prompt for prompt, _ in prompts)))
        values = dict(zip(sent_prompts, self.dialect.compute_log_probabilities(sent_prompts), strict=True))
        self.check_model_unchanged()
        # A server's values for a context vary between requests, so including them would change ranks.
        scores = [
            sum(values[prompt][start - 1 :]) if prompt in values else np.nan for prompt, start in prompts
        ]
        return np.array(scores, float).reshape(len(clozes), len(answers))

    def _build_prompts(self, statements: Sequence[Statement]) -> Sequence[tuple[ServedPrompt, int]]:
        """Return each statement's prompt, and the index of its first scored token."""
        build_prompts: Callable[[Sequence[str]], Any] = self.prompt_builder.build_prompts
        if not isinstance(self.prompt_builder, TextPromptBuilder):
            return encode_statements(build_prompts, statements)
        prompts = build_prompts([answer.join(cloze) for cloze, answer in statements])
        contexts = [get_context(cloze) for cloze, _ in statements]
        # The server does not reveal whether trailing whitespace joins the statement's first token.
        texts = list(filter(None, dict.fromkeys(map(str.rstrip, contexts))))
        counts = dict(zip(texts, map(len, self.dialect.compute_log_probabilities(texts)), strict=True))
        return [
            (prompt, 1 + counts.get(context.rstrip(), 0))
            for prompt, context in zip(prompts, contexts, strict=True)
        ]

    def _fits_model(self, prompt: ServedPrompt) -> bool:
        return isinstance(prompt, str) or len(prompt) <= self.max_tokens

    def check_model_unchanged(self) -> None:
        """Detect a server that was restarted with other weights between two retries."""
        dialect, prompts = self.dialect, self._calibration_prompts
        current = self.signature.copy()
        current["log_probabilities"] = score_together(dialect, prompts)
        # The second measurement includes the present noise, which grows with the server's load.
        if not is_same_model(self.signature, current) and not is_same_model(
            self.signature, measure_signature(dialect, prompts)
        ):
            raise EndpointError(
                f"{dialect.model.label} changed the model {dialect.model.name!r} during the evaluation: its "
                "log-probabilities differ for the same text. Restore the model, and repeat the command."
            )


def _detect_dialect(model: ServedModel) -> ScoringDialect:
    if model.card.get("owned_by") == "llamacpp":
        return LlamaCppDialect(model)
    try:
        response = request_echo(model, CALIBRATION_TEXTS[:1])
    except EndpointError as error:
        if not error.is_rejected_body:
            raise
        raise create_missing_logprobs_error(model, str(error)) from None
    logprobs = response["choices"][0].get("logprobs") or {}
    if len(logprobs.get("token_logprobs") or []) > 1:
        return EchoDialect(model)
    if any("id" in token for token in logprobs.get("content") or []):  # a proxy's list hides the owner
        return LlamaCppDialect(model)
    has_values = logprobs.get("token_logprobs") or logprobs.get("content")
    raise create_missing_logprobs_error(model, f"it ignores `{'echo' if has_values else 'logprobs'}`")


def _select_prompt_builder(
    dialect: ScoringDialect, tokenizer: TokenizerSpec | None, runs_directory: Path | None
) -> PromptBuilder:
    model = dialect.model
    if tokenizer is not None:
        return _check_vocabulary(dialect, LocalPromptBuilder(tokenizer, runs_directory))
    for create_builder in _list_builder_factories(dialect, runs_directory):
        try:
            builder = create_builder()
        except ModelError as error:
            logger.debug(model.client.redact(f"A tokenizer for {model.name} is unavailable: {error}"))
            continue
        if not isinstance(builder, TextPromptBuilder):
            return _check_vocabulary(dialect, builder)
        if _is_read_correctly(dialect, builder):
            return builder
    raise EndpointError(
        f"{model.label} adds no start token, so it would not score a statement's first token, and no "
        f"tokenizer was found for {model.name!r}. Pass the model's Hub id or directory to --tokenizer."
    )


def _list_builder_factories(
    dialect: ScoringDialect, runs_directory: Path | None
) -> Iterator[Callable[[], PromptBuilder]]:
    """Yield the sources of a tokenizer, best first. A bare name may be unrelated to the Hub's model."""
    model = dialect.model
    names = [model.client.redact(name) for name in (model.card.get("root"), model.name) if name]
    names = [name for name in dict.fromkeys(names) if not name.endswith(".gguf")]
    bare_names = [name for name in names if "/" not in name and not Path(name).is_dir()]
    yield from (partial(LocalPromptBuilder, name, runs_directory) for name in names if name not in bare_names)
    if isinstance(dialect, LlamaCppDialect):
        yield partial(LlamaCppPromptBuilder, dialect)
    elif isinstance(dialect, EchoDialect):
        yield partial(TextPromptBuilder, dialect)
    yield from (partial(LocalPromptBuilder, name, runs_directory) for name in bare_names)


def _is_read_correctly(dialect: ScoringDialect, builder: PromptBuilder) -> bool:
    return all(
        map(dialect.is_encoding, builder.build_prompts(CALIBRATION_TEXTS), CALIBRATION_TEXTS, strict=True)
    )


def _check_vocabulary(dialect: ScoringDialect, builder: PromptBuilder) -> PromptBuilder:
    try:
        if _is_read_correctly(dialect, builder):
            return builder
        cause = "it decodes them to another text"
    except EndpointError as error:
        if not error.is_rejected_body:
            raise
        cause = str(error).rstrip(".")
    raise TokenizerMismatchError(
        f"{dialect.model.label} does not accept the token ids of "
        f"{builder.origin or 'its own tokenizer'}: {cause}. "
        "Pass the served model's Hub id or directory to --tokenizer."
    )
