"""The models and the tokenizer that a run starts from."""

import copy
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
lazy from transformers import PreTrainedModel

from ..core.errors import InputError, ModelError
from ..core.io.hashing import hash_json
from ..core.models.adapters import check_no_adapter_layers
from ..core.models.loading import use_seed
from ..core.models.source import ModelSource
from ..core.tokenization.encoding import get_special_token_ids
from ..core.tokenization.text_tokenizer import load_auto_tokenizer
from ..core.training.bundle import ModelBundle
from .config import MODEL_DIMENSIONS, Architecture, ModelSize
from .masking_config import OBJECTIVES
from .objectives import Objective, create_objective
from .sharing import rebuild_model

_DEFAULT_DROPOUT = 0.1
_DROPOUT_KEY = re.compile("dropout|pdrop")
_TASK_HEAD_KEY = re.compile("classif|qa_|summary")


@dataclass(frozen=True, kw_only=True)
class InitialModel:
    """A run's models before its first step.

    Attributes:
        bundle: The run's copies, in fp32 and at first on the CPU.
        identity: The size of a model from scratch, or the fingerprint of a pretrained one.
        description: A noun phrase for the model card.
        revision: The Hub commit of a pretrained model.
        uses_frequency_bias: Whether the output bias is to start at the corpus's log token frequencies.
    """

    bundle: ModelBundle
    identity: str
    description: str
    revision: str | None = None
    uses_frequency_bias: bool = False

    @property
    def dropout(self) -> float | list[float]:
        """The model's dropout rates, as one number if they are all equal."""
        rates = list(_get_dropout_rates(self.bundle.model.config).values())
        return rates[0] if len(set(rates)) == 1 else rates

    @property
    def frozen_summary(self) -> str | None:
        """The count and hash of the frozen weights' names, if there are any."""
        names = [
            name for name, weight in self.bundle.get_named_parameters().items() if not weight.requires_grad
        ]
        return f"{len(names)} tensors, {hash_json(names)[:8]}" if names else None


def load_tokenizer(spec: Any, runs_directory: Path) -> Any:
    """Load a tokenizer from a Hub id, a directory or a run's name, or copy one that is in memory."""
    remedy = "which does not specify the mask token. Pass the tokenizer's directory."
    if isinstance(spec, str | Path):
        if Path(spec).expanduser().is_file():
            raise InputError(f"{spec} is a file, {remedy}")
        return load_auto_tokenizer(spec, runs_directory)
    if not hasattr(spec, "mask_token_id"):
        raise InputError(f"This is a bare {type(spec).__name__}, {remedy}")
    return copy.deepcopy(spec)


def resolve_tokenizer(
    objective: Objective,
    source: ModelSource | None,
    tokenizer_spec: Any,
    runs_directory: Path,
    error_prefix: str | None = None,
) -> Any:
    """Return a copy of the tokenizer of `source`, or without a source that of `tokenizer_spec`.

    `error_prefix` starts the message about an unsupported model, in a command that has no `--objective`.

    Raises:
        ModelError: If `objective` does not support the model of `source`.
        InputError: If the two tokenizers have different vocabularies.
    """
    requested_tokenizer = None if tokenizer_spec is None else load_tokenizer(tokenizer_spec, runs_directory)
    if source is None:
        return requested_tokenizer
    config = source.get_config(runs_directory)
    if not objective.supports_model(config):
        alternative = None if error_prefix else find_supporting_objective(config)
        remedy = (
            f"Give --objective {alternative}, or another model." if alternative else "Give another model."
        )
        raise ModelError(
            f"{error_prefix or 'This objective continues from'} {objective.supported_models}, "
            f"and {source.label} ({config.model_type}) is not that. {remedy}"
        )
    tokenizer = copy.deepcopy(source.load_tokenizer(runs_directory))
    if requested_tokenizer is not None and requested_tokenizer.get_vocab() != tokenizer.get_vocab():
        raise InputError(f"--tokenizer is not the tokenizer of {source.label}. With --from, omit it.")
    return tokenizer


def find_supporting_objective(config: Any) -> str | None:
    """Return the name of the first objective that can continue from a model with this config."""
    return next((name for name in OBJECTIVES if create_objective(name).supports_model(config)), None)


def copy_model_tokenizer(objective: Objective, tokenizer: Any, length: int, *, from_scratch: bool) -> Any:
    """Return a copy of `tokenizer` with the objective's additions, to be saved with the model.

    The corpus is tokenized with the original, so that all objectives share its cache and relevance tables.
    """
    model_tokenizer = copy.deepcopy(tokenizer)
    objective.prepare_tokenizer(model_tokenizer, length, from_scratch=from_scratch)
    if from_scratch:
        model_tokenizer.model_max_length = length  # later positions stay random, so probes must not use them
        if not objective.is_masked_lm:  # GPT-2 would embed token types as words, and T5 would reject them
            input_names = ["input_ids", "attention_mask"]
            model_tokenizer.model_input_names = input_names
            model_tokenizer.init_kwargs["model_input_names"] = input_names
    return model_tokenizer


def check_length(length: int, tokenizer: Any, max_positions: int) -> None:
    """Raise `InputError` unless `length` exceeds the special token count, and is at most `max_positions`."""
    min_length = 1 + sum(map(len, get_special_token_ids(tokenizer)))
    if not min_length <= length <= max_positions:
        raise InputError(
            f"--length is {length:,}, but this model takes {min_length} to {max_positions:,} tokens."
        )


def create_initial_model(
    objective: Objective,
    size: ModelSize,
    tokenizer: Any,
    architecture: Architecture | None = None,
    *,
    dropout: float | None,
    seed: int,
) -> InitialModel:
    """Return randomly initialized models."""
    objective.check_architecture(architecture)
    dimensions = MODEL_DIMENSIONS[size]._replace(architecture=architecture or "bert")
    with use_seed(seed):
        bundle = objective.init_model(dimensions, tokenizer, _DEFAULT_DROPOUT if dropout is None else dropout)
    is_albert = architecture == "albert"
    description = f"random weights: {'ALBERT' if is_albert else objective.architecture_name} of size {size}"
    # The large sizes are initialized as in the paper.
    uses_frequency_bias = size not in ("base", "large") and _get_output_bias(bundle) is not None
    if uses_frequency_bias:
        description += ", with the tokens' log frequencies as its output bias"
    return InitialModel(
        bundle=bundle.to(torch.float32),
        identity=f"albert {size}" if is_albert else size,
        description=description,
        uses_frequency_bias=uses_frequency_bias,
    )


@torch.no_grad()
def init_frequency_bias(bundle: ModelBundle, token_counts: np.ndarray) -> None:
    """Set the output bias to each token's smoothed log frequency.

    From a bias of 0, a small model first distorts its hidden states to learn the frequencies, and takes many
    steps to recover.
    """
    frequencies = (token_counts + 1) / (token_counts + 1).sum()
    _get_output_bias(bundle).copy_(torch.from_numpy(np.log(frequencies)))


def load_initial_model(
    objective: Objective, source: ModelSource, tokenizer: Any, *, dropout: float | None, seed: int
) -> InitialModel:
    """Return copies of the models of `source`. `seed` initializes any modules that the objective adds."""
    source_model = source.load_model()
    if not isinstance(source_model, PreTrainedModel):
        raise ModelError(f"{type(source_model).__name__} is a wrapper. Pass the transformers model itself.")
    check_no_adapter_layers(source_model)
    identity = source.compute_fingerprint(source_model, tokenizer)[:16]
    with use_seed(seed):
        # Copying also releases the memory-mapped file, which may be replaced during a long run.
        modules = copy.deepcopy(objective.adapt_model(source, source_model, tokenizer).modules)
        for name, module in modules.items():
            module.to("cpu", torch.float32)
            if dropout is not None and isinstance(module, PreTrainedModel):
                modules[name] = _rebuild_with_dropout(module, dropout)
    model = modules.pop("")
    return InitialModel(
        bundle=ModelBundle(model, tokenizer, modules, _load_pooler_tensors(source, model)),
        identity=identity,
        # A model card may be published, so it has no absolute paths.
        description=source.default_name if Path(source.label).is_absolute() else source.label,
        revision=source.get_revision(),
    )


def _load_pooler_tensors(source: ModelSource, model: Any) -> dict[str, torch.Tensor]:
    """Return the checkpoint's pooler, which a masked-LM class drops.

    Without it, fine-tuning would compare a random pooler with the source's trained one.
    """
    if source.in_memory or getattr(model.base_model, "pooler", True) is not None:
        return {}
    with use_seed(0):
        encoder, random_names = source.load_with_head("")
    return {
        f"{model.base_model_prefix}.{name}": tensor.clone()
        for name, tensor in encoder.state_dict().items()
        if name.startswith("pooler.") and name not in random_names
    }


def _get_output_bias(bundle: ModelBundle) -> Any:
    layers = (
        module.get_output_embeddings() for module in bundle.modules.values() if hasattr(module, "config")
    )
    return next((layer.bias for layer in layers if layer is not None), None)


def _rebuild_with_dropout(model: Any, rate: float) -> Any:
    # Some families read their dropout rates only in the constructor.
    config = copy.deepcopy(model.config)
    config.update(dict.fromkeys(_get_dropout_rates(config), float(rate)))
    return rebuild_model(model, config)


def _get_dropout_rates(config: Any) -> dict[str, float]:
    return {
        key: float(value)
        for key, value in sorted(config.to_dict().items())
        if _DROPOUT_KEY.search(key) and not _TASK_HEAD_KEY.search(key) and type(value) in (int, float)
    }
