import logging
import os
import shutil
import signal
from pathlib import Path

import pytest
from typer.testing import CliRunner

from factlab.probes.cli import app as probe_app
from factlab.probes.lama.data import SAMPLE_DIRECTORY
from factlab.relevance.cli import app as relevance_app
from factlab.reports.cli import app as report_app
from factlab.trainer.cli import app as pretrain_app
from support.builders import build_tiny_model, needs_gpu, save_model


def pytest_configure():
    """A shell starts its background jobs with Ctrl-C ignored, and the tests of stopping send it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Derive markers from what a test requests, before `-m` selects by them."""
    for item in items:
        if "hub" in item.fixturenames:
            item.add_marker(pytest.mark.network)
        if "shared" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
        if needs_gpu.mark in item.iter_markers():
            item.add_marker(pytest.mark.gpu)


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, monkeypatch):
    """No test writes to the checkout or the user's cache, or downloads LAMA."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FACTLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FACTLAB_MIRROR", "no-downloads-in-tests://")


@pytest.fixture(autouse=True)
def self_check_warnings():
    """A fallback would hide a wrong kernel, so it fails any test that does not clear this list."""
    logger, handler = logging.getLogger("factlab.core.backends"), logging.Handler(logging.WARNING)
    messages = []
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)
    assert not messages


@pytest.fixture(scope="session")
def bert_directory(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("models") / "tiny-bert", *build_tiny_model("bert"))


@pytest.fixture(scope="session")
def roberta_directory(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("models") / "tiny-roberta", *build_tiny_model("roberta"))


@pytest.fixture
def data(tmp_path):
    """A copy of the sample that a test may change."""
    return shutil.copytree(SAMPLE_DIRECTORY, tmp_path / "lama")


@pytest.fixture
def scaling_dropout(monkeypatch):
    """Replace torch's and factlab's dropout with a deterministic stub that scales by the rate."""

    def scale_by_rate(x, p=None, training=True, inplace=False, rate=None):
        return x * (1 + training * (rate if p is None else p))

    modules = (
        f"factlab.core.{name}" for name in ("nn.encoder", "nn.blocks", "nn.attention", "backends.xlnet")
    )
    for module in ("torch.nn.functional", *modules):
        monkeypatch.setattr(f"{module}.dropout", scale_by_rate)


def _create_invoker(app):
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def probe():
    return _create_invoker(probe_app)


@pytest.fixture
def report():
    return _create_invoker(report_app)


@pytest.fixture
def relevance():
    return _create_invoker(relevance_app)


@pytest.fixture
def pretrain():
    return _create_invoker(pretrain_app)


@pytest.fixture
def hub():
    if not os.environ.get("FACTLAB_TEST_HUB"):
        pytest.skip("downloads models from the Hub; set FACTLAB_TEST_HUB=1")


@pytest.fixture
def shared():
    if not os.environ.get("FACTLAB_TEST_SHARED"):
        pytest.skip("needs real data; set FACTLAB_TEST_SHARED to a directory with data/lama and expected")
    return Path(os.environ["FACTLAB_TEST_SHARED"])
