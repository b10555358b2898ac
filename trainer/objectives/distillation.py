"""DistilBERT (Sanh et al. 2019): losses on the masked tokens, the teacher's logits and its hidden states."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.backends.reference import cast_to_fp32
from ...core.backends.reference_encoder import ReferenceEncoder
from ...core.backends.trainable import EncoderTrainingBackend, TrainingBackend
from ...core.data.sequences import Sequences
from ...core.errors import ModelError
from ...core.models.context_length import get_max_positions
from ...core.models.precision import Precision
from ...core.models.source import ModelSource
from ...core.nn.encoder import Encoder
from ...core.nn.families import get_encoder_spec
from ...core.nn.linear import Layer
from ...core.nn.weights import FrozenWeights
from ...core.training.bundle import ModelBundle
from ..compression.pruning import prune_layers, select_evenly_spaced
from ..loss import compute_weighted_cross_entropy
from .batch import TOKEN_LOSS, Batch, TextBatch
from .context import ObjectiveContext
from .mlm import MaskedLM, MaskedLMCriterion

TEACHER_LOSS, COSINE_LOSS = "teacher", "cosine"

type TeacherModules = tuple[Encoder | ReferenceEncoder, Layer]


@dataclass(frozen=True, kw_only=True)
class Teacher:
    """A frozen masked language model, and how it is distilled.

    Attributes:
        identity: The model's fingerprint.
        student_layers: How many of its layers the student starts from. None if the student is another model.
    """

    model: Any
    tokenizer: Any
    identity: str
    temperature: float
    student_layers: int | None
    _latest_modules: dict[Any, TeacherModules] = field(default_factory=dict)

    @torch.no_grad()
    def get_modules(self, student: TrainingBackend) -> TeacherModules:
        """Return the encoder and the output layer, for the device, precision and path of `student`."""
        key = (student.device, student.precision, student.path)
        if key not in self._latest_modules:
            self._latest_modules.clear()
            self._latest_modules[key] = self._build_modules(*key)
        return self._latest_modules[key]

    def _build_modules(self, device: torch.device, precision: Precision, path: str) -> TeacherModules:
        if path == "plain":
            backend = EncoderTrainingBackend(cast_to_fp32(self.model, device), self.tokenizer, "fp32")
            backend.set_mode("reference")
            return backend.get_encoder(training=False), backend.model.get_output_embeddings()
        spec, weights = get_encoder_spec(self.model), FrozenWeights(device, precision)
        assert spec
        return Encoder(spec, weights), weights.build_linear([spec.output_layer], precision)


class DistillationCriterion(MaskedLMCriterion):
    loss_coefficients: ClassVar = {TEACHER_LOSS: 5, TOKEN_LOSS: 2, COSINE_LOSS: 1}

    def __init__(
        self, bundle: ModelBundle, precision: Precision, teacher: Teacher, *, compiled: bool = False
    ) -> None:
        super().__init__(bundle, precision, compiled=compiled)
        self._teacher = teacher

    @property
    def cache_key(self) -> Any:
        return [super().cache_key, self._teacher.identity, self._teacher.temperature]

    def compute_losses(self, batch: Batch, *, training: bool) -> dict[str, Tensor]:
        inputs, temperature = batch.inputs, self._teacher.temperature
        student = self.backend.get_encoder(training)
        teacher, teacher_output_layer = self._teacher.get_modules(self.backend)
        packed = self.backend.pack_batch(inputs.values, inputs.lengths, None)
        student_states = student.run_body(packed)
        with torch.no_grad():
            teacher_states = teacher.run_body(packed)
        losses = {COSINE_LOSS: self._compute_cosine_loss(student_states, teacher_states, batch)}

        student_output_layer = self.backend.get_layer(self.backend.model.get_output_embeddings())
        padded_size = len(self.backend.pad_positions(batch.target_indices, len(inputs.values)))
        if not padded_size:
            return losses
        target_indices = self.to_padded_tensor(batch.target_indices, padded_size)
        labels = self.to_padded_tensor(batch.targets.values, padded_size)
        weights = self.to_padded_tensor(batch.weights[TOKEN_LOSS].values, padded_size)
        logits = student_output_layer(student.run_head(student_states.index_select(0, target_indices)))
        with torch.no_grad():
            teacher_log_probabilities = (
                teacher_output_layer(teacher.run_head(teacher_states.index_select(0, target_indices)))
                .float()
                .div_(temperature)
                .log_softmax(1)
            )
        divergences = F.kl_div(
            (logits / temperature).log_softmax(1),
            teacher_log_probabilities,
            reduction="none",
            log_target=True,
        ).sum(1)
        losses[TOKEN_LOSS] = compute_weighted_cross_entropy(logits, labels, weights)
        losses[TEACHER_LOSS] = temperature**2 * divergences @ weights
        return losses

    def _compute_cosine_loss(self, student_states: Tensor, teacher_states: Tensor, batch: Batch) -> Tensor:
        if student_states.shape == teacher_states.shape:
            distances = 1 - F.cosine_similarity(student_states, teacher_states)
        else:  # states of different widths cannot be compared
            distances = 0 * student_states[:, 0]
        return distances @ self.to_padded_tensor(batch.weights[COSINE_LOSS].values, len(distances))


class Distil(MaskedLM):
    """The objective of `pretrain distil`. The class name, in lower case, is stored in a run's settings."""

    description = (
        f"{MaskedLM.description} It also learns a teacher's predictions for them, and the teacher's last "
        "states."
    )

    def __init__(self, teacher: Teacher) -> None:
        _check_family(teacher.model)
        self._teacher = teacher

    def get_extra_settings(self) -> dict[str, Any]:
        teacher = self._teacher
        return {
            "teacher": teacher.identity,
            "temperature": teacher.temperature,
            "layers": teacher.student_layers,
        }

    def adapt_model(self, source: ModelSource, model: Any, tokenizer: Any) -> ModelBundle:
        teacher = self._teacher
        if teacher.student_layers:
            layer_indices = select_evenly_spaced(model.config.num_hidden_layers, teacher.student_layers)
            model = prune_layers(copy.deepcopy(model), layer_indices)
        has_same_size = model.config.vocab_size == teacher.model.config.vocab_size
        if not has_same_size or tokenizer.get_vocab() != teacher.tokenizer.get_vocab():
            raise ModelError(
                f"{source.label} and the teacher have different vocabularies, so their predictions cannot be "
                "compared. Omit --from, or pass a student with the teacher's tokenizer."
            )
        _check_family(model)
        return ModelBundle(model, tokenizer)

    def check_corpus(self, context: ObjectiveContext, corpus: Sequences) -> None:
        max_positions = get_max_positions(self._teacher.model)
        if context.length > max_positions:
            raise ModelError(
                f"--length is {context.length:,}, but the teacher takes {max_positions:,} tokens."
            )

    def build_batch(self, context: ObjectiveContext, text: TextBatch, rng: np.random.Generator) -> Batch:
        batch = super().build_batch(context, text, rng)
        weights = {TEACHER_LOSS: batch.weights[TOKEN_LOSS], COSINE_LOSS: context.get_loss_weights(text.rows)}
        return replace(batch, weights=batch.weights | weights)

    def create_criterion(
        self, bundle: ModelBundle, precision: Precision, *, compiled: bool = False
    ) -> DistillationCriterion:
        return DistillationCriterion(bundle, precision, self._teacher, compiled=compiled)


def _check_family(model: Any) -> None:
    if not get_encoder_spec(model):
        raise ModelError(
            "Distillation needs a family that the optimized backend supports, such as BERT, not "
            f"{type(model).__name__}."
        )
