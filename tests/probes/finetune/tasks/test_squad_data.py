"""Reading SQuAD's files, and the errors for invalid ones."""

import gzip
import json
import shutil
from pathlib import Path

import datasets
import pytest

from factlab.core.errors import InputError
from factlab.probes.finetune import FinetuneConfig
from factlab.probes.finetune.splits import SAMPLE_DIRECTORY
from factlab.probes.finetune.tasks.squad_data import load_squad


@pytest.fixture
def directory():
    return shutil.copytree(SAMPLE_DIRECTORY, Path("squad"))


def load_splits(version, data, **options):
    return load_squad(version, FinetuneConfig(data=data, **options))


@pytest.mark.parametrize(("version", "dataset"), [("v1", "rajpurkar/squad"), ("v2", "rajpurkar/squad_v2")])
def test_hub_examples_match_original_files(monkeypatch, version, dataset):
    def load_dataset(name, config, split):
        assert (name, config) == (dataset, None)
        path = next(SAMPLE_DIRECTORY.glob(f"{split.replace('validation', 'dev')}-{version}*"))
        rows = []
        for paragraph in json.loads(path.read_text())["data"][0]["paragraphs"]:
            for entry in paragraph["qas"]:
                answers = {
                    key: [answer[key] for answer in entry["answers"]] for key in ("text", "answer_start")
                }
                rows.append(entry | {"context": paragraph["context"], "answers": answers})
        return datasets.Dataset.from_list(rows)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert load_splits(version, None).hashes == load_splits(version, "sample").hashes


def test_files_are_found_by_split_and_version(directory):
    expected = load_splits("v1", directory).hashes
    (directory / "TRAIN.json.gz").write_bytes(gzip.compress((directory / "train-v1.1.json").read_bytes()))
    (directory / "train-v1.1.json").unlink()
    assert load_splits("v1", directory).hashes == expected
    shutil.copy(directory / "dev-v1.1.json", directory / "dev-v1.1-copy.json")
    with pytest.raises(InputError, match="each could be"):
        load_splits("v1", directory)
    with pytest.raises(InputError, match="is one file"):
        load_splits("v1", directory / "dev-v1.1.json")


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (
            lambda entry: entry["answers"][0].update(answer_start=1),
            "sample-19 is not at its answer_start 1, where",
        ),
        (lambda entry: entry["answers"][0].pop("answer_start"), "'answer_start' is missing"),
        (lambda entry: entry["answers"][0].update(answer_start="3"), "sample-19 needs .* an integer"),
        (lambda entry: entry.pop("answers"), "sample-19 has no answers"),
        (lambda entry: entry.update(answers=[]), "Use probe squad v2"),
        (lambda entry: entry.update(is_impossible=True), "marked as impossible"),
        (lambda entry: entry.update(id="sample-20"), "two questions have the id sample-20"),
        (lambda entry: entry.update(question=" "), "empty text"),
    ],
)
def test_invalid_question_is_rejected(directory, mutate, message):
    path = directory / "dev-v1.1.json"
    content = json.loads(path.read_text())
    mutate(content["data"][0]["paragraphs"][0]["qas"][0])
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        load_splits("v1", directory)


@pytest.mark.parametrize(
    ("version", "file_name", "message"),
    [
        ("v2", "dev-v1.1.json", "SQuAD 1.1"),
        ("v1", "dev-v2.0.json", "squad v2"),
        ("v1", "RTE/dev.tsv", r"dev\.tsv, line 1: "),
    ],
)
def test_file_of_other_task_is_rejected(version, file_name, message):
    with pytest.raises(InputError, match=message):
        load_splits(version, SAMPLE_DIRECTORY / file_name, eval_only=True)
