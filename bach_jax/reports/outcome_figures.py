"""Charts of survival, of continuous values, and of a model beside its baselines."""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bach_jax.reports.colors import CHART_COLORS
from bach_jax.reports.figures import apply_style
from bach_jax.reports.formatting import format_metric, format_value
from bach_jax.stats.survival import SurvivalCurve
from bach_jax.tasks.task import Metrics

_RISK_COLORS = {"low risk": CHART_COLORS[0], "high risk": CHART_COLORS[3]}
_MAX_VECTOR_POINTS = 5000  # more are rasterized, which keeps the PDF small


@apply_style
def plot_survival_curves(
    curves: Mapping[str, SurvivalCurve], time_label: str, notes: Sequence[str]
) -> Figure:
    """Plots Kaplan-Meier curves with their bands and censoring marks, above the numbers at risk."""
    figure = Figure((6.2, 4.8))
    axes, table = figure.subplots(2, sharex=True, height_ratios=(6.5, 1))
    max_time = max(float(curve.all_times.max()) for curve in curves.values()) or 1.0
    ticks = np.array(MaxNLocator(7, steps=[1, 2, 2.5, 5, 10]).tick_values(0, max_time))
    ticks = ticks[(ticks >= 0) & (ticks <= max_time)]
    for row, (name, curve) in enumerate(curves.items()):
        color, event_count = _RISK_COLORS[name], len(curve.all_times) - len(curve.censored_times)
        label = f"{name.capitalize()} (events: {event_count:,} of {len(curve.all_times):,})"
        axes.step(curve.times, curve.survival, where="post", color=color, label=label)
        axes.fill_between(
            curve.times, curve.lower, curve.upper, step="post", color=color, alpha=0.15, linewidth=0
        )
        steps = np.searchsorted(curve.times, curve.censored_times, side="right") - 1
        marks = curve.censored_times, curve.survival[steps]
        axes.plot(*marks, "|", color=color, markersize=4, markeredgewidth=0.6)
        for time in ticks:
            table.text(time, row, str(np.sum(curve.all_times >= time)), ha="center", va="center")
    # The margin keeps the first count clear of the row's label.
    axes.set(xlim=(-0.045 * max_time, 1.02 * max_time), ylim=(0, 1.02), xticks=ticks)
    axes.set(xlabel=time_label, ylabel="Event-free probability")
    axes.tick_params(labelbottom=True)
    axes.legend(loc="best")
    axes.set_title("; ".join(notes), loc="left")
    table.set_yticks(range(len(curves)), [name.capitalize() for name in curves])
    for tick_label, name in zip(table.get_yticklabels(), curves, strict=True):
        tick_label.set_color(_RISK_COLORS[name])
    table.set_ylim(len(curves) - 0.5, -0.5)
    table.set_title("Number at risk", loc="left")
    table.tick_params(length=0, labelbottom=False)
    table.spines[:].set_visible(False)
    return figure


@apply_style
def plot_predicted_values(
    observed: np.ndarray, predicted: np.ndarray, name: str, metrics: Metrics
) -> Figure:
    axes = (figure := Figure((4.4, 4.4))).subplots()
    limits = np.array([f([observed, predicted]) for f in (np.min, np.max)], float)
    limits += np.array([-0.04, 0.04]) * (np.ptp(limits) or 1)
    axes.plot(limits, limits, color="0.5", linestyle=":", linewidth=1)
    axes.scatter(observed, predicted, **_get_point_style(len(observed)))
    axes.set(xlabel=f"Observed {name}", ylabel=f"Predicted {name}")
    axes.set(xlim=limits, ylim=limits, aspect="equal")
    error = format_value(metrics["mean_absolute_error"], "mean_absolute_error")
    axes.set_title(f"r = {format_metric(metrics, 'pearson_r')}; MAE = {error}", loc="left")
    return figure


@apply_style
def plot_residuals(observed: np.ndarray, predicted: np.ndarray, name: str) -> Figure:
    axes = (figure := Figure((4.4, 4.4))).subplots()
    axes.axhline(0, color="0.5", linestyle=":", linewidth=1)
    axes.scatter(predicted, observed - predicted, **_get_point_style(len(observed)))
    axes.set(xlabel=f"Predicted {name}", ylabel="Observed minus predicted")
    return figure


@apply_style
def plot_baselines(
    metrics: Metrics, key: str, metric_name: str, titles: Mapping[str, str], chance_level: float
) -> Figure:
    """Plots the metric `key` of the model and of each baseline, and their paired differences."""
    rows = {"This model": metrics} | {titles[name]: x for name, x in metrics["baselines"].items()}
    figure = Figure((8.4, 1.0 + 0.42 * len(rows)))
    panels = figure.subplots(1, 2, sharey=True, gridspec_kw={"wspace": 0.08})
    for position, scores in enumerate(rows.values()):
        color = "0.25" if position else CHART_COLORS[0]
        for axes, values in zip(panels, (scores, scores.get("difference")), strict=True):
            if values and values[key] is not None:
                axes.plot(values[key], position, "o", color=color, markersize=5)
                if interval := values[f"{key}_interval"]:
                    axes.hlines(position, *interval, color=color)
    labels = (f"{metric_name[0].upper()}{metric_name[1:]}", "Model minus baseline")
    for axes, label, reference in zip(panels, labels, (chance_level, 0), strict=True):
        axes.axvline(reference, color="0.5", linestyle=":", linewidth=1)
        axes.set_xlabel(f"{label} (95% CI)")
        axes.tick_params(axis="y", length=0)
        axes.locator_params(axis="x", nbins=5)
        axes.spines["left"].set_visible(False)
    panels[0].set_yticks(range(len(rows)), [textwrap.fill(title, 34) for title in rows])
    panels[0].set_ylim(len(rows) - 0.5, -0.5)
    return figure


@apply_style
def plot_scale_contributions(names: Sequence[str], contributions: np.ndarray) -> Figure:
    """`contributions` [folds, scales] are fractions. Bars are their means, and points the folds."""
    axes = (figure := Figure((6.2, 0.9 + 0.42 * len(names)))).subplots()
    positions = np.arange(len(names))
    axes.barh(positions, 100 * contributions.mean(axis=0), 0.6, color=CHART_COLORS[5])
    for fold in contributions:
        axes.plot(100 * fold, positions, "o", color="0.2", markersize=3, clip_on=False)
    axes.set_yticks(positions, names)
    limits = min(0, 100 * contributions.min()), max(100, 100 * contributions.max())
    axes.set(xlabel="Contribution, %", xlim=limits, ylim=(len(names) - 0.5, -0.5))
    return figure


def _get_point_style(point_count: int) -> dict:
    return {
        "s": np.clip(600 / np.sqrt(point_count), 5, 30),
        "alpha": float(np.clip(12 / np.sqrt(point_count), 0.15, 0.9)),
        "linewidths": 0,
        "rasterized": point_count > _MAX_VECTOR_POINTS,
    }
