"""A report's plots."""

from collections.abc import Sequence
from textwrap import shorten

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..core.logs import escape_unprintable
from ..core.metrics import METRIC_LABELS
from .document import PARTIAL_SYMBOL, DocumentSection
from .figures import NotebookFigure, SeriesStyles, add_legend, assign_styles, compute_offset, use_plot_style
from .item_plots import create_item_plots
from .scores import DIFFERENCE_TABLES, MEASURED_SOURCE, SIGNIFICANCE_LEVEL
from .sections.lama.exposure import EVIDENCE_BUCKET_NAMES

# By the part of a plot's name before the first dash.
PLOT_TITLES = {
    "scores": "Scores, with their intervals",
    "relations": "Difference by relation",
    "informativeness": "Difference by how informative the answer is",
    "exposure": "Recall against exposure",
    "reliability": "Reliability diagram",
    "coverage": "Accuracy against coverage",
    "popularity": "Accuracy against popularity",
    "by": "Scores by a column of the items",
    "size": "Recall against size",
    "training": "Training curves",
}
_MAX_CURVE_POINTS = 200


def create_plots(
    group_names: Sequence[str],
    sections: Sequence[DocumentSection],
    scores: pd.DataFrame,
    sizes: pd.DataFrame,
    curves: pd.DataFrame,
) -> dict[str, Figure]:
    """Return the plots by name. The DataFrames are those of `Report`."""
    styles = assign_styles(group_names)
    with use_plot_style():
        figures = {
            f"scores-{section.name}": _plot_scores(section, styles)
            for section in sections
            if section.has_score_plot
        }
        figures |= _create_lama_plots(scores[scores["source"] == MEASURED_SOURCE], styles)
        figures |= create_item_plots(sections, styles)
        sizes = sizes.dropna(subset="score")
        if len(sizes):
            figures["size"] = _plot_sizes(sizes, styles)
        if len(curves):
            figures["training"] = _plot_training_curves(curves, styles)
    return figures


def _create_lama_plots(scores: pd.DataFrame, styles: SeriesStyles) -> dict[str, Figure]:
    figures = {}
    for (table, protocol), table_scores in scores.groupby(["table", "protocol"], sort=False):
        has_differences = table_scores["difference"].notna().any()
        if table == "4" and has_differences:
            name, figure = "relations", _plot_relations(table_scores, styles)
        elif table == "informativeness" and has_differences:
            name, figure = table, _plot_informativeness(table_scores, styles)
        elif table == "exposure":
            name, figure = table, _plot_exposure(table_scores, styles)
        else:
            continue
        suffix = " (partial)" if table_scores["partial"].any() else ""
        figure.suptitle(f"{PLOT_TITLES[name]}, {protocol} protocol{suffix}")
        figures[f"{name}-{protocol}"] = figure
    return figures


def _plot_scores(section: DocumentSection, styles: SeriesStyles) -> Figure:
    scores = [
        score for score in section.scores if score.table not in DIFFERENCE_TABLES and score.run in styles
    ]
    headers = list(dict.fromkeys(score.name for score in scores))
    runs = list(dict.fromkeys(score.run for score in scores))
    figure = NotebookFigure(max(7.5, 2.5 + 0.9 * len(headers)), 3.2)
    axes = figure.subplots()
    for score in scores:
        x = headers.index(score.name) + compute_offset(runs.index(score.run), len(runs))
        axes.plot(x, score.value, **styles[score.run])
        interval = np.array([score.value_low, score.value_high], float)
        axes.plot([x, x], interval, color=styles[score.run]["color"], linewidth=1)
    partial_headers = {score.name for score in scores if score.partial}
    labels = [
        escape_unprintable(header) + (PARTIAL_SYMBOL if header in partial_headers else "")
        for header in headers
    ]
    axes.set_xticks(range(len(headers)), labels)
    axes.set(xlim=(-0.5, len(headers) - 0.5), ylabel="Score (95% interval over items)")
    axes.set_xlabel(f"{PARTIAL_SYMBOL} Partial" if partial_headers else "", loc="right")
    figure.suptitle(escape_unprintable(section.title))
    add_legend(figure, runs, styles)
    return figure


def _format_difference_label(scores: pd.DataFrame) -> str:
    metric = METRIC_LABELS[scores["measure"].iloc[0]]
    baseline_name = escape_unprintable(scores["against"].dropna().iloc[0])
    coverage = " or ".join(scores["covers"].dropna().unique()) or "items"
    return f"{metric} minus that of {baseline_name}\n(95% intervals over {coverage})"


def _plot_relations(scores: pd.DataFrame, styles: SeriesStyles) -> Figure:
    differences = scores[scores["difference"].notna()]
    keys = differences.groupby("key")["difference"].mean().sort_values().index
    names = differences.drop_duplicates("key").set_index("key")["name"]
    labels = [escape_unprintable(_format_relation_label(key, names[key])) for key in keys]
    positions, runs = np.arange(len(keys)), differences["run"].unique()
    figure = NotebookFigure(3.4 + 1.6 * len(runs), 1.6 + 0.17 * len(keys))
    (panels,) = figure.subplots(1, len(runs), sharex=True, squeeze=False)
    for axes, run in zip(panels, runs, strict=True):
        run_scores = differences[differences["run"] == run].set_index("key").reindex(keys)
        color = styles[run]["color"]
        axes.axvline(0, color="gray", linewidth=0.8)
        axes.hlines(positions, run_scores["low"], run_scores["high"], color=color, linewidth=1)
        face_colors = np.where(run_scores["p_holm"] < SIGNIFICANCE_LEVEL, color, "white")
        axes.scatter(run_scores["difference"], positions, 14, face_colors, edgecolors=color, zorder=3)
        axes.set(title=escape_unprintable(run), yticks=[])
        if axes is panels[0]:
            axes.set_yticks(positions, labels, fontsize=8)
        axes.set_ylim(-1, len(keys))
        axes.locator_params("x", nbins=3)
    label = f"{_format_difference_label(differences)}. Filled: p < 0.05 after Holm's correction."
    figure.supxlabel(label, fontsize=9)
    return figure


def _format_relation_label(key: str, name: str) -> str:
    dataset, _, relation = key.partition("/")
    tag = relation if dataset == "TREx" else dataset.replace("_", "-")
    return f"{shorten(name, 42, placeholder='...')} ({tag})" if relation else name


def _plot_informativeness(scores: pd.DataFrame, styles: SeriesStyles) -> Figure:
    figure = NotebookFigure(7.5, 3.6)
    axes = figure.subplots()
    _draw_buckets(axes, scores, styles, "difference")
    axes.set(xlabel="Loss weight of the answer", ylabel=_format_difference_label(scores))
    add_legend(figure, scores.dropna(subset="difference")["run"].unique(), styles)
    return figure


def _plot_exposure(scores: pd.DataFrame, styles: SeriesStyles) -> Figure:
    is_evidence = scores["key"].isin(EVIDENCE_BUCKET_NAMES)
    panel_scores = [subset for subset in (scores[~is_evidence], scores[is_evidence]) if len(subset)]
    y_labels = {"value": METRIC_LABELS[scores["measure"].iloc[0]]}
    if scores["difference"].notna().any():
        y_labels["difference"] = _format_difference_label(scores)
    figure = NotebookFigure(10, 3.2 * len(y_labels))
    widths = [subset["key"].nunique() for subset in panel_scores]
    grid = figure.subplots(len(y_labels), len(panel_scores), sharey="row", squeeze=False, width_ratios=widths)
    for panels, (column, y_label) in zip(grid, y_labels.items(), strict=True):
        for axes, subset in zip(panels, panel_scores, strict=True):
            _draw_buckets(axes, subset, styles, column)
        panels[0].set_ylabel(y_label)
    add_legend(figure, scores["run"].unique(), styles)
    return figure


def _draw_buckets(axes: Axes, scores: pd.DataFrame, styles: SeriesStyles, column: str) -> None:
    """Draw each run's `column`, "value" or "difference", with a tick for each bucket."""
    buckets, runs = scores.drop_duplicates("key"), scores["run"].unique()
    if column == "difference":
        axes.axhline(0, color="gray", linewidth=0.8)
    for run_index, run in enumerate(runs):
        run_scores = scores[scores["run"] == run].set_index("key").reindex(buckets["key"])
        positions = np.arange(len(buckets)) + compute_offset(run_index, len(runs))
        axes.plot(positions, run_scores[column], linestyle="", **styles[run])
        if column == "difference":
            axes.vlines(
                positions, run_scores["low"], run_scores["high"], color=styles[run]["color"], linewidth=1
            )
    labels = [
        f"{name.replace(' ', '\n', 1)}\nn = {count:,}"
        for name, count in zip(buckets["key"], buckets["n"], strict=True)
    ]
    axes.set_xticks(range(len(buckets)), labels, fontsize=8)
    axes.set_xlim(-0.5, len(buckets) - 0.5)


def _plot_sizes(sizes: pd.DataFrame, styles: SeriesStyles) -> Figure:
    x_values = {"Parameters (millions)": sizes["parameters"] / 1e6}
    if sizes["items_per_second"].notna().any():
        x_values["Prompts a second"] = sizes["items_per_second"]
    figure = NotebookFigure(2 + 4 * len(x_values), 3.6)
    (panels,) = figure.subplots(1, len(x_values), sharey=True, squeeze=False)
    for axes, (label, values) in zip(panels, x_values.items(), strict=True):
        for run, value, score in zip(sizes["run"], values, sizes["score"], strict=True):
            axes.plot(value, score, **styles[run] | {"markersize": 6})
        axes.set(xlabel=label, xscale="log" if values.max() > 20 * values.min() else "linear")
    panels[0].set_ylabel(escape_unprintable(sizes["measure"].iloc[0]))
    figure.suptitle(PLOT_TITLES["size"])
    add_legend(figure, sizes["run"].tolist(), styles)
    return figure


def _plot_training_curves(curves: pd.DataFrame, styles: SeriesStyles) -> Figure:
    figure = NotebookFigure(10, 3.6)
    titles = {
        "held_out_loss": "Held-out loss (comparable within an objective)",
        "loss": "Training loss (each arm's own masks and weights)",
    }
    for axes, (column, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for (run, _), log in curves.groupby(["run", "folder"], sort=False):
            points = log[["step", column]].astype(float).dropna()
            window_size = 1 + len(points) // _MAX_CURVE_POINTS
            means = points.groupby(np.arange(len(points)) // window_size).mean()
            style = styles[run] | {"markevery": max(1, len(means) // 8), "linewidth": 1}
            axes.plot(means["step"], means[column], **style)
        axes.set(title=title, xlabel="Step")
    figure.suptitle(PLOT_TITLES["training"])
    add_legend(figure, curves["run"].unique(), styles)
    return figure
