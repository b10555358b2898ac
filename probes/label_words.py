"""Parses the label words of the command line."""

from collections.abc import Sequence

from ..core.errors import InputError

LABEL_WORDS_METAVAR = "CLASS=WORD,..."


def parse_label_words(assignments: Sequence[str] | None) -> dict[str, list[str]] | None:
    """Return each class's words from `CLASS=WORD,...` strings, or None if there are no strings."""
    words_by_class: dict[str, list[str]] = {}
    for assignment in assignments or []:
        class_name, separator, words = assignment.rpartition("=")
        has_several_classes = "," in class_name and "=" in class_name
        if not separator or has_several_classes:
            raise InputError(
                f"{assignment!r} does not name one class. "
                f"Write {LABEL_WORDS_METAVAR}, as in positive=good,great."
            )
        words_by_class.setdefault(class_name, []).extend(words.split(","))
    return words_by_class or None
