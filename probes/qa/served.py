"""A model behind `--endpoint` that generates answers, whether or not its server can score a text."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from operator import eq
from typing import Any

from ...core.endpoint.client import EndpointClient
from ...core.endpoint.errors import EndpointError, TokenizerMismatchError
from ...core.endpoint.generation import ServedGenerator
from ...core.endpoint.prompt_builders import LocalPromptBuilder
from ...core.endpoint.scorer import ServedScorer
from ...core.endpoint.served_model import ServedModel
from ...core.endpoint.signature import CALIBRATION_TEXTS
from ...core.errors import ModelError
from ...core.generation.outputs import Generation
from ...core.identity import get_library_versions, hash_tokenizer
from ...core.io.hashing import hash_json
from ...core.logs import get_logger
from ...core.models.precision import Precision
from ...core.result_schemas import ModelProvenance, ModelSettings
from ...core.runs import Run
from ...core.terminal import ProgressCallback
from ...core.tokenization.chat import has_chat_template
from ...core.tokenization.text_tokenizer import load_auto_tokenizer
from ..model_handle import BaseModelHandle
from ..served_handle import SERVED_PRECISION, ServedModelHandle
from .config import QaConfig
from .prompts import QaPromptEncoder, ServerPromptEncoder, TokenPromptEncoder

logger = get_logger(__name__)

_SIGNATURE_TOKEN_COUNT = 2  # of each calibration text; few, so that a server's noise rarely changes one


@dataclass(frozen=True, kw_only=True)
class ServedGenerationHandle(BaseModelHandle):
    """If the server can score, its `fingerprint` is that of `ServedModelHandle`, so both can share a run.

    Otherwise it is a hash of the model's name and of a few greedy continuations.
    """

    model: ServedModel
    generator: ServedGenerator
    scorer: ServedScorer | None
    encoder: QaPromptEncoder
    tokenizer_hash: str | None
    tokenizer_origin: str | None
    context_length: int

    @classmethod
    def prepare(cls, model_name: str, name: str, config: QaConfig) -> ServedGenerationHandle:
        """Connect to the server, and find out how to prompt the model.

        Raises:
            EndpointError: If the server is unavailable, or lacks the model.
            ModelError: If the tokenizer cannot be loaded, or its chat template is needed and unusable.
            InputError: If the run belongs to another model.
        """
        model = ServedModel(EndpointClient(config), model_name)
        generator, runs_directory = ServedGenerator(model), config.runs_directory
        run = None if runs_directory is None else Run(runs_directory, name)
        scoring_handle = _prepare_scoring_handle(model, name, config)
        scorer = scoring_handle.scorer if scoring_handle else None
        tokenizer: Any = config.endpoint_tokenizer
        origin = None
        if scorer and isinstance(scorer.prompt_builder, LocalPromptBuilder):
            tokenizer, origin = scorer.prompt_builder.tokenizer, scorer.prompt_builder.origin
        elif tokenizer is not None:
            if not callable(tokenizer):
                tokenizer = load_auto_tokenizer(tokenizer, runs_directory)
            origin = tokenizer.name_or_path or type(tokenizer).__name__

        use_chat = config.chat_template
        if scoring_handle:
            fingerprint = scoring_handle.fingerprint
        else:
            continuations, is_chat_only = _generate_signature(generator)
            fingerprint = hash_json(["generated", model.card["id"], model.card.get("root"), continuations])
            if is_chat_only and use_chat is False:
                raise EndpointError(f"{model.label} has only chat completions. Omit --no-chat-template.")
            if is_chat_only:
                tokenizer, origin, use_chat = None, None, True
            elif tokenizer is not None and not _accepts_token_ids(generator, tokenizer, continuations):
                logger.warning(f"{model.label} does not accept the token ids of {origin}, so it gets text.")
                use_chat = has_chat_template(tokenizer) if use_chat is None else use_chat
                tokenizer = origin = None
            if run:
                run.check_ownership(None, fingerprint)

        encoder: QaPromptEncoder = ServerPromptEncoder(config.protocol, is_chat=bool(use_chat))
        if tokenizer is not None:
            encoder = TokenPromptEncoder(
                config.protocol, tokenizer, model_name, use_chat=use_chat, is_causal=True
            )
        elif use_chat is None:
            logger.warning(
                f"The tokenizer of {model_name} is unknown, so no chat template is applied. "
                "For a chat model, pass --tokenizer or --chat-template."
            )
        context_lengths = [model.card.get("max_model_len"), tokenizer and tokenizer.model_max_length]
        if scorer and not context_lengths[0]:
            context_lengths.append(scorer.dialect.max_tokens)
        return cls(
            name=name,
            run=run,
            fingerprint=fingerprint,
            model=model,
            generator=generator,
            scorer=scorer,
            encoder=encoder,
            tokenizer_hash=tokenizer and hash_tokenizer(tokenizer),
            tokenizer_origin=origin,
            context_length=int(min([sys.maxsize, *filter(None, context_lengths)])),
        )

    @property
    def label(self) -> str:
        return self.model.name

    def generate(
        self,
        prompts: Sequence[Any],
        *,
        max_new_tokens: int,
        stop: Sequence[str] = (),
        on_progress: ProgressCallback = lambda _: None,
    ) -> list[Generation]:
        """Return each prompt's continuation, or raise `EndpointError`, also if the server's model changed."""
        generations = self.generator.generate(prompts, max_new_tokens=max_new_tokens, stop=stop)
        if self.scorer:
            self.scorer.check_model_unchanged()
        on_progress(len(prompts))
        return generations

    def resolve_precision(self, requested: Precision) -> str:
        return SERVED_PRECISION

    def describe_setup(self, precision: str) -> ModelSettings:
        setup = [self.fingerprint, self.tokenizer_hash, self.context_length]
        return {"precision": precision, "model_sha256": hash_json(setup)[:16]}

    def describe_provenance(self) -> ModelProvenance:
        client = self.model.client
        return {
            "model": self.model.name,
            "in_memory": False,
            "kind": "causal",
            "fingerprint": self.fingerprint,
            "versions": get_library_versions(),
            "endpoint": {
                "url": client.redact(client.base_url),
                "server": client.redact(self.model.card.get("owned_by") or "") or None,
                "method": "generation",
                "tokenizer": self.tokenizer_origin,
                "noise": self.scorer.signature["noise"] if self.scorer else 0.0,
            },
        }


def _prepare_scoring_handle(model: ServedModel, name: str, config: QaConfig) -> ServedModelHandle | None:
    """Return the handle of a server that can score, which also verifies the tokenizer, or else None."""
    try:
        return ServedModelHandle.prepare(model.name, name, config, config.runs_directory)
    except TokenizerMismatchError:
        raise
    except (EndpointError, ModelError) as error:
        logger.debug(f"{model.name} is identified by its generations, because scoring failed: {error}")
        return None


def _generate_signature(generator: ServedGenerator) -> tuple[list[str], bool]:
    """Return the continuations of `CALIBRATION_TEXTS`, and whether the server has only the chat route."""
    try:
        return _generate_texts(generator, CALIBRATION_TEXTS), False
    except EndpointError as error:
        if not (error.is_unsupported_route or error.is_rejected_body):
            raise
    return _generate_texts(
        generator, [[{"role": "user", "content": text}] for text in CALIBRATION_TEXTS]
    ), True


def _accepts_token_ids(generator: ServedGenerator, tokenizer: Any, expected_texts: Sequence[str]) -> bool:
    """Return whether most of `CALIBRATION_TEXTS` have the same continuation as token ids and as text."""
    try:
        texts = _generate_texts(generator, tokenizer(list(CALIBRATION_TEXTS))["input_ids"])
    except EndpointError as error:
        if not error.is_rejected_body:
            raise
        return False
    return 2 * sum(map(eq, texts, expected_texts, strict=True)) > len(texts)


def _generate_texts(generator: ServedGenerator, prompts: Sequence[Any]) -> list[str]:
    return [item.text for item in generator.generate(prompts, max_new_tokens=_SIGNATURE_TOKEN_COUNT)]
