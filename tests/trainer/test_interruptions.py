"""The commands around pretraining, on a full disk."""

import resource
from pathlib import Path

import pytest


@pytest.mark.parametrize("command", ["tokenizer", "shrink"])
def test_full_disk_exits_2_without_partial_output(pretrain, corpus, bert_directory, command):
    """Both commands write through Rust libraries, which do not raise OSError."""
    arguments = {
        "tokenizer": [corpus, "--vocab-size=300", "--out=runs/small/model"],
        "shrink": ["--from", bert_directory, "--layers=1", "--name=small"],
    }[command]
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, hard_limit))
    try:
        result = pretrain(command, *arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert result.exit_code == 2
    assert "model: File too large." in result.stderr
    assert {path.name for path in Path("runs/small").iterdir()} <= {".training.lock"}
