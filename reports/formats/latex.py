"""A LaTeX document for pdflatex. Its tables need only booktabs and graphicx, so they can be copied out."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import batched

from ...core.logs import escape_unprintable
from ..document import PARTIAL_SYMBOL, DocumentSection, ReportCell, ReportTable
from .inline import convert_markup

_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\IfFileExists{lmodern.sty}{\usepackage{lmodern}}{}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs}
\usepackage{graphicx}
\begin{document}
\raggedright
"""
_MAX_ROWS_PER_PAGE, _MAX_PROSE_ROWS_PER_PAGE = 50, 10
_CODE_DELIMITERS, _BOLD_DELIMITERS = (r"\texttt{", "}"), (r"\textbf{", "}")
_ESCAPES = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\textquotedbl{}",
    "±": r"$\pm$",
    "†": r"\dag{}",
    # After the end of a row, these would be read as its arguments.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
# What pdflatex typesets with T1 fonts: Western and Central European letters, dashes and quotes.
_SUPPORTED_CHARACTER = re.compile(
    r"[ -~\xa1-\xac\xae-\u0125\u0128-\u0137\u0139-\u013e\u0141-\u0148"
    r"\u014a-\u0165\u0168-\u017e\u0218-\u021b\u2013\u2014\u2018-\u201a\u201c-\u201e\u2026\u20ac]"
)
_LIGATURE = re.compile(r"([-,'])(?=\1)")


def escape_latex(text: str) -> str:
    """Return `text` as LaTeX. A character that would stop pdflatex is written as its code point."""
    normalized = unicodedata.normalize("NFC", escape_unprintable(text))
    return _LIGATURE.sub(r"\1{}", "".join(map(_escape_character, normalized)))


def _escape_character(char: str) -> str:
    if char in _ESCAPES:
        return _ESCAPES[char]
    return char if _SUPPORTED_CHARACTER.match(char) else f"{{[}}U+{ord(char):04X}{{]}}\\allowbreak{{}}"


def render_latex(sections: Sequence[DocumentSection]) -> str:
    lines = [line for section in sections for line in _render_section(section)]
    return "\n".join([_PREAMBLE, *lines, r"\end{document}", ""])


def _render_section(section: DocumentSection) -> Iterator[str]:
    yield rf"\section*{{{escape_latex(section.title)}}}"
    for table in section.tables:
        if table.caption:
            yield rf"\subsection*{{{escape_latex(table.caption)}}}"
        max_rows = _MAX_PROSE_ROWS_PER_PAGE if table.is_prose else _MAX_ROWS_PER_PAGE
        for rows in batched(table.rows, max_rows, strict=False):
            yield from _render_tabular(table, rows)
    if section.notes:
        yield r"\begin{itemize}\small"
        for note in section.notes:
            yield rf"\item {convert_markup(note, escape_latex, _CODE_DELIMITERS, _BOLD_DELIMITERS)}"
        yield "\\end{itemize}\n"


def _render_tabular(table: ReportTable, rows: Sequence[Sequence[ReportCell]]) -> Iterator[str]:
    text_count = table.text_column_count
    column_specs = ["p{6.5cm}", "l", *["p{3cm}"] * (text_count - 2)] if table.is_prose else ["l"] * text_count
    column_specs += ["r"] * (len(table.headers) - text_count)
    yield r"\begin{center}\small"
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    yield rf"\begin{{tabular}}{{{''.join(column_specs)}}}"
    yield r"\toprule"
    yield " & ".join(map(escape_latex, table.headers)) + r" \\"
    yield r"\midrule"
    for row in rows:
        cells = [
            rf"\raggedright {_render_cell(cell)}" if spec.startswith("p") else _render_cell(cell)
            for spec, cell in zip(column_specs, row, strict=True)
        ]
        yield " & ".join(cells) + r" \\"
    yield r"\bottomrule"
    yield r"\end{tabular}}"
    yield "\\end{center}\n"


def _render_cell(cell: ReportCell) -> str:
    text = escape_latex(cell.text)
    if cell.sort_value is not None and text.startswith("-"):
        text = f"$-${text[1:]}"
    if cell.is_best:
        text = rf"\textbf{{{text}}}"
    symbols = cell.footnote_symbols.replace(PARTIAL_SYMBOL, r"\dagger")
    return f"{text}$^{{{symbols}}}$" if symbols else text
