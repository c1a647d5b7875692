"""95% confidence intervals of smooth statistics, from the delete-one-patient jackknife.

`patients` [n] holds each observation's patient index, counted from 0.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from scipy.special import expit, logit, stdtrit

from bach_jax.stats.intervals import EPSILON, UPPER_QUANTILE, Auc

type Bounds = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class Statistic:
    value: float
    influences: np.ndarray  # [patients]: their squares sum to the variance of `value`
    bounds: Bounds  # of the values that the statistic can take
    sample_size: float  # the number of patients that limits how well the variance is known
    max_magnitude: float = math.inf  # clips the interval without changing its scale

    def compute_interval(self) -> list[float] | None:
        """A t interval on a scale that keeps it within `bounds`, such as Fisher's z."""
        if len(self.influences) < 2:
            return None
        return np.clip(self._compute_limits(), -self.max_magnitude, self.max_magnitude).tolist()

    def _compute_limits(self) -> np.ndarray:
        low, high = self.bounds
        quantile = stdtrit(max(self.sample_size - 1, 1), UPPER_QUANTILE)
        margins = np.array([-1, 1]) * quantile * np.linalg.norm(self.influences)
        if math.isfinite(high - low):
            return low + (high - low) * self._transform_by_logit(margins / (high - low))
        bound = low if math.isfinite(low) else high
        if math.isfinite(bound) and abs(distance := self.value - bound) > EPSILON:
            return bound + distance * np.exp(np.clip(margins / distance, -30, 30))
        return self.value + margins

    def _transform_by_logit(self, margins: np.ndarray) -> np.ndarray:
        """`margins` [2] and the returned limits [2] are fractions of the range of `bounds`."""
        fraction = (self.value - self.bounds[0]) / (self.bounds[1] - self.bounds[0])
        # At a bound the variance is 0, so this is Clopper and Pearson's limit for no errors.
        limit = (1 - UPPER_QUANTILE) ** (1 / self.sample_size)
        if min(fraction, 1 - fraction) < EPSILON:
            return np.array([limit, 1] if fraction > 0.5 else [0, 1 - limit])
        return expit(logit(fraction) + margins / (fraction * (1 - fraction)))


def estimate_from_sums(
    compute: Callable[..., np.ndarray], terms: np.ndarray, patients: np.ndarray, bounds: Bounds
) -> Statistic | None:
    """Estimate `compute(*terms.sum(axis=1))`, where `terms` is [k, n]. None if it is not finite."""
    sums = np.stack([np.bincount(patients, row) for row in terms])
    totals = sums.sum(axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        value, replicates = compute(*totals), compute(*(totals[:, None] - sums))
    return create_statistic(float(value), replicates, bounds, len(replicates))


def create_statistic(
    value: float, replicates: np.ndarray, bounds: Bounds, sample_size: float
) -> Statistic | None:
    """`replicates` [patients] are the values without each patient, or NaN where undefined."""
    if not math.isfinite(value):
        return None
    replicates = np.where(np.isfinite(replicates), replicates, value)
    influences = (replicates.mean() - replicates) * np.sqrt(1 - 1 / len(replicates))
    return Statistic(float(np.clip(value, *bounds)), influences, bounds, sample_size)


def subtract_estimates(
    first: Statistic | Auc | None, second: Statistic | Auc | None
) -> Statistic | None:
    """Return the paired difference of two estimates on the same patients."""
    if first is None or second is None:
        return None
    influences = first.influences - second.influences
    sample_size = min(first.sample_size, second.sample_size)
    max_difference = 1.0
    if isinstance(first, Statistic):
        max_difference = min(first.bounds[1] - first.bounds[0], first.max_magnitude)
    unbounded = (-math.inf, math.inf)
    return Statistic(first.value - second.value, influences, unbounded, sample_size, max_difference)
