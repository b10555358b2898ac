"""Draws a sentence's rates, weights and PMI matrix, as in Figures 1 and 2 of Sadeq et al. 2023."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from pandas import DataFrame

from ..core.errors import InputError
from ..core.io.atomic import atomic_write
from ..core.relevance.table import RelevanceTable
from .api import MAX_MATRIX_TOKENS
from .colors import PALETTE, compute_intensities, format_token

_SUFFIXES = (".png", ".pdf", ".svg")
_COLORMAP = LinearSegmentedColormap.from_list("pmi", PALETTE)
_CELL_INCHES = 0.42
_MAX_DETAILED_TOKENS = 40  # above this, a matrix's values are slow to draw and too small to read


class _HeatMapPanel(NamedTuple):
    values: np.ndarray  # [tokens, columns]
    intensities: np.ndarray  # of the same shape, from -1 to 1
    headers: list[str]
    value_format: str


def validate_figure(path: Path, token_count: int) -> None:
    """Raise `InputError` if `path` has an unsupported suffix, or if the sentence is too long to draw."""
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"An image's name must end in {' or '.join(_SUFFIXES)}, and {path} does not.")
    if token_count > MAX_MATRIX_TOKENS:
        raise InputError(
            f"The sentence has {token_count:,} tokens; an image takes {MAX_MATRIX_TOKENS} at most."
        )


def save_figure(
    table: RelevanceTable, sentence: str, path: str | Path, matrix: DataFrame | None = None
) -> None:
    """Save a heat map with the rate and weight of each token of `sentence`, as PNG, PDF or SVG.

    With a `matrix` from `sentence_pmi`, each row starts with the token's PMI values and their sum.
    """
    path = Path(path)
    rows = table.explain(sentence)
    validate_figure(path, len(rows))
    labels = [format_token(table, token) for token in rows["token"]]
    panels = []
    if matrix is not None:
        pmi = matrix.to_numpy()
        panels.append(_build_pmi_panel(pmi, labels))
        panels.append(_build_pmi_panel(pmi.sum(axis=1, keepdims=True), ["PMI sum"]))
    panels.append(_build_rate_panel(table, rows))

    widths = [len(panel.headers) for panel in panels]
    with rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9}):
        figure = Figure(
            figsize=(_CELL_INCHES * sum(widths) + 1.6, _CELL_INCHES * len(rows) + 1), layout="constrained"
        )
        panel_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False, width_ratios=widths)[0]
        for axes, panel in zip(panel_axes, panels, strict=True):
            _draw_panel(axes, panel)
        panel_axes[0].set_yticks(range(len(labels)), labels)
        dpi = 150 if len(rows) <= _MAX_DETAILED_TOKENS else 60
        with atomic_write(path) as temporary_path:
            figure.savefig(temporary_path, format=path.suffix[1:].lower(), dpi=dpi)


def _build_pmi_panel(values: np.ndarray, headers: list[str]) -> _HeatMapPanel:
    return _HeatMapPanel(values, values / (np.abs(values).max() or 1), headers, "{:.1f}")


def _build_rate_panel(table: RelevanceTable, rows: DataFrame) -> _HeatMapPanel:
    columns = ["rate", "weight"]
    intensities = np.stack([compute_intensities(table, rows)] * len(columns), axis=1)
    return _HeatMapPanel(rows[columns].to_numpy(), intensities, columns, "{:.2f}")


def _draw_panel(axes: Axes, panel: _HeatMapPanel) -> None:
    axes.imshow(panel.intensities, cmap=_COLORMAP, vmin=-1, vmax=1, aspect="auto", interpolation="nearest")
    axes.set_xticks(range(len(panel.headers)), panel.headers, rotation=90)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    if panel.values.size <= _MAX_DETAILED_TOKENS**2:
        for (row, column), value in np.ndenumerate(panel.values):
            text = panel.value_format.format(value)
            axes.text(column, row, text, ha="center", va="center", fontsize=8, in_layout=False)
