"""The three kinds of language model, and their heads."""

from collections.abc import Mapping
from typing import Any, Literal

lazy from transformers.models.auto import modeling_auto

ModelKind = Literal["masked", "causal", "text-to-text"]
MaskedScoring = Literal["within-word", "original", "masks", "discriminator"]

HEADS: dict[ModelKind, Any] = {
    "masked": "ForMaskedLM",
    "causal": "ForCausalLM",
    "text-to-text": "ForSeq2SeqLM",
}
_DISCRIMINATOR_CLASS = "ElectraForPreTraining"
_MAPPING_NAMES = {"masked": "MASKED_LM", "causal": "CAUSAL_LM", "text-to-text": "SEQ_TO_SEQ_CAUSAL_LM"}


def get_model_class_names(kind: ModelKind) -> Mapping[str, Any]:
    """Return transformers' class names for `kind`, by model type."""
    return getattr(modeling_auto, f"MODEL_FOR_{_MAPPING_NAMES[kind]}_MAPPING_NAMES")


def is_xlnet(config: Any) -> bool:
    """Return whether this is a bidirectional XLNet, which is listed as causal but probed as masked."""
    return config.model_type == "xlnet" and config.attn_type == "bi"


def get_head_name(kind: ModelKind, config: Any) -> Any:
    """Return the suffix of the `AutoModel` class that loads this language model."""
    return HEADS["causal" if is_xlnet(config) else kind]


def is_discriminator(model_or_config: Any) -> bool:
    """Return whether a model, or a saved model's config, is ELECTRA's discriminator."""
    class_names = getattr(model_or_config, "architectures", None) or [type(model_or_config).__name__]
    return _DISCRIMINATOR_CLASS in class_names


def get_model_kind(config: Any) -> ModelKind | None:
    """Return the kind of language model that `config` describes, or None if it is none of them."""
    if is_xlnet(config):
        return "masked"
    if getattr(config, "is_encoder_decoder", False):
        return "text-to-text" if config.model_type in get_model_class_names("text-to-text") else None
    is_causal = config.model_type in get_model_class_names("causal")
    if getattr(config, "is_decoder", False):
        return "causal" if is_causal else None
    # BERT is listed as causal too, but needs `is_decoder`.
    if config.model_type in get_model_class_names("masked"):
        return "masked"
    return "causal" if is_causal else None


def has_head(model: Any, head: str) -> bool:
    """Return whether the class name of `model`, of a base class or of a submodule indicates `head`."""
    if head != HEADS["causal"] and getattr(model.config, "is_decoder", False):
        return False
    class_names = {base.__name__ for module in model.modules() for base in type(module).__mro__}
    auto_class_names = [
        name for kind in HEADS if HEADS[kind] == head for name in get_model_class_names(kind).values()
    ]
    return not class_names.isdisjoint(auto_class_names) or any(name.endswith(head) for name in class_names)
