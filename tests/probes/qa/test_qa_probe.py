import json
import math
from pathlib import Path

import pytest
import torch

from factlab import load_result, probe_facts, probe_qa
from factlab.core.errors import InputError, ModelError
from factlab.core.generation.generator import Generator
from factlab.core.generation.outputs import Generation, truncate_at_stop_string
from factlab.core.identity import find_outdated
from support.builders import build_tiny_decoder, build_tiny_model, fix_logits, save_model, write_json_lines
from support.completion_server import MODEL_NAME, serve_completions

CITIES = {"Italy": "Rome", "France": "Paris", "Norway": "Oslo", "Peru": "Lima"}
ROWS = [{"question": f"{country}?", "answer": city} for country, city in CITIES.items()]
CHAT_TEMPLATE = "<s>{% for message in messages %}{{ message.content }}</s>{% endfor %}"


def build_llama(chat_template=None):
    model, tokenizer = build_tiny_decoder("llama", max_position_embeddings=256)
    tokenizer.chat_template = chat_template
    return model, tokenizer


@pytest.fixture(scope="module")
def llama():
    return build_llama()


@pytest.fixture
def popqa_path():
    rows = [
        {"subj": country, "prop": "capital" if index % 2 else "seat", "obj": city, "s_pop": 10 * index}
        | {"question": f"{country}?", "possible_answers": json.dumps([city])}
        for index, (country, city) in enumerate(CITIES.items())
    ]
    return write_json_lines(Path("popqa.jsonl"), rows)


@pytest.fixture
def continuations(monkeypatch):
    """Replace generation with a lookup of the prompt's last country. Each token has probability 0.5."""
    texts = {}

    def generate(self, prompts, *, max_new_tokens, stop=(), on_progress=None):
        generations = []
        for prompt in map(self._tokenizer.decode, prompts):
            full_text = texts[max(texts, key=prompt.rfind)]
            text = truncate_at_stop_string(full_text, stop)
            values = [math.log(0.5)] * len(self._tokenizer.tokenize(text))
            generations.append(Generation(text, "length" if text == full_text else "stop_string", values))
        return generations

    monkeypatch.setattr(Generator, "generate", generate)
    return texts


@pytest.mark.parametrize("family", ["llama", "t5", "chat"])
def test_probe_qa_predictions_match_transformers_generate(family):
    if family == "t5":
        model, tokenizer = build_tiny_decoder("t5")
    else:
        model, tokenizer = build_llama(CHAT_TEMPLATE if family == "chat" else None)
    path = write_json_lines(Path("questions.jsonl"), ROWS)
    result = probe_qa(
        "triviaqa", model, tokenizer, data=path, num_fewshot=1, max_new_tokens=4, precision="fp32"
    )
    assert (result.scores["TriviaQA"]["n"], result.settings["chat_template"]) == (3, family == "chat")
    for item in result.items.itertuples():
        ids = torch.tensor([tokenizer.encode(item.prompt, add_special_tokens=family != "chat")])
        (output,) = model.generate(
            ids, max_new_tokens=4, do_sample=False, eos_token_id=tokenizer.eos_token_id
        )
        text = tokenizer.decode(output[0 if family == "t5" else ids.shape[1] :], skip_special_tokens=True)
        assert item.prediction == truncate_at_stop_string(text, "\n.,")


def test_probe_qa_records_scores_items_and_input_columns(llama, continuations):
    continuations |= {
        "Italy": " Rome.\nQ:",
        "France": "\n\n Paris\nQ:",
        "Norway": " It is Oslo",
        "Peru": "\n",
    }
    rows = [row | {"views": index, "correct": "n/a"} for index, row in enumerate(ROWS)]
    rows += [{"question": "Italy " * 300, "answer": "Rome"}, {"question": "", "answer": "Rome"}]
    result = probe_qa(rows, *llama, precision="fp32", runs="runs", name="tiny")
    entry, items = result.scores["qa"], load_result(f"runs/tiny/results/{result.key}.json").items
    assert list(items["prediction"]) == [" Rome.", " Paris", " It is Oslo", ""]
    assert list(items["correct"]) == [True, True, False, False]
    assert (list(items["views"]), set(items["input_correct"])) == ([0, 1, 2, 3], {"n/a"})
    token_counts = [len(llama[1].tokenize(text)) for text in (" Rome.", "\n\n Paris", " It is Oslo")]
    assert list(items["confidence"]) == pytest.approx([*(0.5**count for count in token_counts), 0])
    expected = {"n": 4, "accuracy": 0.5, "f1": 0.625, "contains": 0.75, "abstained": 0.25, "majority": 0.25}
    assert {key: entry[key] for key in expected} == expected
    assert entry["brier"] == pytest.approx(((items["confidence"] - items["correct"]) ** 2).mean())
    assert entry["unfinished"] == 1
    assert entry["skipped"] == {"empty question": 1, "the prompt is too long for the model": 1}
    assert result.partial == ["1 questions skipped (the prompt is too long for the model)"]


def test_probe_qa_refuses_prompts_that_are_all_too_long(llama):
    with pytest.raises(InputError, match=r"too long for the model. Decrease --num-fewshot"):
        probe_qa(ROWS, *llama, max_new_tokens=250, precision="fp32")
    with pytest.raises(InputError, match=r"--max-new-tokens 256 leaves no room .* context of 256"):
        probe_qa(ROWS, *llama, max_new_tokens=256, precision="fp32")


def test_probe_qa_settings_distinguish_every_option(continuations):
    continuations["Italy"] = " Rome"
    model, tokenizer = build_llama(CHAT_TEMPLATE)
    changes = [{}, {"chat_template": False}, {"max_new_tokens": 3}, {"limit": 2}, {"num_fewshot": 1}]
    changes += [{"num_fewshot": 1, "fewshot_seed": 1}, {"examples": ROWS[:1]}, {"examples": ROWS[1:2]}]
    keys = [probe_qa(ROWS, model, tokenizer, precision="fp32", **change).key for change in changes]
    tokenizer.chat_template += "!"
    keys.append(probe_qa(ROWS, model, tokenizer, precision="fp32").key)
    assert len(set(keys)) == len(keys)


def test_probe_qa_resumes_finished_shards(llama, continuations, monkeypatch):
    monkeypatch.setattr("factlab.probes.qa.probe.LOCAL_SHARD_QUESTIONS", 2)
    continuations["Italy"] = " Rome"
    generate, batch_sizes = Generator.generate, []

    def interrupt_second_shard(self, prompts, **options):
        batch_sizes.append(len(prompts))
        if len(batch_sizes) == 2:
            raise KeyboardInterrupt
        return generate(self, prompts, **options)

    monkeypatch.setattr(Generator, "generate", interrupt_second_shard)
    options = {"precision": "fp32", "runs": "runs", "name": "tiny"}
    with pytest.raises(KeyboardInterrupt):
        probe_qa(ROWS, *llama, **options)
    assert list(probe_qa(ROWS, *llama, **options).items["correct"]) == [True, False, False, False]
    assert batch_sizes == [2, 2, 2]


def test_command_prints_relations_within_80_columns(probe, llama, popqa_path, continuations):
    continuations["Italy"] = " Rome or Paris"
    popqa_path.write_text(popqa_path.read_text().replace("seat", "seat" * 20))
    save_model(Path("tiny"), *llama)
    arguments = ["qa", "popqa", "--data", popqa_path, "--model", "tiny", "--precision", "fp32"]
    lines = probe(*arguments, "--num-fewshot", 1).stdout.splitlines()
    assert lines[3].split()[:3] == ["PopQA", "4", "0.500"]
    assert lines[5].split()[:3] == ["capital", "2", "0.500"]
    assert max(map(len, lines[1:6])) <= 80
    refusal = probe(*arguments, "--num-fewshot", 0, "--chat-template")
    assert (refusal.exit_code, "has no chat template" in refusal.stderr) == (2, True)


def test_masked_model_ranks_popqa_and_is_refused_elsewhere(popqa_path):
    model, tokenizer = fix_logits(*build_tiny_model(), {"Rome": 5, "Paris": 5})
    result = probe_qa("popqa", model, tokenizer, data=popqa_path, precision="fp32")
    assert list(result.items["prediction"]) == ["Rome", "Paris"] * 2
    assert (result.settings["scoring"], result.scores["PopQA"]["accuracy"]) == ("masks", 0.5)
    assert "a masked model ranks" in result.partial[-1]
    with pytest.raises(InputError, match="Omit --num-fewshot"):
        probe_qa("popqa", model, tokenizer, data=popqa_path, num_fewshot=1)
    with pytest.raises(ModelError, match="cannot generate"):
        probe_qa(ROWS, model, tokenizer)


def test_served_model_matches_local_and_shares_run_with_facts():
    model, tokenizer = build_llama(CHAT_TEMPLATE)
    rows, options = [*ROWS, {"question": "</s>?", "answer": "end"}], {"max_new_tokens": 3, "num_fewshot": 1}
    local = probe_qa(rows, model, tokenizer, precision="fp32", **options)
    with serve_completions(model, tokenizer) as server:
        server.card["max_model_len"] = 256
        connection = {"endpoint": server.url, "runs": "runs"}
        served = probe_qa(rows, MODEL_NAME, tokenizer, **connection, **options)
        facts = [{"subject": country, "object": city} for country, city in CITIES.items()]
        ranked = probe_facts(facts, MODEL_NAME, tokenizer, templates="[X] has [Y]", **connection)
    assert served.items[["prompt", "prediction"]].equals(local.items[["prompt", "prediction"]])
    assert served.provenance["fingerprint"] == ranked.provenance["fingerprint"]


@pytest.mark.parametrize("route", ["completions", "chat/completions"])
def test_server_without_log_probabilities_gets_text(route):
    def answer_rome(path, body):
        if path == "/v1/models":
            return None
        if path != f"/v1/{route}":
            return 404, {}
        if route == "completions" and not isinstance(body["prompt"][0], str):
            return 400, {"error": {"message": "The prompt must be text."}}
        return 200, {
            "choices": [{"text": " Rome"} if route == "completions" else {"message": {"content": "Rome"}}]
        }

    with serve_completions() as server:
        server.intercept = answer_rome
        rows = [*ROWS, {"question": "<|im_end|>", "answer": "Rome"}]
        result = probe_qa(rows, MODEL_NAME, build_llama()[1], endpoint=server.url)
    entry = result.scores["qa"]
    assert (entry["n"], entry["accuracy"], entry["ece"], sum(entry["skipped"].values())) == (4, 0.25, None, 1)
    assert result.settings["chat_template"] == (route == "chat/completions")


def test_probe_qa_applies_filters_of_chat_template(continuations):
    continuations["Italy"] = " Rome"
    model, tokenizer = build_llama(CHAT_TEMPLATE.replace("message.content", "message.content | tojson"))
    rows = [ROWS[0], {"question": '"Peru"?', "answer": "Lima"}]
    prompts = probe_qa(rows, model, tokenizer, precision="fp32").items["prompt"]
    assert prompts[1].endswith(r'"Q: \"Peru\"?\nA:"</s>')


@pytest.mark.parametrize(("values", "expected"), [(None, (None, 4)), ([math.log(0.5)], (0.125, 2))])
def test_probe_qa_calibration_omits_missing_confidences(llama, monkeypatch, values, expected):
    generations = [Generation("Rome", "end_token", values), Generation("", "end_token", None)]
    generations += [Generation("Oslo", "end_token", None)] * 2
    monkeypatch.setattr(Generator, "generate", lambda *_arguments, **_options: generations)
    entry = probe_qa(ROWS, *llama, precision="fp32").scores["qa"]
    assert (entry["brier"], entry["no_confidence"]) == expected


def test_probe_qa_result_is_outdated_by_edited_examples(llama, continuations):
    continuations["Italy"] = " Rome"
    results = [
        probe_qa(ROWS[:2], *llama, examples=write_json_lines(Path("examples.jsonl"), [row]), precision="fp32")
        for row in ROWS[2:]
    ]
    assert [result.key for result in find_outdated(results)] == [results[0].key]


@pytest.mark.parametrize(("text", "is_suggested"), [(" Rome", False), (" It is Rome", True)])
def test_command_suggests_examples_for_verbose_answers(probe, llama, continuations, text, is_suggested):
    continuations["Italy"] = text
    save_model(Path("tiny"), *llama)
    path = write_json_lines(Path("questions.jsonl"), ROWS)
    output = probe("qa", path, "--model", "tiny", "--precision", "fp32").stdout
    assert ("--num-fewshot" in output) == is_suggested
