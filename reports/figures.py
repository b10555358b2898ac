"""The style and encoding of all plots. Without pyplot, they need no display and change no global state."""

import io
import warnings
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import cycle
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ..core.logs import escape_unprintable
from .config import PlotFormat

type SeriesStyles = dict[str, dict[str, Any]]  # by name, the keywords of `Axes.plot`

# Okabe and Ito's palette, which color-blind readers can tell apart.
_COLORS = ["#000000", "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#8C8C8C"]
_MARKERS = "osD^v<>"
_RC_PARAMS: Any = {
    "text.parse_math": False,  # run names may contain $
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # venues reject Type 3 fonts
    "svg.hashsalt": "factlab",
}
_UNDATED_METADATA = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


class NotebookFigure(Figure):
    """A figure that a notebook displays even if pyplot has not been used."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__((width, height), layout="constrained")

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return encode_figure(self, "png"), {"width": round(100 * self.get_figwidth())}


def use_plot_style() -> AbstractContextManager[Any]:
    return matplotlib.rc_context(_RC_PARAMS)


def assign_styles(names: Iterable[str]) -> SeriesStyles:
    return {
        name: {"color": color, "marker": marker, "markersize": 4}
        for name, color, marker in zip(names, cycle(_COLORS), cycle(_MARKERS), strict=False)
    }


def compute_offset(run_index: int, run_count: int) -> float:
    """Return the distance of a run's point from its tick."""
    return 0.6 * ((run_index + 0.5) / run_count - 0.5)


def encode_figure(figure: Figure, plot_format: PlotFormat) -> bytes:
    """Return the image file. It has no date, so the same results give the same bytes."""
    file = io.BytesIO()
    with use_plot_style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(file, format=plot_format, dpi=160, metadata=_UNDATED_METADATA.get(plot_format))
    return file.getvalue()


def add_legend(figure: Figure, names: Sequence[str], styles: SeriesStyles) -> None:
    handles = [Line2D([], [], linestyle="", **styles[name]) for name in names]
    # The labels are set afterwards, since matplotlib may omit one that starts with an underscore.
    legend = figure.legend(handles, ["run"] * len(names), loc="outside right center", frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(escape_unprintable(name))
