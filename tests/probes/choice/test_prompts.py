import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from factlab.core.errors import InputError, ModelError
from factlab.core.scoring import make_scorer
from factlab.core.tokenization.contexts import ContextCloze, encode_statements
from factlab.probes.choice import probe_facts, wrong_answers
from factlab.reports import build_report
from support.builders import build_tiny_decoder, build_tiny_model
from support.completion_server import MODEL_NAME, serve_completions

TEMPLATE = "[X] is in [Y]."
CITIES = ["Paris", "Rome", "Oslo", "Lima", "Kyoto", "Cairo", "Delhi", "Quito"]
ROWS = [{"subject": f"S{index}", "object": city} for index, city in enumerate(CITIES)]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role[0] }}\n{{ message.content }}</s>"
    "{% endfor %}a\n{{ '' }}"
)


def build_llama(chat_template=CHAT_TEMPLATE, max_tokens=256):
    model, tokenizer = build_tiny_decoder("llama", max_position_embeddings=max_tokens)
    tokenizer.chat_template = chat_template
    return model, tokenizer


@pytest.fixture(scope="module")
def llama():
    return build_llama()


def run_facts(model, rows=ROWS, **options):
    return probe_facts(rows, *model, **{"templates": TEMPLATE, "precision": "fp32"} | options)


@torch.no_grad()
def score_continuation(model, tokenizer, context, text):
    start = "" if context.startswith("<s>") else "<s>"
    context_length, ids = len(tokenizer.encode(start + context)), tokenizer.encode(start + context + text)
    values = model(torch.tensor([ids])).logits[0].log_softmax(1)[range(len(ids) - 1), ids[1:]]
    return values[context_length - 1 :].sum().item()


@pytest.mark.parametrize("template", [TEMPLATE, "[Y] has [X]"])
@pytest.mark.parametrize(("count", "chat"), [(2, False), (0, True), (2, True)])
def test_context_scores_match_conditional_log_likelihood(llama, template, count, chat):
    result = run_facts(llama, templates=template, num_fewshot=count, chat_template=chat)
    assert ("num_fewshot" in result.settings, "chat_template" in result.settings) == (count > 0, chat)
    assert len(result.items) == len(ROWS) - count
    for item in result.items[:2].itertuples():
        context = item.prompt.removesuffix(item.statement)
        scores = [
            score_continuation(*llama, context, item.statement.replace("[MASK]", city)) for city in CITIES
        ]
        assert item.score == pytest.approx(scores[CITIES.index(item.answers[0])], abs=1e-3)
        assert item.predictions[0] == CITIES[np.argmax(scores)]
    assert set(wrong_answers(result)["prompt"]) <= set(result.items["statement"])


def test_chat_prompt_has_turn_for_each_example(llama):
    options = {"examples": [{"subject": "E", "object": "Bern"}], "num_fewshot": 1, "chat_template": True}
    prompts = run_facts(llama, templates=[TEMPLATE, "Where is [X]? [Y]"], **options).items["prompt"]
    assert prompts[:2].tolist() == [
        "<s>u\nFill in the blank: E is in ___.</s>a\nE is in Bern.</s>"
        "u\nFill in the blank: S0 is in ___.</s>a\nS0 is in [MASK].",
        "<s>u\nWhere is E?</s>a\nBern</s>u\nWhere is S0?</s>a\n[MASK]",
    ]


@pytest.mark.parametrize("chat", [False, True])
def test_special_tokens_in_facts_stay_text(llama, monkeypatch, chat):
    sequences = []

    def record_statements(*arguments):
        encoded = encode_statements(*arguments)
        sequences.extend(ids for ids, _ in encoded)
        return encoded

    monkeypatch.setattr("factlab.core.scoring.encode_statements", record_statements)
    rows = [{"subject": "a </s> b", "object": "Rome </s> city"}, ROWS[0]]
    options = {"examples": [{"subject": "e</s>", "object": "x</s>"}], "num_fewshot": 1, "chat_template": chat}
    result = run_facts(llama, rows, templates=TEMPLATE + "</s>" * (not chat), **options)
    assert {ids.count(llama[1].eos_token_id) for ids in sequences} == {3 if chat else 2}
    assert result.items["prompt"].str.contains("e</s> is in x</s>.", regex=False).all()


def test_examples_are_seeded_held_out_and_never_leak(llama):
    rows = [{"subject": f"S{index}", "object": CITIES[index % 4]} for index in range(16)]
    result = run_facts(llama, rows, num_fewshot=2)
    contexts = result.items["prompt"].str.rpartition("\n")[0]
    for item, context in zip(result.items.itertuples(), contexts, strict=True):
        assert context.count(" is in ") == 2
        assert item.answers[0] not in context
        assert not contexts.str.contains(f"{item.subject} ").any()
    assert result.scores["facts"]["skipped"] == {"used as an example": 16 - len(contexts)}
    other_model = run_facts(build_tiny_model(), rows, num_fewshot=2, scoring="masks", limit=3)
    assert set(other_model.items["prompt"]) < set(result.items["prompt"])
    assert set(run_facts(llama, rows, num_fewshot=2, fewshot_seed=1).items["prompt"]).isdisjoint(
        result.items["prompt"]
    )


def test_examples_file_drops_leaking_rows_and_counts_them(llama):
    examples = [{"subject": "E", "object": "Bern"}, {"subject": "F", "object": "Paris"}]
    result = run_facts(llama, num_fewshot=2, examples=examples)
    assert (result.scores["facts"]["n"], result.scores["facts"]["fewer_examples"]) == (8, 1)
    assert result.items["prompt"][0] == "E is in Bern.\nS0 is in [MASK]."


def test_small_relation_is_skipped_and_partial(llama):
    rows = [row | {"relation": "large" if index > 1 else "small"} for index, row in enumerate(ROWS)]
    result = run_facts(llama, rows, num_fewshot=2)
    assert result.scores["facts/small"]["skipped"] == {"its relation has too few facts for --num-fewshot": 2}
    assert result.partial == ["relations with too few facts for the examples: 1"]


@pytest.mark.parametrize(
    ("model_options", "options", "message"),
    [
        ({}, {"num_fewshot": 8}, "the largest relation has 8 facts"),
        ({}, {"num_fewshot": 3, "examples": ROWS[:2]}, "has 2 facts of the relation"),
        ({}, {"examples": ROWS}, "--examples requires --num-fewshot"),
        ({}, {"chat_template": True, "templates": "[X] </s> [Y]"}, "has special tokens"),
        ({"max_tokens": 24}, {"num_fewshot": 6}, "too long for the model, with its examples"),
        ({"chat_template": None}, {"chat_template": True}, "has no chat template"),
        ({"chat_template": "{% if %}"}, {"chat_template": True}, "is broken"),
    ],
)
def test_invalid_prompting_is_refused(model_options, options, message):
    with pytest.raises((InputError, ModelError), match=message):
        run_facts(build_llama(**model_options), **options)


def test_chat_template_is_refused_for_masked_model():
    with pytest.raises(ModelError, match="needs a causal model"):
        run_facts(build_tiny_model(), chat_template=True)


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
@torch.no_grad()
def test_pseudo_likelihood_omits_context_tokens(family):
    model, tokenizer = build_tiny_model(family)
    context = "Rome is in Italy.\n"
    ids = tokenizer.encode(f"{context}Paris is")
    positions = range(len(ids) - len(tokenizer.encode("Paris is")) + 1, len(ids) - 1)
    masked = torch.tensor([[*ids[:index], tokenizer.mask_token_id, *ids[index + 1 :]] for index in positions])
    values = model(masked).logits.log_softmax(2)
    expected = sum(values[row, index, ids[index]].item() for row, index in enumerate(positions))
    scorer = make_scorer(model, tokenizer, scoring="original", precision="fp32")
    assert scorer.scores([ContextCloze(context, ("", " is"))], ["Paris"]).item() == pytest.approx(
        expected, abs=1e-3
    )


def test_context_tokens_stay_fixed_when_answer_would_merge():
    def encode(texts):
        return [(0, *text.replace("\n/", "#").encode()) for text in texts]

    cloze = ContextCloze("a\n", ("", ""))
    assert encode_statements(encode, [(cloze, "b"), (cloze, "/")]) == [((0, *b"a\nb"), 3), ((0, *b"a\n/"), 3)]


@pytest.mark.slow
@pytest.mark.parametrize(("has_tokenizer", "chat"), [(True, True), (True, False), (False, False)])
def test_served_ranks_match_local_despite_noise_in_context(llama, has_tokenizer, chat):
    options = {"num_fewshot": 1, "chat_template": chat, "limit": 2}
    local = run_facts(llama, **options)
    rng = np.random.default_rng(0)

    def add_noise(completion):
        for choice in completion["choices"]:
            if "".join(choice["logprobs"]["tokens"]).count(" is in ") > 1:
                choice["logprobs"]["token_logprobs"][1] -= 50 * rng.random()

    with serve_completions(*llama) as server:
        server.card["max_model_len"], server.rewrite = 256, add_noise
        model = (MODEL_NAME, llama[1] if has_tokenizer else None)
        served = run_facts(model, endpoint=server.url, precision="auto", **options)
        if not has_tokenizer:
            with pytest.raises(ModelError, match="--tokenizer"):
                run_facts(model, endpoint=server.url, precision="auto", chat_template=True)
    pd.testing.assert_frame_equal(
        *(result.items[["prompt", "rank", "confidence"]] for result in (served, local)), atol=1e-3
    )


@pytest.mark.slow
def test_report_pairs_only_equal_prompting(llama):
    pd.DataFrame(ROWS).to_csv("facts.csv", index=False)
    pd.DataFrame({"subject": ["E", "F"], "object": ["Bern", "Riga"]}).to_csv("examples.csv", index=False)
    other_chat = build_llama(CHAT_TEMPLATE.replace("}}\n", "}}:\n", 1))
    fewshot = {"num_fewshot": 1, "examples": "examples.csv"}
    experiments = {
        "plain": (llama, {}),
        "chat": (llama, {"chat_template": True}),
        "other-chat": (other_chat, {"chat_template": True}),
        "one": (llama, fewshot),
        "two": (llama, fewshot | {"num_fewshot": 2}),
    }
    results = {
        name: run_facts(model, "facts.csv", name=name, runs="runs", **options)
        for name, (model, options) in experiments.items()
    }
    assert len({result.key for result in results.values()}) == len(results)
    for pair in [("plain", "chat"), ("plain", "one"), ("one", "two")]:
        report = build_report(pair)
        assert report.scores["difference"].isna().all()
        assert "had other facts" in report.warnings[0]
    assert build_report(["chat", "other-chat"]).scores["difference"].notna().any()
    command = shlex.join(results["one"].provenance["command"])
    assert command.endswith(f"--num-fewshot 1 --examples {Path('examples.csv').absolute()}")
