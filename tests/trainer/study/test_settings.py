"""Reading, validating and merging a study's options."""

import re
from pathlib import Path

import pytest

from factlab.core.errors import InputError
from factlab.trainer.study.settings import load_study_settings


def test_keywords_override_file_which_overrides_preset():
    Path("project/text").mkdir(parents=True)
    lines = [
        'Preset = "laptop"',
        'corpus = "text"',
        "seeds = [1]",
        "[pretrain]",
        "steps = 9",
        "learning-rate = 1",
    ]
    Path("project/study.toml").write_text("\r\n".join(lines), encoding="utf-8-sig")
    settings = load_study_settings("project/study.toml", seeds=[2])
    assert settings.sources == [str(Path("project/text"))]
    assert settings.seed_values == [2]
    options = settings.get_options("pretrain")
    assert (options["steps"], options["batch_size"], options["learning_rate"]) == (9, 32, 1)
    assert "epochs" not in options


def test_start_model_replaces_preset_size_and_vocabulary():
    settings = load_study_settings(preset="smoke", start_from="organization/model")
    assert settings.vocab_size is None
    assert "size" not in settings.get_options("pretrain")


@pytest.mark.parametrize(
    ("toml", "expected_message"),
    [
        ("sed = [1]", "'sed' is not a setting that a study takes here. Did you mean seeds"),
        ("progress = false", "'progress' is not a setting"),
        ('seeds = ["1"]', "seeds = ['1']: Input should be a valid integer"),
        ("seeds = [-1]", "seeds must be at least 0"),
        ('arms = ["vv"]', "arms = ['vv']: Input should be 'uu', 'uw'"),
        ("arms = []", "at least one arm"),
        ("vocab_size = 5", "vocab_size must be at least 100"),
        ("vocab_size = 500\nvocab-size = 600", "'vocab-size' is set twice"),
        ('from = "a"\ntokenizer = "b"', "exactly one of"),
        ('[glue]\ntasks = ["v1"]', "[glue] tasks = ['v1']"),
        ("[glue]\nstride = 8", "[glue] 'stride' is not a setting"),
        ("[squad]\nepochs = 0", "[squad] epochs must be above 0"),
        ("[pretrain]\nseed = 3", "[pretrain] 'seed' is not a setting"),
        ("[pretrain]\nsteps = 2.5", "[pretrain] steps = 2.5: Input should be a valid integer"),
        ("[pretrain]\nsteps = 2\nepochs = 1", "--steps or --epochs"),
        ("[vary]\nmask_rate = [0.1, 2]", "[vary] mask_rate must be above 0 and below 1, not 2"),
        ('[vary]\nsize = "huge"', "[vary] size = 'huge': Input should be 'tiny'"),
        ("[vary]\nmasking = []", "[vary] masking needs at least one value"),
    ],
)
def test_invalid_toml_error_names_file_and_key(toml, expected_message):
    Path("study.toml").write_text(toml)
    with pytest.raises(InputError, match=rf"study\.toml: .*{re.escape(expected_message)}"):
        load_study_settings("study.toml", preset="smoke")


@pytest.mark.parametrize(
    "keywords", [{"vary": {"size": [None]}}, {"lama": {"limit": "3"}}, {"documents": 0}, {"probes": ["qa"]}]
)
def test_invalid_keyword_is_rejected(keywords):
    with pytest.raises(InputError):
        load_study_settings(preset="smoke", **keywords)


def test_toml_with_windows_path_suggests_single_quotes():
    Path("study.toml").write_text('corpus = "C:\\Users\\me"')
    with pytest.raises(InputError, match="single quotes"):
        load_study_settings("study.toml")
