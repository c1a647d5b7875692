"""95% confidence intervals in which patients, not their images, are the independent units.

Proportions follow Korn and Graubard (1998). The AUC has Obuchowski's (1997) variance on the logit
scale, and Newcombe's (2006) score interval where that variance is zero or undefined.
In every signature, `patients` [images] holds each image's patient index, counted from 0.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from scipy.special import betaincinv, expit, logit, ndtri, stdtrit

UPPER_QUANTILE = 0.975
NORMAL_QUANTILE = float(ndtri(UPPER_QUANTILE))
EPSILON = 1e-12  # smaller differences are rounding errors


@dataclasses.dataclass(frozen=True)
class Proportion:
    """A weighted proportion of observations that are clustered in patients."""

    value: float
    influences: np.ndarray  # [patients]: their squares sum to the variance of `value`
    weights: np.ndarray  # [patients]: each patient's fraction of the denominator
    observation_count: float
    max_sample_size: float  # Kish's size, ignoring clusters

    @property
    def patient_count(self) -> int:
        return int(np.count_nonzero(self.weights))

    def compute_effective_size(self, unit_variance: float, influences: np.ndarray) -> float:
        """The sample size over the design effect, adjusted for the degrees of freedom.

        `unit_variance` is that of one observation, and `influences` [patients] those of the mean.
        """
        standard_error = np.linalg.norm(influences)
        if standard_error < EPSILON:
            # The design effect is undefined, so assume perfect correlation within a patient.
            return float(1 / np.square(self.weights).sum())
        count = self.observation_count
        size = unit_variance / standard_error**2 * count / (count - 1)
        nominal, actual = stdtrit([count - 1, self.patient_count - 1], UPPER_QUANTILE)
        return float(min(size * (nominal / actual) ** 2, self.max_sample_size))

    def compute_interval(self) -> list[float] | None:
        """Clopper and Pearson's interval at the effective size. None for a single patient."""
        if len(self.weights) < 2:
            return None
        size = self.compute_effective_size(self.value * (1 - self.value), self.influences)
        hits, misses = size * self.value, size * (1 - self.value)
        low = betaincinv(hits, misses + 1, 1 - UPPER_QUANTILE) if hits > 0 else 0
        high = betaincinv(hits + 1, misses, UPPER_QUANTILE) if misses > 0 else 1
        return [float(low), float(high)]


@dataclasses.dataclass(frozen=True)
class Auc:
    """The area under a ROC curve, or the mean of several."""

    value: float
    influences: np.ndarray  # [patients]: their squares sum to the variance of `value`
    patient_counts: tuple[float, float]  # with positive and with negative images, ascending

    @property
    def sample_size(self) -> float:
        """The smaller class limits how well the variance is known."""
        return self.patient_counts[0]

    def compute_interval(self) -> list[float] | None:
        """None for a single patient."""
        if len(self.influences) < 2:
            return None
        standard_error = np.linalg.norm(self.influences)
        if standard_error < EPSILON or self.sample_size < 2:
            return [self._find_score_limit(0), self._find_score_limit(1)]
        quantile = stdtrit(self.sample_size - 1, UPPER_QUANTILE)
        margin = quantile * standard_error / (self.value * (1 - self.value))
        return expit(logit(self.value) + np.array([-margin, margin])).tolist()

    def _find_score_limit(self, bound: int) -> float:
        """Newcombe's method 5, between `value` and `bound`, with one observation per patient."""
        if abs(self.value - bound) < EPSILON:
            return float(bound)
        smaller, larger = self.patient_counts

        def compute_excess(area: float) -> float:
            shape = (1 - area) / (2 - area) + area / (1 + area)
            variance = area * (1 - area) * (1 + ((smaller + larger) / 2 - 1) * shape)
            return abs(area - self.value) - NORMAL_QUANTILE * np.sqrt(variance / smaller / larger)

        return find_root(compute_excess, np.clip(self.value, EPSILON, 1 - EPSILON), bound)


class Estimate(Protocol):
    @property
    def value(self) -> float: ...

    def compute_interval(self) -> list[float] | None: ...


def format_estimates(**estimates: Estimate | None) -> dict[str, Any]:
    """Store each estimate's value under `<name>`, and its interval under `<name>_interval`."""
    metrics: dict[str, Any] = {}
    for name, estimate in estimates.items():
        metrics[name] = estimate.value if estimate else None
        metrics[f"{name}_interval"] = estimate.compute_interval() if estimate else None
    return metrics


def find_root(function: Callable[[float], float], start: float, stop: float) -> float:
    from scipy.optimize import brentq  # slow to import, and prediction does not need it

    return float(brentq(function, start, stop))


def estimate_proportion(
    hits: np.ndarray, totals: np.ndarray, patients: np.ndarray, weights: np.ndarray | float = 1.0
) -> Proportion | None:
    """The weighted sum of `hits` [images] over that of `totals` [images]; None if that is 0."""
    patient_hits = np.bincount(patients, hits * weights)
    patient_totals = np.bincount(patients, totals * weights)
    if not (total := patient_totals.sum()):
        return None
    value = float(patient_hits.sum() / total)
    patient_count = int(np.count_nonzero(patient_totals))
    correction = np.sqrt(patient_count / max(patient_count - 1, 1))  # Bessel's
    return Proportion(
        value,
        influences=correction * (patient_hits - value * patient_totals) / total,
        weights=patient_totals / total,
        observation_count=float(totals.sum()),
        max_sample_size=float(total**2 / np.sum(totals * np.square(weights))),
    )


def compute_class_weights(labels: np.ndarray) -> np.ndarray:
    """[images]: weights under which every class in `labels` [images] counts equally."""
    return 1 / np.bincount(labels)[labels]


def estimate_balanced_proportion(
    hits: np.ndarray, labels: np.ndarray, patients: np.ndarray
) -> Proportion | None:
    """The mean of `hits` [images] within each class that is present, averaged over classes."""
    return estimate_proportion(hits, np.ones(len(hits)), patients, compute_class_weights(labels))


def estimate_auc(is_positive: np.ndarray, scores: np.ndarray, patients: np.ndarray) -> Auc | None:
    """None unless the boolean `is_positive` [images] has both values."""
    if is_positive.all() or not is_positive.any():
        return None
    # An image's placement is the fraction of the other class that scores lower. Ties count half.
    placements = np.zeros(len(scores))
    for members in (is_positive, ~is_positive):
        others = np.sort(scores[~members])
        counts = [np.searchsorted(others, scores[members], side) for side in ("left", "right")]
        placements[members] = np.mean(counts, axis=0) / len(others)
    positives = estimate_proportion(placements * is_positive, is_positive, patients)
    negatives = estimate_proportion((1 - placements) * ~is_positive, ~is_positive, patients)
    assert positives and negatives
    smaller, larger = sorted((positives.patient_count, negatives.patient_count))
    return Auc(positives.value, positives.influences + negatives.influences, (smaller, larger))


def average_aucs(estimates: Sequence[Auc | None]) -> Auc | None:
    """The mean of the AUCs that are defined, on the same patients."""
    if not (defined := list(filter(None, estimates))):
        return None
    smaller, larger = np.mean([auc.patient_counts for auc in defined], axis=0)
    return Auc(
        float(np.mean([auc.value for auc in defined])),
        np.mean([auc.influences for auc in defined], axis=0),
        (smaller, larger),
    )


def compute_calibration_interval(
    gaps: np.ndarray, bins: np.ndarray, patients: np.ndarray, accuracy: Proportion
) -> list[float] | None:
    """Return a conservative bound on the calibration error. `gaps` [images] = confidence - hit.

    Sampling noise biases the error upwards, since it sums absolute values. Its distance from the
    true value is at most the sum of the bins' absolute errors, whose 95th percentile is the margin.
    """
    if (limits := accuracy.compute_interval()) is None:
        return None
    sums = np.zeros((len(accuracy.weights), bins.max() + 1))
    np.add.at(sums, (patients, bins), gaps / len(gaps))
    residuals = sums - np.outer(accuracy.weights, sums.sum(axis=0))
    noise = np.random.default_rng(0).multivariate_normal(
        np.zeros(sums.shape[1]), residuals.T @ residuals, size=4000, check_valid="ignore"
    )
    # The accuracy's margin is a lower bound, which applies if the patients have no variance.
    margins = [abs(limit - accuracy.value) for limit in limits]
    margin = max(np.percentile(np.abs(noise).sum(axis=1), 95), *margins)
    error = np.abs(sums.sum(axis=0)).sum()
    return [float(max(error - margin, 0)), float(min(error + margin, 1))]
