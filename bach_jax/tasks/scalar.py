"""What regression and survival share: the model predicts one number, its score.

The score is the difference between two logits. Its sigmoid is then the second of two probabilities,
so models, poolings, attributions and maps handle it as they do two classes.
"""

import abc
import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from jax import Array
from scipy.special import softmax

from bach_jax.config import registry
from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.stats.intervals import format_estimates
from bach_jax.stats.jackknife import Statistic
from bach_jax.tasks.results import Columns, Failure, SampleResult, split_by_value
from bach_jax.tasks.task import Labeled, Loss, Metrics, Row, Task

Results = Sequence[SampleResult]


def compute_scores(logits: Any) -> Any:
    """[..., 2] -> [...], in NumPy or JAX."""
    return logits[..., 1] - logits[..., 0]


class ScalarTask(Task):
    has_classes = False
    default_penalty = 300.0
    sides: ClassVar[tuple[str, str]]  # the names of a negative and of a positive score

    @classmethod
    def order_classes(cls, settings: Settings, classes: Sequence[str]) -> Sequence[str]:
        return cls.sides

    @abc.abstractmethod
    def compute_score_losses(self, scores: Any, targets: Any) -> Any:
        """Return the negative log-likelihood [n] of `scores` [n], in NumPy or JAX."""

    @abc.abstractmethod
    def compute_score_gradients(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the derivatives [n] of `compute_score_losses`."""

    @abc.abstractmethod
    def linearize_targets(self, targets: np.ndarray) -> np.ndarray:
        """Return values [n] whose least-squares fit approximates the best scores."""

    @abc.abstractmethod
    def fit_units(self, training_samples: Sequence[Labeled]) -> tuple[float, float]:
        """Return the `mean` and `std` for which the prediction is `mean + std * score`."""

    @abc.abstractmethod
    def estimate_within_sites(self, results: Results, sites: Sequence[str]) -> Statistic | None:
        """Estimate `primary_metric` without the differences between `sites`, one per result."""

    @abc.abstractmethod
    def compute_additional_metrics(self, results: Results) -> Metrics:
        """Return the metrics that only the whole test set gets."""

    @abc.abstractmethod
    def pool_by_patient(self, results: Results) -> list[SampleResult]:
        """Return one result per patient, with the mean of the samples' predictions."""

    @functools.cached_property
    def loss(self) -> Loss:
        def compute_losses(logits: Array, targets: Array) -> Array:
            return self.compute_score_losses(compute_scores(logits), targets)

        return registry.get_component("loss", self._settings, {"cross_entropy": compute_losses})

    def check_settings(self) -> None:
        settings = self._settings
        is_set = {
            "data.positive": settings.data.positive,
            "train.label_smoothing": settings.get("train.label_smoothing"),
            "train.class_weights": settings.get("train.class_weights") not in ("none", "balanced"),
        }
        if key := next(filter(is_set.get, is_set), None):
            raise InputError(
                f"{key}={settings.get(key)} is for classes, and task={settings.task} has none. "
                "Leave it out."
            )

    def get_label_fields(self, sample: Labeled) -> dict[str, Any]:
        return {"label": 0, "observed": float(sample.label), "event": sample.event}

    def compute_negative_log_likelihood(
        self, logits: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        return self.compute_score_losses(compute_scores(logits), targets)

    def compute_logit_gradients(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return self.compute_score_gradients(compute_scores(logits), targets)[:, None] * [[-1, 1]]

    def replace_predictions(
        self, results: Results, logits: np.ndarray, training_samples: Sequence[Labeled]
    ) -> list[SampleResult]:
        mean, std = self.fit_units(training_samples)
        values = (mean + std * compute_scores(logits)).tolist()
        return [
            dataclasses.replace(result, probabilities=probabilities, value=value)
            for result, probabilities, value in zip(
                results, softmax(logits, axis=1), values, strict=True
            )
        ]

    def compute_summary(self, results: Results) -> Metrics:
        estimates = self.estimate_metrics(results) if results else dict.fromkeys(self.metric_names)
        return {
            **format_estimates(**estimates),
            "photos": len(results),
            "groups": len({result.group for result in results}),
            "photos_without_patient": sum(not result.patient for result in results),
        }

    def compute_metrics(
        self,
        results: Results,
        failures: Sequence[Failure] = (),
        columns: Columns | None = None,
        site_column: str | None = None,
    ) -> Metrics:
        metrics = self._compute_subgroup_metrics(results, failures)
        if not results:
            return metrics
        columns, within_sites = columns or {}, None
        if site_column:
            known = [result for result in results if columns[site_column][result.index]]
            sites = [columns[site_column][result.index] for result in known]
            estimate = self.estimate_within_sites(known, sites) if known else None
            within_sites = {"column": site_column, "photos": len(known)}
            within_sites |= format_estimates(**{self.primary_metric: estimate})
        return {
            **metrics,
            **self.compute_additional_metrics(results),
            "review": {"reasons": dict(collections.Counter(r.review for r in results if r.review))},
            "by": {
                column_name: {
                    value: self._compute_subgroup_metrics(*subgroup)
                    for value, subgroup in split_by_value(results, failures, values).items()
                }
                for column_name, values in columns.items()
            },
            "within_sites": within_sites,
        }

    def create_patient_rows(self, results: Results, failures: Sequence[Failure] = ()) -> list[Row]:
        samples = {result.index: result for result in results}.values()  # test sets may overlap
        image_counts = collections.Counter(sample.patient for sample in samples)
        flagged_counts = collections.Counter(sample.patient for sample in samples if sample.review)
        failure_counts = collections.Counter(failure.patient for failure in failures)
        return [
            {
                "patient": pooled.patient,
                **self.format_prediction(pooled.probabilities, pooled.value),
                **self.format_label(pooled),
                **({} if pooled.fold is None else {"fold": pooled.fold}),
                "images": image_counts[pooled.patient],
                "flagged": flagged_counts[pooled.patient],
                "failed": failure_counts[pooled.patient],
            }
            for pooled in self.pool_by_patient(results)
            if pooled.patient
        ]

    def _compute_subgroup_metrics(self, results: Results, failures: Sequence[Failure]) -> Metrics:
        patient_count = len({result.patient for result in results} - {""})
        counts = {"patient_count": patient_count, "failed": len(failures)}
        return self.compute_summary(results) | counts


def get_column(results: Results, field_name: str) -> np.ndarray:
    """Return one field [n] of `results`."""
    return np.array([getattr(result, field_name) for result in results])
