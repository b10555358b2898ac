import random
from pathlib import Path

import pytest
import torch

from factlab.core.errors import InputError
from factlab.probes.autoprompt import load_prompt
from factlab.probes.autoprompt.search import TriggerSearch
from support.builders import OPTIMIZED_FAMILIES, REFERENCE_FAMILIES, build_tiny_model, write_json_lines


def get_history(result):
    return result.provenance["search"]["history"]


@pytest.mark.parametrize("family", OPTIMIZED_FAMILIES + REFERENCE_FAMILIES)
@pytest.mark.slow
def test_predictions_match_transformers(run_custom, family):
    model, tokenizer = build_tiny_model(family)
    result = run_custom(model, tokenizer, precision="fp32")
    prompt, entry = load_prompt(result), result.scores["custom"]
    for (text,), prediction in zip(result.items["texts"], result.items["prediction"], strict=True):
        ids = tokenizer(text + f" {tokenizer.mask_token}" * 3 + " .", return_tensors="pt")["input_ids"]
        *trigger_positions, mask_position = (ids[0] == tokenizer.mask_token_id).nonzero()[:, 0].tolist()
        ids[0, trigger_positions] = torch.tensor(prompt.trigger_ids)
        probabilities = model(ids).logits[0, mask_position].softmax(0)
        assert prediction == max(prompt.word_ids, key=lambda name: probabilities[prompt.word_ids[name]].sum())
    assert entry["accuracy"] == (result.items["prediction"] == result.items["label"]).mean()
    assert entry["held_out"]["accuracy"] == max(step["held_out"] for step in get_history(result))
    assert entry["also_in_training"] == 0
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("exact", [False, True])
def test_search_ignores_test_labels(run_custom, rows, exact):
    model, tokenizer = build_tiny_model(num_hidden_layers=1)
    model.bert.encoder.layer[0].attention.output.dense.weight.data *= 10  # so that the context matters
    original = run_custom(model, tokenizer, exact=exact, iterations=10)
    for index in original.items["row"]:
        rows[index]["label"] = {"Short": "long", "long": "short"}[rows[index]["label"]]
    write_json_lines(Path("rows.jsonl"), rows)
    flipped = run_custom(model, tokenizer, exact=exact, iterations=10)
    assert flipped.provenance["prompt"] == original.provenance["prompt"]
    assert get_history(flipped) == get_history(original)
    assert len(get_history(original)) > 1
    assert flipped.scores["custom"]["accuracy"] == pytest.approx(1 - original.scores["custom"]["accuracy"])


@pytest.mark.slow
@pytest.mark.parametrize("exact", [False, True])
def test_resumed_search_matches_uninterrupted_search(run_custom, monkeypatch, exact):
    expected = run_custom(iterations=9, exact=exact)
    run_iteration, calls = TriggerSearch._run_iteration, []

    def interrupt_every_third(self, state):
        calls.append(state.iteration)
        if len(calls) % 3 == 0:
            raise KeyboardInterrupt
        run_iteration(self, state)
        state.seconds += 100

    monkeypatch.setattr(TriggerSearch, "_run_iteration", interrupt_every_third)
    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            run_custom(iterations=9, exact=exact, runs="runs")
    run_custom(iterations=0, exact=exact, runs="runs")  # must not delete the other search's state
    resumed = run_custom(iterations=9, exact=exact, runs="runs")
    assert len(calls) == 13
    assert get_history(resumed) == get_history(expected)
    assert resumed.timing["seconds"] > 800  # the eight iterations before the last interruption
    assert not Path("runs/tiny-bert/unfinished").exists()


def test_time_limited_search_is_reproduced_by_its_iterations(run_custom):
    limited = run_custom(iterations=10**6, minutes=0.003)
    repeated = run_custom(iterations=limited.provenance["search"]["iterations"])
    assert (repeated.key, repeated.provenance["prompt"]) == (limited.key, limited.provenance["prompt"])


def test_search_depends_on_seed(run_custom):
    assert get_history(run_custom(seed=1)) != get_history(run_custom())


def test_custom_drops_test_rows_seen_in_training(run_custom, rows, report):
    unseen = [{"text": f"another text {number}", "label": "long"} for number in range(3)]
    seen = [row | {"text": row["text"].upper().replace(" ", "  ")} for row in rows[:4]]
    result = run_custom(iterations=0, test=write_json_lines(Path("test.jsonl"), seen + unseen), runs="runs")
    entry = result.scores["custom"]
    assert (result.items["row"].tolist(), entry["n"], entry["also_in_training"]) == ([4, 5, 6], 3, 4)
    output = report("compare", "tiny-bert").stdout
    assert f"{entry['accuracy']:.3f}" in output.partition("test.jsonl")[2].partition("\n- ")[0]
    assert "4 test rows that were also trained on are left out" in output


@pytest.mark.parametrize("label", ["#N/A", "#REF!", "nan", "NULL", "NA"])
def test_custom_rejects_missing_value_labels(run_custom, rows, label):
    write_json_lines(Path("rows.jsonl"), [*rows, *(row | {"label": label} for row in rows[:9])])
    with pytest.raises(InputError, match=f"line {len(rows) + 1}: the row has no label"):
        run_custom(iterations=0)


def test_custom_accepts_column_overrides_and_word_markers(run_custom, rows, roberta_directory):
    expected = run_custom(roberta_directory, iterations=0, label_words={"short": "Rome", "long": "French"})
    write_json_lines(Path("rows.jsonl"), [{"review": row["text"], "stars": row["label"]} for row in rows])
    actual = run_custom(
        roberta_directory,
        iterations=0,
        columns=["text=review", "label=stars"],
        label_words={"short": "ĠRome", "long": "ĠFrench"},
    )
    assert actual.key == expected.key


@pytest.mark.slow
def test_custom_split_ignores_row_order_and_duplicates(run_custom, rows):
    original = run_custom(iterations=0)
    write_json_lines(Path("rows.jsonl"), random.Random(0).sample(rows * 2, 2 * len(rows)))
    shuffled = run_custom(iterations=0)
    assert run_custom(iterations=0, template="{Text} [T] [P]").items["texts"].equals(shuffled.items["texts"])
    assert {text for (text,) in shuffled.items["texts"]} == {text for (text,) in original.items["texts"]}
    with pytest.raises(InputError, match=f"All {2 * len(rows)} test rows are also among the training rows"):
        run_custom(iterations=0, test="rows.jsonl")
    assert "may hold these test rows" in run_custom(prompt=original, iterations=0).partial[0]
    assert run_custom(prompt=shuffled, iterations=0).partial == []
