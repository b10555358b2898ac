"""The stored manifest and design of a study."""

from pathlib import Path

import pytest

from factlab.core.errors import InputError
from factlab.trainer.study.design import read_frozen_design
from factlab.trainer.study.stages import StageManifest


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("{", "is corrupt"),
        ("[]", "is corrupt"),
        ('{"format": 2}', "newer factlab"),
        ('{"format": 1}', "steps: missing"),
        ('{"format": 1, "steps": {"slice": {"settings": {}, "files": [1], "seconds": 0}}}', "slice.files.0"),
    ],
)
def test_manifest_rejects_invalid_file(content, expected_message):
    Path("runs/study").mkdir(parents=True)
    Path("runs/study/ledger.json").write_text(content)
    with pytest.raises(InputError, match=rf"ledger\.json .*{expected_message}"):
        StageManifest(Path("runs"))


@pytest.mark.parametrize(
    "content", ["{", "[]", '{"corpus": "a", "start": null, "vocab_size": null, "text_version": "2"}']
)
def test_frozen_design_rejects_invalid_file(content):
    Path("runs/study").mkdir(parents=True)
    Path("runs/study/design.json").write_text(content)
    assert read_frozen_design(Path("runs")) is None
    Path("runs/uu/model").mkdir(parents=True)
    Path("runs/uu/model/training.json").touch()
    with pytest.raises(InputError, match=r"design\.json is corrupt"):
        read_frozen_design(Path("runs"))
