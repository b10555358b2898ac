"""A model and a task that have been validated together, and the settings of their results."""

import re
from dataclasses import asdict, dataclass
from typing import Any, cast

from ...core.io.hashing import hash_json
from ...core.models.precision import Precision, resolve_precision
from ...core.nn.families import get_encoder_spec
from ...core.result_schemas import FinetuneSettings
from ..model_handle import ModelHandle
from .formats.base import AnyTaskFormat, AnyTrainableFormat, TokenizationConfig, TrainableFormat
from .formats.registry import select_format
from .formats.text_to_text import TextToTextFormat
from .tasks.base import EvaluationSet, FinetuneTask
from .weight_cache import CachedModelSource

# Its token ids reveal lowercasing, accent stripping and Unicode normalization.
_TOKENIZER_TEST_TEXT = "Ünï Paris, 1941 ﬁ 漢字"


@dataclass(frozen=True)
class ResultRequest:
    """One result to produce."""

    evaluation_set: EvaluationSet[Any]
    settings: FinetuneSettings


@dataclass(frozen=True, kw_only=True)
class FinetuneJob:
    handle: ModelHandle
    source: CachedModelSource  # the source of `handle`
    task_format: AnyTaskFormat
    tokenization: TokenizationConfig
    precision: Precision
    behavior_hash: str

    @classmethod
    def prepare(
        cls, handle: ModelHandle, source: CachedModelSource, task: FinetuneTask[Any, Any]
    ) -> FinetuneJob:
        """Raise `InputError` or `ModelError` if the model cannot perform `task`. The job holds no model."""
        config = task.config
        task_format = select_format(task, handle.config)
        model = _load_initial_model(task_format, handle, seed=0)
        tokenization = TokenizationConfig.from_model(
            model, handle.tokenizer, task.recipe.length, source.label
        )
        task_format.validate(model.config, tokenization)
        precision = resolve_precision(config.precision, handle.device)
        trains_as_text = isinstance(task_format, TextToTextFormat) and not config.eval_only
        has_optimized_backend = get_encoder_spec(model) or trains_as_text
        if not has_optimized_backend and (config.eval_only or precision == "int16"):
            precision = "fp32"
        return cls(
            handle=handle,
            source=source,
            task_format=task_format,
            tokenization=tokenization,
            precision=precision,
            behavior_hash=_hash_behavior(model.config, tokenization),
        )

    @property
    def task(self) -> FinetuneTask[Any, Any]:
        return self.task_format.task

    @property
    def trainable_format(self) -> AnyTrainableFormat:
        assert isinstance(self.task_format, TrainableFormat)
        return self.task_format

    def load_model(self, seed: int) -> Any:
        """Return the model to train or, with `eval_only`, to evaluate, and clear the weight cache.

        Raises:
            ModelError: If the checkpoint was modified after validation.
        """
        model = _load_initial_model(self.task_format, self.handle, seed)
        self.handle.load_model()  # verifies the fingerprint of the cached tensors
        self.source.clear_cache()
        return model

    def build_requests(self, seed: int) -> list[ResultRequest]:
        """Return a request for each of the task's evaluation sets."""
        return [
            ResultRequest(evaluation_set, self._build_settings(evaluation_set, seed))
            for evaluation_set in self.task.evaluation_sets
        ]

    def _build_settings(self, evaluation_set: EvaluationSet[Any], seed: int) -> FinetuneSettings:
        recipe, eval_only = self.task.recipe, self.task.config.eval_only
        settings: dict[str, Any] = {"eval_only": eval_only}
        if eval_only:
            settings["length"] = recipe.length
        else:
            settings |= asdict(recipe) | {"epochs": None if recipe.steps else recipe.epochs}
        if self.task_format.name:
            settings["form"] = self.task_format.name
        if evaluation_set.transfer_name:
            settings["transfer"] = evaluation_set.transfer_name
        settings |= self.task_format.get_settings(evaluation_set.splits, self.tokenization)
        settings |= evaluation_set.splits.hashes
        settings |= self.handle.describe_setup(self.precision)
        settings["model"] = self.behavior_hash
        if not eval_only:
            settings["seed"] = seed
        return cast(FinetuneSettings, settings)


def _load_initial_model(task_format: AnyTaskFormat, handle: ModelHandle, seed: int) -> Any:
    if isinstance(task_format, TrainableFormat) and not task_format.task.config.eval_only:
        return task_format.build_model(handle.source, handle.tokenizer, seed)
    return task_format.load_trained_model(handle.source)


def _hash_behavior(model_config: Any, tokenization: TokenizationConfig) -> str:
    """Return the setting `model`: a hash of the dropout rates, pooling, tokenization and maximum length."""
    config_fields = {
        name: value
        for name, value in model_config.to_dict().items()
        if re.search("dropout|pdrop|pooling", name)
    }
    encoding = tokenization.tokenizer(_TOKENIZER_TEST_TEXT, _TOKENIZER_TEST_TEXT)
    return hash_json([config_fields, dict(encoding), tokenization.max_length])[:16]
