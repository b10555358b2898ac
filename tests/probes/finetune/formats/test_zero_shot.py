"""`probe glue --zero-shot`."""

import json
from pathlib import Path

import pytest

from factlab.probes.finetune import probe_glue
from factlab.reports import build_report
from support.builders import build_tiny_decoder, build_tiny_model, save_model
from support.reference import score_statement

ZERO_SHOT = ["--zero-shot", "--data=sample"]


@pytest.fixture
def gpt2_directory():
    return save_model(Path("gpt2"), *build_tiny_decoder("gpt2", max_position_embeddings=256))


@pytest.mark.parametrize(
    ("family", "scoring"), [("gpt2", "log-likelihood"), ("roberta", "masks"), ("bart", "span")]
)
def test_logits_match_reference_scores(family, scoring):
    model, tokenizer = build_tiny_model(family) if family == "roberta" else build_tiny_decoder(family)
    options = {"template": "[X] So [Y].", "label_words": "Rome, Parisxq", "data": "sample", "limit": 4}
    items = probe_glue(
        "sst2", model, tokenizer, zero_shot=True, device="cpu", precision="fp32", **options
    ).items
    untruncated = items[~items["cut"]]
    assert len(untruncated)
    for (text,), logits in zip(untruncated["texts"], untruncated["logits"], strict=True):
        expected = [
            score_statement(model, tokenizer, f"{text} So ", word, ".", scoring)
            for word in ("Rome", "Parisxq")
        ]
        assert logits == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_every_task_has_default_prompt_and_report_note(probe, gpt2_directory):
    cli_result = probe("glue", "all", "--model", gpt2_directory, *ZERO_SHOT, "--limit=4")
    assert cli_result.stdout.count("zero-shot") == 9, cli_result.stderr
    assert "Zero-shot, with no training" in build_report(["gpt2"]).render()
    probe("glue", "rte", "--model", gpt2_directory, *ZERO_SHOT)
    probe("glue", "rte", "--model", gpt2_directory, "--data=sample", "--limit=4", "--steps=1")
    notes = [note for section in build_report(["gpt2"]).sections for note in section.notes]
    assert ["Zero-shot" in note for note in notes if note.startswith("RTE")] == [False]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--template=[Y]", "needs [X] and [Y]"),
        ("--label-words=a", "one each"),
        ("--label-words=positive=a", "one each"),
        ("--label-words=negative=a,positive=b", "does not name one class"),
        ("--label-words=a,a", "distinguish the label words"),
        ("--steps=1", "--zero-shot trains nothing"),
    ],
)
def test_invalid_option_is_rejected(probe, gpt2_directory, option, message):
    assert message in probe("glue", "sst2", "--model", gpt2_directory, *ZERO_SHOT, option).stderr


@pytest.mark.parametrize("values", [["Positive=Rome", "negative=Paris"], ["Paris,Rome"]])
def test_label_words_are_stored_in_class_order(probe, bert_directory, values):
    options = [f"--label-words={value}" for value in values]
    cli_result = probe("glue", "sst2", "--model", bert_directory, *ZERO_SHOT, "--json", *options)
    assert json.loads(cli_result.stdout)["settings"]["label_words"] == ["Paris", "Rome"]
