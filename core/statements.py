"""Statements, and the interface of anything that scores them: a local model or a server."""

from collections.abc import Sequence
from typing import Protocol

lazy import numpy as np

from .tokenization.cloze import Cloze

type Statement = tuple[Cloze, str]  # a cloze and the answer that fills it


class OptionScorer(Protocol):
    """What a ranking probe needs of a model. `scoring.Scorer` documents the members."""

    name: str
    max_tokens: int

    def encode_option(self, answer: str, /) -> Sequence[int]: ...

    def has_unknown_tokens(self, answer: str) -> bool: ...

    def scores(
        self, clozes: Sequence[Cloze], answers: Sequence[str], *, capitalize: bool = False
    ) -> np.ndarray: ...


def capitalize_first_letter(text: str) -> str:
    return text[:1].upper() + text[1:]


def capitalize_statement(statement: Statement) -> Statement:
    (before, after), answer = statement
    if before:
        return (capitalize_first_letter(before), after), answer
    return (before, after), capitalize_first_letter(answer)
