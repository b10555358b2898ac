import math

import pytest

from factlab.core.errors import InputError
from factlab.core.training.config import OptimizerConfig

SETTINGS = {"learning_rate": 12, "warmup": 0, "schedule": "linear", "weight_decay": 0, "clip": 0}


@pytest.mark.parametrize(
    ("warmup", "schedule", "expected"),
    [
        (0, "linear", [12, 9, 6, 3]),
        (0.5, "linear", [6, 12, 12, 6]),
        (3, "constant", [4, 8, 12, 12]),
        (6, "linear", [2, 4, 6, 8]),
    ],
)
def test_learning_rate_follows_warmup_and_schedule(warmup, schedule, expected):
    config = OptimizerConfig(**SETTINGS | {"warmup": warmup, "schedule": schedule})
    assert [config.get_learning_rate(step_index, 4) for step_index in range(4)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("learning_rate", 0),
        ("learning_rate", math.nan),
        ("warmup", 1.5),
        ("warmup", -1),
        ("schedule", "cosine"),
        ("weight_decay", -1),
        ("clip", math.inf),
    ],
)
def test_optimizer_config_error_names_flag_and_value(name, value):
    with pytest.raises(InputError, match=f"--{name.replace('_', '-')} .*{value}"):
        OptimizerConfig(**SETTINGS | {name: value})
