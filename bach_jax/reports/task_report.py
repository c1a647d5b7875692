"""The contract for the parts of a report that depend on the task."""

import abc
from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal, NamedTuple

from matplotlib.figure import Figure

from bach_jax.reports.citations import Bibliography
from bach_jax.reports.evaluation_results import EvaluationResults
from bach_jax.reports.formatting import format_count
from bach_jax.tasks.results import SampleResult
from bach_jax.tasks.task import Metrics

_MAX_SUBGROUPS = 12  # of each column, in the terminal
_LARGEST_SUBGROUP_COUNT = 5  # the number that is listed if there are more


class Card(NamedTuple):
    """A headline metric."""

    title: str
    key: str
    metrics: Metrics
    patient_metrics: Metrics | None = None  # the same, with each patient's samples pooled
    note: str = ""


class ReviewList(NamedTuple):
    """The test samples that deserve a look, in that order."""

    caption: str
    columns: dict[str, Literal["number", "category"]]  # between the patient and the review flag
    results: list[SampleResult]


class TaskReport(abc.ABC):
    template: ClassVar[str]  # the page's sections of metrics
    sections: ClassVar[dict[str, str]]  # their titles, by HTML id
    example_caption: ClassVar[str]  # which images `select_examples` returns

    def __init__(self, evaluation: EvaluationResults) -> None:
        self.evaluation = evaluation

    @property
    @abc.abstractmethod
    def title(self) -> str:
        """What the model predicts."""

    @abc.abstractmethod
    def list_cards(self, metrics: Metrics) -> list[Card]: ...

    @abc.abstractmethod
    def plot_figures(self, metrics: Metrics) -> dict[str, Figure]: ...

    @abc.abstractmethod
    def format_metric_lines(self, metrics: Metrics) -> Iterator[str]:
        """Yields the terminal's lines on the whole test set."""

    @abc.abstractmethod
    def format_subgroup(self, column_name: str, metrics: Metrics) -> str: ...

    @abc.abstractmethod
    def format_within_sites(self, metrics: Metrics) -> str:
        """Formats the `within_sites` metrics, or returns "" if they are undefined."""

    @abc.abstractmethod
    def describe_training_targets(self) -> str:
        """Returns, for example, `20 benign and 28 malignant`."""

    @abc.abstractmethod
    def describe_test_targets(self) -> str: ...

    @abc.abstractmethod
    def describe_statistics(self, units: str, bibliography: Bibliography) -> Iterator[str]:
        """Defines the metrics, and their intervals over the independent `units`."""

    @abc.abstractmethod
    def create_review_list(self, results: Sequence[SampleResult]) -> ReviewList: ...

    @abc.abstractmethod
    def format_review_cells(self, result: SampleResult) -> list[str]:
        """Returns the text for each of `ReviewList.columns`."""

    @abc.abstractmethod
    def describe_result(self, result: SampleResult) -> tuple[str, str]:
        """Returns a caption of the target and the prediction, and any further detail."""

    @abc.abstractmethod
    def select_examples(self) -> dict[str, tuple[SampleResult, int]]:
        """Returns, by title, a test result and the output whose highest window illustrates it."""

    def format_summary(self, metrics: Metrics) -> Iterator[str]:
        """Yields the lines that `train` and `evaluate` log about a test set."""
        evaluation = self.evaluation
        yield from self.format_metric_lines(metrics)
        for column_name, subgroups in metrics["by"].items():
            if column_name == evaluation.site_column or evaluation.columns_are_requested:
                yield from self._format_subgroup_lines(column_name, subgroups)
        if (sites := metrics["within_sites"]) and (text := self.format_within_sites(sites)):
            yield f"Within sites: {text}{self.format_failures(metrics)}."
        groups = "patients" if all(result.patient for result in evaluation.test) else "groups"
        count = format_count(metrics["groups"], groups)
        yield f"Parentheses give 95% confidence intervals over {count}."

    def format_sample_count(self, metrics: Metrics) -> str:
        qualifier = "synthetic " if self.evaluation.is_synthetic else ""
        count = format_count(metrics["photos"], qualifier + self.evaluation.unit)
        return count + self.format_failures(metrics)

    def format_failures(self, metrics: Metrics) -> str:
        count = metrics.get("failed")
        return f"; {format_count(count, self.evaluation.unit)} failed" if count else ""

    def _format_subgroup_lines(self, column_name: str, subgroups: Metrics) -> Iterator[str]:
        yield f"By {column_name}:"
        values = list(subgroups)
        if len(values) > _MAX_SUBGROUPS:
            values.sort(key=lambda value: -subgroups[value]["photos"])
            del values[_LARGEST_SUBGROUP_COUNT:]
        for value in values:
            metrics = subgroups[value]
            text = self.format_subgroup(column_name, metrics) if metrics["photos"] else "no metrics"
            count = format_count(metrics["photos"], self.evaluation.unit)
            yield f"  {value or '(blank)'}: {text}, on {count}{self.format_failures(metrics)}"
        if len(values) < len(subgroups):
            yield f"  and {len(subgroups) - len(values)} smaller ones in the report"
