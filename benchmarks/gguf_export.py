"""Writes a transformers Llama with a byte-level BPE tokenizer as a GGUF file, which llama.cpp serves."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
import orjson


def write_gguf(model: Any, tokenizer: Any, path: Path, *, pre_tokenizer: str = "gpt-2") -> None:
    """Write the weights in fp32. `pre_tokenizer` is llama.cpp's name for it: "smollm" for SmolLM2."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    _add_tokenizer(writer, tokenizer, pre_tokenizer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = _interleave_rotary_pairs(weight, config.head_dim)
        writer.add_tensor(str(names.get_name(name, try_suffixes=[".weight"])), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _interleave_rotary_pairs(weight: np.ndarray, head_size: int) -> np.ndarray:
    """transformers rotates dimension i with i + head_size / 2, and llama.cpp rotates adjacent dimensions."""
    return weight.reshape(-1, 2, head_size // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any, pre_tokenizer: str) -> None:
    token_ids = range(len(tokenizer))
    special_ids = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    merges = orjson.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(token_ids)))
    writer.add_token_types(
        [
            gguf.TokenType.CONTROL if token_id in special_ids else gguf.TokenType.NORMAL
            for token_id in token_ids
        ]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
