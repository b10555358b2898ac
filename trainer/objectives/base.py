"""The base class of objectives, and the checks that several of them share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ...core.data.sequences import Sequences
from ...core.errors import InputError, ModelError
from ...core.models.precision import Precision
from ...core.models.source import ModelSource
from ...core.system import ceil_div
from ...core.tokenization.encoding import get_special_token_ids
from ...core.training.bundle import ModelBundle
from ..config import Arm, ModelDimensions
from ..masking.span_lengths import compute_geometric_probabilities
from ..masking_config import MaskingConfig
from .batch import Batch, TextBatch
from .context import ObjectiveContext
from .criterion import Criterion

_MAX_SAMPLED_SEQUENCES = 2048
_MIN_USABLE_FRACTION = 0.05

# An override under one of these names would be ignored, so the run would train another objective.
_RENAMED_MEMBERS = {
    "batch": "build_batch",
    "attach": "criterion_class",
    "losses": "Criterion.compute_losses",
    "token_loss": "Criterion.compute_token_loss",
    "coefficients": "Criterion.loss_coefficients",
    "fresh": "init_model",
    "fits": "supports_model",
    "continued": "adapt_model",
    "prepare": "prepare_tokenizer",
    "settled": "resolve_masking",
    "usual": "default_masking",
    "shares": "corruption_probabilities",
    "masked": "mask_rows",
    "span_lengths": "compute_span_probabilities",
}


class Objective(ABC):
    """Defines which models are trained, and how text becomes a batch. It holds no state of a run.

    Attributes:
        criterion_class: The `Criterion` that computes the losses on its batches.
        description: Sentences for the model card.
        architecture_name: The architecture that `init_model` builds, for messages.
        supported_models: The models that `supports_model` accepts, as a noun phrase for messages.
        supports_albert: Whether `--architecture albert` applies.
        auto_class: The transformers class that loads the saved model.
        is_masked_lm: Whether the model is an encoder that AutoPrompt and SQuAD accept.
        default_masking: The defaults of the masking options.
        learning_rate_factor: Multiplies the default learning rate of a run from scratch.
        relative_cost: The work for each token, relative to BERT's body and to its output layer. Studies
            estimate their time from it.
    """

    criterion_class: ClassVar[type[Any]]
    description: ClassVar[str]
    architecture_name: ClassVar[str]
    supported_models: ClassVar[str]
    supports_albert: ClassVar[bool] = False
    auto_class: ClassVar[str] = "AutoModelForMaskedLM"
    is_masked_lm: ClassVar[bool] = True
    default_masking: ClassVar[MaskingConfig] = MaskingConfig()
    learning_rate_factor: ClassVar[float] = 1
    relative_cost: ClassVar[tuple[float, float]] = (1, 0.18)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in _RENAMED_MEMBERS.keys() & vars(cls).keys():
            raise TypeError(
                f"{cls.__name__}.{name} is never used. Override {_RENAMED_MEMBERS[name]} instead."
            )

    def resolve_masking(self, arm: Arm, masking: MaskingConfig) -> MaskingConfig:
        """Return `masking` with this objective's defaults filled in.

        Raises:
            InputError: If `arm` or an option does not apply to this objective.
        """
        resolved = masking.with_defaults(self.default_masking)
        if masking.noise is not None:
            raise InputError("--noise is for --objective bart.")
        if arm == "uu19" and resolved.mask_rate is not None:
            raise InputError(
                "uu19 matches uu to the variable arms' mean rate, but here every arm has "
                f"{resolved.mask_rate} already. Use uu."
            )
        return resolved

    def compute_span_probabilities(self, mean_length: float, max_length: int) -> np.ndarray:
        """Return the probability of each span length from 1 to `max_length` words, for `--masking span`."""
        return compute_geometric_probabilities(mean_length, max_length)

    def check_architecture(self, architecture: str | None) -> None:
        """Raise `InputError` if `init_model` cannot build `architecture`."""
        if architecture == "albert" and not self.supports_albert:
            raise InputError(
                f"This objective trains {self.architecture_name}, so --architecture albert does not apply."
            )

    def get_extra_settings(self) -> dict[str, Any]:
        """Return any other JSON values that affect the result. A run resumes only if they are unchanged."""
        return {}

    @abstractmethod
    def prepare_tokenizer(self, tokenizer: Any, length: int, *, from_scratch: bool) -> None:
        """Add any special tokens that are needed to `tokenizer`, which is the run's copy.

        Tokens may be added only if `from_scratch` is true. `length` is the maximum sequence length.

        Raises:
            ModelError: If the tokenizer cannot be used.
        """

    @abstractmethod
    def init_model(self, dimensions: ModelDimensions, tokenizer: Any, dropout: float) -> ModelBundle:
        """Return randomly initialized models. The caller has seeded torch."""

    @abstractmethod
    def supports_model(self, config: Any) -> bool:
        """Return whether training can continue from a model with this transformers config."""

    def adapt_model(self, source: ModelSource, model: Any, tokenizer: Any) -> ModelBundle:
        """Return the models to train, from `model`, which is the language model of `source`.

        `model` must not be modified. The caller has seeded torch, and copies the result.
        """
        return ModelBundle(model, tokenizer)

    def get_language_model(self, bundle: ModelBundle) -> Any:
        """Return the model that LAMA probes during training. It shares its weights with `bundle`."""
        return bundle.model

    def check_corpus(self, context: ObjectiveContext, corpus: Sequences) -> None:  # noqa: B027
        """Raise a `FactlabError` if this objective cannot train on the sequences of `corpus`."""

    @abstractmethod
    def build_batch(self, context: ObjectiveContext, text: TextBatch, rng: np.random.Generator) -> Batch:
        """Return the inputs, targets and loss weights for `text`.

        It runs on a prefetch thread. All randomness must come from `rng`, or runs do not resume exactly.
        """

    def create_criterion(
        self, bundle: ModelBundle, precision: Precision, *, compiled: bool = False
    ) -> Criterion[Any]:
        """Return the criterion for `bundle`, whose models are on their device."""
        return self.criterion_class(bundle, precision, compiled=compiled)

    def describe_example(self, example: Batch) -> str:
        """Return a remark that `pretrain preview` prints below `example`, a batch of one row."""
        return ""


def build_vocabulary_config(tokenizer: Any) -> dict[str, Any]:
    """Return the arguments of a transformers config that every architecture takes from its tokenizer."""
    return {"vocab_size": max(tokenizer.get_vocab().values()) + 1, "pad_token_id": tokenizer.pad_token_id}


def check_special_tokens(tokenizer: Any, objective_name: str, *, needs_prefix: bool) -> None:
    """Raise `ModelError` unless a special token follows each text and, with `needs_prefix`, precedes it."""
    prefix_ids, suffix_ids = get_special_token_ids(tokenizer)
    if not suffix_ids or (needs_prefix and not prefix_ids):
        location = "before and after" if needs_prefix else "after"
        raise ModelError(
            f"{objective_name} needs a tokenizer that puts a special token {location} a text, and "
            f"{tokenizer.name_or_path} does not. Create one with pretrain tokenizer."
        )


def sample_sequences(corpus: Sequences) -> Sequences:
    """Return evenly spaced sequences, few enough for a check before training."""
    return corpus.select(slice(None, None, ceil_div(len(corpus), _MAX_SAMPLED_SEQUENCES)))


def check_usable_fraction(is_usable: Sequence[bool] | np.ndarray, requirement: str) -> None:
    """Raise `InputError` if too few sequences have the sentences that `requirement` names."""
    fraction = np.mean(is_usable)
    if fraction < _MIN_USABLE_FRACTION:
        raise InputError(
            f"Only {fraction:.1%} of the sequences have {requirement}, which this task needs. Use "
            "documents of several sentences (see --document), a greater --length, or another task."
        )
