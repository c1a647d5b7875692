"""Writes a comparison of runs as JSON, CSV and a page with charts."""

import collections
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from bach_jax.config.setting_rules import get_used_settings
from bach_jax.core.files import write_json
from bach_jax.core.warning_log import get_warnings
from bach_jax.reports.comparison_figures import plot_primary_metric, plot_roc_panels
from bach_jax.reports.figures import export_figures
from bach_jax.reports.formatting import (
    format_count,
    format_interval,
    format_metric,
    format_value,
    get_unit_symbol,
    join_words,
)
from bach_jax.reports.page import render_page
from bach_jax.reports.papers import find_published_results
from bach_jax.reports.tables import Row, write_csv
from bach_jax.tasks.task import Metrics

_MAX_ROC_PANELS = 15


def write_comparison(
    rows: Sequence[Metrics], selections: Sequence[Metrics], output_directory: Path
) -> None:
    """`rows` are from `compare_runs`, and each of `selections` is from `select_settings`."""
    rows = [_add_published_results(row) for row in rows]
    write_json(output_directory / "comparison.json", list(map(_create_json_row, rows)))
    write_csv(output_directory / "comparison.csv", list(map(_create_csv_row, rows)))
    if selections:
        write_json(output_directory / "selection.json", selections)
        trials = [trial for selection in selections for trial in selection["trials"]]
        write_csv(output_directory / "selection.csv", trials)

    tested = [row for row in rows if row["photos"]]
    rows_by_task = collections.defaultdict(list)
    for row in tested:
        rows_by_task[row["settings"].task].append(row)
    multi_scale = _select_multi_scale_rows(tested)
    transfer = [row for row in tested if _is_transfer_protocol(row)]
    with_classes = [row for row in tested if row["task"].has_classes]
    figures = _plot_figures(rows_by_task, multi_scale, transfer)
    if with_classes:
        figures["roc"] = plot_roc_panels(with_classes[:_MAX_ROC_PANELS])
    render_page(
        output_directory / "comparison.html",
        "comparison.html",
        figure_urls=export_figures(figures, output_directory),
        rows=rows,
        rows_by_task=rows_by_task,
        multi_scale=multi_scale,
        transfer=transfer,
        omitted_roc_count=max(0, len(with_classes) - _MAX_ROC_PANELS),
        selections=selections,
        warnings=get_warnings(),
        describe_difference=describe_difference,
        describe_selection=describe_selection,
    )


def describe_difference(row: Metrics) -> str:
    """States whether `row` is better than its baseline, by its task's primary metric."""
    difference, key = row["difference"], row["task"].primary_metric
    name, baseline = row["name"], difference["baseline"]
    low, high = difference[f"{key}_interval"] or (0, 0)
    conclusion = f"This test cannot tell “{name}” from “{baseline}”"
    if low > 0 or high < 0:
        conclusion = f"“{name}” is {'better' if low > 0 else 'worse'} than “{baseline}”"
    value = format_value(difference[key], key, signed=True)
    return (
        f"{conclusion}. {row['task'].metric_names[key]} differs by {value}"
        f"{get_unit_symbol(key) and ' points'} (95% CI {format_interval(difference, key, True)}) "
        f"on {format_count(difference['photos'], 'test samples')}."
    )


def describe_selection(selection: Metrics) -> str:
    counts, key = selection["folds_selected"], selection["metric"]
    choices = [
        f"{name} in {count} of {format_count(sum(counts.values()), 'folds')}"
        for name, count in sorted(counts.items(), key=lambda item: -item[1])
        if count
    ]
    text = f"For {selection['config']}, validation selected {join_words(choices)}."
    if selection["test"]["photos"]:
        name, value = selection["metric_names"][key], format_metric(selection["test"], key)
        text += f" {name} of the selected models on the test set: {value}."
    return text


def _is_transfer_protocol(row: Metrics) -> bool:
    """Whether it has the second paper's single split into training, validation and test."""
    is_holdout = row["settings"].split.scheme == "holdout"
    return bool(is_holdout and row["validation"] and row["task"].has_classes)


def _select_multi_scale_rows(rows: Sequence[Metrics]) -> list[Metrics]:
    """Returns the first paper's experiments, if it has their results or their scales differ."""
    rows = [
        row
        for row in rows
        if (settings := row["settings"]).task == "classification"
        and settings.split.scheme == "folds"
        and settings.to_flat().get("crops.sampling") == "random"
    ]
    designs = {(row["settings"].model.fusion, row["settings"].crops.fields) for row in rows}
    return rows if len(designs) > 1 else [row for row in rows if row["paper_accuracy"]]


def _plot_figures(
    rows_by_task: dict[str, list[Metrics]], multi_scale: list[Metrics], transfer: list[Metrics]
) -> dict[str, Figure]:
    single_scale = [row for row in multi_scale if row["settings"].model.fusion == "none"]
    groups = {
        "single_scales": sorted(single_scale, key=lambda row: row["settings"].crops.fields),
        "fusions": [row for row in multi_scale if row["settings"].model.fusion != "none"],
    }
    plotted_names = {row["name"] for row in (*multi_scale, *transfer)}
    for task, rows in rows_by_task.items():
        if any(row["name"] not in plotted_names for row in rows):
            groups[task] = rows
    groups["transfer"] = [row for row in transfer if row["settings"].task == "classification"]
    return {name: plot_primary_metric(group) for name, group in groups.items() if group}


def _add_published_results(row: Metrics) -> Metrics:
    row = row | dict.fromkeys(["paper_accuracy", "paper_deviation", "paper_table"])
    if row["cohort_kind"] == "bach" and row["photos"] and row["settings"].task == "classification":
        row |= find_published_results(row["settings"], bool(row["validation"]))
    return row


def _create_json_row(row: Metrics) -> Metrics:
    stored = {key: value for key, value in row.items() if key not in ("task", "results")}
    return stored | {"settings": get_used_settings(row["settings"])}


def create_metric_columns(metrics: Metrics, keys: Iterable[str], suffix: str = "") -> Row:
    """Returns each metric and the limits of its interval."""
    columns: Metrics = {}
    for key in keys:
        name, (low, high) = key + suffix, metrics.get(f"{key}_interval") or (None, None)
        columns |= {name: metrics.get(key), f"{name}_low": low, f"{name}_high": high}
    return columns


def _create_csv_row(row: Metrics) -> Row:
    task, difference, validation = row["task"], row["difference"] or {}, row["validation"] or {}
    keys = ["fold_mean", "fold_deviation"]
    validation_keys = [task.primary_metric]
    if task.has_classes:
        keys += ["patch_accuracy", "paper_accuracy", "best_on_test_centre_accuracy"]
        validation_keys += ["accuracy", "patch_accuracy"]
    return {
        **{key: row[key] for key in ("name", "seeds", "steps", "photos")},
        **create_metric_columns(row, task.metric_names),
        **{key: row.get(key) for key in keys},
        **{f"validation_{key}": validation.get(key) for key in validation_keys},
        "baseline": difference.get("baseline"),
        **create_metric_columns(difference, task.metric_names, "_difference"),
        "patient_groups": row.get("groups"),
        "differs_in": "; ".join(row["differs_in"]),
        "split_differs_in": "; ".join(row["split_differs_in"]),
    }
