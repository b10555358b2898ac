from pathlib import Path

import pytest

SMALL_STUDY = """
preset = "smoke"
arms = ["uu", "vw"]
probes = ["lama", "exposure", "glue"]
device = "cpu"

[pretrain]
steps = 4

[lama]
tasks = "paper"
limit = 3

[glue]
tasks = ["rte"]
"""


@pytest.fixture
def config_file():
    Path("study.toml").write_text(SMALL_STUDY)
    return "study.toml"
