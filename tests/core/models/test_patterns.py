from pathlib import Path

import pytest

from factlab.core.errors import InputError, ModelError
from factlab.core.models.source import ModelSource
from factlab.probes.config import MultiModelArguments, SingleModelArguments

RUNS = Path("runs")


def create_models(*directories):
    for directory in directories:
        Path(directory).mkdir(parents=True)
        Path(directory, "config.json").touch()


def resolve_names(*specs, names=None):
    return list(MultiModelArguments(specs, names=names).resolve_models(RUNS))


@pytest.mark.parametrize("pattern", ["runs/vw/checkpoint-*", "vw/checkpoint-*", Path("runs/**/check*")])
def test_pattern_orders_checkpoints_by_step(pattern):
    create_models(*(f"runs/vw/checkpoint-{step}" for step in (1000, 20, 100, 3)))
    assert resolve_names(pattern) == [f"vw-checkpoint-{step}" for step in (3, 20, 100, 1000)]


def test_pattern_matches_finished_runs_and_skips_other_paths():
    create_models("runs/uu/model", "runs/vw/model")
    Path("runs/empty").mkdir()
    Path("runs/notes.txt").touch()
    assert resolve_names("runs/*") == resolve_names("runs/**") == ["uu", "vw"]


def test_duplicate_names_get_parent_directories():
    create_models("a/out/final", "b/out/final", "a/out/best", "c/step-1", "d/step-1")
    assert resolve_names("[ab]/out/*") == ["best", "a-out-final", "b-out-final"]
    assert resolve_names("c/step-*", "d/step-*") == ["c-step-1", "d-step-1"]


def test_name_of_pattern_is_a_prefix():
    create_models("a/step-1", "a/step-2", "other")
    assert resolve_names("a/*", "other", names=["x", "y"]) == ["x-step-1", "x-step-2", "y"]
    assert resolve_names("a/*", names=["x", "y"]) == ["x", "y"]
    with pytest.raises(InputError, match="2 models and 3 names"):
        resolve_names("a/*", names=["x", "y", "z"])


def test_existing_directory_is_not_a_pattern():
    create_models("model[1]", "model1", "model@2")
    assert resolve_names("model[1]", "model@2") == ["model[1]", "model@2"]


def test_pattern_without_model_is_refused():
    with pytest.raises(ModelError, match=r"'runs/vw/checkpoint-\*' matches nothing"):
        resolve_names("runs/vw/checkpoint-*")
    Path("runs/vw/checkpoint-1").mkdir(parents=True)
    with pytest.raises(ModelError, match=r"matches no model.*config\.json"):
        resolve_names("runs/vw/checkpoint-*")


def test_single_model_pattern_must_match_once():
    create_models("a/step-1", "a/step-2")
    assert ModelSource.find("a/*2", RUNS) == ModelSource.find("a/step-2", RUNS)
    with pytest.raises(ModelError, match="matches 2 models"):
        SingleModelArguments("a/*").to_multi_model().resolve_models(RUNS)


def test_revisions_have_distinct_names():
    specs = ["lab/m", "lab/m@step1000", "lab/m@refs/pr/1"]
    assert resolve_names(*specs) == ["m", "m@step1000", "m@refs-pr-1"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("local@v1", "has no revision 'v1'"),
        ("vw@v1", "has no revision 'v1'"),
        ("lab/m@", "no model at"),
        ("lab/m@a/../b", "no model at"),
    ],
)
def test_invalid_revision_is_refused(spec, message):
    create_models("local", "runs/vw/model")
    with pytest.raises(ModelError, match=message):
        ModelSource.find(spec, RUNS)
