"""Statistics of right-censored `times` [n]. The boolean `events` [n] is False where censored.

SciPy's statistics and statsmodels are imported in the functions, because prediction needs neither.
"""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np

from bach_jax.stats.jackknife import Statistic, create_statistic

_MAX_PAIRS_PER_CHUNK = 2**22  # bounds memory, for a cohort of any size


class SurvivalCurve(NamedTuple):
    """A Kaplan-Meier estimate with its pointwise 95% band. Each step holds from its time on."""

    times: np.ndarray  # [steps], starting at 0
    survival: np.ndarray  # [steps]
    lower: np.ndarray  # [steps]
    upper: np.ndarray  # [steps]
    censored_times: np.ndarray
    all_times: np.ndarray  # [n], for the numbers at risk

    def find_median_times(self) -> list[float | None]:
        """Return the median time and its two limits, each None if its curve stays above 0.5."""
        masks = (curve <= 0.5 + 1e-9 for curve in (self.survival, self.lower, self.upper))
        return [float(self.times[mask][0]) if mask.any() else None for mask in masks]


def compute_cumulative_hazard(
    times: np.ndarray, events: np.ndarray, query_times: np.ndarray
) -> np.ndarray:
    """Return the Nelson-Aalen estimate at each of `query_times`."""
    event_times, event_counts = np.unique(times[events], return_counts=True)
    at_risk_counts = len(times) - np.searchsorted(np.sort(times), event_times)
    hazards = np.cumsum([0, *(event_counts / at_risk_counts)])
    return hazards[np.searchsorted(event_times, query_times, side="right")]


def estimate_concordance(
    times: np.ndarray,
    events: np.ndarray,
    risks: np.ndarray,
    patients: np.ndarray,
    strata: np.ndarray,
) -> Statistic | None:
    """Harrell's C-index over the pairs within each of `strata` [n]. None without such a pair.

    As in lifelines and scikit-survival, tied risks count half, and an event precedes a censoring
    at the same time.
    """
    totals, by_patient = np.zeros(2), np.zeros((2, patients.max() + 1))
    for stratum in np.unique(strata[events]):
        members = np.flatnonzero(strata == stratum)
        cases = members[events[members]]
        chunk_count = math.ceil(len(cases) * len(members) / _MAX_PAIRS_PER_CHUNK)
        for rows in np.array_split(cases, chunk_count):
            gaps = times[members] - times[rows, None]
            is_comparable = (gaps > 0) | ((gaps == 0) & ~events[members])
            differences = risks[rows, None] - risks[members]
            concordance = (1 + np.sign(differences)) / 2
            pairs = np.stack([concordance * is_comparable, is_comparable])
            totals += pairs.sum(axis=(1, 2))
            is_other_patient = patients[rows, None] != patients[members]
            np.add.at(by_patient.T, patients[rows], pairs.sum(axis=2).T)
            np.add.at(by_patient.T, patients[members], (pairs * is_other_patient).sum(axis=1).T)
    with np.errstate(invalid="ignore"):
        value, replicates = np.divide(*totals), np.divide(*(totals[:, None] - by_patient))
    return create_statistic(float(value), replicates, (0, 1), len(set(patients[events])))


def estimate_survival_curve(times: np.ndarray, events: np.ndarray) -> SurvivalCurve:
    """The band is Greenwood's on the log-log scale, and equals the curve where that is 0 or 1."""
    from scipy import stats

    curve = stats.ecdf(_create_censored_data(times, events)).sf
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # for those limits
        band = curve.confidence_interval(method="log-log")
    survival, lower, upper = (
        np.append(1, np.where(np.isnan(x.probabilities), curve.probabilities, x.probabilities))
        for x in (curve, band.low, band.high)
    )
    return SurvivalCurve(
        np.append(0, curve.quantiles), survival, lower, upper, times[~events], times
    )


def compare_survival(times: np.ndarray, events: np.ndarray, is_high: np.ndarray) -> dict[str, Any]:
    """Return the log-rank test, and Cox's hazard ratio of the group `is_high` [n] to the rest."""
    from scipy import stats
    from statsmodels.duration.hazard_regression import PHReg

    metrics: dict[str, Any] = dict.fromkeys(
        ("log_rank_statistic", "log_rank_p", "hazard_ratio", "hazard_ratio_interval")
    )
    groups = is_high, ~is_high
    # Whether each group has an event while the other is at risk. If not, the ratio is 0 or ∞.
    is_informative = [
        times[group & events].min(initial=np.inf) <= times[~group].max(initial=-np.inf)
        for group in groups
    ]
    if any(is_informative):
        with np.errstate(invalid="ignore"):
            test = stats.logrank(*(_create_censored_data(times[x], events[x]) for x in groups))
        if np.isfinite(test.statistic):
            metrics["log_rank_statistic"] = float(test.statistic**2)
            metrics["log_rank_p"] = float(test.pvalue)
    if all(is_informative):
        fit = PHReg(times, is_high[:, None].astype(float), events.astype(int), ties="efron").fit()
        metrics["hazard_ratio"] = float(np.exp(fit.params[0]))
        metrics["hazard_ratio_interval"] = np.exp(fit.conf_int()[0]).tolist()
    return metrics


def _create_censored_data(times: np.ndarray, events: np.ndarray) -> Any:
    from scipy import stats

    return stats.CensoredData.right_censored(times, ~events)
