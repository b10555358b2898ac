import numpy as np
import pytest
import torch

from factlab.core.scoring import make_scorer
from factlab.core.tokenization.cloze import TemplateCloze
from factlab.core.tokenization.prompt_encoders import create_prompt_encoder, find_start_token_id
from support.builders import build_tiny_decoder, build_tiny_model


def build_chat_model(start=True):
    model, tokenizer = build_tiny_decoder("llama", start)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|turn|>"]})
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return model, tokenizer


def encode_text(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)


@pytest.mark.parametrize("prefix", ["", "<s>"])
def test_causal_scorer_keeps_special_tokens_of_template_only(prefix):
    model, tokenizer = build_chat_model()
    subject, answers, turn = "a<|turn|>", ["Rome", "</s>"], tokenizer.convert_tokens_to_ids("<|turn|>")
    cloze = TemplateCloze(prefix + "<|turn|>in [X]?<|turn|>\n[Y]</s>", {"[X]": subject})
    expected = []
    for answer in answers:
        question, reply = (encode_text(tokenizer, text) for text in (f"in {subject}?", f"\n{answer}"))
        ids = torch.tensor([[tokenizer.bos_token_id, turn, *question, turn, *reply, tokenizer.eos_token_id]])
        expected.append(-model(ids, labels=ids).loss.item() * (ids.shape[1] - 1))
    assert make_scorer(model, tokenizer, precision="fp32").scores([cloze], answers)[0] == pytest.approx(
        expected, abs=1e-3
    )
    (prompt,) = create_prompt_encoder(tokenizer, model.config).encode([cloze])
    assert list(prompt.ids) == [tokenizer.bos_token_id, turn, *question, turn, *encode_text(tokenizer, "\n")]


@pytest.mark.parametrize("family", ["bert", "roberta", "albert"])
def test_cloze_encoder_keeps_special_tokens_of_template_only(family):
    model, tokenizer = build_tiny_model(family)
    encoder, first, separator = (
        create_prompt_encoder(tokenizer, model.config),
        tokenizer.cls_token,
        tokenizer.sep_token,
    )
    template = f"{first}[X] is{separator} in [Y]{separator}"
    ordinary, spelling = encoder.encode(
        [TemplateCloze(template, {"[X]": text}) for text in ("Rome", separator)]
    )
    assert list(ordinary.ids) == tokenizer.encode(f"Rome is{separator} in {tokenizer.mask_token}")
    assert spelling.ids.count(tokenizer.sep_token_id) == 2


@pytest.mark.parametrize(("before", "after"), [("", " is in Italy"), ('it is "', '"'), ("it is in ", ".")])
@pytest.mark.parametrize("family", ["roberta", "xlm-roberta"])
def test_masks_scorer_uses_tokens_of_the_statement(family, before, after):
    model, tokenizer = build_tiny_model(family)
    answers, expected = ["Paris", "Rome", "New York"], []
    for answer in answers:
        encoded = tokenizer(before + answer + after, return_offsets_mapping=True, return_tensors="pt")
        ids, (starts, ends) = encoded["input_ids"], encoded["offset_mapping"][0].T
        is_answer = (ends > len(before)) & (starts < len(before + answer))
        logits = model(ids.masked_fill(is_answer, tokenizer.mask_token_id)).logits[0, is_answer]
        expected.append(logits.log_softmax(1).gather(1, ids[0, is_answer, None]).mean().item())
    scorer = make_scorer(model, tokenizer, scoring="masks", precision="fp32")
    assert scorer.scores([(before, after)], answers)[0] == pytest.approx(expected, abs=1e-3)


def test_start_token_comes_from_config_before_end_token():
    model, tokenizer = build_chat_model(start=False)
    model.config.bos_token_id = turn = tokenizer.convert_tokens_to_ids("<|turn|>")
    assert create_prompt_encoder(tokenizer, model.config).encode([("a ", "")])[0].ids[0] == turn
    for foreign_id in (None, type(model.config).bos_token_id, 50_256):
        model.config.bos_token_id = foreign_id
        assert find_start_token_id(tokenizer, model.config) == tokenizer.eos_token_id


def test_overlong_cloze_is_tokenized_once(monkeypatch):
    model, tokenizer = build_tiny_decoder("gpt2")
    scorer, lengths, encode = make_scorer(model, tokenizer), [], type(tokenizer).__call__

    def record_lengths(self, texts, **options):
        lengths.extend(map(len, texts))
        return encode(self, texts, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", record_lengths)
    scores = scorer.scores([("word " * 2000, ""), ("in ", "")], ["Paris", "Rome", "Oslo"])
    assert np.isnan(scores).tolist() == [[True] * 3, [False] * 3]
    assert sum(length > 1000 for length in lengths) == 1
