"""`probe qa`: selects how each model answers, and evaluates it."""

import sys
from collections.abc import Iterator
from typing import Any

from ...core.errors import InputError, ModelError
from ...core.models.context_length import get_max_tokens
from ...core.models.kinds import get_model_kind
from ...core.models.source import ModelSource
from ...core.models.wrappers import unwrap_model
from ...core.records import Result
from ..base import Evaluation, Probe
from ..config import MultiModelArguments
from ..context import EvaluationContext
from ..model_handle import ModelHandle
from ..served_handle import SERVED_PRECISION, resolve_served_models
from .answering import GenerationAnswerer, resolve_max_new_tokens
from .config import QaConfig
from .data import QaData, load_qa_data, locate_sources
from .display import print_qa_result
from .prompts import TokenPromptEncoder
from .protocols import POPQA
lazy from ...core.generation.generator import Generator
lazy from ...core.scoring import make_scorer
lazy from .evaluation import AnsweringSetup, evaluate_questions
lazy from .ranking import RankingAnswerer
lazy from .served import ServedGenerationHandle

LOCAL_SHARD_QUESTIONS = 1024  # many batches, since the last steps of a shard run on a shrinking one
SERVED_SHARD_QUESTIONS = 256  # bounds the work that a failed request loses


class QaProbe(Probe[QaConfig, QaData]):
    """Ask a model questions: PopQA, NQ-open, TriviaQA or your own.

    Example: probe qa nq-open --model gpt2 --num-fewshot 5 --limit 100
    """

    name = "qa"
    config_class = QaConfig

    def resolve_models(self, models: MultiModelArguments) -> dict[str, ModelSource]:
        return resolve_served_models(models) if self.config.endpoint else super().resolve_models(models)

    def download_data(self) -> None:
        self._sources = locate_sources(self.config)

    def load_data(self) -> QaData:
        return load_qa_data(self.config, self._sources)

    def prepare_model(self, source: ModelSource, name: str, *, is_only_model: bool) -> Any:
        if self.config.endpoint:
            return ServedGenerationHandle.prepare(source.location, name, self.config)
        handle = super().prepare_model(source, name, is_only_model=is_only_model)
        if get_model_kind(handle.config) == "masked":
            self._check_can_rank(handle.label)
        else:
            self._create_encoder(handle)  # raises for a missing or broken chat template
        return handle

    def evaluate(self, data: QaData, context: EvaluationContext) -> Iterator[Evaluation]:
        if self.config.endpoint:
            setup = self._set_up_server(context.handle)
        elif get_model_kind(context.handle.config) == "masked":
            setup = self._set_up_ranking(data, context)
        else:
            setup = self._set_up_generation(context)
        yield evaluate_questions(self.config, data, setup, context)

    def print_result(self, result: Result) -> None:
        print_qa_result(result)

    def _check_can_rank(self, label: str) -> None:
        config = self.config
        if config.protocol is not POPQA:
            raise ModelError(
                f"{label} is a masked model, which cannot generate an answer. Use a causal or text-to-text "
                "model, or rank answers with `probe qa popqa` or `probe facts`."
            )
        options = {
            "--num-fewshot": config.num_fewshot,
            "--examples": config.examples is not None,
            "--chat-template": config.chat_template,
            "--max-new-tokens": config.max_new_tokens,
        }
        if flags := [flag for flag, value in options.items() if value]:
            raise InputError(f"{label} is a masked model, which ranks answers. Omit {flags[0]}.")

    def _create_encoder(self, handle: ModelHandle) -> TokenPromptEncoder:
        return TokenPromptEncoder(
            self.config.protocol,
            handle.tokenizer,
            handle.label,
            use_chat=self.config.chat_template,
            is_causal=get_model_kind(handle.config) == "causal",
        )

    def _set_up_generation(self, context: EvaluationContext) -> AnsweringSetup:
        handle, model, protocol = context.handle, context.load_model(), self.config.protocol
        generator = Generator(model, handle.tokenizer, device=handle.device, precision=self.config.precision)
        context_length = get_max_tokens(unwrap_model(model), handle.tokenizer)
        if get_model_kind(handle.config) == "text-to-text" and context_length >= protocol.max_new_tokens:
            context_length = sys.maxsize  # the prompt and the answer do not share positions
        max_new_tokens = resolve_max_new_tokens(protocol, self.config.max_new_tokens, context_length)
        encoder = self._create_encoder(handle)
        answerer = GenerationAnswerer(
            protocol,
            encoder,
            generator.generate,
            max_new_tokens=max_new_tokens,
            max_prompt_length=generator.get_max_prompt_length(max_new_tokens),
            shard_size=LOCAL_SHARD_QUESTIONS,
        )
        return AnsweringSetup(
            answerer,
            generator.precision,
            generator.describe_backend(),
            is_chat=encoder.is_chat,
            max_new_tokens=max_new_tokens,
            identity=[encoder.identity, sorted(generator.end_token_ids)],
        )

    def _set_up_server(self, handle: Any) -> AnsweringSetup:
        protocol = self.config.protocol
        max_new_tokens = resolve_max_new_tokens(protocol, self.config.max_new_tokens, handle.context_length)
        answerer = GenerationAnswerer(
            protocol,
            handle.encoder,
            handle.generate,
            max_new_tokens=max_new_tokens,
            max_prompt_length=handle.context_length - max_new_tokens,
            shard_size=SERVED_SHARD_QUESTIONS,
        )
        return AnsweringSetup(
            answerer,
            SERVED_PRECISION,
            {},
            is_chat=handle.encoder.is_chat,
            max_new_tokens=max_new_tokens,
            identity=handle.encoder.identity,
        )

    def _set_up_ranking(self, data: QaData, context: EvaluationContext) -> AnsweringSetup:
        scorer = make_scorer(
            context.load_model(),
            context.handle.tokenizer,
            scoring="masks",
            device=context.handle.device,
            precision=self.config.precision,
        )
        predictor = scorer.predictor
        return AnsweringSetup(
            RankingAnswerer(data, scorer), predictor.precision, predictor.describe_backend(), scorer.name
        )
