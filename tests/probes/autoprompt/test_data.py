"""The official data: downloads from a local server, and the real files if they are available."""

import hashlib
import io
import tarfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import datasets
import pytest

from factlab.core.errors import DownloadError, InputError
from factlab.probes.autoprompt import AutoPromptConfig, readers
from factlab.probes.autoprompt.data import SAMPLE_DIRECTORY, load_splits
from factlab.probes.autoprompt.fact_data import load_fact_data
from factlab.probes.lama import official

SICK_FILES = list(readers._SICK_CHECKSUMS)


def load_task(task, **options):
    return load_splits(AutoPromptConfig(task, **options), [])


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A directory that a local server offers as the download mirror."""
    directory = tmp_path / "mirror"
    directory.mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("FACTLAB_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield directory
        server.shutdown()


def test_sick_download_verifies_checksums(mirror, monkeypatch):
    for name in SICK_FILES:
        (mirror / name).write_bytes((SAMPLE_DIRECTORY / name).read_bytes())
    with pytest.raises(DownloadError, match="another file"):
        load_task("nli3")
    checksums = {name: hashlib.sha256((mirror / name).read_bytes()).hexdigest() for name in SICK_FILES}
    monkeypatch.setattr(readers, "_SICK_CHECKSUMS", checksums)
    assert load_task("nli3").sha256 == load_task("nli3", data="sample").sha256


def test_sick_rejects_empty_class(tmp_path):
    for name in SICK_FILES:
        lines = (SAMPLE_DIRECTORY / name).read_text().splitlines(keepends=True)
        (tmp_path / name).write_text("".join(line for line in lines if "NEUTRAL" not in line))
    assert load_task("nli2", data=tmp_path).partial == ["examples that differ from the official ones"]
    with pytest.raises(InputError, match="no example of the class neutral"):
        load_task("nli3", data=tmp_path)


def test_sst2_from_hub_matches_files(monkeypatch):
    def load_dataset(name, config, split):
        assert (name, config) == ("nyu-mll/glue", "sst2")
        path = SAMPLE_DIRECTORY / {"train": "train.tsv", "validation": "dev.tsv"}[split]
        rows = [line.split("\t") for line in path.read_text().splitlines()[1:]]
        return datasets.Dataset.from_list(
            [{"sentence": f"{text} ", "label": int(label)} for text, label in rows]
        )

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert load_task("sst2").sha256 == load_task("sst2", data="sample").sha256


@pytest.mark.parametrize("fault", [None, "truncated", "path traversal", "incomplete"])
def test_facts_download_validates_archive(mirror, fault):
    relations = [key.removeprefix("TREx/") for key in official.RELEASE if key.startswith("TREx")]
    archive_path = mirror / "data.tar.gz"
    with tarfile.open(archive_path, "w:gz") as archive:
        for relation in relations[1:] if fault == "incomplete" else relations:
            archive.add(SAMPLE_DIRECTORY / "P30", f"data/autoprompt_data/{relation}")
        if fault == "path traversal":
            archive.addfile(tarfile.TarInfo("data/autoprompt_data/../../../outside"), io.BytesIO())
    if fault == "truncated":
        archive_path.write_bytes(archive_path.read_bytes()[:-6])
    config = AutoPromptConfig("facts", relations="p30", lama_data="sample")
    if fault:
        with pytest.raises(DownloadError, match="damaged"):
            load_fact_data(config)
        assert not Path("cache/autoprompt/data").exists()
    else:
        expected = load_fact_data(AutoPromptConfig("facts", data="sample"))
        assert load_fact_data(config).sha256 == expected.sha256


@pytest.mark.parametrize(
    ("task", "subdirectory", "sizes"),
    [
        ("sst2", "glue/SST-2", [12081, 400, 872]),
        ("nli2", "sick", [1330, 148, 1440]),
        ("nli3", "sick", [1995, 222, 2160]),
    ],
)
def test_official_splits_have_expected_sizes(shared, task, subdirectory, sizes):
    splits = load_task(task, data=shared / "data" / subdirectory)
    assert [len(splits.train), len(splits.held_out), len(splits.test)] == sizes
    assert splits.partial == []
