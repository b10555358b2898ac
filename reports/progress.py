"""The plot of a probe's scores over the steps of a training run."""

import pandas as pd
from matplotlib.figure import Figure

from ..core.errors import InputError
from ..core.logs import escape_unprintable
from ..core.metrics import get_metric_label
from .figures import NotebookFigure, add_legend, assign_styles, use_plot_style


def plot_progress(scores: pd.DataFrame, metric: str | None) -> Figure:
    """Plot `metric`, by default the first. `scores` has a row for each `step`, `key` and `measure`."""
    metrics = list(scores["measure"].unique())
    if not metrics:
        raise InputError("There are no scores to plot yet. Train first.")
    metric = (metric or metrics[0]).lower()
    if metric not in metrics:
        raise InputError(f"The measure is one of {', '.join(metrics)}, not {metric!r}.")
    scores = scores[scores["measure"] == metric]
    labels = scores["key"].mask(scores["partial"], scores["key"] + " (partial)")
    curves = dict(iter(scores.groupby(labels)))
    styles = assign_styles(curves)
    with use_plot_style():
        figure = NotebookFigure(7, 3.2)
        axes = figure.subplots()
        for label, curve in curves.items():
            axes.plot(curve["step"], curve["value"], linewidth=1, **styles[label])
            color = styles[label]["color"]
            axes.fill_between(
                curve["step"], curve["low"], curve["high"], color=color, alpha=0.12, linewidth=0
            )
        metric_label = escape_unprintable(get_metric_label(metric))
        axes.set(xlabel="Step", ylabel=f"{metric_label} (95% interval over items)")
        axes.locator_params("x", integer=True)
        add_legend(figure, list(curves), styles)
    return figure
