"""Builds the specs of seq2seq families, and those that train causal ones. Each is None if unsupported."""

from typing import Any

from torch import nn

from .specs import BlockSpec, BodySpec, CrossAttentionSpec, EncoderSpec, LinearView


def build_gpt2_spec(model: Any) -> EncoderSpec | None:
    if model.config.add_cross_attention:
        return None
    base_model = model.transformer
    blocks = [
        BlockSpec(
            query_key_value=(_view_conv1d(layer.attn.c_attn),),
            attention_out=_view_conv1d(layer.attn.c_proj),
            attention_norm=layer.ln_1,
            expand=(_view_conv1d(layer.mlp.c_fc),),
            activation=layer.mlp.act,
            contract=_view_conv1d(layer.mlp.c_proj),
            feed_forward_norm=layer.ln_2,
            head_size=layer.attn.head_dim,
            attention_dropout=layer.attn.attn_dropout.p,
            attention_out_dropout=layer.attn.resid_dropout.p,
            contracted_dropout=layer.mlp.dropout.p,
            norm_first=True,
            attention_scale=layer.attn.scaling,
        )
        for layer in base_model.h
    ]
    return EncoderSpec(
        word_embeddings=base_model.wte,
        position_embeddings=base_model.wpe,
        embedding_layers=[base_model.drop],
        blocks=blocks,
        final_norm=base_model.ln_f,
        is_causal=True,
        output_layer=model.lm_head,
    )


def _view_conv1d(layer: Any) -> LinearView:
    """View transformers' `Conv1D`, which stores its weight transposed, as a linear layer."""
    return LinearView(lambda: layer.weight.T, layer.bias)


def build_t5_specs(model: Any) -> tuple[BodySpec, EncoderSpec]:
    config = model.config
    output_scale = config.d_model**-0.5 if config.model_type == "t5" and config.scale_decoder_outputs else 1.0
    decoder = _build_t5_body(model.decoder)
    head_layers = [*decoder.head_layers, lambda states: states * output_scale]
    decoder_spec = EncoderSpec.from_body(decoder, model.lm_head, head_layers=head_layers)
    return _build_t5_body(model.encoder), decoder_spec


def _build_t5_body(stack: Any) -> BodySpec:
    return BodySpec(
        word_embeddings=stack.embed_tokens,
        embedding_layers=[stack.dropout],
        blocks=[_build_t5_block(stack, block.layer) for block in stack.block],
        final_norm=stack.final_layer_norm,
        is_causal=stack.is_decoder,
        position_bias=stack.block[0].layer[0].SelfAttention.compute_bias,
        head_layers=[stack.dropout],
    )


def _build_t5_block(stack: Any, sublayers: Any) -> BlockSpec:
    attention = sublayers[0].SelfAttention
    feed_forward = sublayers[-1].DenseReluDense
    is_gated = stack.config.is_gated_act
    return BlockSpec(
        query_key_value=(attention.q, attention.k, attention.v),
        attention_out=attention.o,
        attention_norm=sublayers[0].layer_norm,
        expand=(feed_forward.wi_0, feed_forward.wi_1) if is_gated else (feed_forward.wi,),
        activation=feed_forward.act,
        contract=feed_forward.wo,
        feed_forward_norm=sublayers[-1].layer_norm,
        head_size=attention.key_value_proj_dim,
        attention_dropout=attention.dropout,
        attention_out_dropout=sublayers[0].dropout.p,
        expanded_dropout=feed_forward.dropout.p,
        contracted_dropout=sublayers[-1].dropout.p,
        norm_first=True,
        gated=is_gated,
        attention_scale=1.0,
        cross_attention=_build_t5_cross_attention(sublayers[1]) if stack.is_decoder else None,
    )


def _build_t5_cross_attention(sublayer: Any) -> CrossAttentionSpec:
    attention = sublayer.EncDecAttention
    return CrossAttentionSpec(
        query=attention.q, key_value=(attention.k, attention.v), out=attention.o, norm=sublayer.layer_norm
    )


def build_bart_specs(model: Any) -> tuple[BodySpec, EncoderSpec] | None:
    if model.config.encoder_layerdrop or model.config.decoder_layerdrop:
        return None
    output_layer = LinearView(lambda: model.lm_head.weight, model.final_logits_bias[0])
    decoder_spec = EncoderSpec.from_body(_build_bart_body(model.model.decoder), output_layer)
    return _build_bart_body(model.model.encoder), decoder_spec


def _build_bart_body(stack: Any) -> BodySpec:
    is_decoder = hasattr(stack.layers[0], "encoder_attn")
    return BodySpec(
        word_embeddings=stack.embed_tokens,
        embedding_scale=stack.embed_tokens.embed_scale,
        position_embeddings=stack.embed_positions,
        position_offset=stack.embed_positions.offset,
        embedding_layers=[stack.layernorm_embedding, nn.Dropout(stack.dropout)],
        blocks=[
            BlockSpec(
                query_key_value=(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
                attention_out=layer.self_attn.out_proj,
                attention_norm=layer.self_attn_layer_norm,
                expand=(layer.fc1,),
                activation=layer.activation_fn,
                contract=layer.fc2,
                feed_forward_norm=layer.final_layer_norm,
                head_size=layer.self_attn.head_dim,
                attention_dropout=layer.self_attn.dropout,
                attention_out_dropout=layer.dropout,
                expanded_dropout=layer.activation_dropout,
                contracted_dropout=layer.dropout,
                cross_attention=_build_bart_cross_attention(layer) if is_decoder else None,
            )
            for layer in stack.layers
        ],
        is_causal=is_decoder,
    )


def _build_bart_cross_attention(layer: Any) -> CrossAttentionSpec:
    attention = layer.encoder_attn
    return CrossAttentionSpec(
        query=attention.q_proj,
        key_value=(attention.k_proj, attention.v_proj),
        out=attention.out_proj,
        norm=layer.encoder_attn_layer_norm,
    )
