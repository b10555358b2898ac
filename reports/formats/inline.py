"""Converts the inline Markdown of notes to other markup."""

from collections.abc import Callable
from functools import cache

lazy from markdown_it import MarkdownIt

type Delimiters = tuple[str, str]  # opening and closing


@cache
def _get_parser() -> MarkdownIt:
    return MarkdownIt("zero").enable(["escape", "backticks", "emphasis"])


def convert_markup(note: str, escape: Callable[[str], str], code: Delimiters, bold: Delimiters) -> str:
    """Return `note` with its text escaped, and its code and bold spans between the given delimiters."""
    parts = []
    for token in _get_parser().parseInline(note)[0].children or []:
        match token.type:
            case "strong_open":
                parts.append(bold[0])
            case "strong_close":
                parts.append(bold[1])
            case "code_inline":
                parts += [code[0], escape(token.content), code[1]]
            case _:
                parts.append(escape(token.content))
    return "".join(parts)


def strip_markup(note: str) -> str:
    return convert_markup(note, str, ("", ""), ("", ""))
