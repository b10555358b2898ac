"""Planning, running and resuming a study from Python."""

import inspect
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock

from factlab.core.errors import InputError
from factlab.trainer import Study
from factlab.trainer.study import training_stages
from factlab.trainer.study.stages import StageManifest
from factlab.trainer.study.tables import get_top_level_specs


def test_study_signature_lists_every_toml_key():
    parameter_names = list(inspect.signature(Study).parameters)
    assert parameter_names == ["file", *get_top_level_specs(), "progress"]
    assert "start_from: Continue pretraining" in Study.__init__.__doc__


@pytest.mark.slow
def test_study_continues_pretraining_on_document_sample(config_file, bert_directory):
    study = Study(config_file, start_from=bert_directory, documents=20, probes=["lama"], progress=False)
    assert study.run().names == ["uu", "tiny-bert", "vw", "uu+tilt"]
    assert len(Path("runs-smoke/study/slice.jsonl").read_text(encoding="utf-8").splitlines()) == 20
    assert not Path("runs-smoke/study/tokenizer").exists()


@pytest.mark.slow
def test_killed_study_matches_uninterrupted_study(config_file):
    options = {"pretrain": {"steps": 60, "save_every": 10}, "probes": ["lama"], "progress": False}
    script = f"from factlab.trainer import Study; Study({config_file!r}, **{options!r}).run()"
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        while not any(Path().glob("runs-smoke/vw/checkpoint-*")) and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    study = Study(config_file, **options)
    assert study.plan().query("done")["step"].tolist() == ["tokenizer", "relevance", "pretrain uu"]
    assert study.run().scores.equals(Study(config_file, runs="uninterrupted", **options).run().scores)


def test_stage_restarted_with_other_settings_is_incomplete(monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    def create_study(vocab_size):
        return Study(
            preset="smoke", vocab_size=vocab_size, arms=["uu"], probes=[], device="cpu", progress=False
        )

    def is_tokenizer_complete(vocab_size):
        return "tokenizer" in create_study(vocab_size).plan().query("done")["step"].tolist()

    monkeypatch.setattr(training_stages, "write_relevance_table", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        create_study(300).run()
    assert is_tokenizer_complete(300)
    monkeypatch.setattr(StageManifest, "record_completion", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        create_study(400).run()
    assert "399" in Path("runs-smoke/study/tokenizer/tokenizer.json").read_text()
    assert not is_tokenizer_complete(300)


def test_paper_preset_plans_every_stage_without_writing():
    plan = Study(preset="paper", corpus="sample", device="cpu").plan()
    assert plan["stage"].value_counts().to_dict() == {
        "tokenizer": 1,
        "relevance": 1,
        "pretrain": 5,
        "lama": 12,
        "exposure": 5,
        "autoprompt": 15,
        "glue": 45,
        "squad": 10,
    }
    assert (plan["seconds"] > 0).all()
    assert not Path("runs-paper").exists()


@pytest.mark.usefixtures("data")
def test_invalid_probe_data_fails_before_training(config_file):
    Path("glue/RTE").mkdir(parents=True)
    with pytest.raises(InputError, match="RTE"):
        Study(config_file, data=".").run()
    assert not Path("runs-smoke/uu").exists()


def test_study_rejects_locked_directory(config_file):
    with FileLock("runs-smoke/study/.lock"), pytest.raises(InputError, match="Another study"):
        Study(config_file).run()


@pytest.mark.slow
def test_probe_runs_again_after_its_file_changes(config_file):
    def count_facts():
        lama_options = {"vocab": "words.txt", "tasks": "lama", "limit": 20}
        report = Study(config_file, arms=["uu"], probes=["lama"], lama=lama_options).run()
        return report.scores.query("key == 'TREx'")["n"].tolist()

    Path("words.txt").write_text("Paris\nAfrica\nguitar")
    initial_counts = count_facts()
    Path("words.txt").write_text("Paris\nAfrica")
    assert count_facts() == [count - 4 for count in initial_counts]
    assert len(list(Path("runs-smoke/uu/results/superseded").iterdir())) == 4


@pytest.mark.slow
def test_design_is_frozen_only_after_a_run_is_saved(config_file):
    options = {"arms": ["uu"], "probes": ["exposure"], "progress": False}
    with pytest.raises(InputError, match="--length is 600"):
        Study(config_file, pretrain={"length": 600}, **options).run()
    assert Study(config_file, **options).run() is None
    Path("runs-smoke/study/ledger.json").unlink()
    with pytest.raises(InputError, match="steps was 4 and is now 5"):
        Study(config_file, seeds=[2], pretrain={"steps": 5}, **options).run()


def test_start_model_named_like_an_arm_gets_a_suffix(config_file, bert_directory):
    start_directory = shutil.copytree(bert_directory, "models/uu")
    assert Study(config_file, start_from=start_directory, seeds=[1]).names == ["uu", "uu-start", "vw"]
