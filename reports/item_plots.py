"""The plots of calibration, of `--by`, and of accuracy against popularity."""

from collections.abc import Iterator, Sequence
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from ..core.logs import escape_unprintable
from .document import DocumentSection
from .figures import NotebookFigure, SeriesStyles, add_legend, compute_offset
from .scores import Score
from .sections.ranking.breakdown import PopularityPoint
from .sections.ranking.calibration import CalibrationCurves

_CONFIDENCE_LABELS = {
    "confidence": "Probability of the top answer",
    "agreement": "Agreement of the templates",
}
_TITLE_WIDTH = 90  # characters


def create_item_plots(
    sections: Sequence[DocumentSection], styles: SeriesStyles
) -> Iterator[tuple[str, Figure]]:
    """Yield each plot with its name."""
    for section in sections:
        figures = {}
        suffix = section.name.partition("-")[2]
        if curves := [row for row in section.data_rows if isinstance(row, CalibrationCurves)]:
            figures[f"reliability-{suffix}"] = _plot_reliability(curves, styles)
            figures[f"coverage-{suffix}"] = _plot_coverage(curves, styles)
        elif points := [row for row in section.data_rows if isinstance(row, PopularityPoint)]:
            figures[f"popularity-{suffix.rpartition('-')[0]}"] = _plot_popularity(points, styles)
        elif section.has_bucket_plot:
            figures[section.name] = _plot_buckets(section, styles)
        for name, figure in figures.items():
            partial_note = ", partial" if any(score.partial for score in section.scores) else ""
            figure.suptitle(fill(escape_unprintable(section.title) + partial_note, _TITLE_WIDTH))
            add_legend(figure, list(dict.fromkeys(score.run for score in section.scores)), styles)
            yield name, figure


def _create_panels(curves: Sequence[CalibrationCurves]) -> tuple[Figure, dict[str, Axes]]:
    """Return a figure with a panel for each confidence."""
    confidences = list(dict.fromkeys(curve.confidence for curve in curves))
    figure = NotebookFigure(2.4 + 4 * len(confidences), 4)
    (panels,) = figure.subplots(1, len(confidences), sharey=True, squeeze=False)
    return figure, dict(zip(confidences, panels, strict=True))


def _plot_reliability(curves: Sequence[CalibrationCurves], styles: SeriesStyles) -> Figure:
    figure, panels = _create_panels(curves)
    for confidence, axes in panels.items():
        axes.plot([0, 1], [0, 1], color="gray", linewidth=0.8, linestyle="--")
        xlabel = f"{_CONFIDENCE_LABELS[confidence]} (equal-mass bins)"
        axes.set(xlabel=xlabel, ylabel="Accuracy", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        axes.label_outer()
    for curve in curves:
        bins = curve.bins
        panels[curve.confidence].plot(bins.confidences, bins.accuracies, linewidth=1, **styles[curve.run])
    return figure


def _plot_coverage(curves: Sequence[CalibrationCurves], styles: SeriesStyles) -> Figure:
    figure, panels = _create_panels(curves)
    for curve in curves:
        axes, marker_step = panels[curve.confidence], max(1, len(curve.coverages) // 10)
        axes.plot(curve.coverages, curve.accuracies, markevery=marker_step, linewidth=1, **styles[curve.run])
    for confidence, axes in panels.items():
        axes.set(
            title=_CONFIDENCE_LABELS[confidence],
            xlabel="Coverage: the fraction answered, most confident first",
            ylabel="Accuracy on those answered",
            xlim=(0, 1.02),
            ylim=(-0.02, 1.02),
        )
        axes.label_outer()
    return figure


def _plot_popularity(points: Sequence[PopularityPoint], styles: SeriesStyles) -> Figure:
    figure = NotebookFigure(7.5, 4)
    axes = figure.subplots()
    rows_by_run: dict[str, list[list[float]]] = {}
    for point in points:
        rows_by_run.setdefault(point.run, []).append([point.popularity, point.value, point.low, point.high])
    for run, rows in rows_by_run.items():
        popularities, values, lows, highs = np.array(rows).T
        axes.fill_between(popularities, lows, highs, color=styles[run]["color"], alpha=0.15, linewidth=0)
        axes.plot(popularities, values, linewidth=1, **styles[run])
    axes.set(
        xscale="log",
        xlabel="Subject popularity (monthly Wikipedia page views)",
        ylabel="Accuracy (95% band over items)",
        ylim=(0, None),
    )
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    # The default labels of minor ticks are math text, which the plot style does not parse.
    axes.tick_params("x", which="minor", labelbottom=False)
    return figure


def _plot_buckets(section: DocumentSection, styles: SeriesStyles) -> Figure:
    labels = {score.key: f"{score.name} (n = {score.n:,})" for score in section.scores}
    bucket_indices = {key: index for index, key in enumerate(labels)}
    scores_by_run: dict[str, list[Score]] = {}
    for score in section.scores:
        scores_by_run.setdefault(score.run, []).append(score)
    row_height = 0.2 + 0.06 * min(len(scores_by_run), 10)
    figure = NotebookFigure(6.5 + 0.07 * max(map(len, labels.values())), 1.4 + row_height * len(labels))
    axes = figure.subplots()
    for run_index, (run, scores) in enumerate(scores_by_run.items()):
        positions = np.array([bucket_indices[score.key] for score in scores], float)
        positions += compute_offset(run_index, len(scores_by_run))
        values, lows, highs = np.array(
            [[score.value, score.value_low, score.value_high] for score in scores], float
        ).T
        axes.hlines(positions, lows, highs, color=styles[run]["color"], linewidth=1)
        axes.plot(values, positions, linestyle="", **styles[run])
    axes.set_yticks(range(len(labels)), list(map(escape_unprintable, labels.values())))
    axes.set(xlabel="Score (95% interval over items)", ylim=(len(labels) - 0.5, -0.5))
    return figure
