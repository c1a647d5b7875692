"""The task of predicting the risk of an event from right-censored follow-up times."""

import collections
import dataclasses
from collections.abc import Sequence
from statistics import fmean
from typing import Any, ClassVar

import numpy as np

from bach_jax.stats import survival
from bach_jax.stats.jackknife import Statistic
from bach_jax.tasks.results import Failure, SampleResult, get_group_indices
from bach_jax.tasks.scalar import Results, ScalarTask, compute_scores, get_column
from bach_jax.tasks.task import Estimates, Labeled, Metrics, Row, select_estimates

_MAX_LOG_HAZARD_RATIO = 10.0  # above it the loss grows linearly, so that it cannot overflow


class Survival(ScalarTask):
    """Proportional hazards, with the training cohort's Nelson-Aalen estimate as the baseline.

    A target is [the baseline's cumulative hazard at the sample's time, event], and a score is a log
    hazard ratio. Unlike Cox's partial likelihood, this loss does not couple a batch's examples.
    """

    sides = ("low risk", "high risk")
    primary_metric = ranking_metric = "c_index"
    metric_names: ClassVar = {"c_index": "C-index"}
    has_cut = True

    def fit_units(self, training_samples: Sequence[Labeled]) -> tuple[float, float]:
        return 0.0, 1.0

    def encode_targets(
        self, samples: Sequence[Labeled], training_samples: Sequence[Labeled]
    ) -> np.ndarray:
        times, events = _parse_outcomes(samples)
        hazards = survival.compute_cumulative_hazard(*_parse_outcomes(training_samples), times)
        return np.stack([hazards, events], axis=1).astype(np.float32)

    def get_strata(self, samples: Sequence[Labeled]) -> np.ndarray:
        events = _parse_outcomes(samples)[1]
        return (events & ~events.all()).astype(np.int32)  # numbered from 0, even if all are events

    def compute_score_losses(self, scores: Any, targets: Any) -> Any:
        xp = scores.__array_namespace__()
        clipped = xp.minimum(scores, _MAX_LOG_HAZARD_RATIO)
        return targets[:, 0] * xp.exp(clipped) * (1 + scores - clipped) - targets[:, 1] * scores

    def compute_score_gradients(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return targets[:, 0] * np.exp(np.minimum(scores, _MAX_LOG_HAZARD_RATIO)) - targets[:, 1]

    def linearize_targets(self, targets: np.ndarray) -> np.ndarray:
        """The martingale residuals over the mean curvature: one Newton step from a score of 0."""
        return (targets[:, 1] - targets[:, 0]) / max(targets[:, 0].mean(), 1e-6)

    def compute_ranking_score(self, logits: np.ndarray, targets: np.ndarray) -> float:
        """The cumulative hazard orders the samples as their times do."""
        indices, events = np.arange(len(targets)), targets[:, 1] > 0
        estimate = survival.estimate_concordance(
            targets[:, 0], events, compute_scores(logits), indices, np.zeros_like(indices)
        )
        return estimate.value if estimate else 0.5

    def estimate_metrics(self, results: Results) -> Estimates:
        return {"c_index": self.estimate_within_sites(results, [""] * len(results))}

    def estimate_within_sites(self, results: Results, sites: Sequence[str]) -> Statistic | None:
        """Compare only the patients that one model scored, in one fold of one run."""
        by_stratum = collections.defaultdict(list)
        for result, site in zip(results, sites, strict=True):
            by_stratum[result.seed, result.fold, site].append(result)
        pooled = list(map(self.pool_by_patient, by_stratum.values()))
        patients = [patient for stratum in pooled for patient in stratum]
        strata = np.repeat(np.arange(len(pooled)), list(map(len, pooled)))
        return survival.estimate_concordance(
            *_get_outcomes(patients), get_group_indices(patients), strata
        )

    def compute_summary(self, results: Results) -> Metrics:
        return super().compute_summary(results) | _count_cases(self.pool_by_patient(results))

    def compute_additional_metrics(self, results: Results) -> Metrics:
        times, events, risks = _get_outcomes(self.pool_by_patient(results))
        risk_groups = {}
        for name, curve in self.compute_survival_curves(results).items():
            median_time, *interval = curve.find_median_times()
            risk_groups[name] = {
                "cases": len(curve.all_times),
                "events": len(curve.all_times) - len(curve.censored_times),
                "median_time": median_time,
                "median_time_interval": interval,
            }
        return survival.compare_survival(times, events, risks > 0) | {"risk_groups": risk_groups}

    def count_labels(self, samples: Sequence[Labeled]) -> Metrics:
        return super().count_labels(samples) | {"events": int(_parse_outcomes(samples)[1].sum())}

    def select_public_metrics(self, metrics: Metrics) -> Metrics:
        return super().select_public_metrics(metrics) | select_estimates(metrics, ["hazard_ratio"])

    def compute_survival_curves(self, results: Results) -> dict[str, survival.SurvivalCurve]:
        """Return the Kaplan-Meier curve of each risk group that has a patient."""
        times, events, risks = _get_outcomes(self.pool_by_patient(results))
        return {
            name: survival.estimate_survival_curve(times[members], events[members])
            for name, members in zip(self.classes, (risks <= 0, risks > 0), strict=True)
            if members.any()
        }

    def pool_by_patient(self, results: Results) -> list[SampleResult]:
        """Samples with different outcomes, such as those of two surgeries, are not pooled."""
        by_case = collections.defaultdict(list)
        for result in results:
            by_case[result.patient or result.index, result.observed, result.event].append(result)
        return [
            dataclasses.replace(members[0], value=fmean(get_column(members, "value")))
            for members in by_case.values()
        ]

    def format_prediction(self, probabilities: np.ndarray, value: float | None) -> Row:
        return {"risk": value, "risk_group": self.classes[bool(value and value > 0)]}

    def describe_output(self) -> str:
        return "the risk, a log hazard ratio against the median training patient"

    def format_label(self, result: SampleResult | Failure) -> Row:
        return {"time": result.observed, "event": int(bool(result.event))}


def _parse_outcomes(samples: Sequence[Labeled]) -> tuple[np.ndarray, np.ndarray]:
    times = np.array([float(sample.label) for sample in samples])
    return times, np.array([sample.event for sample in samples], bool)


def _get_outcomes(results: Results) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the times, the events and the risks."""
    times, events, risks = (get_column(results, name) for name in ("observed", "event", "value"))
    return times, events.astype(bool), risks


def _count_cases(patients: Results) -> Metrics:
    return {"cases": len(patients), "events": sum(bool(patient.event) for patient in patients)}
