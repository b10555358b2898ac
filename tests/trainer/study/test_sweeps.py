"""Sweeps over the objective, its options and the model size."""

from pathlib import Path

import pytest

from factlab.core.errors import InputError
from factlab.reports import build_report
from factlab.trainer import Study
from factlab.trainer.study.runs import plan_runs
from factlab.trainer.study.settings import load_study_settings
from support.builders import generate_sentences


@pytest.mark.slow
def test_study_varies_objective_at_equal_tokens_and_reports_cost(pretrain):
    Path("study.toml").write_text(
        'preset = "smoke"\nprobes = ["lama", "squad"]\n[pretrain]\nsteps = 3\n'
        '[lama]\ntasks = "paper"\nlimit = 2\n[squad]\ntasks = "v1"\nsteps = 1\n'
    )
    command = ["study", "--config=study.toml", "--arm=vw", "--arm=uu", "--vary=objective=mlm,causal"]
    result = pretrain(*command)
    output = result.stdout
    assert "Skipped: vw-causal. A causal model" in result.stderr
    assert output.index("Table 1") < output.index("Cost of training") < output.index("Table 2")
    assert "differ in more than" not in output
    assert "vw, uu started with the tokens' frequencies" in output

    report = build_report(["vw", "uu", "uu-causal"], runs="runs-smoke", tables="cost")
    assert report.costs["objective"].tolist() == ["mlm", "mlm", "causal"]
    assert report.costs["tokens"].nunique() == 1
    assert report.sections[-1].tables[0].headers[-1] == "T-REx MRR (paper)"
    assert report.render("csv").count("\ncost,") == 11

    plan = Study("study.toml", arms="uu", vary={"masking": ["token", "span"], "mask-rate": 0.3}).plan()
    pretraining_steps = plan.query("stage == 'pretrain'")["step"].tolist()
    assert pretraining_steps == ["pretrain uu-rate0.3", "pretrain uu-span-rate0.3"]
    assert "Did you mean objective" in pretrain(*command, "--vary=objectives=t5").stderr


def test_study_drops_options_that_do_not_apply_to_variant():
    study = Study(preset="smoke", arms="vw", vary={"masking": ["token", "span"], "span_length": [2, 5]})
    assert study.names == ["vw", "vw-span-length2", "vw-span-length5"]


@pytest.mark.slow
def test_study_validates_every_variant_before_training():
    Path("lines.txt").write_text("\n".join(text.replace(".", "") for text in generate_sentences(0)))
    study = Study(
        preset="smoke", corpus="lines.txt", vary={"objective": ["mlm", "mlm+sop"]}, probes=[], progress=False
    )
    with pytest.raises(InputError, match="two whole sentences"):
        study.run()
    assert not Path("runs-smoke/uu").exists()


def test_size_sweep_pins_batch_size_and_truncation():
    plan = plan_runs(load_study_settings(preset="smoke", vary={"size": ["base"]}))
    assert plan.runs["uu-base"].overrides == {"size": "base", "batch_size": 32, "cut": "whole"}


@pytest.mark.slow
def test_size_sweep_trains_on_equal_token_count():
    study = Study(
        preset="smoke",
        arms="uu",
        vary={"size": ["tiny", "mini"]},
        pretrain={"steps": 2},
        probes="lama",
        lama={"tasks": "paper", "limit": 2},
        progress=False,
    )
    report = study.run()
    assert report.sizes["run"].tolist() == ["uu-tiny", "uu-mini"]
    assert report.costs["tokens"].nunique() == 1
