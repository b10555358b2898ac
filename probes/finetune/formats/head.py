"""Tasks with a head on the model's body: sequence classification for GLUE, span extraction for SQuAD."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn

from ....core.backends.heads import HeadPredictor, compute_head_logits
from ....core.backends.trainable import EncoderTrainingBackend
from ....core.data.encoding import SpecialTokenTemplate, TokenizedTexts, truncate_lengths
from ....core.data.samplers import compute_row_positions
from ....core.errors import InputError, ModelError
from ....core.models.kinds import has_head
from ....core.models.layout import WEIGHTS_FILE
from ....core.models.loading import handle_load_errors, use_seed
from ....core.models.precision import Precision
from ....core.models.source import ModelSource
from ....core.nn.packing import to_device
from ....core.terminal import ProgressCallback
from ..tasks.base import FinetuneTask
from ..tasks.glue import GluePredictions, GlueTask
from ..tasks.glue_data import GlueExample
from ..tasks.squad import SpanPredictions, SquadTask
from ..tasks.squad_data import SquadExample
from .base import EncodedExamples, TaskPredictor, TokenizationConfig, TrainableFormat, TrainingFeatures
from .windows import ContextWindows

_TASK_HEADS = (
    "ForSequenceClassification",
    "ForQuestionAnswering",
    "ForTokenClassification",
    "ForMultipleChoice",
)


def get_saved_task_heads(model_config: Any) -> list[str]:
    """Return the class names in a config's `architectures` that have a task head."""
    return [name for name in model_config.architectures or [] if name.endswith(_TASK_HEADS)]


def get_head_directory_name(task_name: str) -> str:
    """Return the subdirectory in which a multitask model stores the head of a task."""
    return f"head-{task_name}"


def find_multitask_head(source: ModelSource, task_name: str) -> Path | None:
    return source.get_saved_file(get_head_directory_name(task_name), WEIGHTS_FILE)


class _LogitsPredictor(TaskPredictor[EncodedExamples | ContextWindows]):
    def __init__(self, predictor: HeadPredictor, output_indices: list[int], *, is_per_token: bool) -> None:
        self._predictor = predictor
        self._output_indices = output_indices
        self._is_per_token = is_per_token
        self.path = predictor.path
        self.precision = predictor.precision
        self.fallback_reason = predictor.fallback_reason

    def predict(
        self, features: EncodedExamples | ContextWindows, on_progress: ProgressCallback
    ) -> np.ndarray:
        logits = self._predictor.compute_logits(features.inputs, on_progress, per_token=self._is_per_token)
        return logits[:, self._output_indices]


class HeadFormat[Task: FinetuneTask[Any, Any], Features: EncodedExamples | ContextWindows](
    TrainableFormat[Task, Features, EncoderTrainingBackend]
):
    """Uses transformers' own head for the model's family."""

    name = None
    is_per_token: ClassVar[bool]  # whether there are logits for each token, or for each sequence

    @abstractmethod
    def _sum_losses(self, logits: Tensor, lengths: np.ndarray, targets: np.ndarray) -> Tensor:
        """Return the loss summed over the sequences of `lengths`."""

    def _get_output_indices(self, model_config: Any) -> list[int]:
        """Return the index among the model's logits of each of `task.output_names`."""
        return list(range(len(self.task.output_names)))

    def _get_config_overrides(self, model_config: Any, eos_token_id: int | None) -> dict[str, Any]:
        names = self.task.output_names
        overrides: dict[str, Any] = {
            "id2label": dict(enumerate(names)),
            "label2id": {name: index for index, name in enumerate(names)},
        }
        if not self.is_per_token:
            overrides["problem_type"] = "single_label_classification" if len(names) > 1 else "regression"
        # A causal classifier reads the last token before the padding, so it needs a padding id.
        if getattr(model_config, "pad_token_id", 0) is None:
            overrides["pad_token_id"] = eos_token_id
        return overrides

    def init_model(self, model_config: Any, tokenizer: Any) -> Any:
        """Return a model with this task's head, in which all weights are random."""
        model_config = copy.deepcopy(model_config)
        model_config.update(self._get_config_overrides(model_config, tokenizer.eos_token_id))
        with handle_load_errors(f"A {model_config.model_type} model has no head for {self.task.name}"):
            return getattr(transformers, f"AutoModel{self.model_head}").from_config(model_config)

    def build_model(self, source: ModelSource, tokenizer: Any, seed: int) -> Any:
        """Return the model with an output layer drawn from `seed`. A pretrained pooler is kept."""
        if source.in_memory and not isinstance(source.in_memory[0], transformers.PreTrainedModel):
            wrapper_name = type(source.in_memory[0]).__name__
            raise ModelError(f"{wrapper_name} is a wrapper. Pass the transformers model itself.")
        overrides = self._get_config_overrides(source.get_config(None), tokenizer.eos_token_id)
        with use_seed(seed):
            model, random_names = source.load_with_head(self.model_head, **overrides)
            model = copy.deepcopy(model)  # its tensors are views of a weight cache or of a mapped file
            body_prefix = f"{model.base_model_prefix}."
            missing_names = [
                name for name in random_names if name.startswith(body_prefix) and "pooler" not in name
            ]
            if missing_names:
                raise ModelError(
                    f"{source.label} lacks {len(missing_names)} of its encoder's weights, such as "
                    f"{missing_names[0]}, so they would be random. Use a complete checkpoint."
                )
            linear_names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
            output_name = linear_names[-1]
            if f"{output_name}.weight" not in random_names and not output_name.startswith(body_prefix):
                _reset_output_layer(model.get_submodule(output_name), model.config)  # trained on another task
        return model

    def load_trained_model(self, source: ModelSource) -> Any:
        if source.in_memory:
            model = source.in_memory[0]
            problems = [] if has_head(model, self.model_head) else [f"it is a {type(model).__name__}"]
        elif head_path := find_multitask_head(source, self.task.name):
            model, random_names = self._load_multitask_model(source, head_path)
            problems = [f"it lacks {name}" for name in random_names]
        else:
            model, random_names = source.load_with_head(self.model_head)
            # ModernBERT's heads all have the same tensor names, so only the class name distinguishes them.
            problems = [
                f"it was saved as a {class_name}"
                for class_name in get_saved_task_heads(model.config)
                if not class_name.endswith(self.model_head)
            ]
            problems += [f"it lacks {name}" for name in reversed(random_names)]
        if problems:
            raise ModelError(
                f"{source.label} has no trained head for {self.task.probe_name} ({problems[0]}), so its "
                "predictions would be random. Omit --eval-only to fine-tune it."
            )
        return model

    def _load_multitask_model(self, source: ModelSource, head_path: Path) -> tuple[Any, list[str]]:
        """Return the model with the head in `head_path`, and the names of the weights that are random."""
        model_config = source.get_config(None)
        overrides = self._get_config_overrides(model_config, getattr(model_config, "eos_token_id", None))
        model, random_names = source.load_with_head(self.model_head, **overrides)
        with handle_load_errors(f"Cannot read {head_path}"):
            head_weights = {name: tensor.float().clone() for name, tensor in load_file(head_path).items()}
            # Without `assign`, a pooler would be overwritten in the source's weight cache.
            model.load_state_dict(head_weights, strict=False, assign=True)
        return model, [name for name in random_names if name not in head_weights]

    def create_predictor(
        self, model: Any, tokenizer: Any, device: torch.device, precision: Precision
    ) -> TaskPredictor[Features]:
        predictor = HeadPredictor(model, tokenizer, device, precision)
        output_indices = self._get_output_indices(model.config)
        return _LogitsPredictor(predictor, output_indices, is_per_token=self.is_per_token)

    def create_backend(self, model: Any, tokenizer: Any, precision: Precision) -> EncoderTrainingBackend:
        return EncoderTrainingBackend(model, tokenizer, precision)

    def compute_loss(
        self,
        backend: EncoderTrainingBackend,
        features: TrainingFeatures,
        indices: np.ndarray,
        batch_indices: np.ndarray,
    ) -> Tensor:
        logits = self._compute_logits(backend, features, indices)
        loss = self._sum_losses(logits, features.inputs.lengths[indices], features.targets[indices])
        return loss / len(batch_indices)

    def compute_check_loss(
        self, backend: EncoderTrainingBackend, features: TrainingFeatures, indices: np.ndarray
    ) -> Tensor:
        """Return the mean loss, with the gradient of a mean logit.

        The loss's gradients for opposite labels, or for similar tokens, can cancel down to rounding error.
        """
        logits = self._compute_logits(backend, features, indices)
        loss = self._sum_losses(logits.detach(), features.inputs.lengths[indices], features.targets[indices])
        mean_logit = logits[:, 0].mean()
        return loss / len(indices) + (mean_logit - mean_logit.detach())

    def _compute_logits(
        self, backend: EncoderTrainingBackend, features: TrainingFeatures, indices: np.ndarray
    ) -> Tensor:
        return compute_head_logits(
            backend, features.inputs, indices, per_token=self.is_per_token, training=True
        )


def _reset_output_layer(layer: nn.Linear, model_config: Any) -> None:
    nn.init.normal_(layer.weight, std=getattr(model_config, "initializer_range", 0.02))
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


class ClassificationFormat(HeadFormat[GlueTask, EncodedExamples]):
    model_head = "ForSequenceClassification"
    is_per_token = False

    def validate(self, model_config: Any, tokenization: TokenizationConfig) -> None:
        self._get_output_indices(model_config)

    def _get_output_indices(self, model_config: Any) -> list[int]:
        """Match a fine-tuned model's labels to the task's classes by name, and never by position."""
        task = self.task
        if not task.config.eval_only:
            return super()._get_output_indices(model_config)
        names = [str(model_config.id2label[index]) for index in range(model_config.num_labels)]
        joined_names = ", ".join(names)[:200]
        if len(names) != len(task.output_names):
            raise ModelError(
                f"The model has {len(names)} outputs ({joined_names}), and {task.name} needs "
                f"{len(task.output_names)}."
            )
        matched_indices = task.spec.match_classes(names) if task.spec.classes else [0]
        if matched_indices and task.label_indices and matched_indices != task.label_indices:
            raise ModelError(f"--labels contradicts the model, whose outputs are named {joined_names}.")
        if indices := matched_indices or task.label_indices:
            return indices
        raise ModelError(
            f"The model's outputs are named {joined_names}, which are not {task.name}'s labels. If it was "
            f"trained on {task.name}, name them in its order, as in --labels {','.join(task.output_names)}."
        )

    def encode_examples(
        self, examples: Sequence[GlueExample], tokenization: TokenizationConfig
    ) -> EncodedExamples:
        tokenizer = tokenization.tokenizer
        text_columns = zip(*(example.texts for example in examples), strict=True)
        columns = [TokenizedTexts.encode(texts, tokenizer) for texts in text_columns]
        template = SpecialTokenTemplate(tokenizer, len(columns), with_types=tokenization.use_token_types)
        full_lengths = [column.counts for column in columns]
        lengths = truncate_lengths(full_lengths, tokenization.max_length - template.special_token_count)
        inputs = template.join(columns, [column.starts for column in columns], lengths)
        return EncodedExamples(inputs, np.sum(lengths, 0) < np.sum(full_lengths, 0))

    def decode_outputs(
        self, outputs: np.ndarray, features: EncodedExamples, examples: Sequence[GlueExample], tokenizer: Any
    ) -> GluePredictions:
        return GluePredictions(outputs, features.is_truncated)

    def build_training_features(self, tokenization: TokenizationConfig) -> TrainingFeatures:
        examples = self.task.splits.train
        encoded = self.encode_examples(examples, tokenization)
        counts = {"cut": int(encoded.is_truncated.sum())}
        return TrainingFeatures(encoded.inputs, self.task.get_labels(examples), counts)

    def _sum_losses(self, logits: Tensor, lengths: np.ndarray, targets: np.ndarray) -> Tensor:
        if self.task.spec.classes:
            return F.cross_entropy(logits, to_device(targets, logits.device), reduction="sum")
        return F.mse_loss(logits[:, 0], to_device(targets.astype(np.float32), logits.device), reduction="sum")


class SpanFormat(HeadFormat[SquadTask, ContextWindows]):
    model_head = "ForQuestionAnswering"
    is_per_token = True

    def validate(self, model_config: Any, tokenization: TokenizationConfig) -> None:
        max_length = tokenization.max_length
        if not tokenization.tokenizer.is_fast:
            raise ModelError("This model's tokenizer gives no character offsets, which SQuAD's answers need.")
        if (stride := self.task.get_stride(max_length)) > max_length // 2:
            raise InputError(
                f"--stride {stride} is more than half a window, and a window here has {max_length} tokens."
            )

    def encode_examples(
        self, examples: Sequence[SquadExample], tokenization: TokenizationConfig
    ) -> ContextWindows:
        tokenizer, max_length = tokenization.tokenizer, tokenization.max_length
        template = SpecialTokenTemplate(tokenizer, 2, with_types=tokenization.use_token_types)
        return ContextWindows(examples, tokenizer, template, max_length, self.task.get_stride(max_length))

    def decode_outputs(
        self, outputs: np.ndarray, features: ContextWindows, examples: Sequence[SquadExample], tokenizer: Any
    ) -> SpanPredictions:
        best = features.find_best_spans(outputs)
        # Stripped because a SentencePiece token includes the space before it.
        spans = [
            example.context[start:end].strip()
            for example, start, end in zip(examples, best.starts, best.ends, strict=True)
        ]
        return SpanPredictions(
            spans, best.null_margins, features.window_counts, features.is_truncated, features.stride
        )

    def build_training_features(self, tokenization: TokenizationConfig) -> TrainingFeatures:
        examples = self.task.splits.train
        windows = self.encode_examples(examples, tokenization)
        targets = windows.compute_targets()
        is_answer_in_window = np.logical_or.reduceat(targets[:, 0] > 0, windows.first_window_indices)
        answerable_count = sum(bool(example.answers) for example in examples)
        counts = {
            "cut": int(windows.is_truncated.sum()),
            "answers_in_no_window": answerable_count - int(is_answer_in_window.sum()),
        }
        return TrainingFeatures(windows.inputs, targets, counts)

    def _sum_losses(self, logits: Tensor, lengths: np.ndarray, targets: np.ndarray) -> Tensor:
        # Padding is -inf, so that the softmax covers only a window's tokens, whatever its batch is.
        window_count, max_length = len(lengths), int(lengths.max())
        flat_indices = np.arange(window_count).repeat(lengths) * max_length + compute_row_positions(lengths)
        padded = logits.new_full((window_count * max_length, 2), -torch.inf)
        padded = padded.index_copy(0, to_device(flat_indices, logits.device), logits)
        padded = padded.unflatten(0, (window_count, max_length))
        return F.cross_entropy(padded, to_device(targets, logits.device), reduction="sum") / 2
