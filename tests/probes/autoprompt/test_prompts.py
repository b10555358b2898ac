import json
from pathlib import Path

import pytest

from factlab.core.errors import InputError
from factlab.core.records import load_result
from factlab.probes.autoprompt import apply_prompt, load_prompt, save_prompt
from support.builders import write_json_lines


def test_saved_prompt_reproduces_predictions(run_custom, probe, bert_directory):
    result = run_custom(runs="runs")
    expected = result.items["prediction"]
    save_prompt(result, "prompt.json")
    (record_path,) = Path("runs/tiny-bert/results").glob("*.json")
    assert load_prompt(record_path) == load_prompt("prompt.json") == load_prompt(load_result(record_path))

    rescored = run_custom(prompt="prompt.json", iterations=None)
    assert rescored.provenance["search"]["iterations"] == 0
    assert rescored.items["prediction"].equals(expected)

    texts = [text for (text,) in result.items["texts"]]
    write_json_lines(Path("new.jsonl"), [{"Text": text} for text in texts])
    output = probe("apply", "prompt.json", "new.jsonl", "--model", bert_directory, "--device=cpu").stdout
    assert [json.loads(line)["prediction"] for line in output.splitlines()] == expected.tolist()
    assert apply_prompt("prompt.json", texts, bert_directory, device="cpu")["prediction"].equals(expected)


def test_prompt_with_edited_text_is_rejected(run_custom):
    content = load_prompt(run_custom(iterations=0)).to_dict()
    content["triggers"][0][1] = " edited"
    Path("prompt.json").write_text(json.dumps(content), encoding="utf-8")
    with pytest.raises(InputError, match="do not spell"):
        run_custom(prompt="prompt.json")


def test_prompt_converts_to_another_vocabulary_as_words(run_custom, roberta_directory):
    options = {"triggers": "Paris [MASK]", "label_words": {"SHORT": "Paris,Rome", "long": ["London"]}}
    bert_result = run_custom(iterations=0, **options)
    assert load_prompt(bert_result).text == "{text} Paris [MASK] [P] ."
    converted = run_custom(roberta_directory, prompt=bert_result, iterations=0)
    expected = run_custom(roberta_directory, iterations=0, **options)
    assert load_prompt(converted) == load_prompt(expected) != load_prompt(bert_result)
