"""Checkpoints: saving, resuming after an interruption or a failure, and refusing to resume."""

import json
import multiprocessing
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from factlab.core.errors import InputError, TrainingError
from factlab.core.training import checkpoint_timer
from factlab.core.training.directory import TrainingDirectory
from factlab.relevance import build_relevance
from factlab.trainer import evaluations
from factlab.trainer import pretrain as pretrain_function
from support.builders import build_tiny_model, build_tokenizer, generate_documents, save_model


def assert_equal_weights(actual, expected):
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[name], expected[name]) for name in actual)


def read_log_without_timing(run_name):
    lines = map(json.loads, Path("runs", run_name, "log.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if "second" not in key} for line in lines]


def list_checkpoint_names(run_name="uu"):
    return sorted(path.name for path in Path("runs", run_name).glob("checkpoint-*"))


def read_run_files():
    return {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}


@pytest.fixture
def interrupted_run(train, after_update):
    after_update(3, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train()


@pytest.mark.slow
def test_resume_after_random_kills_matches_uninterrupted_run(corpus, weights, table):
    """Every step saves a checkpoint, so many of the kills interrupt a save."""
    build_tokenizer("cased").save_pretrained("tokenizer")
    table.save("table.parquet")
    options = {"size": "tiny", "steps": 24, "batch_size": 8, "length": 32, "log_every": 3, "eval_every": 7}
    options |= {"device": "cpu", "progress": False, "relevance": "table.parquet", "tokenizer": "tokenizer"}
    context = multiprocessing.get_context("forkserver")  # imports torch once for all processes
    context.set_forkserver_preload(["factlab.trainer.pipeline", "transformers.models.bert.modeling_bert"])

    def start_process(**overrides):
        process = context.Process(target=pretrain_function, args=("vw", corpus), kwargs=options | overrides)
        process.start()
        return process

    start_process(name="reference").join()
    rng = random.Random(0)
    directory = TrainingDirectory(Path("runs/vw"))
    kill_count = 0
    while not directory.is_finished:
        latest_checkpoint = directory.list_checkpoints()[-1:]
        process = start_process(save_every=1)
        while process.is_alive() and directory.list_checkpoints()[-1:] == latest_checkpoint:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.15))
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        kill_count += process.exitcode != 0
    assert kill_count >= 2
    assert_equal_weights(weights("vw"), weights("reference"))
    assert read_log_without_timing("vw") == read_log_without_timing("reference")
    start_process().join()
    expected_names = {path.name for path in Path("runs/reference").iterdir()}
    assert {path.name for path in directory.path.iterdir()} == expected_names


@pytest.mark.slow
@pytest.mark.parametrize(("signal_number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_stop_signal_saves_checkpoint(
    pretrain, probe, arguments, after_update, weights, signal_number, exit_code
):
    handler = signal.getsignal(signal_number)
    after_update(3, lambda _: signal.raise_signal(signal_number))
    assert pretrain("run", "uu", *arguments).exit_code == exit_code
    assert signal.getsignal(signal_number) == handler
    assert list_checkpoint_names() == ["checkpoint-3"]

    assert "not finished" in probe("lama", "--model", "uu", "--data", "sample").stderr
    assert probe("lama", "--model", "runs/uu/checkpoint-3", "--data", "sample").exit_code == 0
    assert probe("lama", "--model", "runs/uu/checkpoint-3", "--data", "sample", "--name", "uu").exit_code == 2

    assert "after step 3" in pretrain("run", "uu", *arguments).stderr
    pretrain("run", "uu", *arguments, "--name", "reference")
    assert_equal_weights(weights("uu"), weights("reference"))
    assert read_log_without_timing("uu") == read_log_without_timing("reference")


@pytest.mark.slow
def test_stop_signal_interrupts_evaluation_and_resume_repeats_it(train, monkeypatch):
    probe_lama = evaluations.probe_lama
    call_count = 0

    def interrupt_second_call(*args, **kwargs):
        nonlocal call_count
        call_count += 1
        if call_count == 2:
            signal.raise_signal(signal.SIGINT)
            pytest.fail("the evaluation continued after the signal")
        return probe_lama(*args, **kwargs)

    monkeypatch.setattr(evaluations, "probe_lama", interrupt_second_call)
    with pytest.raises(KeyboardInterrupt):
        train(lama_every=6, data="sample")
    assert list_checkpoint_names() == ["checkpoint-6"]
    train(lama_every=6, data="sample")
    assert [line["step"] for line in read_log_without_timing("uu") if "lama" in line] == [0, 6]


@pytest.mark.parametrize("family", ["roberta", "distilbert", "albert", "modernbert", "ernie"])
@pytest.mark.slow
def test_resume_is_exact_for_family(train, after_update, weights, tmp_path, family):
    model_directory = save_model(tmp_path / family, *build_tiny_model(family))
    after_update(2, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(start_from=model_directory)
    train(start_from=model_directory)
    train(start_from=model_directory, name="reference")
    assert_equal_weights(weights("uu"), weights("reference"))


@pytest.mark.slow
def test_checkpoints_follow_timer_by_default(train, monkeypatch):
    train(name="short", keep_checkpoints=True)
    assert list_checkpoint_names("short") == []
    monkeypatch.setattr(checkpoint_timer, "MAX_INTERVAL_SECONDS", 0)
    train(steps=3, keep_checkpoints=True)
    train(steps=3)
    assert list_checkpoint_names() == ["checkpoint-1", "checkpoint-2"]


@pytest.mark.parametrize(("save_time_fraction", "checkpoint_count"), [(1e-9, 1), (1e9, 3)])
def test_slow_save_delays_next_checkpoint(train, monkeypatch, save_time_fraction, checkpoint_count):
    monkeypatch.setattr(checkpoint_timer, "MIN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoint_timer, "SAVE_TIME_FRACTION", save_time_fraction)
    train(steps=4, keep_checkpoints=True)
    assert len(list_checkpoint_names()) == checkpoint_count


@pytest.mark.usefixtures("interrupted_run")
@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.slow
def test_resume_rejects_changed_settings_by_name(train, tmp_path, is_finished):
    if is_finished:
        train(accumulate=2, save_every=1, log_every=2)
    expected_files = read_run_files()
    options_by_message = {
        "learning-rate was 0.001 and is now 0.002; clip was 1.0 and is now 0": {
            "learning_rate": 2e-3,
            "clip": 0,
        },
        "steps was 6 and is now 7": {"steps": 7},
        "corpus was": {"text": generate_documents(5, documents=120)},
        "start was": {"start_from": save_model(tmp_path / "other", *build_tiny_model(seed=1))},
        "seed was 0 and is now 1": {"seed": 1, "name": "uu"},
        "arm was uu and is now uw": {"arm": "uw", "name": "uu"},
        "cut was whole": {"cut": "first"},
        "dropout was": {"dropout": 0},
    }
    for message, options in options_by_message.items():
        with pytest.raises(InputError, match=message):
            train(**options)
    assert read_run_files() == expected_files


@pytest.mark.usefixtures("interrupted_run")
def test_keep_checkpoints_pins_resumed_checkpoint(train):
    train(keep_checkpoints=True, save_every=1, dropout=0.1)
    assert list_checkpoint_names() == ["checkpoint-3", "checkpoint-4", "checkpoint-5"]


def test_restart_without_checkpoint_renames_earlier_log(train):
    train()
    earlier_log = Path("runs/uu/log.jsonl").read_text()
    shutil.move("runs/uu/model", "elsewhere")
    train(steps=2)
    assert Path("runs/uu/log-earlier-1.jsonl").read_text() == earlier_log


@pytest.mark.usefixtures("interrupted_run")
def test_resume_accepts_moved_corpus_and_model(train, corpus, bert_directory):
    run = train(text=shutil.copy(corpus, "moved.txt"), start_from=shutil.copytree(bert_directory, "moved"))
    assert run.summary["steps"] == 6


def test_resume_rejects_changed_relevance_table(train, table, corpus):
    train("vw", relevance=table)
    other_table = build_relevance(corpus, build_tokenizer("cased"), window=2, progress=False)
    with pytest.raises(InputError, match="relevance was"):
        train("vw", relevance=other_table)


@pytest.mark.usefixtures("interrupted_run")
@pytest.mark.parametrize("file_name", ["model.safetensors", "optimizer.safetensors", "training.json"])
def test_resume_rejects_corrupt_checkpoint(train, file_name):
    path = Path("runs/uu/checkpoint-3", file_name)
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    with pytest.raises(InputError, match="damaged"):
        train()


@pytest.mark.slow
def test_lock_rejects_second_process(pretrain, arguments):
    command = [sys.executable, "-m", "factlab.trainer", "run", "uu", *arguments]
    with TrainingDirectory(Path("runs/uu")).lock():
        process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 2
    assert "Another process" in process.stderr
    assert pretrain("run", "uu", *arguments).exit_code == 0


def test_pretrain_rejects_directory_of_another_model(train, probe, bert_directory):
    probe("lama", "--model", bert_directory, "--data", "sample", "--name", "uu")
    shutil.copytree(bert_directory, "runs/mine/model")
    with pytest.raises(InputError, match="another model's results"):
        train()
    with pytest.raises(InputError, match="not trained by factlab"):
        train(name="mine")


@pytest.mark.parametrize("value", [float("nan"), 1e30])
@pytest.mark.parametrize(
    ("step", "checkpoint"), [(3, "checkpoint-2"), (4, "checkpoint-2"), (6, "checkpoint-4")]
)
@pytest.mark.slow
def test_divergence_keeps_last_finite_checkpoint(train, after_update, weights, step, checkpoint, value):
    after_update(step, lambda optimizer: optimizer._parameters[0].data.fill_(value)[:, ::2].neg_())
    with pytest.raises(TrainingError, match=f"not finite.*{checkpoint} is kept"):
        train(save_every=2)
    assert list_checkpoint_names() == [checkpoint]
    train()
    train(name="reference")
    assert_equal_weights(weights("uu"), weights("reference"))


@pytest.mark.parametrize(("step", "max_file_bytes"), [(3, 3000), (3, 100_000), (3, 300_000), (6, 100_000)])
@pytest.mark.slow
def test_full_disk_leaves_previous_checkpoint_intact(train, after_update, weights, step, max_file_bytes):
    """A file size limit fails a write partway, as a full disk does."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    checkpoint = "checkpoint-4" if step == 6 else "checkpoint-2"
    after_update(step, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, hard_limit)))
    try:
        with pytest.raises(TrainingError, match=f"Cannot write.*{checkpoint} is kept"):
            train(save_every=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert {path.name for path in Path("runs/uu").glob("*/")} == {checkpoint}
    train()
    train(name="reference")
    assert_equal_weights(weights("uu"), weights("reference"))
