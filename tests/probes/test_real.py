"""Real models and real data. Each test skips, with its reason, where it cannot get them."""

import csv
import shutil
from pathlib import Path

import pytest

from factlab.core.io.text import read_words
from factlab.core.models.source import ModelSource
from factlab.core.tokenization.cloze import ClozeEncoder
from factlab.probes.choice import probe_bear
from factlab.probes.choice.bear import BearConfig, BearProbe
from factlab.probes.choice.custom_facts import CustomFactsConfig, CustomFactsProbe
from factlab.probes.lama import LamaConfig, official, probe_lama
from factlab.probes.lama.data import load_benchmark, locate_data
from factlab.probes.lama.protocols import PROTOCOLS

BERT = "google-bert/bert-base-cased"


def read_expected(shared, name):
    with (shared / "expected" / name).open() as file:
        return {
            row.pop("key"): {key: float(value) for key, value in row.items()} for row in csv.DictReader(file)
        }


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(
    ("protocol", "precision", "keys"),
    [
        ("lama", "fp32", ["Squad", "TREx/P1376", "Google_RE/place_of_death"]),
        ("lama", "auto", ["Squad", "TREx/P463"]),
        ("paper", "fp32", ["Squad", "TREx/P463"]),
    ],
)
def test_bert_matches_expected_scores(shared, protocol, precision, keys):
    expected = read_expected(shared, "lama.csv" if protocol == "lama" else "lama-paper.csv")
    result = probe_lama(
        BERT, data=shared / "data/lama", relations=keys, protocol=protocol, precision=precision
    )
    for key in keys:
        entry = result.scores[key]
        if precision == "fp32":
            assert {name: entry[name] for name in expected[key]} == pytest.approx(expected[key], abs=0.0005)
        else:
            assert (entry["n"], entry["mrr"]) == pytest.approx(
                (expected[key]["n"], expected[key]["mrr"]), abs=0.004
            )


def test_conceptnet_has_published_count(shared):
    options = LamaConfig(data=shared / "data/lama", relations="ConceptNet")
    benchmark = load_benchmark(*locate_data(options), options)
    examples = PROTOCOLS["lama"].build_examples(benchmark.relations[0], None).examples
    words = set(benchmark.words)
    assert sum(example.fact.object in words for example in examples) == 11_458


def test_popqa_is_read_unedited(shared):
    options = CustomFactsConfig(shared / "data/popqa/popQA.tsv", templates="[X]: [Y]")
    relations = {relation.name: relation for relation in CustomFactsProbe(options).read_benchmark().relations}
    assert len(relations) == 16
    assert relations["occupation"].spellings[0][:2] == ["politician", "political leader"]


def test_official_row_counts_and_word_lists_match(shared):
    options = LamaConfig(data=shared / "data/lama")
    relations = load_benchmark(*locate_data(options), options).relations
    actual = {
        relation.key: (len(relation.facts), relation.facts_hash, relation.has_changed_template)
        for relation in relations
    }
    assert actual == {
        key: (entry["rows"], entry["facts"], False)
        for key, entry in official.RELEASE.items()
        if "facts" in entry
    }
    for protocol in official.WORD_LISTS:
        assert official.is_official_word_list(
            protocol, read_words(official.find_word_list(protocol, options.data))
        )


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(
    "name",
    [BERT, "FacebookAI/roberta-base", "distilbert/distilbert-base-uncased"],
)
def test_optimized_backend_matches_reference_on_real_models(name):
    source = ModelSource.find(name, None)
    tokenizer, model = source.load_tokenizer(None), source.load_model()
    options = {"data": "sample", "limit": 2, "precision": "fp32"}
    optimized = probe_lama(model, tokenizer, **options)
    model.register_forward_hook(lambda *arguments: None)
    reference = probe_lama(model, tokenizer, **options)
    assert (optimized.provenance["path"], reference.provenance["path"]) == ("tuned", "plain")
    assert optimized.items["rank"].tolist() == reference.items["rank"].tolist()
    assert optimized.items["probability"].tolist() == pytest.approx(
        reference.items["probability"].tolist(), rel=1e-3
    )
    assert optimized.scores["TREx"]["mrr"] > 0.3

    (prompt,) = ClozeEncoder(tokenizer).encode([(f"{tokenizer.mask_token} was born in ", " .")])
    assert (prompt.ids.count(tokenizer.mask_token_id), prompt.position > 4) == (1, True)


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(
    ("model", "fact_count", "correct_count"), [("openai-community/gpt2", 150, 96), (BERT, 30, 28)]
)
def test_bear_matches_reference_implementation(shared, model, fact_count, correct_count):
    path = shutil.copytree(shared / "data/bear", Path("bear")) / "P30.jsonl"
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:fact_count]))
    result = probe_bear(model, data="bear", relations="P30", template_index=0)
    assert result.scores["BEAR"]["accuracy"] == pytest.approx(correct_count / fact_count)


def test_bear_has_published_count(shared):
    relations = BearProbe(BearConfig(data=shared / "data" / "bear")).read_benchmark().relations
    assert sum(len(relation.select_questions(None).questions) for relation in relations) == 7731
