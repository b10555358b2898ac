"""Tiny random models, tokenizers and data files."""

import json
import random
from collections import Counter
from functools import cache

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from factlab.core.models.precision import has_cpu_feature
from factlab.probes.lama.data import SAMPLE_DIRECTORY

OPTIMIZED_FAMILIES = ["bert", "roberta", "xlm-roberta", "distilbert", "albert", "modernbert", "electra"]
REFERENCE_FAMILIES = ["ernie", "convbert", "funnel"]
MAX_POSITIONS = 64
needs_avx2 = pytest.mark.skipif(not has_cpu_feature("avx2"), reason="int16 needs AVX2")
INT16 = pytest.param("int16", marks=needs_avx2)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

_SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 50}
_CONFIGS = {
    "distilbert": {"dim": 32, "n_layers": 3, "n_heads": 4, "hidden_dim": 50},
    "albert": _SIZES | {"embedding_size": 12, "num_hidden_groups": 2, "inner_group_num": 2},
    "modernbert": _SIZES | {"local_attention": 8, "global_attn_every_n_layers": 3},
    "electra": _SIZES | {"embedding_size": 12},
    "convbert": _SIZES | {"embedding_size": 32},
    "funnel": {
        "block_sizes": [1, 1],
        "num_decoder_layers": 1,
        "d_model": 32,
        "n_head": 4,
        "d_head": 8,
        "d_inner": 50,
    },
}
_GEMMA4_SIZES = {"global_head_dim": 16, "pad_token_id": 1}
_DECODER_CONFIGS = {
    "gemma4": _GEMMA4_SIZES | {"vocab_size_per_layer_input": 4096, "hidden_size_per_layer_input": 4},
    "gemma4_unified": _GEMMA4_SIZES,
    "gptj": {"rotary_dim": 4},
    "helium": {"num_key_value_heads": 4},
    "opt": {"ffn_dim": 50, "word_embed_proj_dim": 16},
}
_MULTIMODAL_CONFIGS = {
    "gemma3": {"vision_config": _SIZES | {"image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4},
    "gemma4": {},
    "gemma4_unified": {},
}
_TOKENIZERS = {
    "roberta": "byte-level",
    "modernbert": "byte-level",
    "xlm-roberta": "sentencepiece",
    "albert": "sentencepiece",
    "distilbert": "uncased",
    "funnel": "funnel",
}


def _read_sample_words():
    """Return the LAMA sample's candidate words, and its most frequent words."""
    candidates = (SAMPLE_DIRECTORY / "common_vocab_cased.txt").read_text(encoding="utf-8").split()
    text = " ".join(path.read_text(encoding="utf-8") for path in sorted(SAMPLE_DIRECTORY.glob("*/*.jsonl")))
    common = [word for word, _ in Counter(text.split()).most_common(150) if word.isalpha()]
    return candidates, common


@cache
def build_tokenizer(kind):
    candidates, common = _read_sample_words()
    letters = [chr(code) for code in range(33, 127)]
    if kind == "byte-level":
        words = candidates[::7][1:]
        trained = Tokenizer(models.BPE())
        trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        special = ["<s>", "<pad>", "</s>", "<unk>"]
        trainer = trainers.BpeTrainer(
            vocab_size=4000,
            special_tokens=special,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        trained.train_from_iterator(
            [" " + " ".join(sorted({*candidates, *common} - set(words))), "Paris"], trainer
        )
        state = json.loads(trained.to_str())["model"]
        return transformers.RobertaTokenizer(
            vocab=state["vocab"] | {"<mask>": len(state["vocab"])},
            merges=[tuple(pair) for pair in state["merges"]],
            mask_token=transformers.AddedToken("<mask>", lstrip=True, special=True),
        )
    words = sorted({*candidates, *common} - set(candidates[::11]))
    if kind == "sentencepiece":
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *letters, *(f"▁{word}" for word in words), "<mask>"]
        return transformers.XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in pieces])
    words = [*words, "paris"] if kind == "cased" else [word.lower() for word in words]
    special = (
        ["<pad>", "<unk>", "<cls>", "<sep>", "<mask>", "<s>", "</s>"]
        if kind == "funnel"
        else ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    )
    tokens = dict.fromkeys([*special, *letters, *(f"##{letter}" for letter in letters), *words])
    tokenizer_class = transformers.FunnelTokenizer if kind == "funnel" else transformers.BertTokenizer
    return tokenizer_class(
        vocab={token: id_ for id_, token in enumerate(tokens)}, do_lower_case=kind != "cased"
    )


def build_tiny_model(family="bert", seed=0, head="ForMaskedLM", **config):
    """Return a model and its tokenizer. Norms and biases are random too, so omitting one is detected."""
    tokenizer = build_tokenizer(_TOKENIZERS.get(family, "cased"))
    settings = dict(_CONFIGS.get(family, _SIZES))
    if family == "modernbert":
        settings |= {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
    return _create_random_model(head, family, tokenizer, settings | config, seed)


def _create_random_model(head, family, tokenizer, config, seed=0):
    defaults = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    defaults |= {} if family == "xlnet" else {"max_position_embeddings": MAX_POSITIONS}
    config = defaults | config
    if family in _MULTIMODAL_CONFIGS:
        config = _MULTIMODAL_CONFIGS[family] | {"text_config": config}
    auto_class = getattr(transformers, f"AutoModel{head}")
    # Apertus creates its activation's parameters in bf16.
    model = auto_class.from_config(transformers.AutoConfig.for_model(family, **config)).float()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_gain = "norm" in name.lower() and name.endswith("weight")
            weight.copy_(torch.randn(weight.shape, generator=generator) * 0.25 + is_gain)
    return model.eval(), tokenizer


# A sample for slower tests. tests/core/nn/test_frozen_decoder.py covers every entry of the registry.
CAUSAL_FAMILIES = ["gpt2", "gpt_neox", "llama", "mistral", "olmo2", "phi", "qwen2", "qwen3", "smollm3"]


def build_tiny_decoder(family, start=True, **config):
    """Return a causal or seq2seq model and its tokenizer, which has no start token without `start`."""
    if family in ("t5", "mt5"):
        letters = [(chr(code), -5.0) for code in range(33, 127)]
        words = [(f"▁{word}", -1.0) for word in _read_sample_words()[0][::2]]
        pieces = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁", -2.0), *letters, *words]
        sentinels = [(f"<extra_id_{number}>", 0.0) for number in range(4)]
        tokenizer = transformers.T5Tokenizer(
            vocab=pieces + sentinels, extra_ids=4, model_max_length=MAX_POSITIONS
        )
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 50, "num_layers": 2, "num_heads": 4}
        return _create_random_model(
            "ForSeq2SeqLM", family, tokenizer, sizes | {"decoder_start_token_id": 0} | config
        )
    tokenizer = build_tokenizer("byte-level")
    if family == "xlnet":
        sizes = {"d_model": 32, "n_layer": 2, "n_head": 4, "d_inner": 50}
        return _create_random_model("ForCausalLM", family, tokenizer, sizes | config)
    if family == "bart":
        sizes = {
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in [("layers", 2), ("attention_heads", 4), ("ffn_dim", 50)]
        }
        return _create_random_model("ForSeq2SeqLM", family, tokenizer, sizes | {"d_model": 32} | config)
    state = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    tokenizer = transformers.GPT2Tokenizer(
        vocab=state["vocab"],
        merges=[tuple(pair) for pair in state["merges"]],
        bos_token="<s>" if start else None,
        extra_special_tokens=["<s>"],  # without `start`, only the config names it
        eos_token="</s>",
        unk_token="<unk>",
    )
    sizes = _SIZES | {"num_key_value_heads": 2, "head_dim": 8, "bos_token_id": 0, "eos_token_id": 2}
    if family in ("gpt2", "gpt_neox", "gptj", "bloom"):
        del sizes["head_dim"], sizes["num_key_value_heads"]
    sizes |= _DECODER_CONFIGS.get(family.removesuffix("_text"), {})
    return _create_random_model("ForCausalLM", family, tokenizer, sizes | config)


def disable_dropout(model):
    """Set every dropout rate to 0, in the config too, so that a saved copy has none."""
    rates = [name for name, value in model.config.to_dict().items() if "dropout" in name and value]
    model.config.update(dict.fromkeys(rates, 0.0))
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def save_model(directory, model, tokenizer):
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def write_json_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def build_fact(subject, object_, **fields):
    return {"sub_label": subject, "obj_label": object_, **fields}


def fix_logits(model, tokenizer, logits):
    """Make a tiny BERT give these logits, by word, for every prompt, and -10 for all other tokens."""
    with torch.no_grad():
        model.cls.predictions.transform.LayerNorm.weight.zero_()
        model.cls.predictions.transform.LayerNorm.bias.zero_()
        model.cls.predictions.decoder.bias.fill_(-10)
        for word, logit in logits.items():
            model.cls.predictions.decoder.bias[tokenizer.get_vocab()[word]] = logit
    return model, tokenizer


def generate_documents(seed, documents=40, longest=80):
    """Return documents of the sample's words. Each has a topic, so some pairs have a high PMI."""
    rng, (candidates, common) = random.Random(seed), _read_sample_words()
    texts = []
    for _ in range(documents):
        topic = rng.randrange(8)
        words = [*candidates[210 + 5 * topic :][:5], *common[:6], ",", "Parisxq", "漢"]
        texts.append(" ".join(rng.choices(words, k=rng.randint(1, longest))))
    return texts


def generate_sentences(seed, documents=60, longest=5):
    """Return documents of sentences, with words of several tokens and a phrase that recurs."""
    rng, (candidates, common) = random.Random(seed), _read_sample_words()
    known = build_tokenizer("cased").get_vocab()
    names = [word for word in candidates if word[0].isupper() and word in known][:40]
    words = [
        *(word for word in common[:30] if word.islower() and len(word) > 2),
        "Parisxq",
        "zqzq",
        "Rome Paris",
    ]

    def sample_sentence():
        return f"{rng.choice(names)} {' '.join(rng.choices(words, k=rng.randint(1, 4)))}."

    return [" ".join(sample_sentence() for _ in range(rng.randint(2, longest))) for _ in range(documents)]


_EDGE_CASE_PIECES = [
    *"aZ7 .,'\"-_()[]<>=|#`$",
    *[
        "  ",
        "   ",
        "\n",
        "\n\n",
        "\t",
        "\r",
        "\0",
        "\x1b",
        "\x1c",
        "\x85",
        "\xa0",
        "\xad",
        "\u2003",
        "\u2028",
        "\u3000",
    ],
    *[
        "\u200b",
        "\u200d",
        "\ufeff",
        "\ufffd",
        "\u0301",
        "\u0338",
        "\u0e33",
        "\u0600",
        "\u0d4e",
        "\xb4",
        "\xa8",
        "▁",
        "Ġ",
    ],
    *[
        "é",
        "e\u0301",
        "Ü",
        "ß",
        "İ",
        "Σ",
        "ж",
        "漢",
        "字",
        "。",
        "한",
        "\u1112\u1161",
        "ि",
        "क",
        "ﬁ",
        "½",
        "…",
        "™",
        "👩",
        "𠀀",
    ],
    *[" ", " ", " ", " ", " the", " Paris", "born", "'s", "'ll", "''", "``", "1941", "x" * 60, "y" * 120],
    *[
        "[MASK]",
        "<mask>",
        "</s>",
        "[SEP]",
        "[unused1]",
        "|||IP_ADDRESS|||",
        "covid-19",
        "COVID-19",
        "new york",
        "tok",
    ],
]


def generate_edge_case_texts(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices(_EDGE_CASE_PIECES, k=rng.randint(1, 14))) for _ in range(count)]
