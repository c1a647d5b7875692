"""The charts of a comparison of runs."""

import math
import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import auc, roc_curve

from bach_jax.reports.colors import CHART_COLORS
from bach_jax.reports.figures import apply_style, get_chart_labels
from bach_jax.reports.formatting import get_unit_symbol
from bach_jax.tasks.task import Metrics

_MAX_ROC_COLUMNS, _MAX_LABELED_CLASSES = 3, 6


@apply_style
def plot_primary_metric(rows: Sequence[Metrics]) -> Figure:
    """Plots the rows of one task, each beside its published accuracy if there is one."""
    key, names = rows[0]["task"].primary_metric, rows[0]["task"].metric_names
    factor = 100 if get_unit_symbol(key) else 1
    axes = (figure := Figure((7.5, 1.1 + 0.55 * len(rows)))).subplots()
    published = factor * np.array([row["paper_accuracy"] for row in rows], float)
    offset, positions = 0.19 if np.isfinite(published).any() else 0, np.arange(len(rows))
    measured = factor * np.array([row[key] for row in rows], float)
    axes.barh(positions - offset, measured, 0.36, color=CHART_COLORS[5], label="Measured (95% CI)")
    for position, row in zip(positions, rows, strict=True):
        if interval := row[f"{key}_interval"]:
            axes.hlines(position - offset, *factor * np.array(interval), color="black")
    if offset:
        axes.barh(positions + offset, published, 0.36, color="0.78", label="Published")
    axes.set_yticks(positions, [textwrap.fill(row["name"], 32) for row in rows])
    axes.set_xlabel(f"{names[key]} on the test set{', %' if factor == 100 else ''}")
    axes.set(xlim=(min(0, axes.get_xlim()[0]), factor), ylim=(len(rows) - 0.5, -0.5))
    figure.legend(loc="outside upper right", ncols=2)
    return figure


@apply_style
def plot_roc_panels(rows: Sequence[Metrics]) -> Figure:
    """Plots a panel for each row, with a one-versus-rest curve for each class."""
    column_count = min(len(rows), _MAX_ROC_COLUMNS)
    row_count = math.ceil(len(rows) / column_count)
    figure = Figure((3.4 * column_count, 3.8 * row_count))
    for number, row in enumerate(rows, start=1):
        axes = figure.add_subplot(row_count, column_count, number)
        labels = np.array([result.label for result in row["results"]])
        probabilities = np.stack([result.probabilities for result in row["results"]])
        names = get_chart_labels(row["task"].classes)
        axes.plot([0, 1], [0, 1], color="0.8", linestyle=":")
        for index, name in enumerate(names):
            if 0 < np.mean(labels == index) < 1:
                fpr, tpr, _ = roc_curve(labels == index, probabilities[:, index])
                color = CHART_COLORS[index % len(CHART_COLORS)]
                axes.plot(fpr, tpr, color=color, label=f"AUC {auc(fpr, tpr):.2f}  {name}")
        axes.set(xlabel="1 − specificity", ylabel="Sensitivity", aspect="equal")
        axes.set_title(textwrap.fill(row["name"], 36))
        if len(names) <= _MAX_LABELED_CLASSES and len(axes.lines) > 1:
            legend = axes.legend(loc="lower right", fontsize=8, frameon=True, edgecolor="none")
            legend.set_in_layout(False)
    return figure
