"""Writes predictions.csv, metrics.json and report.html, after `train` or `evaluate`."""

import logging
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from bach_jax.cohorts.cohort import Cohort
from bach_jax.config.setting_rules import get_used_settings
from bach_jax.core.files import write_json
from bach_jax.core.warning_log import get_warnings
from bach_jax.evaluation.baselines import CHANCE_LEVELS, compute_baseline_metrics
from bach_jax.evaluation.breakdown import select_breakdown_columns
from bach_jax.evaluation.folds import compute_fold_metrics
from bach_jax.evaluation.results import load_held_out_results
from bach_jax.reports import baseline_text, evaluation_text, figures, methods_text, tables
from bach_jax.reports.class_report import ClassReport, OrdinalReport
from bach_jax.reports.evaluation_results import EvaluationResults
from bach_jax.reports.formatting import format_count, format_percent
from bach_jax.reports.gallery import draw_gallery
from bach_jax.reports.mil_text import summarize_selection
from bach_jax.reports.outcome_figures import plot_baselines, plot_scale_contributions
from bach_jax.reports.outcome_report import RegressionReport, SurvivalReport
from bach_jax.reports.page import render_page
from bach_jax.reports.review_list import SourceReader, create_review_context
from bach_jax.reports.task_report import TaskReport
from bach_jax.runs.run import Run
from bach_jax.tasks.class_map import ClassMap
from bach_jax.tasks.results import filter_by_part
from bach_jax.tasks.task import Metrics

_log = logging.getLogger(__name__)

# By the value of the `task` setting.
_TASK_REPORTS: dict[str, type[TaskReport]] = {
    "classification": ClassReport,
    "ordinal": OrdinalReport,
    "regression": RegressionReport,
    "survival": SurvivalReport,
}
_FIGURES = ["confusion", "roc", "calibration", "set_aside", "curves", "crops", "stain"]
_FIGURES += [f"mistake_{rank}" for rank in range(1, 5)]
# The files of a report in formats 1 to 3, which kept no journal of their outputs.
UNJOURNALED_FILES = [
    "predictions.csv",
    "validation.csv",
    "metrics.json",
    "report.html",
    *(f"figures/{name}.{suffix}" for name in _FIGURES for suffix in ("png", "pdf")),
]
JOURNALED_FILES = ["patient_predictions.csv", "methods.txt"]
FAILURES_FILE = "failures.csv"


def write_run_report(
    output_directory: Path, run: Run, read_source: SourceReader, cohort: Cohort
) -> None:
    results, columns = load_held_out_results(run), select_breakdown_columns(cohort, run.settings)
    evaluation = EvaluationResults(run, cohort, results, ClassMap.parse(None, run.classes), columns)
    metrics = _compute_metrics(evaluation) | compute_fold_metrics(run, results)
    if scales := _collect_scale_contributions(run):
        metrics["scales"] = scales
    if validation := filter_by_part("validation", results):
        rows = [tables.create_result_row(result, evaluation.task) for result in validation]
        tables.write_csv(output_directory / "validation.csv", rows)
    _write_report(output_directory, evaluation, metrics, read_source, read_source)


def write_evaluation_report(
    output_directory: Path,
    evaluation: EvaluationResults,
    read_source: SourceReader,
    read_pixels: SourceReader,
) -> Metrics:
    """Scores the samples seen in training separately. `read_pixels` can skip the stain fit."""
    metrics = _compute_metrics(evaluation)
    if evaluation.test:
        overlap = evaluation_text.assess_overlap(evaluation)
        metrics["training_overlap"] = overlap._asdict()
        _log.log(logging.WARNING if overlap.is_possible else logging.INFO, "%s", overlap.statement)
    if failures := evaluation.failures:
        rows = [tables.create_failure_row(failure, evaluation.task) for failure in failures]
        tables.write_csv(output_directory / FAILURES_FILE, rows)
        _log.warning("%s", " ".join(evaluation_text.describe_failures(evaluation)))
    seen = filter_by_part("seen", evaluation.results)
    metrics["seen_in_training"] = evaluation.task.compute_summary(seen) if seen else {"photos": 0}
    if evaluation.run.is_packed:
        note = "A packed model keeps no record of its training data."
        metrics["seen_in_training"] |= {"note": note} if seen else {"photos": None, "note": note}
    metrics |= {"scale": evaluation.scale_description, "run_classes": evaluation.class_map.members}
    _write_report(output_directory, evaluation, metrics, read_source, read_pixels)
    return metrics


def create_task_report(evaluation: EvaluationResults) -> TaskReport:
    return _TASK_REPORTS[evaluation.run.settings.task](evaluation)


def _compute_metrics(evaluation: EvaluationResults) -> Metrics:
    task, test = evaluation.task, evaluation.test
    metrics = task.compute_metrics(
        test, evaluation.failures, evaluation.columns, evaluation.site_column
    )
    metrics["baselines"] = compute_baseline_metrics(task, test, evaluation.baseline_results)
    metrics["image_value"] = baseline_text.create_conclusion(evaluation, metrics) if test else None
    return metrics


def _collect_scale_contributions(run: Run) -> Metrics | None:
    """Returns each scale's contribution to a fusion for slide labels: the mean, and by fold."""
    records = [run.read_record(f, "scales") for f in run.folds if run.has_record(f, "scales")]
    if not records:
        return None
    folds = [record["contributions"] for record in records]
    means = np.mean(folds, axis=0).tolist()
    return {"names": records[0]["names"], "contributions": means, "folds": folds}


def _write_report(
    directory: Path, evaluation: EvaluationResults, metrics: Metrics, *readers: SourceReader
) -> None:
    """Writes the tables and the page, and logs the summary. `readers` are as in `_write_page`."""
    task, report = evaluation.task, create_task_report(evaluation)
    results = evaluation.results if evaluation.is_evaluation else evaluation.test
    rows = [tables.create_result_row(result, task) for result in results]
    if evaluation.run.is_packed:  # it can recognize only the slides of a refit
        rows = [{**row, "seen": row["seen"] or None} for row in rows]
    column_names = () if rows else tables.get_result_columns(task)
    tables.write_csv(directory / "predictions.csv", rows, column_names)
    if rows := task.create_patient_rows(evaluation.test, evaluation.failures):
        tables.write_csv(directory / "patient_predictions.csv", rows)
    metrics["warnings"] = get_warnings()
    write_json(directory / "metrics.json", metrics)
    _write_page(directory, report, metrics, *readers)
    if evaluation.test:
        lines = list(report.format_summary(metrics))
        if scales := metrics.get("scales"):
            pairs = zip(scales["names"], map(format_percent, scales["contributions"]), strict=True)
            lines.append(f"Contribution by scale: {', '.join(f'{a} {b}%' for a, b in pairs)}.")
        for line in (*lines, *baseline_text.format_baseline_lines(evaluation, metrics)):
            _log.info("%s", line)
    elif not evaluation.is_evaluation:
        _log.info(
            "This final model has no test set, and so no metrics. Report those of the same config "
            "with split.scheme=folds, or run `bach-jax evaluate` on other patients."
        )


def _plot_figures(
    report: TaskReport, metrics: Metrics, read_source: SourceReader
) -> dict[str, Figure]:
    evaluation, plots = report.evaluation, {}
    if evaluation.test:
        plots = report.plot_figures(metrics)
        if metrics["baselines"]:
            key, name = evaluation.task.ranking_metric, baseline_text.get_metric_name(evaluation)
            titles = baseline_text.get_baseline_titles(evaluation.run.settings)
            plots["baselines"] = plot_baselines(metrics, key, name, titles, CHANCE_LEVELS[key])
        if evaluation.failures:  # a figure is often copied without the page's warning
            failed = format_count(metrics["failed"], evaluation.unit)
            for figure in plots.values():
                figures.add_note(figure, f"Excluding {failed} that failed")
        if evaluation.has_pixels:
            plots |= draw_gallery(report, read_source)
    if scales := metrics.get("scales"):
        plots["scales"] = plot_scale_contributions(scales["names"], np.array(scales["folds"]))
    if not evaluation.is_evaluation:
        run = evaluation.run
        histories = {fold.index: run.read_record(fold, "history") for fold in run.folds}
        if all(history.get("loss") for history in histories.values()):
            plots["curves"] = figures.plot_training_curves(histories, "validation" in metrics)
    return plots


def _write_page(
    directory: Path,
    report: TaskReport,
    metrics: Metrics,
    read_source: SourceReader,
    read_pixels: SourceReader,
) -> None:
    run, methods = report.evaluation.run, methods_text.create_methods_section(report)
    (directory / "methods.txt").write_text(str(methods), "utf-8", "replace")
    file_names = sorted(path.name for path in directory.glob("*.*"))
    render_page(
        directory / "report.html",
        "report.html",
        figure_urls=figures.export_figures(_plot_figures(report, metrics, read_source), directory),
        file_names=file_names,
        report=report,
        evaluation=report.evaluation,
        run=run,
        used_settings=get_used_settings(run.settings),
        metrics=metrics,
        methods=methods,
        methods_text=methods_text,
        baseline_text=baseline_text,
        selection=summarize_selection(run, metrics),
        **create_review_context(directory, report, read_pixels),
    )
