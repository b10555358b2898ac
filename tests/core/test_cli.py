import logging
from importlib import import_module
from importlib.metadata import version

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from factlab.probes.lama import probe_lama


@pytest.mark.parametrize("package", ["probes", "relevance", "reports", "trainer"])
def test_every_command_prints_version(package):
    app = import_module(f"factlab.{package}.cli").app
    for command in [[], *([name] for name in get_command(app).commands)]:
        assert CliRunner().invoke(app, [*command, "--version"]).stdout == f"factlab {version('factlab')}\n"


@pytest.mark.parametrize("arguments", [["--verbose", "lama"], ["lama", "--verbose"]])
def test_verbose_prints_traceback_with_cause(probe, arguments):
    options = ["--model=none", "--data=sample", "--vocab=missing.txt"]
    verbose, default = probe(*arguments, *options), probe("lama", *options)
    assert (verbose.exit_code, default.exit_code) == (2, 2)
    assert "FileNotFoundError" in verbose.stderr
    assert default.stderr.splitlines() == verbose.stderr.splitlines()[-1:]


def test_logger_level_silences_messages(bert_directory, capsys, caplog):
    options = {"data": "sample", "relations": "P19", "runs": "runs"}
    probe_lama(bert_directory, **options)
    assert "Saved" in capsys.readouterr().err
    with caplog.at_level(logging.WARNING, "factlab"):
        probe_lama(bert_directory, **options)
    assert "Saved" not in capsys.readouterr().err
