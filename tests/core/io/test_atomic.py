"""The state of atomic writes after a failure, a kill or a power failure."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from factlab.core.io.atomic import atomic_directory, atomic_write, clear_scratch, scratch_directory

KILLED_WRITER_SCRIPT = """
import os, pathlib, signal
from factlab.core.io.atomic import atomic_directory, atomic_write
with atomic_write(pathlib.Path("a")) as file, atomic_directory(pathlib.Path("b")) as directory:
    file.write_text("half"), (directory / "weights").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_atomic_write_clears_only_scratch_of_killed_process():
    Path(".scratch-notes").mkdir()
    os.utime(".scratch-notes", (0, 0))
    with atomic_write(Path("slow")) as slow:
        slow.write_text("complete")
        assert (
            subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT], check=False).returncode
            == -signal.SIGKILL
        )
        assert list(Path().glob("*/*/weights"))
        with atomic_write(Path("quick")) as quick:
            quick.touch()
    assert sorted(map(str, Path().iterdir())) == [".scratch-notes", "quick", "slow"]
    assert Path("slow").read_text() == "complete"


def test_clear_scratch_removes_other_hosts_directory_only_when_stale(monkeypatch):
    with scratch_directory(Path()) as directory:
        pass
    directory.mkdir()
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    clear_scratch(Path())
    assert directory.exists()
    os.utime(directory, (0, 0))
    clear_scratch(Path())
    assert not any(Path().iterdir())


def test_atomic_directory_syncs_content_before_rename(monkeypatch):
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, Path("out").exists()))
    )
    with atomic_directory(Path("out")) as directory:
        (directory / "head").mkdir()
        (directory / "head/weights").touch()
    assert (Path("out/head/weights").stat().st_ino, False) in synced
    assert (Path().stat().st_ino, True) in synced


def test_atomic_write_keeps_old_file_on_failure(tmp_path):
    path = tmp_path / "out" / "file"

    def write(text, fail):
        with atomic_write(path) as temporary:
            temporary.write_text(text)
            if fail:
                raise KeyboardInterrupt

    write("old", fail=False)
    with pytest.raises(KeyboardInterrupt):
        write("new", fail=True)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]
