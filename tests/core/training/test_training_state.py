import json
from pathlib import Path

import pytest

from factlab.core.errors import InputError
from factlab.core.training.state import PAPER_MASKING_SETTINGS, STATE_FILE, TrainingProgress, TrainingState


def write_state(**overrides):
    content = {"format": 2, "settings": {}, "progress": {}, "about": {}} | overrides
    Path(STATE_FILE).write_text(json.dumps(content))


def test_state_round_trips_under_its_stored_keys():
    progress = TrainingProgress(step=3, counts={"tokens": 9}, unlogged=[[2.5, 1.0]])
    state = TrainingState(settings={"seed": 1}, progress=progress, metadata={"name": "uu"}, is_pinned=True)
    state.write(Path())
    content = json.loads(Path(STATE_FILE).read_text())
    assert list(content) == ["format", "settings", "progress", "about", "checksums", "is_kept"]
    assert content["is_kept"]
    assert TrainingState.read(Path()) == state


@pytest.mark.parametrize(
    ("version", "settings", "added"),
    [(1, {"arm": "uu"}, PAPER_MASKING_SETTINGS), (1, {"task": "rte"}, {}), (2, {"arm": "uu"}, {})],
)
def test_migration_adds_masking_settings_to_format_1_pretraining_only(version, settings, added):
    write_state(format=version, settings=settings)
    assert TrainingState.read(Path()).settings == settings | added


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"progress": {"step": -1}}, "progress.step"),
        ({"progress": {"step": "3"}}, "progress.step"),
        ({"settings": {"seed": None}}, "settings.seed"),
        ({"about": {"parameters": "many"}}, "about.parameters"),
        ({"format": 3}, "newer factlab"),
    ],
)
def test_invalid_state_error_names_field(overrides, message):
    write_state(**overrides)
    with pytest.raises(InputError, match=message):
        TrainingState.read(Path())
