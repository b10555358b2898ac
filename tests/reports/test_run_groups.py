import shutil
from pathlib import Path

import numpy as np
import pytest

from factlab.core.errors import InputError
from factlab.reports import build_report, compare
from support.reports import get_table_scores


def test_unknown_or_empty_run_is_explained(report):
    Path("runs/baseline").mkdir(parents=True)
    assert "Did you mean baseline?" in report("compare", "basline").stderr
    assert "no result" in report("compare", "baseline").stderr


def test_seeds_are_pooled_only_with_equal_settings(make_run):
    for name, seed in [("uu", 0), ("uu-s1", 1), ("vw", 0), ("vw-s1", 1), ("uw", 0)]:
        make_run(name, training_settings={"seed": seed})
    make_run("vw-s2", training_settings={"seed": 2, "corpus": "other"})
    make_run("vw-s3", training_settings={"seed": 3}, step=4)
    report, unpooled = build_report(["uu", "uw", "vw"]), build_report(["uu", "uu-s1"], pool=False)
    trex, seeds = (
        get_table_scores(report, "1").loc["TREx"],
        get_table_scores(unpooled, "1").loc["TREx", "value"],
    )
    assert trex.loc["uu", ["value", "sd", "seeds"]].tolist() == pytest.approx([seeds.mean(), seeds.std(), 2])
    assert trex.loc[["uw", "vw"], "covers"].tolist() == ["items", "items and seeds"]
    assert "items alone, not the seeds, in uw vs uu." in str(report)
    assert "**vw-s2 is not pooled with vw:** they differ in corpus (vw abc, vw-s2 other)." in str(report)
    assert "**vw-s3 is not pooled with vw:** it is unfinished (step 4 of 6)." in str(report)
    assert build_report(["uu", "uu-s1", "vw", "vw-s2"]).names == ["uu", "vw", "vw-s2"]
    assert build_report(["uu-s1", "uw"]).names == ["uu-s1", "uw"]


def test_copied_run_is_not_pooled(make_run):
    make_run("mine")
    shutil.copytree("runs/mine", "runs/mine-s1")
    assert "repeats a model" in compare("mine")


def test_unfinished_run_is_labeled_and_has_no_scores(make_run, report):
    make_run("uu", training_settings={})
    make_run("vw", training_settings={"steps": 9}, step=4)
    text = compare(["uu", "vw"])
    assert "| vw (unfinished) |          - |" in text
    assert "**vw is unfinished:** step 4 of 9." in text
    assert "steps (uu 6, vw 9)" in text
    assert "unfinished: step 4 of 9" in report("list").stdout


def test_controls_are_added_automatically(make_run):
    for name in ("uu", "vw", "uu19"):
        make_run(name, training_settings={"relevance": "t1"})
    untilted = get_table_scores(build_report(["uu", "vw"]), "1").loc["TREx", "value"]
    make_run("uu", np.ones(200), tilt="t2")
    report = build_report(["uu", "vw"])
    assert report.names == ["uu", "vw", "uu+tilt", "uu19"]
    assert get_table_scores(report, "1").loc["TREx", "value"].to_dict() == pytest.approx(
        untilted.to_dict() | {"uu+tilt": 1}
    )
    controls = get_table_scores(report, "controls").loc["TREx"].set_index("against")["difference"].to_dict()
    assert controls == pytest.approx(
        {"uu+tilt": untilted["vw"] - 1, "uu19": untilted["vw"] - untilted["uu19"]}
    )
    assert "do not all have one table" in str(report)
    assert build_report(["uu", "vw"], controls=False).names == ["uu", "vw"]
    assert build_report(["uu+tilt", "vw"], controls=False).names == ["uu+tilt", "vw"]


def test_numbered_models_are_not_pooled(make_run):
    make_run("ckpt-s1000")
    make_run("ckpt-s2000")
    assert build_report(["ckpt-s1000", "ckpt-s2000"]).names == ["ckpt-s1000", "ckpt-s2000"]


def test_seed_without_results_is_reported(make_run):
    make_run("uu", training_settings={})
    make_run("uu-s1", training_settings={"seed": 1})
    shutil.rmtree("runs/uu-s1/results")
    assert "**Some seeds lack these results,** in uu" in compare("uu")


def test_unresolvable_run_name_is_refused(make_run):
    make_run("uu", training_settings={})
    for name, message in [("uu+tilt", "no tilted result"), ("typo/uu", "no run at typo/uu")]:
        with pytest.raises(InputError, match=message):
            compare(name)
