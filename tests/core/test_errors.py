import pytest

from factlab.core.errors import summarize_error


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Short.\nSecond line", "Short"),
        ("", "ValueError"),
        ("abcdefgh " * 40, "abcdefgh " * 26 + "[...]"),
        ("see " + "x" * 300, "see [...]"),
    ],
)
def test_summarize_error_truncates_first_line_between_words(message, expected):
    assert summarize_error(ValueError(message)) == expected
