"""Tiny models of every causal family, with all the optional features that each supports."""

from factlab.core.nn.families import FAMILIES, CausalFamily

from .builders import build_tiny_decoder

MODEL_TYPES = [family.model_type for family in FAMILIES if isinstance(family, CausalFamily)]
# Every family gets these values, so an entry fails if it applies one that its model ignores, or the reverse.
OPTIONAL_FEATURES = {
    "sliding_window": 4,
    "use_sliding_window": True,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    "attn_logit_softcapping": 0.5,
    "final_logit_softcapping": 2.0,
    "logits_scaling": 3.0,
    "logit_scale": 0.5,
    "embedding_multiplier": 2.0,
    "clip_qkv": 1.0,
    "num_kv_shared_layers": 2,
}
POSITION_DEPENDENT_SCALING = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 8.0,
    "original_max_position_embeddings": 8,
    "llama_4_scaling_beta": 0.5,
}


def build_decoder_with_features(model_type):
    config = OPTIONAL_FEATURES.copy()
    if model_type == "ministral3":
        config["rope_parameters"] = POSITION_DEPENDENT_SCALING.copy()
    model, tokenizer = build_tiny_decoder(model_type, **config)
    model.set_attn_implementation("eager")
    return model, tokenizer
