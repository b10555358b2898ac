"""Builds the spec of each encoder family's `base_model`. The family registry adds the heads."""

from dataclasses import replace
from typing import Any

from .specs import BlockSpec, BodySpec


def build_bert_body(base_model: Any, position_offset: int = 0) -> BodySpec:
    return BodySpec(
        word_embeddings=base_model.embeddings.word_embeddings,
        position_embeddings=base_model.embeddings.position_embeddings,
        position_offset=position_offset,
        token_type_embeddings=base_model.embeddings.token_type_embeddings,
        embedding_layers=[base_model.embeddings.LayerNorm, base_model.embeddings.dropout],
        blocks=[
            BlockSpec(
                query_key_value=(
                    layer.attention.self.query,
                    layer.attention.self.key,
                    layer.attention.self.value,
                ),
                attention_out=layer.attention.output.dense,
                attention_norm=layer.attention.output.LayerNorm,
                expand=(layer.intermediate.dense,),
                activation=layer.intermediate.intermediate_act_fn,
                contract=layer.output.dense,
                feed_forward_norm=layer.output.LayerNorm,
                head_size=layer.attention.self.attention_head_size,
                attention_dropout=layer.attention.self.dropout.p,
                attention_out_dropout=layer.attention.output.dropout.p,
                contracted_dropout=layer.output.dropout.p,
            )
            for layer in base_model.encoder.layer
        ],
    )


def build_roberta_body(base_model: Any) -> BodySpec:
    return build_bert_body(base_model, base_model.embeddings.padding_idx + 1)


def build_electra_body(base_model: Any) -> BodySpec:
    body = build_bert_body(base_model)
    projection = getattr(base_model, "embeddings_project", None)  # absent if the two widths are equal
    return (
        body if projection is None else replace(body, embedding_layers=[*body.embedding_layers, projection])
    )


def build_distilbert_body(base_model: Any) -> BodySpec:
    return BodySpec(
        word_embeddings=base_model.embeddings.word_embeddings,
        position_embeddings=base_model.embeddings.position_embeddings,
        embedding_layers=[base_model.embeddings.LayerNorm, base_model.embeddings.dropout],
        blocks=[
            BlockSpec(
                query_key_value=(layer.attention.q_lin, layer.attention.k_lin, layer.attention.v_lin),
                attention_out=layer.attention.out_lin,
                attention_norm=layer.sa_layer_norm,
                expand=(layer.ffn.lin1,),
                activation=layer.ffn.activation,
                contract=layer.ffn.lin2,
                feed_forward_norm=layer.output_layer_norm,
                head_size=layer.attention.attention_head_size,
                attention_dropout=layer.attention.dropout.p,
                contracted_dropout=layer.ffn.dropout.p,
            )
            for layer in base_model.transformer.layer
        ],
    )


def build_albert_body(base_model: Any) -> BodySpec:
    groups = [
        list(map(_build_albert_block, group.albert_layers))
        for group in base_model.encoder.albert_layer_groups
    ]
    layer_count = base_model.config.num_hidden_layers
    layers_per_group = layer_count / len(groups)
    return BodySpec(
        word_embeddings=base_model.embeddings.word_embeddings,
        position_embeddings=base_model.embeddings.position_embeddings,
        token_type_embeddings=base_model.embeddings.token_type_embeddings,
        embedding_layers=[
            base_model.embeddings.LayerNorm,
            base_model.embeddings.dropout,
            base_model.encoder.embedding_hidden_mapping_in,
        ],
        blocks=[block for index in range(layer_count) for block in groups[int(index / layers_per_group)]],
    )


def _build_albert_block(layer: Any) -> BlockSpec:
    return BlockSpec(
        query_key_value=(layer.attention.query, layer.attention.key, layer.attention.value),
        attention_out=layer.attention.dense,
        attention_norm=layer.attention.LayerNorm,
        expand=(layer.ffn,),
        activation=layer.activation,
        contract=layer.ffn_output,
        feed_forward_norm=layer.full_layer_layer_norm,
        head_size=layer.attention.attention_head_size,
        attention_dropout=layer.attention.attention_dropout.p,
        attention_out_dropout=layer.attention.output_dropout.p,
    )


def build_modernbert_body(base_model: Any) -> BodySpec | None:
    """Return None for scaled rotary embeddings, whose frequencies depend on the batch's length."""
    if set(base_model.rotary_emb.rope_type.values()) != {"default"}:
        return None
    config = base_model.config
    return BodySpec(
        word_embeddings=base_model.embeddings.tok_embeddings,
        embedding_layers=[base_model.embeddings.norm, base_model.embeddings.drop],
        blocks=[
            BlockSpec(
                query_key_value=(layer.attn.Wqkv,),
                attention_out=layer.attn.Wo,
                attention_norm=layer.attn_norm,
                expand=(layer.mlp.Wi,),
                activation=layer.mlp.act,
                contract=layer.mlp.Wo,
                feed_forward_norm=layer.mlp_norm,
                head_size=layer.attn.head_dim,
                attention_dropout=layer.attn.attention_dropout,
                attention_out_dropout=getattr(layer.attn.out_drop, "p", 0.0),
                expanded_dropout=layer.mlp.drop.p,
                norm_first=True,
                gated=True,
                window=config.sliding_window if layer.attention_type == "sliding_attention" else None,
                rotary_frequencies=getattr(base_model.rotary_emb, f"{layer.attention_type}_inv_freq"),
            )
            for layer in base_model.layers
        ],
        final_norm=base_model.final_norm,
    )
