import pytest

from factlab.probes.qa.matching import compute_overlap_metrics, is_abstention
from factlab.probes.qa.protocols import FILE_PROTOCOL, NQ_OPEN, POPQA, TRIVIAQA


@pytest.mark.parametrize(
    ("protocol", "expected"),
    [
        (POPQA, "Q: a A: x\n\nQ: b A: y\n\nQ: {c}? A:"),
        (NQ_OPEN, "Answer these questions:\n\nQ: a?\nA: x\nQ: b?\nA: y\nQ: {c}??\nA:"),
        (TRIVIAQA, "Question: a?\nAnswer: x\n\nQuestion: b?\nAnswer: y\n\nQuestion: {c}??\nAnswer:"),
    ],
)
def test_format_prompt_follows_source(protocol, expected):
    assert protocol.format_prompt("{c}?", [("a", "x"), ("b", "y")]) == expected


@pytest.mark.parametrize(
    ("protocol", "prediction", "answer", "expected"),
    [
        (POPQA, " a police officer", "pol", True),
        (POPQA, " Jazz", "jazz", True),
        (POPQA, " New York", "new york", False),
        (NQ_OPEN, " The beatles!", "Beatles", True),
        (NQ_OPEN, " THE Beatles", "Beatles", False),
        (NQ_OPEN, " 54 Mbit/s", "54\xa0Mbit/s", False),
        (NQ_OPEN, "", "---", True),
        (TRIVIAQA, " black sea ", "Black Sea", True),
        (TRIVIAQA, " The Black Sea", "Black Sea", False),
        (FILE_PROTOCOL, " the  St. Louis.", "St Louis", True),
        (FILE_PROTOCOL, " 1,000.", "1000", True),
        (FILE_PROTOCOL, " A.", "A", True),
        (FILE_PROTOCOL, "東京。", "東京", True),
        (FILE_PROTOCOL, " 15", "1.5", False),
        (FILE_PROTOCOL, " 5", "-5", False),
        (FILE_PROTOCOL, " C", "C++", False),
        (FILE_PROTOCOL, " the", "A", False),
        (FILE_PROTOCOL, "", "The The", False),
    ],
)
def test_match_follows_protocol(protocol, prediction, answer, expected):
    assert protocol.match(prediction, ["unrelated", answer]) is expected


def test_compute_overlap_metrics_takes_best_answer():
    assert compute_overlap_metrics(" It is New York.", ["York City", "New York"]) == (0, 2 / 3, 1)
    assert compute_overlap_metrics(" Yorkshire", ["York"]) == (0, 0, 0)


def test_is_abstention_distinguishes_refusals_from_answers():
    assert all(map(is_abstention, ["", " ?", " Unknown.", " I don\u2019t know", "I'm sorry", "Sorry"]))
    assert not any(map(is_abstention, [" Paris", " Unknown Pleasures", "東京"]))
