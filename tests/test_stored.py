"""Files that released versions wrote, which every later one must open, with the values that those gave."""

import csv
import io
import shutil
from pathlib import Path

import pytest

from factlab.core.errors import InputError
from factlab.core.records import load_result
from factlab.core.training.state import TrainingState
from factlab.probes.autoprompt import apply_prompt
from factlab.probes.exposure import probe_exposure
from factlab.relevance import load_relevance, sentence_pmi
from factlab.trainer import Study, pretrain

STORED = Path(__file__).with_name("stored")
RESULTS = sorted(STORED.glob("format-1/start/results/*.json"))
TABLE = STORED / "format-1/vw/relevance-used.parquet"


def test_stored_results_open_under_their_keys():
    prompt, facts, lama = results = list(map(load_result, RESULTS))
    assert [result.key for result in results] == [path.stem for path in RESULTS]
    assert (prompt.scores["custom"]["accuracy"], len(prompt.items)) == (0.8, 5)
    assert (facts.scores["facts"]["mrr"], sorted(facts.items["rank"])) == (0.75, [1, 2])
    assert (lama.scores["TREx"]["mrr"], sorted(lama.items["rank"])) == (pytest.approx(13 / 44), [2, 11])


def test_stored_results_are_reported(report):
    shutil.copytree(STORED / "format-1", "runs")
    rows = csv.DictReader(io.StringIO(report("compare", "start", "--format=csv").stdout))
    scores = {row["key"]: float(row["value"]) for row in rows if row["measure"] == "mrr"}
    assert scores == pytest.approx({"TREx": 13 / 44, "TREx/P206": 13 / 44, "facts": 0.75})


@pytest.mark.parametrize("prompt", [STORED / "format-1/prompt.json", RESULTS[0]], ids=["file", "result"])
def test_stored_prompt_gives_same_probabilities(prompt):
    applied = apply_prompt(prompt, ["Paris is a"], STORED / "start", precision="fp32")
    assert applied["probabilities"][0] == pytest.approx({"city": 0.486275, "river": 0.513725}, abs=1e-6)


def test_stored_relevance_table_opens():
    paris = load_relevance(TABLE).tokens.set_index("token").loc["Paris"]
    assert paris[["count", "relevance", "rate", "weight"]].tolist() == pytest.approx(
        [8, 2.915932, 0.217988, 1.777007]
    )


@pytest.mark.parametrize("runs", ["format-1", "format-2"])
def test_stored_checkpoint_resumes_to_same_loss(runs):
    """Each was saved after three steps. Its release finished it with this loss."""
    texts = ["Paris is a city in the Seine", "Rome is a city of the river Tiber"] * 8
    options = {
        "start_from": STORED / "start",
        "runs": shutil.copytree(STORED / runs, "runs"),
        "relevance": TABLE,
    }
    options |= {"steps": 6, "batch_size": 8, "length": 16, "learning_rate": 0.01, "dropout": 0}
    options |= {"device": "cpu", "precision": "fp32"}
    with pytest.raises(InputError, match="masking was token and is now word"):
        pretrain("vw", texts, masking="word", name="vw", **options)
    assert pretrain("vw", texts, **options).summary["loss"] == pytest.approx(2.677107, abs=1e-5)


LEGACY_RECIPE = {
    "steps": 6,
    "batch_size": 4,
    "length": 32,
    "learning_rate": 0.01,
    "dropout": 0.0,
    "held_out": 8,
}
LEGACY_OPTIONS = {"start_from": "start", "device": "cpu", "precision": "fp32", "progress": False}


@pytest.fixture
def _legacy_directory(tmp_path):
    """A run and a study of version 0.5.0, on a corpus that is in NFD, is wrapped and has duplicates."""
    shutil.copytree(STORED / "text-version-1", tmp_path, dirs_exist_ok=True)
    for path in tmp_path.rglob("*.json"):
        path.write_text(path.read_text(encoding="utf-8").replace("/stored", str(tmp_path)), encoding="utf-8")


@pytest.mark.usefixtures("_legacy_directory")
@pytest.mark.parametrize("is_in_memory", [False, True])
def test_legacy_checkpoint_resumes_with_its_preprocessing(is_in_memory):
    corpus = Path("corpus.txt").read_text(encoding="utf-8").splitlines() if is_in_memory else "corpus.txt"
    for _ in range(2):  # the second call finds it finished
        summary = pretrain("vw", corpus, **LEGACY_RECIPE, **LEGACY_OPTIONS).summary
        assert (summary["loss"], summary["held_out_loss"]) == pytest.approx((2.851466, 2.695109), abs=1e-5)
    for exposure_corpus in (corpus, None):
        result = probe_exposure("vw", corpus=exposure_corpus, data="sample", runs="runs", progress=False)
        assert (result.settings["text"], result.provenance["sequences"]) == ("a6a31c0a826cfd6e", 24)
    # The token cache of that run does not serve a new one.
    with pytest.raises(InputError, match="--document"):
        pretrain("uu", "corpus.txt", **LEGACY_RECIPE, **LEGACY_OPTIONS)


@pytest.mark.usefixtures("_legacy_directory")
def test_legacy_study_adds_an_arm_with_its_preprocessing():
    settings = {"preset": "laptop", "corpus": ["corpus.txt"], "documents": 30, "probes": [], "runs": "study"}
    study = Study(arms=["uu", "uw"], pretrain=LEGACY_RECIPE, **settings, **LEGACY_OPTIONS)
    assert study.plan()["done"].tolist() == [True, True, True, False]
    study.run()
    latest = TrainingState.read(Path("study/uw/model")).progress.latest
    assert (latest["loss"], latest["held_out_loss"]) == pytest.approx((2.831251, 2.756104), abs=1e-5)


@pytest.mark.usefixtures("_legacy_directory")
def test_legacy_table_reads_its_corpus_as_it_was_read():
    table = load_relevance("study/study/relevance.parquet")
    assert sentence_pmi(table, "the city", "corpus.txt", progress=False).iloc[0, 1] != 0
