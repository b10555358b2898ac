"""Reading GLUE's files, and the errors for invalid ones."""

import random
import shutil
from pathlib import Path

import datasets
import pandas as pd
import pytest

from factlab.core.errors import InputError
from factlab.probes.finetune import FinetuneConfig
from factlab.probes.finetune.splits import SAMPLE_DIRECTORY
from factlab.probes.finetune.tasks.glue_data import load_by_language, load_glue
from factlab.probes.finetune.tasks.glue_specs import GLUE


@pytest.fixture
def directory():
    return shutil.copytree(SAMPLE_DIRECTORY, Path("glue"))


def load_splits(task, data, **options):
    return load_glue(task, FinetuneConfig(data=data, **options))


def parse_dev_file(task, text):
    Path("dev.tsv").write_text(text)
    return load_splits(task, "dev.tsv", eval_only=True).dev[task]


@pytest.mark.parametrize("task", GLUE)
def test_task_reads_from_root_or_task_directory_with_bom_and_crlf(directory, task):
    spec, expected = GLUE[task], load_splits(task, "sample")
    assert len(expected.train) == 24
    assert {len(examples) for examples in expected.dev.values()} == {12}
    task_directory = directory / spec.display_name
    for path in task_directory.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    actual = load_splits(task, directory)
    assert actual.hashes == load_splits(task, task_directory).hashes == expected.hashes
    assert f"24 training rows, where the official set has {spec.train_size:,}" in actual.partial_reasons


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("task", ["cola", "rte"])
def test_quotes_in_tsv_are_literal(task, seed):
    rng = random.Random(seed)
    texts = ['say "so', *("".join(rng.choices('""" a,', k=5)).strip() or "a" for _ in range(12))]
    if task == "cola":
        lines = [f"x\t1\t\t{text}" for text in texts]
    else:
        lines = ["index\tsentence1\tsentence2\tlabel", *(f"0\t{text}\t{text}\tentailment" for text in texts)]
    assert [example.texts[0] for example in parse_dev_file(task, "\n".join(lines))] == texts


def test_spreadsheet_quoting_is_removed():
    examples = parse_dev_file("qqp", 'question1\tquestion2\tis_duplicate\n"Why ""x""?"\t"a\nb"\t1\n')
    assert examples == [(('Why "x"?', "a\nb"), 1)]


def test_stsb_reads_scientific_notation():
    examples = parse_dev_file("stsb", "sentence1\tsentence2\tscore\na\tb\t4.75E+00\nc\td\t5e-1\ne\tf\t.25\n")
    assert [example.label for example in examples] == [4.75, 0.5, 0.25]


@pytest.mark.parametrize(
    ("task", "file_name", "appended_text", "message"),
    [
        ("mrpc", "MRPC/dev.tsv", '1\t5\t6\t"Only one\n', "line 14: 4 cells where there are 5"),
        ("cola", "CoLA/train.tsv", "x\t1\tNo notation.\n", "line 25: 3 cells"),
        ("rte", "RTE/dev.tsv", "9\ta\tb\tmaybe\n", "line 14: .* not 'maybe'"),
        ("sst2", "SST-2/dev.tsv", "fine\t2\n", "0 or 1, not '2'"),
        ("sst2", "SST-2/dev.tsv", "fine\t\n", "line 14: the row has no label"),
        ("sst2", "SST-2/dev.tsv", "\t1\n", "line 14: the row has no text"),
        ("rte", "RTE/dev.tsv", "9\ta\t\tentailment\n", "no text in 'sentence2'"),
        ("sst2", "SST-2/dev.tsv", '"so good\t1\nawful\nso bad"\t0\n', "line 14: a quote here closes"),
        ("stsb", "STS-B/dev.tsv", "1\ta\tb\tnan\n", "from 0 to 5"),
    ],
)
def test_invalid_row_is_rejected(directory, task, file_name, appended_text, message):
    with (directory / file_name).open("a", encoding="utf-8") as file:
        file.write(appended_text)
    with pytest.raises(InputError, match=message):
        load_splits(task, directory)


def test_unlabeled_test_split_is_rejected():
    with pytest.raises(InputError, match="test files have no labels"):
        parse_dev_file("sst2", "index\tsentence\n0\tfine\n")


@pytest.mark.parametrize("task", GLUE)
def test_files_of_other_tasks_are_rejected(task):
    name = GLUE[task].display_name
    for other_name in {spec.display_name for spec in GLUE.values()} - {name}:
        with pytest.raises(InputError, match=f"a file of {other_name}, not of {name}"):
            load_splits(task, SAMPLE_DIRECTORY / other_name / "train.tsv", eval_only=True)
        with pytest.raises(InputError, match=f"the directory of {other_name}"):
            load_splits(task, SAMPLE_DIRECTORY / other_name)


def test_limits_take_seeded_samples_of_both_splits(directory):
    full = load_splits("mnli", directory)
    limited = load_splits("mnli", directory, limit=5, train_limit=9)
    assert limited.dev == {
        key: [examples[index] for index in limited.row_indices[key]] for key, examples in full.dev.items()
    }
    assert len(limited.dev["mnli"]) == 5
    assert limited.dev["mnli"] != full.dev["mnli"][:5]
    assert len(set(limited.train) & set(full.train)) == 9
    assert set(load_splits("mnli", directory, limit=5).train) < set(limited.train) != set(full.train[:9])


@pytest.mark.parametrize(
    ("task", "columns", "hub_labels"),
    [
        ("rte", ["sentence1", "sentence2"], {"entailment": 0, "not_entailment": 1}),
        ("wnli", ["sentence1", "sentence2"], {"0": 0, "1": 1}),
        ("mnli", ["premise", "hypothesis"], {"entailment": 0, "neutral": 1, "contradiction": 2}),
        ("stsb", ["sentence1", "sentence2"], {"0.400": 0.4000000059, "2.600": 2.5999999046, "5.000": 5.0}),
    ],
)
def test_hub_examples_match_original_files(monkeypatch, task, columns, hub_labels):
    def load_dataset(name, config, split):
        assert (name, config) == ("nyu-mll/glue", task)
        path = SAMPLE_DIRECTORY / GLUE[task].display_name / f"{split.replace('validation', 'dev')}.tsv"
        rows = [line.split("\t")[1:] for line in path.read_text().splitlines()[1:]]
        return datasets.Dataset.from_list(
            [dict(zip(columns, cells, strict=False), label=hub_labels[cells[2]]) for cells in rows]
        )

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert load_splits(task, None).hashes == load_splits(task, "sample").hashes


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("task", GLUE)
def test_hub_layout_with_integer_labels_matches_original_files(task, suffix):
    spec, expected = GLUE[task], load_splits(task, "sample")
    splits = {spec.dev_splits[key].hub_name: examples for key, examples in expected.dev.items()}
    Path("hub").mkdir()
    for stem, examples in (splits | {"train": expected.train}).items():
        columns = spec.hub_text_columns or spec.text_columns
        table = pd.DataFrame([example.texts for example in examples], columns=columns)
        table = table.assign(label=[example.label for example in examples], idx=range(len(examples)))
        if suffix == "jsonl":
            table.to_json(f"hub/{stem}.jsonl", orient="records", lines=True)
        else:
            getattr(table, f"to_{suffix}")(f"hub/{stem}.{suffix}")
    actual = load_splits(task, "hub")
    assert (actual.train, actual.dev) == (expected.train, expected.dev)


def test_numeric_mnli_labels_need_class_names():
    texts = {"premise": ["a", "b"], "hypothesis": ["c", "d"]}
    numeric_dataset = datasets.Dataset.from_dict(texts | {"label": [0, 1]})
    class_label = datasets.ClassLabel(names=["contradiction", "entailment", "neutral"])
    numeric_dataset.cast_column("label", class_label).to_parquet("with-metadata.parquet")
    datasets.Dataset.from_dict(texts | {"label": class_label.names[:2]}).to_csv("with-names.csv")
    for file_name in ("with-metadata.parquet", "with-names.csv"):
        examples = load_by_language("mnli", Path(file_name), FinetuneConfig())
        assert examples == {"": [(("a", "c"), 2), (("b", "d"), 0)]}
    numeric_dataset.to_parquet("numbers.parquet")
    with pytest.raises(InputError, match="class names instead of numbers"):
        load_by_language("mnli", Path("numbers.parquet"), FinetuneConfig())


def test_mismatched_mnli_file_gets_its_score_key():
    path = shutil.copy(SAMPLE_DIRECTORY / "MNLI/dev_mismatched.tsv", "validation_mismatched.tsv")
    assert list(load_glue("mnli", FinetuneConfig(data=path, eval_only=True)).dev) == ["mnli-mm"]
