"""The interface between a task and a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Final, Protocol

import numpy as np
import torch
from torch import Tensor

from ....core.backends.base import REFERENCE_PATH
from ....core.backends.trainable import TrainingBackend
from ....core.data.encoding import ModelInputs
from ....core.errors import ModelError
from ....core.models.context_length import get_max_tokens
from ....core.models.kinds import get_model_kind
from ....core.models.precision import Precision
from ....core.models.source import ModelSource
from ....core.terminal import ProgressCallback
from ..config import MIN_LENGTH
from ..splits import TaskSplits
from ..tasks.base import FinetuneTask


@dataclass(frozen=True)
class TokenizationConfig:
    tokenizer: Any
    max_length: int
    use_token_types: bool

    @classmethod
    def from_model(cls, model: Any, tokenizer: Any, max_length: int, model_label: str) -> TokenizationConfig:
        """Return the config for `model`, with `max_length` reduced to what the model accepts."""
        max_length = min(max_length, get_max_tokens(model, tokenizer))
        if max_length < MIN_LENGTH:
            raise ModelError(f"{model_label} takes {max_length} tokens. A task needs at least {MIN_LENGTH}.")
        # Some RoBERTa models have BERT's tokenizer, and no embedding for its second token type.
        is_masked = get_model_kind(model.config) == "masked"
        return cls(tokenizer, max_length, is_masked and getattr(model.config, "type_vocab_size", 2) > 1)


@dataclass(frozen=True)
class TrainingFeatures:
    inputs: ModelInputs
    targets: np.ndarray  # one row per sequence of `inputs`
    truncation_counts: dict[str, int]  # stored in `provenance.training`


class EvaluationFeatures(Protocol):
    @property
    def work_size(self) -> int:
        """The total of the amounts that `TaskPredictor.predict` reports as progress."""


@dataclass(frozen=True)
class EncodedExamples:
    """One input sequence per example."""

    inputs: ModelInputs
    is_truncated: np.ndarray

    @property
    def work_size(self) -> int:
        return int(self.inputs.lengths.sum())


class TaskPredictor[Features: EvaluationFeatures](ABC):
    """Runs a frozen model. The attributes describe its backend, for a result's provenance."""

    path: str = REFERENCE_PATH
    precision: Precision = "fp32"
    fallback_reason: str | None = None

    @abstractmethod
    def predict(self, features: Features, on_progress: ProgressCallback) -> np.ndarray:
        """Return the model's outputs, for `TaskFormat.decode_outputs`."""


class TaskFormat[Task: FinetuneTask[Any, Any], Features: EvaluationFeatures](ABC):
    """Evaluates a model on a task. The methods are called in the order of their definition."""

    name: ClassVar[str | None]  # the setting `form`; None for a task head

    def __init__(self, task: Task) -> None:
        self.task: Final = task

    @abstractmethod
    def load_trained_model(self, source: ModelSource) -> Any:
        """Return the model of `source`, ready for evaluation. One in memory is not copied."""

    @abstractmethod
    def validate(self, model_config: Any, tokenization: TokenizationConfig) -> None:
        """Raise `InputError` or `ModelError` if the options or the model do not suit this format."""

    def get_settings(self, splits: TaskSplits[Any], tokenization: TokenizationConfig) -> dict[str, Any]:
        """Return the settings that are specific to this task and format."""
        return self.task.get_settings(splits, tokenization.max_length)

    @abstractmethod
    def create_predictor(
        self, model: Any, tokenizer: Any, device: torch.device, precision: Precision
    ) -> TaskPredictor[Features]: ...

    @abstractmethod
    def encode_examples(self, examples: Sequence[Any], tokenization: TokenizationConfig) -> Features: ...

    @abstractmethod
    def decode_outputs(
        self, outputs: np.ndarray, features: Features, examples: Sequence[Any], tokenizer: Any
    ) -> Any:
        """Return one split's predictions, for `FinetuneTask.compute_scores`."""


class TrainableFormat[Task: FinetuneTask[Any, Any], Features: EvaluationFeatures, Backend: TrainingBackend](
    TaskFormat[Task, Features]
):
    """A format in which a model can also be fine-tuned."""

    model_head: ClassVar[str]  # the suffix of its `AutoModel` class

    @abstractmethod
    def build_model(self, source: ModelSource, tokenizer: Any, seed: int) -> Any:
        """Return an fp32 model on the CPU to train, which shares no memory with `source`."""

    @abstractmethod
    def build_training_features(self, tokenization: TokenizationConfig) -> TrainingFeatures: ...

    @abstractmethod
    def create_backend(self, model: Any, tokenizer: Any, precision: Precision) -> Backend: ...

    @abstractmethod
    def compute_loss(
        self, backend: Backend, features: TrainingFeatures, indices: np.ndarray, batch_indices: np.ndarray
    ) -> Tensor:
        """Return the contribution of the micro-batch `indices` to the mean loss of `batch_indices`.

        The values for all micro-batches and ranks add up to the batch's mean loss.
        """

    def compute_check_loss(self, backend: Backend, features: TrainingFeatures, indices: np.ndarray) -> Tensor:
        """Return the loss whose value and gradient the backend's self-check compares."""
        return self.compute_loss(backend, features, indices, indices)


type AnyTaskFormat = TaskFormat[FinetuneTask[Any, Any], Any]
type AnyTrainableFormat = TrainableFormat[FinetuneTask[Any, Any], Any, Any]


def load_language_model(source: ModelSource) -> Any:
    """Return the model of `source` with its masked, causal or text-to-text LM head."""
    source = replace(source, needs_lm_head=True, allows_any_kind=True)
    if source.in_memory:
        source.load_tokenizer(None)  # raises `ModelError` for a model with another head
    return source.load_model()
