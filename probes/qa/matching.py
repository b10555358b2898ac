"""Rules that decide whether a prediction matches one of a question's answers."""

import re
import string
from collections.abc import Callable, Sequence

from ...core.io.tables import clean_text
from ..finetune.tasks.squad_metrics import compute_f1, is_chinese_or_japanese, split_answer

type MatchRule = Callable[[str, Sequence[str]], bool]

_DELETE_PUNCTUATION = str.maketrans("", "", string.punctuation)
_HARNESS_ARTICLE = re.compile(r"\b(?:[Tt]he|[Aa]n?) ")
# The punctuation that distinguishes -5 from 5, 1.5 from 15, and C++ from C.
_SIGNIFICANT_PUNCTUATION = re.compile(r"(?<!\w)-(?=\d)|(?<=\d)\.(?=\d)|(?<=\w)[+#]+")
_ABSTENTION = re.compile(
    r"\W*$|\W*(unknown|not known|not sure|no idea|no answer|n/a|sorry|unfortunately)\W*$"
    r"|.*\b(i (do not|don't|dont) (know|have)|i('m| am) (sorry|not sure|not aware|not familiar|unsure|unable)"
    r"|i (cannot|can't|couldn't|could not) (answer|find|provide|determine|say)|i apologize)\b",
    re.IGNORECASE,
)


def match_popqa(prediction: str, answers: Sequence[str]) -> bool:
    """Return whether an answer is a substring as it is, in lowercase or capitalized."""
    return any(
        spelling in prediction
        for answer in answers
        for spelling in (answer, answer.lower(), answer.capitalize())
    )


def match_triviaqa(prediction: str, answers: Sequence[str]) -> bool:
    """Return lm-evaluation-harness's `exact_match` with `ignore_case` and `ignore_punctuation`."""
    return _fold_case_and_punctuation(prediction.strip()) in map(_fold_case_and_punctuation, answers)


def match_nq_open(prediction: str, answers: Sequence[str]) -> bool:
    """Return `match_triviaqa` after the task's `regexes_to_ignore`, which remove articles."""
    predicted, *expected = (
        _fold_case_and_punctuation(_HARNESS_ARTICLE.sub("", text)) for text in [prediction.strip(), *answers]
    )
    return predicted in expected


def _fold_case_and_punctuation(text: str) -> str:
    return text.lower().translate(_DELETE_PUNCTUATION)


def match_option(prediction: str, answers: Sequence[str]) -> bool:
    """Return whether a ranked option is an answer. A substring rule would accept "female" for "male"."""
    return prediction.casefold() in map(str.casefold, answers)


def match_normalized(prediction: str, answers: Sequence[str]) -> bool:
    """Return SQuAD's exact match, except that signs, decimal points and a trailing + or # must agree."""
    marks = _SIGNIFICANT_PUNCTUATION.findall(prediction)
    answers = [answer for answer in answers if _SIGNIFICANT_PUNCTUATION.findall(answer) == marks]
    return bool(compute_overlap_metrics(prediction, answers)[0])


def compute_overlap_metrics(prediction: str, answers: Sequence[str]) -> tuple[float, float, float]:
    """Return SQuAD's exact match and F1, and whether the prediction contains an answer's tokens in a row.

    Each is the maximum over `answers`. A text that has only articles and punctuation is one token.
    """

    def split_tokens(text: str, by_character: bool) -> list[str]:
        text = clean_text(text).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
        return split_answer(text, by_character) or [text.lower().removesuffix(".")]

    predicted_tokens = {flag: split_tokens(prediction, flag) for flag in (False, True)}
    exact_match = f1 = contains = 0.0
    for answer in answers if prediction.strip() else ():
        by_character = is_chinese_or_japanese(answer)
        predicted, expected = predicted_tokens[by_character], split_tokens(answer, by_character)
        if not set(predicted).isdisjoint(expected):
            exact_match = max(exact_match, predicted == expected)
            f1 = max(f1, compute_f1(predicted, expected, "v1"))
            contains = max(contains, f" {' '.join(expected)} " in f" {' '.join(predicted)} ")
    return float(exact_match), f1, float(contains)


def is_abstention(prediction: str) -> bool:
    """Return whether `prediction` has no word, or declines to answer in English."""
    return bool(_ABSTENTION.match(prediction.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")))
