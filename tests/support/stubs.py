"""Tiny models and files under the names that the docs use. A directory is found before a Hub id."""

import json
import shutil
from pathlib import Path

import openpyxl

from factlab.probes.finetune.splits import SAMPLE_DIRECTORY as GLUE_SAMPLE
from support.builders import (
    build_fact,
    build_tiny_decoder,
    build_tiny_model,
    build_tokenizer,
    generate_documents,
    generate_sentences,
    save_model,
    write_json_lines,
)

TEMPLATES = ["[X] is in [Y] .", "[Y] has [X] ."]
CITIES = ["Paris", "Rome", "Oslo"]
FACTS = [build_fact(f"thing {number}", CITIES[number % 3]) for number in range(6)]


def create_stubs(directory):
    _save_models(directory)
    _write_corpora(directory)
    _write_benchmarks(directory)
    _write_user_files(directory)
    _write_questions(directory)


def _save_models(directory):
    names = {"id2label": {0: "negative", 1: "positive"}, "head": "ForSequenceClassification"}
    positions = {"max_position_embeddings": 512}
    models = {
        ("bert-base-cased", "bert-base-multilingual-cased"): build_tiny_model(
            num_hidden_layers=7, **positions
        ),
        ("roberta-base",): build_tiny_model("roberta"),
        ("distilbert-base-uncased", "distilbert/distilbert-base-uncased"): build_tiny_model(
            "distilbert", **positions
        ),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english",): build_tiny_model(
            "distilbert", **names
        ),
        ("gpt2", "openai-community/gpt2"): build_tiny_decoder("gpt2", **positions),
        ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"): build_tiny_decoder(
            "llama", **positions
        ),
        ("google-t5/t5-small",): build_tiny_decoder("t5"),
    }
    for ids, model in models.items():
        for name in ids:
            save_model(directory / name, *model)
    build_tokenizer("cased").save_pretrained(directory / "tokenizer")


def _write_corpora(directory):
    text = "\n".join(
        [*generate_documents(0, documents=100, longest=30), *generate_sentences(0, documents=20)]
    )
    corpora = ["texts", "my-texts", "wiki", "wikipedia/leads", "wiki-en", "wiki-de", "wiki-is"]
    for path in ["texts.txt", "news.en", "news.de", *(f"{name}/part.txt" for name in corpora)]:
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(text, encoding="utf-8")
    (directory / "entities.txt").write_text("Rome Paris\n")


def _write_benchmarks(directory):
    for path in ["bear/P30.jsonl", "pararel/trex_lms_vocab/P30.jsonl", "mlama/de/P30.jsonl"]:
        write_json_lines(directory / path, FACTS)
    metadata = {"templates": TEMPLATES, "answer_space_labels": CITIES}
    (directory / "bear/metadata_relations.json").write_text(json.dumps({"P30": metadata}))
    write_json_lines(
        directory / "pararel/pattern_data/graphs_json/P30.jsonl",
        [{"pattern": template} for template in TEMPLATES],
    )
    write_json_lines(directory / "mlama/de/templates.jsonl", [{"relation": "P30", "template": TEMPLATES[0]}])
    for source, copies in {
        "MNLI/dev_matched.tsv": ["xnli.dev.tsv"],
        "dev-v1.1.json": ["xquad.de.json", "DRCD_dev.json"],
        "SST-2/dev.tsv": ["new-reviews.csv"],
    }.items():
        for name in copies:
            shutil.copy(GLUE_SAMPLE / source, directory / name)


def _write_questions(directory):
    rows = [
        {"question": f"{number}?", "answer": f"a{number}", "prop": CITIES[number % 3], "s_pop": number + 1}
        for number in range(20)
    ]
    for path in ["popqa/popQA.jsonl", "nq-open/NQ-open.dev.jsonl", "triviaqa/test.jsonl"]:
        write_json_lines(directory / path, rows)
    lines = [f"{row['question']},{row['answer']},{row['prop']}" for row in rows]
    (directory / "questions.csv").write_text("\n".join(["question,answer,topic", *lines]))


def _write_user_files(directory):
    rows = [f"{TEMPLATES[0]},{fact['sub_label']},{fact['obj_label']}" for fact in FACTS]
    for name in ("facts.csv", "births.csv", "my-facts.csv"):
        (directory / name).write_text("\n".join(["template,subject,object", *rows]))
    (directory / "docs").mkdir()
    shutil.copy(Path(__file__).parents[2] / "docs/facts.csv", directory / "docs")
    reviews = [f"{CITIES[number % 2]} {number},{number % 2}" for number in range(30)]
    (directory / "reviews.csv").write_text("\n".join(["text,label", *reviews]))
    questions = json.loads((GLUE_SAMPLE / "dev-v2.0.json").read_text(encoding="utf-8"))["data"][0]
    (directory / "answers.json").write_text(json.dumps({questions["paragraphs"][0]["qas"][0]["id"]: ""}))
    book = openpyxl.Workbook()  # the table in the tutorial
    guide = (Path(__file__).parents[2] / "docs/tutorials.md").read_text(encoding="utf-8").split("\n## ")[1]
    for line in guide.splitlines():
        if line.startswith("| "):
            book.active.append([cell.strip() for cell in line.strip("|").split("|")])
    book.save(directory / "facts.xlsx")
