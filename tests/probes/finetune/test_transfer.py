"""`--transfer`: one fine-tuning that is evaluated on several sets."""

import json
from pathlib import Path

import pytest

from factlab.core.errors import InputError
from factlab.probes.finetune import probe_finetuned, probe_glue, score_squad_predictions
from factlab.reports import build_report

OPTIONS = {"data": "sample", "progress": False, "device": "cpu", "precision": "fp32"}


@pytest.mark.slow
def test_transfer_gives_one_result_per_language(probe, bert_directory):
    rows = [
        f"{language}\t{label}\tParis is\tRome {index}"
        for language in ("de", "ZH")
        for index, label in enumerate(["neutral", "entailment", "neutral"])
    ]
    Path("xnli.dev.tsv").write_text("\n".join(["language\tgold_label\tsentence1\tsentence2", *rows]))
    command = [
        "glue",
        "mnli",
        f"--model={bert_directory}",
        "--data=sample",
        "--steps=2",
        "--json",
        "--keep-model",
    ]
    cli_result = probe(*command, "--transfer=xnli.dev.tsv")
    dev_record, *transfer_records = map(json.loads, cli_result.stdout.splitlines())
    assert cli_result.stderr.count("Fine-tuning") == 1
    assert [record["settings"]["transfer"] for record in transfer_records] == ["xnli-de", "xnli-zh"]
    german, chinese = (record["scores"]["mnli"] for record in transfer_records)
    assert german["n"] == chinese["n"] == 3
    assert json.loads(probe(*command).stdout) == dev_record
    model_directory = dev_record["provenance"]["kept_model"]
    combined = probe_glue("mnli", model_directory, eval_only=True, **OPTIONS | {"data": "xnli.dev.tsv"})
    assert combined.scores["mnli"]["accuracy"] == pytest.approx(
        (german["accuracy"] + chinese["accuracy"]) / 2
    )
    columns = build_report(["tiny-bert"]).scores.groupby("table")["name"].agg(list)
    assert columns.to_dict() == {"2": ["MNLI", "MNLI-mm"], "transfer": ["MNLI to xnli-de", "MNLI to xnli-zh"]}


def test_transfer_file_with_other_labels_is_rejected_before_training(bert_directory):
    Path("other.tsv").write_text("sentence1\tsentence2\tgold_label\nParis\tRome\tyes\n")
    with pytest.raises(InputError, match=r"other\.tsv, line 2: MNLI's labels are"):
        probe_finetuned(["mnli"], [bert_directory], transfer="other.tsv", runs="runs", **OPTIONS)
    assert not list(Path().glob("runs/*/finetuned"))


def test_chinese_and_japanese_answers_are_scored_by_character(bert_directory):
    paragraphs = []
    for context, answer in [
        ("他在1941年住在台北市。", "1941年住在台北市"),
        ("首都は東京タワーです。", "東京タワー"),
        ("The name 台北市 is said of it.", "台北市"),
    ]:
        answers = [{"text": answer, "answer_start": context.index(answer)}]
        question = {"id": str(len(paragraphs)), "question": "?", "answers": answers}
        paragraphs.append({"context": context, "qas": [question]})
    Path("set.json").write_text(json.dumps({"version": "1.3", "data": [{"paragraphs": paragraphs}]}))
    predictions = {"0": "1941年", "1": "「東京タワー」。", "2": "台北"}
    items = score_squad_predictions("v1", predictions, data="set.json").items
    assert items["f1"].tolist() == pytest.approx([2 * 2 / (2 + 7), 1, 0])
    assert items["exact_match"].tolist() == [0, 1, 0]
    _, result = probe_finetuned(["v1"], [bert_directory], transfer="zh=set.json", steps=1, limit=3, **OPTIONS)
    assert (result.settings["by_character"], result.scores["v1"]["n"]) == (True, 3)
