"""The parts of a report that are specific to continuous values and to survival."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
from matplotlib.figure import Figure

from bach_jax.reports import outcome_figures
from bach_jax.reports.citations import Bibliography
from bach_jax.reports.evaluation_results import EvaluationResults
from bach_jax.reports.figures import can_render_label
from bach_jax.reports.formatting import (
    format_count,
    format_interval,
    format_metric,
    format_number,
    format_p_value,
    format_risk,
    format_value,
)
from bach_jax.reports.task_report import Card, ReviewList, TaskReport
from bach_jax.tasks.results import SampleResult
from bach_jax.tasks.scalar import get_column
from bach_jax.tasks.survival import Survival
from bach_jax.tasks.task import Labeled, Metrics

_EXTREME_COUNT = 20  # of the unflagged samples in the review list


class OutcomeReport(TaskReport):
    """The model predicts one number."""

    example_caption = "the images with the lowest and the highest prediction"
    metric_name: ClassVar[str]  # of the task's primary metric, within a sentence
    count_columns: ClassVar[dict[str, str]] = {"groups": "Patients"}

    def get_target_label(self, default: str) -> str:
        """Returns the target's column name for an axis, or `default` if it is not usable."""
        name = self.evaluation.target_name
        return name.replace("_", " ") if name and can_render_label(name) else default

    def list_site_cards(self, metrics: Metrics) -> list[Card]:
        task, sites = self.evaluation.task, metrics["within_sites"]
        title = f"{task.metric_names[task.primary_metric]} within sites"
        return [Card(title, task.primary_metric, sites)] if sites else []

    def format_subgroup(self, column_name: str, metrics: Metrics) -> str:
        return f"{self.metric_name} {format_metric(metrics, self.evaluation.task.primary_metric)}"

    def format_within_sites(self, metrics: Metrics) -> str:
        is_defined = metrics[self.evaluation.task.primary_metric] is not None
        return self.format_subgroup(metrics["column"], metrics) if is_defined else ""

    def select_examples(self) -> dict[str, tuple[SampleResult, int]]:
        ordered = sorted(self.evaluation.test, key=_get_value)
        return {"Lowest": (ordered[0], 0), "Highest": (ordered[-1], 1)}


class RegressionReport(OutcomeReport):
    template = "report_regression.html"
    sections: ClassVar = {"metrics": "Correlation and error", "scatter": "Scatter plot"}
    metric_name = "Pearson's r"

    @property
    def title(self) -> str:
        return f"Regression of {self.evaluation.target_name or 'a continuous value'}"

    def list_cards(self, metrics: Metrics) -> list[Card]:
        names = self.evaluation.task.metric_names
        keys = ("pearson_r", "r_squared", "mean_absolute_error")
        patients = self.get_patient_metrics(metrics)
        cards = [Card(names[key], key, metrics, patients) for key in keys]
        return cards + self.list_site_cards(metrics)

    def get_patient_metrics(self, metrics: Metrics) -> Metrics | None:
        """Returns None unless every sample has a patient, and some patient has several."""
        patients = metrics.get("patients")
        is_distinct = patients and patients["patients"] < metrics["photos"]
        return patients if is_distinct and not metrics["photos_without_patient"] else None

    def plot_figures(self, metrics: Metrics) -> dict[str, Figure]:
        values = [get_column(self.evaluation.test, name) for name in ("observed", "value")]
        name = self.get_target_label("value")
        return {
            "scatter": outcome_figures.plot_predicted_values(values[0], values[1], name, metrics),
            "residuals": outcome_figures.plot_residuals(values[0], values[1], name),
        }

    def format_metric_lines(self, metrics: Metrics) -> Iterator[str]:
        correlation, rank_correlation, r_squared, error, squared_error = (
            format_metric(metrics, key) for key in self.evaluation.task.metric_names
        )
        yield (
            f"Pearson's r {correlation}, Spearman's rho {rank_correlation}, R² {r_squared}, on "
            f"{self.format_sample_count(metrics)}."
        )
        yield (
            f"Mean absolute error {error}, root mean squared error {squared_error}"
            f"{self.format_failures(metrics)}."
        )

    def describe_training_targets(self) -> str:
        samples = self.evaluation.run.samples
        return _describe_values([float(sample.label) for sample in samples]) if samples else ""

    def describe_test_targets(self) -> str:
        return _describe_values(get_column(self.evaluation.test, "observed").tolist())

    def describe_statistics(self, units: str, bibliography: Bibliography) -> Iterator[str]:
        if self.evaluation.has_several_test_folds:
            yield "Metrics are computed on the pooled test predictions of all folds."
        yield "R² is the coefficient of determination, and not the squared correlation."
        if self.evaluation.site_column:
            yield "The within-site correlation is that of the deviations from each site's means."
        yield (
            f"The 95% confidence intervals use the jackknife variance with {units} as the deleted "
            "units, on Fisher's z scale for correlations and on a logarithmic scale for errors."
        )

    def create_review_list(self, results: Sequence[SampleResult]) -> ReviewList:
        ordered = sorted(results, key=lambda result: -abs(_compute_error(result)))
        return ReviewList(
            f"The largest errors are listed first, and then flagged {self.evaluation.unit}.",
            dict.fromkeys(("Observed", "Predicted", "Error"), "number"),
            ordered[:_EXTREME_COUNT] + [r for r in ordered[_EXTREME_COUNT:] if r.review],
        )

    def format_review_cells(self, result: SampleResult) -> list[str]:
        error = format_number(_compute_error(result), signed=True)
        return [format_number(result.observed or 0), format_number(_get_value(result)), error]

    def describe_result(self, result: SampleResult) -> tuple[str, str]:
        observed, predicted, _ = self.format_review_cells(result)
        return f"{observed}, predicted as {predicted}", ""


class SurvivalReport(OutcomeReport):
    template = "report_survival.html"
    sections: ClassVar = {"risk-groups": "Risk groups", "metrics": "Concordance"}
    metric_name = "C-index"
    count_columns: ClassVar = {"cases": "Patients", "events": "Events"}

    def __init__(self, evaluation: EvaluationResults) -> None:
        super().__init__(evaluation)
        assert isinstance(evaluation.task, Survival)
        self.task = evaluation.task

    @property
    def title(self) -> str:
        name = self.evaluation.target_name
        return f"Survival analysis of {name}" if name else "Survival analysis"

    def list_cards(self, metrics: Metrics) -> list[Card]:
        p_value = metrics["log_rank_p"]
        note = "" if p_value is None else f"Log-rank {format_p_value(p_value)}"
        return [
            Card("C-index", "c_index", metrics),
            Card("Hazard ratio, high against low risk", "hazard_ratio", metrics, note=note),
            *self.list_site_cards(metrics),
        ]

    def plot_figures(self, metrics: Metrics) -> dict[str, Figure]:
        curves, notes = self.task.compute_survival_curves(self.evaluation.test), []
        if (ratio := metrics["hazard_ratio"]) is not None:
            interval = format_interval(metrics, "hazard_ratio")
            notes.append(f"Hazard ratio {format_value(ratio, 'hazard_ratio')} (95% CI {interval})")
        if metrics["log_rank_p"] is not None:
            notes.append(f"log-rank {format_p_value(metrics['log_rank_p'])}")
        time_label = f"Time ({name})" if (name := self.get_target_label("")) else "Time"
        return {"kaplan_meier": outcome_figures.plot_survival_curves(curves, time_label, notes)}

    def format_metric_lines(self, metrics: Metrics) -> Iterator[str]:
        yield (
            f"C-index {format_metric(metrics, 'c_index')}, on {self.format_sample_count(metrics)}, "
            f"with {format_count(metrics['events'], 'events')} in "
            f"{format_count(metrics['cases'], 'patients')}."
        )
        if metrics["log_rank_p"] is None:
            yield "The risk groups cannot be compared: one is empty, or they have too few events."
        else:
            yield (
                f"High against low risk: hazard ratio {format_metric(metrics, 'hazard_ratio')}, "
                f"log-rank {format_p_value(metrics['log_rank_p'])}{self.format_failures(metrics)}."
            )

    def format_subgroup(self, column_name: str, metrics: Metrics) -> str:
        text = super().format_subgroup(column_name, metrics)
        return (
            f"{text}, {format_count(metrics['events'], 'events')}" if "events" in metrics else text
        )

    def describe_training_targets(self) -> str:
        samples = self.evaluation.run.samples
        cases: dict[object, Labeled] = {(s.patient_id or s.file, s.label): s for s in samples}
        return format_count(sum(bool(s.event) for s in cases.values()), "events") if cases else ""

    def describe_test_targets(self) -> str:
        patients = self.task.pool_by_patient(self.evaluation.test)
        return format_count(sum(bool(patient.event) for patient in patients), "events")

    def describe_statistics(self, units: str, bibliography: Bibliography) -> Iterator[str]:
        evaluation, cite = self.evaluation, bibliography.cite
        if len(self.task.pool_by_patient(evaluation.test)) < len(evaluation.test):
            yield f"A patient's risk is the mean over their {evaluation.unit}."
        pairs = ", over pairs of patients in the same fold" * evaluation.has_several_test_folds
        yield f"Discrimination is measured by Harrell's C-index {cite('C-index')}{pairs}."
        if evaluation.site_column:
            yield "The within-site C-index compares only patients of the same site."
        yield (
            "The 95% confidence interval of a C-index uses the jackknife variance on the logit "
            f"scale, with {units} as the deleted units."
        )
        yield (
            "Patients are divided into two risk groups at the median risk of the model's training "
            f"patients. The groups' Kaplan-Meier curves {cite('Kaplan-Meier')} have pointwise "
            "log-log bands, and are compared by a two-sided log-rank test and by the hazard ratio "
            f"of a Cox model {cite('Cox')} with Efron's handling of ties and a Wald interval."
        )

    def create_review_list(self, results: Sequence[SampleResult]) -> ReviewList:
        ordered = sorted(results, key=_get_value, reverse=True)
        count = _EXTREME_COUNT // 2
        return ReviewList(
            f"The {count} highest and lowest risks, and any with a review flag, are listed first. "
            "A risk is the log hazard ratio against the median training patient.",
            {"Risk": "number", "Risk group": "category", "Time": "number", "Outcome": "category"},
            [r for i, r in enumerate(ordered) if r.review or not count <= i < len(ordered) - count],
        )

    def format_review_cells(self, result: SampleResult) -> list[str]:
        return [
            format_risk(_get_value(result)),
            str(self.task.format_prediction(result.probabilities, result.value)["risk_group"]),
            format_number(result.observed or 0),
            "event" if result.event else "censored",
        ]

    def describe_result(self, result: SampleResult) -> tuple[str, str]:
        risk, _, time, outcome = self.format_review_cells(result)
        return f"Risk {risk}, {outcome} at {time}", ""


def _get_value(result: SampleResult) -> float:
    return result.value or 0.0


def _compute_error(result: SampleResult) -> float:
    return _get_value(result) - (result.observed or 0.0)


def _describe_values(values: Sequence[float]) -> str:
    mean, std = np.mean(values), np.std(values, ddof=len(values) > 1)
    return f"target mean {format_number(float(mean))}, SD {format_number(float(std))}"
