"""A self-contained HTML page, with sortable tables and embedded plots."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path

from jinja2 import Environment
from markupsafe import Markup, escape
from matplotlib.figure import Figure

from ...core.logs import escape_unprintable
from ..document import DocumentSection
from ..figures import encode_figure
from ..plots import PLOT_TITLES
from .inline import convert_markup


def render_html(title: str, sections: Sequence[DocumentSection], figures: Mapping[str, Figure]) -> str:
    environment = Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {"note": _render_note, "text": escape_unprintable}
    # Plots are embedded as images, so that no text in a plot can become part of the page.
    plots = [
        (name, PLOT_TITLES[name.partition("-")[0]], base64.b64encode(encode_figure(figure, "svg")).decode())
        for name, figure in figures.items()
    ]
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    return template.render(title=title, sections=sections, plots=plots)


def _render_note(note: str) -> Markup:
    code_tags, bold_tags = ("<code>", "</code>"), ("<strong>", "</strong>")
    return Markup(convert_markup(note, lambda text: str(escape(text)), code_tags, bold_tags))
