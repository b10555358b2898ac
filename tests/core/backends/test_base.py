import pytest

from factlab.core.backends.base import resolve_path_and_precision


@pytest.mark.parametrize(
    ("requested", "is_optimized", "allows_autocast", "expected"),
    [
        ("int16", True, False, ("tuned", "int16")),
        ("bf16", True, True, ("tuned", "bf16")),
        ("bf16", False, False, ("plain", "fp32")),
        ("bf16", False, True, ("plain", "bf16")),
        ("int16", False, True, ("plain", "fp32")),
    ],
)
def test_resolve_path_and_precision_returns_stored_values(requested, is_optimized, allows_autocast, expected):
    actual = resolve_path_and_precision(requested, is_optimized=is_optimized, allows_autocast=allows_autocast)
    assert actual == expected
