"""The registry of the model families that have an optimized path. Any other model takes the reference path.

To add a family, add an entry to `FAMILIES`. XLNet is not listed: its two-stream attention has a dedicated
training backend.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor, nn

from .decoder_builders import build_bart_specs, build_gpt2_spec, build_t5_specs
from .encoder_builders import (
    build_albert_body,
    build_bert_body,
    build_distilbert_body,
    build_electra_body,
    build_modernbert_body,
    build_roberta_body,
)
from .linear import Layer
from .specs import BodySpec, EncoderSpec, is_unmodified

# Tasks, as they follow "For" in transformers' class names.
_MASKED_LM = "MaskedLM"
_PRETRAINING = "PreTraining"  # BERT's and ALBERT's masked LM head, and ELECTRA's discriminator
_CLASSIFICATION = "SequenceClassification"
_QUESTION_ANSWERING = "QuestionAnswering"


@dataclass(frozen=True)
class EncoderFamily:
    """Bidirectional encoders, which run on `Encoder` for inference and training.

    Attributes:
        class_prefixes: The part of the transformers class names before "For".
        build_body: Maps `model.base_model` to its spec, or to None for an unsupported config.
        heads: Each task's layers in order, the output layer last. A string is a submodule's name.
        uses_mean_pooling: Whether, with this config, the classifier's input is the mean hidden state.
    """

    class_prefixes: tuple[str, ...]
    build_body: Callable[[Any], BodySpec | None]
    heads: Mapping[str, Sequence[str | Layer]]
    uses_mean_pooling: Callable[[Any], bool] = lambda config: False


@dataclass(frozen=True)
class CausalFamily:
    """Causal models, which run on the prefix tree for inference.

    The model must apply `position_ids` and a 4D `attention_mask` unchanged, and mix tokens only by attention.

    Attributes:
        model_type: `config.model_type`.
        sliding_window: The layers that `config.sliding_window` applies to: none, all, or those that
            `config.layer_types` lists as "sliding_attention".
        transform_logits: Maps the output layer's output, which it may overwrite, and the text model's config
            to the logits. It must be elementwise.
        training_class_name: The transformers class that is trained on `Encoder`, if there is one.
        build_training_spec: Maps a model of that class to its spec, or to None for an unsupported config.
    """

    model_type: str
    sliding_window: Literal["none", "all_layers", "by_layer_type"] = "none"
    transform_logits: Callable[[Tensor, Any], Tensor] = lambda logits, config: logits
    training_class_name: str | None = None
    build_training_spec: Callable[[Any], EncoderSpec | None] = lambda model: None


@dataclass(frozen=True)
class Seq2SeqFamily:
    """Encoder-decoder models, which run on two `Encoder`s for inference and training."""

    class_name: str
    build_specs: Callable[[Any], tuple[BodySpec, EncoderSpec] | None]


def _qualify_names(parent_name: str, *child_names: str) -> list[str]:
    return [f"{parent_name}.{name}" for name in child_names]


def _soft_cap_logits(logits: Tensor, config: Any) -> Tensor:
    cap = config.final_logit_softcapping
    return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)


def _divide_logits(logits: Tensor, config: Any) -> Tensor:
    return logits.div_(config.logits_scaling)


def _multiply_logits(logits: Tensor, config: Any) -> Tensor:
    return logits.mul_(config.logits_scaling)


def _scale_cohere_logits(logits: Tensor, config: Any) -> Tensor:
    return logits.mul_(config.logit_scale)


_BERT_LM_HEAD = _qualify_names(
    "cls.predictions", "transform.dense", "transform.transform_act_fn", "transform.LayerNorm", "decoder"
)
_ALBERT_LM_HEAD = _qualify_names("predictions", "dense", "activation", "LayerNorm", "decoder")
_MODERNBERT_TRANSFORM = _qualify_names("head", "dense", "act", "norm")

FAMILIES: list[EncoderFamily | CausalFamily | Seq2SeqFamily] = [
    EncoderFamily(
        ("Bert",),
        build_bert_body,
        heads={
            _MASKED_LM: _BERT_LM_HEAD,
            _PRETRAINING: _BERT_LM_HEAD,
            _CLASSIFICATION: ["bert.pooler.dense", "bert.pooler.activation", "dropout", "classifier"],
            _QUESTION_ANSWERING: ["qa_outputs"],
        },
    ),
    EncoderFamily(
        ("Roberta", "XLMRoberta"),
        build_roberta_body,
        heads={
            _MASKED_LM: ["lm_head.dense", F.gelu, "lm_head.layer_norm", "lm_head.decoder"],
            _CLASSIFICATION: [
                "classifier.dropout",
                "classifier.dense",
                F.tanh,
                "classifier.dropout",
                "classifier.out_proj",
            ],
            _QUESTION_ANSWERING: ["qa_outputs"],
        },
    ),
    EncoderFamily(
        ("Electra",),
        build_electra_body,
        heads={
            _MASKED_LM: [
                *_qualify_names("generator_predictions", "dense", "activation", "LayerNorm"),
                "generator_lm_head",
            ],
            _PRETRAINING: _qualify_names(
                "discriminator_predictions", "dense", "activation", "dense_prediction"
            ),
            _CLASSIFICATION: _qualify_names(
                "classifier", "dropout", "dense", "activation", "dropout", "out_proj"
            ),
            _QUESTION_ANSWERING: ["qa_outputs"],
        },
    ),
    EncoderFamily(
        ("DistilBert",),
        build_distilbert_body,
        heads={
            _MASKED_LM: ["vocab_transform", "activation", "vocab_layer_norm", "vocab_projector"],
            _CLASSIFICATION: ["pre_classifier", F.relu, "dropout", "classifier"],
            _QUESTION_ANSWERING: ["dropout", "qa_outputs"],
        },
    ),
    EncoderFamily(
        ("Albert",),
        build_albert_body,
        heads={
            _MASKED_LM: _ALBERT_LM_HEAD,
            _PRETRAINING: _ALBERT_LM_HEAD,
            _CLASSIFICATION: ["albert.pooler", "albert.pooler_activation", "dropout", "classifier"],
            _QUESTION_ANSWERING: ["qa_outputs"],
        },
    ),
    EncoderFamily(
        ("ModernBert",),
        build_modernbert_body,
        heads={
            _MASKED_LM: [*_MODERNBERT_TRANSFORM, "decoder"],
            _CLASSIFICATION: [*_MODERNBERT_TRANSFORM, "drop", "classifier"],
            _QUESTION_ANSWERING: [*_MODERNBERT_TRANSFORM, "drop", "classifier"],
        },
        uses_mean_pooling=lambda config: config.classifier_pooling == "mean",
    ),
    CausalFamily("apertus"),
    CausalFamily("apertus1p5_text"),
    CausalFamily("arcee"),
    CausalFamily("cohere", transform_logits=_scale_cohere_logits),
    CausalFamily("cohere2", sliding_window="by_layer_type", transform_logits=_scale_cohere_logits),
    CausalFamily("cwm", sliding_window="by_layer_type"),
    CausalFamily("ernie4_5"),
    CausalFamily("exaone4", sliding_window="by_layer_type"),
    CausalFamily("gemma"),
    CausalFamily("gemma2", sliding_window="by_layer_type", transform_logits=_soft_cap_logits),
    CausalFamily("gemma3", sliding_window="by_layer_type"),
    CausalFamily("gemma3_text", sliding_window="by_layer_type", transform_logits=_soft_cap_logits),
    CausalFamily("gemma4", sliding_window="by_layer_type", transform_logits=_soft_cap_logits),
    CausalFamily("gemma4_text", sliding_window="by_layer_type", transform_logits=_soft_cap_logits),
    CausalFamily("gemma4_unified", sliding_window="by_layer_type", transform_logits=_soft_cap_logits),
    CausalFamily("gemma4_unified_text", sliding_window="by_layer_type", transform_logits=_soft_cap_logits),
    CausalFamily("glm"),
    CausalFamily("glm4"),
    CausalFamily("gpt2", training_class_name="GPT2LMHeadModel", build_training_spec=build_gpt2_spec),
    CausalFamily("gpt_neox"),
    CausalFamily("gptj"),
    CausalFamily("granite", transform_logits=_divide_logits),
    CausalFamily("granite_swa", sliding_window="by_layer_type", transform_logits=_divide_logits),
    CausalFamily("helium"),
    CausalFamily("hunyuan_v1_dense"),
    CausalFamily("hyperclovax", transform_logits=_multiply_logits),
    CausalFamily("jais2"),
    CausalFamily("llama"),
    CausalFamily("ministral", sliding_window="by_layer_type"),
    CausalFamily("ministral3", sliding_window="all_layers"),
    CausalFamily("mistral", sliding_window="all_layers"),
    CausalFamily("nanochat", transform_logits=_soft_cap_logits),
    CausalFamily("nemotron"),
    CausalFamily("olmo"),
    CausalFamily("olmo2"),
    CausalFamily("olmo3", sliding_window="by_layer_type"),
    CausalFamily("opt"),
    CausalFamily("phi"),
    CausalFamily("phi3", sliding_window="all_layers"),
    CausalFamily("qwen2", sliding_window="by_layer_type"),
    CausalFamily("qwen3", sliding_window="by_layer_type"),
    CausalFamily("seed_oss"),
    CausalFamily("smollm3", sliding_window="by_layer_type"),
    CausalFamily("stablelm"),
    CausalFamily("starcoder2", sliding_window="all_layers"),
    CausalFamily("vaultgemma", sliding_window="by_layer_type", transform_logits=_soft_cap_logits),
    Seq2SeqFamily("T5ForConditionalGeneration", build_t5_specs),
    Seq2SeqFamily("MT5ForConditionalGeneration", build_t5_specs),
    Seq2SeqFamily("BartForConditionalGeneration", build_bart_specs),
]


def get_encoder_spec(model: Any) -> EncoderSpec | None:
    """Return the spec of an unmodified model of an `EncoderFamily`, and None for any other model."""
    prefix, _, task = type(model).__name__.partition("For")
    family = _find_family(EncoderFamily, lambda family: prefix in family.class_prefixes)
    if family is None or task not in family.heads or not is_unmodified(model):
        return None
    if getattr(model.config, "is_decoder", False):
        return None
    body = family.build_body(model.base_model)
    if body is None or any(_has_weights(block.activation) for block in body.blocks):
        return None
    layers: list[Any] = [
        attrgetter(layer)(model) if isinstance(layer, str) else layer for layer in family.heads[task]
    ]
    uses_mean_pooling = task == _CLASSIFICATION and family.uses_mean_pooling(model.config)
    return EncoderSpec.from_body(
        body, layers[-1], head_layers=layers[:-1], uses_mean_pooling=uses_mean_pooling
    )


def get_causal_family(config: Any) -> CausalFamily | None:
    return _find_family(CausalFamily, lambda family: family.model_type == config.model_type)


def get_causal_spec(model: Any) -> EncoderSpec | None:
    """Return the training spec of an unmodified model of a `CausalFamily`, or None if it has none."""
    family = _find_family(CausalFamily, lambda family: family.training_class_name == type(model).__name__)
    return family.build_training_spec(model) if family and is_unmodified(model) else None


def get_seq2seq_specs(model: Any) -> tuple[BodySpec, EncoderSpec] | None:
    """Return the encoder and decoder specs of an unmodified model of a `Seq2SeqFamily`, or None."""
    family = _find_family(Seq2SeqFamily, lambda family: family.class_name == type(model).__name__)
    return family.build_specs(model) if family and is_unmodified(model) else None


def _find_family[Family](family_class: type[Family], predicate: Callable[[Family], bool]) -> Family | None:
    for family in FAMILIES:
        if isinstance(family, family_class) and predicate(family):
            return family
    return None


def _has_weights(activation: Any) -> bool:
    # The blocks call an activation as it is, so weights such as PReLU's could have the wrong device or dtype.
    return isinstance(activation, nn.Module) and bool(activation.state_dict())
