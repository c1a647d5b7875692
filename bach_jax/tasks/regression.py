"""The task of predicting a continuous value."""

import collections
import dataclasses
from collections.abc import Sequence
from statistics import fmean
from typing import Any, ClassVar

import numpy as np

from bach_jax.stats import agreement
from bach_jax.stats.intervals import format_estimates
from bach_jax.stats.jackknife import Statistic
from bach_jax.tasks.results import Failure, SampleResult, get_group_indices
from bach_jax.tasks.scalar import Results, ScalarTask, compute_scores, get_column
from bach_jax.tasks.task import Estimates, Labeled, Metrics, Row


class Regression(ScalarTask):
    """A target is the value, standardized with the mean and deviation of the training samples."""

    sides = ("low", "high")
    primary_metric = ranking_metric = "pearson_r"
    metric_names: ClassVar = {
        "pearson_r": "Pearson's r",
        "spearman_r": "Spearman's rho",
        "r_squared": "R²",
        "mean_absolute_error": "Mean absolute error",
        "root_mean_squared_error": "Root mean squared error",
    }

    def fit_units(self, training_samples: Sequence[Labeled]) -> tuple[float, float]:
        values = _parse_values(training_samples)
        return float(values.mean()), float(values.std()) or 1.0

    def encode_targets(
        self, samples: Sequence[Labeled], training_samples: Sequence[Labeled]
    ) -> np.ndarray:
        mean, std = self.fit_units(training_samples)
        return ((_parse_values(samples) - mean) / std).astype(np.float32)

    def get_strata(self, samples: Sequence[Labeled]) -> np.ndarray:
        values = _parse_values(samples)
        is_high = values > np.median(values)
        # If most values equal the maximum, none exceeds the median.
        return (is_high if is_high.any() else values > values.min()).astype(np.int32)

    def compute_score_losses(self, scores: Any, targets: Any) -> Any:
        return (scores - targets) ** 2 / 2

    def compute_score_gradients(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return scores - targets

    def linearize_targets(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def compute_ranking_score(self, logits: np.ndarray, targets: np.ndarray) -> float:
        scores, patients = compute_scores(logits).astype(float), np.arange(len(targets))
        estimate = agreement.estimate_correlation(targets.astype(float), scores, patients)
        return estimate.value if estimate else 0.0

    def estimate_metrics(self, results: Results) -> Estimates:
        from scipy.stats import rankdata  # slow to import, and prediction does not need it

        observed, predicted = get_column(results, "observed"), get_column(results, "value")
        patients, errors = get_group_indices(results), predicted - observed
        ranks = rankdata(observed), rankdata(predicted)
        return {
            "pearson_r": agreement.estimate_correlation(observed, predicted, patients),
            "spearman_r": agreement.estimate_correlation(*ranks, patients),
            "r_squared": agreement.estimate_r_squared(observed, predicted, patients),
            "mean_absolute_error": agreement.estimate_mean_error(errors, patients, power=1),
            "root_mean_squared_error": agreement.estimate_mean_error(errors, patients, power=2),
        }

    def estimate_within_sites(self, results: Results, sites: Sequence[str]) -> Statistic | None:
        """The correlation of the deviations from each site's means."""
        indices = np.unique(sites, return_inverse=True)[1]
        observed, predicted = (
            values - (np.bincount(indices, values) / np.bincount(indices))[indices]
            for values in (get_column(results, "observed"), get_column(results, "value"))
        )
        return agreement.estimate_correlation(observed, predicted, get_group_indices(results))

    def compute_additional_metrics(self, results: Results) -> Metrics:
        if not (patients := [pooled for pooled in self.pool_by_patient(results) if pooled.patient]):
            return {"patients": None}
        estimates = format_estimates(**self.estimate_metrics(patients))
        return {"patients": {"patients": len(patients), **estimates}}

    def pool_by_patient(self, results: Results) -> list[SampleResult]:
        """A patient's observed value is also the mean over the samples."""
        by_patient = collections.defaultdict(list)
        for result in results:
            by_patient[result.patient or result.index].append(result)
        return [
            dataclasses.replace(
                members[0],
                value=fmean(get_column(members, "value")),
                observed=fmean(get_column(members, "observed")),
            )
            for members in by_patient.values()
        ]

    def format_prediction(self, probabilities: np.ndarray, value: float | None) -> Row:
        return {"value": value}

    def describe_output(self) -> str:
        return "the predicted value"

    def format_label(self, result: SampleResult | Failure) -> Row:
        return {"label": result.observed}


def _parse_values(samples: Sequence[Labeled]) -> np.ndarray:
    return np.array([float(sample.label) for sample in samples])
