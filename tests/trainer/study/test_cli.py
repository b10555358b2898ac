"""The command `pretrain study`."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from factlab.core.errors import InputError
from factlab.reports import build_report
from factlab.trainer import Study


def get_pending_stages(study):
    return study.plan().query("not done")


@pytest.mark.slow
def test_study_runs_each_stage_once_and_prints_its_report_command(pretrain, report, config_file):
    first_result = pretrain("study", "--config", config_file, "--seed=0")
    assert first_result.stderr.index("Total") < first_result.stderr.index("Stage 1 of 11")
    result = pretrain("study", "--config", config_file, "--seed=0", "--seed=1")
    assert "Stage 1 of 9: pretrain uu-s1" in result.stderr

    report_result = report(*shlex.split(result.stderr.splitlines()[-1])[1:])
    assert report_result.stdout == result.stdout == Path("runs-smoke/report.md").read_text(encoding="utf-8")
    scores = build_report(["uu", "vw"], runs="runs-smoke").scores
    assert set(scores["table"]) == {"1", "2", "4", "controls", "informativeness", "exposure"}
    assert set(scores["run"]) == {"uu", "vw", "uu+tilt"}
    assert set(scores["seeds"]) == {2}

    assert Study(config_file).plan()["done"].all()
    next(Path("runs-smoke/vw/results").glob("lama*.parquet")).unlink()
    assert get_pending_stages(Study(config_file))["step"].tolist() == ["lama paper vw"]
    pending_stages = get_pending_stages(Study(config_file, lama={"limit": 4}))
    assert pending_stages["stage"].tolist() == ["lama"] * 3 + ["exposure"] * 2
    with pytest.raises(InputError, match="steps was 4 and is now 5"):
        Study(config_file, pretrain={"steps": 5}).plan()


@pytest.mark.slow
def test_study_under_torchrun_prints_one_report(config_file):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    process = subprocess.run(
        [*launcher, "-m", "factlab.trainer", "study", "--config", config_file], capture_output=True
    )
    assert process.returncode == 0, process.stderr.decode()
    assert process.stdout.count(b"## Table 2") == 1
    assert "2 x CPU" in Path("runs-smoke/vw/model/training.json").read_text()


def test_study_relaunches_under_torchrun_with_several_gpus(pretrain, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(os, "execv", lambda _, arguments: sys.exit(" ".join(arguments)))
    result = pretrain("study", "--preset=paper", "--corpus=sample", "--data=sample")
    assert "torch.distributed.run --standalone --nproc-per-node=4 -m factlab.trainer" in result.output


def test_plan_flag_prints_recipe_without_writing(pretrain):
    result = pretrain("study", "--preset=paper", "--corpus=sample", "--plan")
    assert "at size base for 10 epochs" in result.stdout
    assert not Path("runs-paper").exists()


def test_only_flags_that_are_passed_override_the_file(pretrain):
    Path("study.toml").write_text('preset = "smoke"\narms = "vw"\nseeds = 1\nruns = "output"')
    result = pretrain("study", "--config=study.toml", "--seed=2", "--vary=mask-rate=0.2,0.3", "--plan")
    assert "in output: vw-rate0.2-s2, vw-rate0.3-s2." in result.stdout


@pytest.mark.parametrize(
    ("toml", "flags", "expected_message"),
    [
        ("", [], "Choose a --preset"),
        ('preset = "laptop"', [], "needs --corpus"),
        ("preset = smoke", [], "line 1"),
        ('preset = "smoke"\n[squad]\nepochs = 0', [], "study.toml: [squad] epochs must be above 0"),
        ('preset = "smoke"\ndata = "."', [], "There is no directory lama"),
        ('preset = "smoke"', ["--arm=vv"], "'uu', 'uw'"),
        ('preset = "smoke"', ["--seed=-1"], "--seed must be at least 0"),
        ('preset = "smoke"', ["--vary=masking"], "--vary takes a name and values"),
    ],
)
def test_invalid_option_exits_2_without_output(pretrain, toml, flags, expected_message):
    Path("study.toml").write_text(toml)
    result = pretrain("study", "--config=study.toml", *flags)
    assert result.exit_code == 2
    assert expected_message in result.stderr
    assert not any(Path().glob("runs*"))
