"""Fuzzing: a mutated file is either read, or refused with an error that names it. Nothing else is raised."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from factlab.core.corpus import Corpus
from factlab.core.errors import FactlabError, InputError
from factlab.core.records import Result, load_result
from factlab.core.relevance.table import load_relevance
from factlab.core.training.log import read_log
from factlab.core.training.state import TrainingState
from factlab.probes.autoprompt.prompts import FoundPrompt, PromptToken, load_prompt
from factlab.probes.choice.bear import BearConfig, BearProbe
from factlab.probes.choice.custom_facts import CustomFactsConfig, CustomFactsProbe
from factlab.probes.finetune.config import FinetuneConfig
from factlab.probes.finetune.splits import SAMPLE_DIRECTORY as GLUE_SAMPLE
from factlab.probes.finetune.tasks.glue_data import load_glue
from factlab.probes.finetune.tasks.squad_data import read_predictions, read_squad_examples
from factlab.probes.lama import probe_lama
from factlab.probes.lama.data import SAMPLE_DIRECTORY as LAMA_SAMPLE
from factlab.probes.lama.facts import read_facts
from factlab.probes.lama.template_files import read_templates
from factlab.relevance.display import format_summary
from factlab.reports.api import compare, list_runs
from factlab.trainer.study.settings import load_study_settings
from support.builders import build_fact, write_json_lines
from support.mutations import mutate_file

STORED = Path(__file__).with_name("stored") / "format-1" / "vw"
FACTS = pd.DataFrame(
    {"subject": ["Dante", "Davis, Jr."], "object": ["Rome", "New York"], "template": "[X] is from [Y]."}
)
BEAR = {"P1": {"templates": ["[X] is in [Y]."], "answer_space_labels": ["Rome", "Oslo"]}}
PROMPT = FoundPrompt(
    template="{text} [T] [P] .",
    triggers=[PromptToken(5, " so")],
    label_words={"bad": [PromptToken(7, " no")], "good": [PromptToken(8, " yes")]},
    vocabulary="abc",
)
TRIGGERS = {"pattern": "{subject} [T] [P]", "ids": [4], "vocabulary": "abc", "text": "[X] a [Y]"}
STUDY = 'preset = "smoke"\ncorpus = ["a"]\nruns = "b"\n[pretrain]\nsteps = 2\n[vary]\nmasking = ["span"]\n'


def read_custom_facts(path, **options):
    return CustomFactsProbe(CustomFactsConfig(path, **options)).read_benchmark().relations[0]


def read_bear(path):
    write_json_lines(Path("P1.jsonl"), [build_fact("Dante", "Rome")])
    return BearProbe(BearConfig(data=path.parent)).read_benchmark()


def read_training_summary(path):
    state = TrainingState.read(path.parent)
    return state.progress.step_seconds, state.progress.mask_rate, state.describe_differences({"steps": 1})


def create_json_writer(content):
    return lambda path: path.write_text(json.dumps(content))


def create_text_writer(text):
    return lambda path: path.write_text(text)


def create_copier(source):
    return lambda path: shutil.copy(source, path)


READERS = {  # by file name: a writer of a valid file, and its reader
    "facts.csv": (FACTS.to_csv, read_custom_facts),
    "facts.csv.gz": (
        lambda path: FACTS.to_csv(path, compression={"method": "gzip", "mtime": 0}),
        read_custom_facts,
    ),
    "facts.jsonl": (lambda path: FACTS.to_json(path, orient="records", lines=True), read_custom_facts),
    "facts.parquet": (FACTS.to_parquet, read_custom_facts),
    "facts.xlsx": (FACTS.to_excel, read_custom_facts),
    "P19.jsonl": (create_copier(LAMA_SAMPLE / "TREx/P19.jsonl"), lambda path: read_facts(path, "TREx")),
    "templates.jsonl": (
        create_json_writer({"relation": "P19", "template": TRIGGERS["text"], "triggers": TRIGGERS}),
        lambda path: read_templates(path, ["TREx/P19"], ignore_unknown=False),
    ),
    "metadata_relations.json": (create_json_writer(BEAR), read_bear),
    "prompt.json": (PROMPT.save, lambda path: load_prompt(path).to_dict()),
    "dev.tsv": (
        create_copier(GLUE_SAMPLE / "STS-B/dev.tsv"),
        lambda path: load_glue("stsb", FinetuneConfig(data=path, eval_only=True)),
    ),
    "dev.json": (create_copier(GLUE_SAMPLE / "dev-v2.0.json"), lambda path: read_squad_examples(path, "v2")),
    "answers.json": (create_json_writer({"a": "Rome", "b": ""}), read_predictions),
    "texts.jsonl": (create_json_writer({"text": "One. Two."}), lambda path: list(Corpus(path))),
    "wiki_00": (
        create_text_writer('<doc id="1" title="A">\nA\n\nOne.\n</doc>\n' * 2),
        lambda path: list(Corpus(path)),
    ),
    "study.toml": (create_text_writer(STUDY), lambda path: load_study_settings(path, preset="smoke")),
    "table.parquet": (
        create_copier(STORED / "relevance-used.parquet"),
        lambda path: format_summary(load_relevance(path)),
    ),
    "training.json": (create_copier(STORED / "checkpoint-3/training.json"), read_training_summary),
    "log.jsonl": (
        create_json_writer({"step": 1, "loss": 7.0}),
        lambda path: read_log(path.parent)["loss"].sum() + 1,
    ),
}


def fuzz_reader(path, read, mutation_count):
    read(path)
    content, rng, messages = path.read_bytes(), random.Random(path.suffix), []
    for _ in range(mutation_count):
        path.write_bytes(mutate_file(path.name, content, rng))
        try:
            read(path)
        except FactlabError as error:
            messages.append(str(error))
    assert messages
    assert [message for message in messages if path.stem not in message] == []


@pytest.mark.parametrize("name", READERS)
def test_mutated_file_is_read_or_named_in_error(name):
    write, read = READERS[name]
    write(Path(name))
    fuzz_reader(Path(name), read, 20 if name == "study.toml" else 60)


@pytest.fixture(scope="module")
def result(bert_directory):
    return probe_lama(bert_directory, data="sample", relations="P19", progress=False)


@pytest.mark.parametrize("suffix", [".json", ".parquet"])
def test_mutated_result_is_reported_or_named_in_error(result, suffix):
    path = result.write(Path("runs/a/results")).with_suffix(suffix)
    fuzz_reader(path, lambda _: (list_runs(), compare("a")), 25)


@pytest.mark.parametrize(
    ("column", "value"), [("rank", 0), ("rank", "x"), ("row", np.nan), ("prompt", 1), ("answers", 1)]
)
def test_result_with_invalid_item_values_is_refused(result, column, value):
    path = result.write(Path("runs/a/results")).with_suffix(".parquet")
    result.items.assign(**{column: value}).to_parquet(path)
    with pytest.raises(InputError, match=f"{path}.*{column!r}"):
        compare("a")


def test_result_checksum_detects_changed_byte(result):
    rank = 0x1122334455667788  # no compression hides it
    items = pd.DataFrame({"rank": [rank]})
    path = Result(**vars(result) | {"items": items}).write(Path("results"))
    content = path.with_suffix(".parquet").read_bytes()
    changed = content.replace(rank.to_bytes(8, "little"), (rank + 1).to_bytes(8, "little"), 1)
    path.with_suffix(".parquet").write_bytes(changed)
    with pytest.raises(InputError, match="checksum"):
        load_result(path)
