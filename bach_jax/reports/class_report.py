"""The parts of a report that are specific to classes and to grades."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

import numpy as np
from matplotlib.figure import Figure

from bach_jax.reports import figures
from bach_jax.reports.citations import Bibliography
from bach_jax.reports.evaluation_results import EvaluationResults
from bach_jax.reports.formatting import format_class_count, format_count, format_metric, join_words
from bach_jax.reports.task_report import Card, ReviewList, TaskReport
from bach_jax.tasks.classification import Classification
from bach_jax.tasks.patients import PatientResult, pool_patients
from bach_jax.tasks.results import SampleResult
from bach_jax.tasks.task import Metrics

_MAX_LISTED_CLASSES = 8
_MAX_EXAMPLES = 6
_TOP_CLASS_COUNT = 4  # the number of class probabilities that are displayed with an image


class ClassReport(TaskReport):
    template = "report_classes.html"
    sections: ClassVar = {"metrics": "Accuracy", "by-class": "Classes"}
    example_caption = "the first image of each class"
    table_columns: ClassVar = {
        "accuracy": "Accuracy, %",
        "balanced_accuracy": "Balanced accuracy, %",
    }

    def __init__(self, evaluation: EvaluationResults) -> None:
        super().__init__(evaluation)
        assert isinstance(evaluation.task, Classification)
        self.task, self.classes = evaluation.task, evaluation.task.classes
        self.chart_labels = figures.get_chart_labels(self.classes)

    @property
    def title(self) -> str:
        return " · ".join(self.classes)

    def list_patients(self, results: Sequence[SampleResult]) -> list[PatientResult]:
        return pool_patients(results, self.task.severity_ranks, self.evaluation.failures)

    def has_patient_metrics(self, metrics: Metrics) -> bool:
        """Whether the patient-level metrics cover most images, and some patient has several."""
        if not (patients := metrics["patients"]):
            return False
        return bool(patients["photos"] > max(metrics["photos"] / 2, patients["patients"]))

    def list_cards(self, metrics: Metrics) -> list[Card]:
        patients = metrics["patients"] if self.has_patient_metrics(metrics) else None
        cards = [Card(title, key, metrics, patients) for key, title in self.get_headlines().items()]
        if "carcinoma" in metrics and len(self.classes) > 2:
            title, carcinoma = "Accuracy, carcinoma or not", metrics["carcinoma"]
            cards.append(Card(title, "accuracy", carcinoma, patients and patients["carcinoma"]))
        if sites := metrics["within_sites"]:
            cards.append(Card("Balanced accuracy within sites", "balanced_accuracy", sites))
        return cards

    def get_headlines(self) -> dict[str, str]:
        auc = "AUC" if len(self.classes) == 2 else "Mean AUC"
        return {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy", "auc": auc}

    def plot_figures(self, metrics: Metrics) -> dict[str, Figure]:
        test = self.evaluation.test
        return {
            "confusion": figures.plot_confusion_matrix(metrics),
            "roc": figures.plot_roc_curves(test, metrics),
            "calibration": figures.plot_reliability(test),
            "set_aside": figures.plot_accuracy_rejection(test),
        }

    def format_metric_lines(self, metrics: Metrics) -> Iterator[str]:
        failures = self.format_failures(metrics)
        yield f"Accuracy {_format_main_metrics(metrics)}, on {self.format_sample_count(metrics)}."
        if self.has_patient_metrics(metrics):
            yield from self._format_patient_lines(metrics["patients"])
        elif metrics["patient_count"] and not metrics["patients"]:
            yield from self.describe_patient_rule()
        if positive := metrics["positive"]:
            sensitivity = format_metric(metrics["per_class"][positive], "sensitivity")
            specificity = format_metric(metrics["per_class"][positive], "specificity")
            yield f"For {positive}: sensitivity {sensitivity}, specificity {specificity}{failures}."
            if self.task.severity_ranks is None:
                yield "The class names do not show which class is positive. Set data.positive."
        if "dice" in metrics and self.evaluation.unit != "cores":
            accuracy = format_metric(metrics, "window_accuracy")
            yield f"On annotated windows: accuracy {accuracy}{failures}."

    def format_subgroup(self, column_name: str, metrics: Metrics) -> str:
        if metrics["balanced_accuracy"] is not None:
            accuracy = format_metric(metrics, "balanced_accuracy")
            return f"balanced accuracy {accuracy}, AUC {format_metric(metrics, 'auc')}"
        if column_name == self.evaluation.site_column:  # recognizing the site would score 100%
            return "one class only, so no balanced accuracy"
        return f"one class only, accuracy {format_metric(metrics, 'accuracy')}"

    def format_within_sites(self, metrics: Metrics) -> str:
        if not metrics["photos"]:
            return ""
        count = format_count(metrics["photos"], self.evaluation.unit)
        return f"balanced accuracy {format_metric(metrics, 'balanced_accuracy')}, on {count}"

    def describe_training_targets(self) -> str:
        run = self.evaluation.run
        labels = collections.Counter(sample.label for sample in run.samples)
        counts = run.packed.summary["samples"] if run.packed else [labels[c] for c in run.classes]
        return _format_class_counts(zip(run.classes, counts, strict=True))

    def describe_test_targets(self) -> str:
        labels = collections.Counter(result.label for result in self.evaluation.test)
        return _format_class_counts((name, labels[i]) for i, name in enumerate(self.classes))

    def describe_patient_rule(self) -> Iterator[str]:
        """Describes how predictions are combined by patient, unless each patient has one image."""
        patients, unit = self.list_patients(self.evaluation.test), self.evaluation.unit
        if all(len(patient.images) + patient.failure_count == 1 for patient in patients):
            return
        if self.evaluation.has_patient_bags:
            yield "The slides of a patient form one bag, and each slide has the bag's prediction."
        elif count := sum(patient.label is None for patient in patients):
            yield (
                "There are no patient-level metrics, because the classes have no severity order "
                f"and {format_count(count, 'patients')} {'has' if count == 1 else 'have'} several "
                "labels."
            )
        elif (ranks := self.task.severity_ranks) is None:
            yield (
                "A patient's prediction is the class of highest mean probability over their "
                f"{unit}."
            )
        else:
            order = " < ".join(name for _, name in sorted(zip(ranks, self.classes, strict=True)))
            yield (
                f"A patient's prediction is the most severe class predicted for any of their "
                f"{unit} ({order}), and is scored against their most severe label."
            )
            if all(len(patient.labels) == 1 for patient in patients):
                yield (
                    "Each patient has one label, so the mean of their probabilities is also scored."
                )

    def describe_statistics(self, units: str, bibliography: Bibliography) -> Iterator[str]:
        evaluation, cite = self.evaluation, bibliography.cite
        if evaluation.has_several_test_folds:
            yield "Metrics are computed on the pooled test predictions of all folds."
        yield from self.describe_patient_rule()
        if len(self.classes) == 2:
            yield f"The positive class is {self.task.positive_class}."
        else:
            yield "The AUC is the mean of the one-versus-rest AUCs."
        if evaluation.site_column:
            yield (
                "The within-site balanced accuracy is the mean of the balanced accuracies of the "
                "sites that have more than one class, weighted by their sizes."
            )
        yield (
            f"The 95% confidence intervals treat {units} as the independent units. Intervals for "
            f"proportions follow Korn and Graubard {cite('clustered proportion')}; where the "
            f"design effect is undefined, as at 100%, the {evaluation.unit} of a unit count as one "
            f"observation. Intervals for the AUC use Obuchowski's variance {cite('clustered AUC')} "
            "on the logit scale, with a t quantile for the number of units in the smaller class; "
            "where that variance is zero or undefined, as at an AUC of 1, they are Newcombe's "
            f"score intervals {cite('AUC score interval')}."
        )

    def create_review_list(self, results: Sequence[SampleResult]) -> ReviewList:
        errors = [result for result in results if not result.is_correct]
        flagged = [result for result in results if result.is_correct and result.review]
        unit = self.evaluation.unit
        return ReviewList(
            f"Errors are listed first, by descending confidence, and then flagged {unit}.",
            {
                "Label": "category",
                "Prediction": "category",
                "Confidence": "number",
                "Outcome": "category",
            },
            sorted(errors, key=lambda result: -result.probabilities.max())
            + sorted(flagged, key=lambda result: result.probabilities.max()),
        )

    def format_review_cells(self, result: SampleResult) -> list[str]:
        return [
            self.classes[result.label],
            self.classes[result.predicted],
            f"{result.probabilities.max():.2f}",
            "correct" if result.is_correct else "error",
        ]

    def describe_result(self, result: SampleResult) -> tuple[str, str]:
        label, prediction, confidence, _ = self.format_review_cells(result)
        top_classes = " · ".join(
            f"{self.classes[index]} {result.probabilities[index]:.2f}"
            for index in np.argsort(-result.probabilities)[:_TOP_CLASS_COUNT]
        )
        return f"{label}, predicted as {prediction} ({confidence})", top_classes

    def select_examples(self) -> dict[str, tuple[SampleResult, int]]:
        first_by_label = {result.label: result for result in reversed(self.evaluation.test)}
        labels = sorted(first_by_label)[:_MAX_EXAMPLES]
        return {self.chart_labels[label]: (first_by_label[label], label) for label in labels}

    def _format_patient_lines(self, metrics: Metrics) -> Iterator[str]:
        count = format_count(metrics["patients"], "patients") + self.format_failures(metrics)
        rule = "most severe prediction" if self.task.severity_ranks else "mean probability"
        if self.evaluation.has_patient_bags:
            rule = "one bag each"
        yield f"By patient: accuracy {_format_main_metrics(metrics)}, on {count} ({rule})."
        if by_mean := metrics["by_mean_probability"]:
            text = _format_main_metrics(by_mean)
            yield f"By patient: accuracy {text}, on {count} (mean probability)."


class OrdinalReport(ClassReport):
    table_columns: ClassVar = {"kappa": "Quadratic kappa", **ClassReport.table_columns}

    @property
    def title(self) -> str:
        return f"Grades {' < '.join(self.classes)}"

    def get_headlines(self) -> dict[str, str]:
        return {
            "kappa": "Quadratic weighted kappa",
            "mean_absolute_error": "Mean error, in grades",
            "accuracy": "Accuracy",
            "balanced_accuracy": "Balanced accuracy",
        }

    def format_metric_lines(self, metrics: Metrics) -> Iterator[str]:
        yield (
            f"Quadratic weighted kappa {format_metric(metrics, 'kappa')}, linear "
            f"{format_metric(metrics, 'linear_kappa')}, mean absolute error in grades "
            f"{format_metric(metrics, 'mean_absolute_error')}{self.format_failures(metrics)}."
        )
        yield from super().format_metric_lines(metrics)

    def describe_statistics(self, units: str, bibliography: Bibliography) -> Iterator[str]:
        yield (
            f"The grades are ordered as {' < '.join(self.classes)}, and the most probable one is "
            "predicted. Agreement is measured by Cohen's kappa "
            f"{bibliography.cite('weighted kappa')} with quadratic weights."
        )
        yield from super().describe_statistics(units, bibliography)
        yield "Intervals for kappa use the delete-one-unit jackknife variance."

    def format_subgroup(self, column_name: str, metrics: Metrics) -> str:
        if metrics["balanced_accuracy"] is None:  # one grade, for which kappa is always 0
            return super().format_subgroup(column_name, metrics)
        return f"kappa {format_metric(metrics, 'kappa')}"


def _format_class_counts(counts: Iterable[tuple[str, int]]) -> str:
    sizes = [format_class_count(count, name) for name, count in counts if count]
    return join_words(sizes) if len(sizes) <= _MAX_LISTED_CLASSES else f"{len(sizes)} classes"


def _format_main_metrics(metrics: Metrics) -> str:
    balanced_accuracy = format_metric(metrics, "balanced_accuracy")
    text = f"{format_metric(metrics, 'accuracy')}, balanced accuracy {balanced_accuracy}"
    return text if metrics["auc"] is None else f"{text}, AUC {format_metric(metrics, 'auc')}"
