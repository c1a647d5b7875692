"""The agreement between observed and predicted values [n], with intervals over `patients` [n]."""

import math

import numpy as np

from bach_jax.stats.intervals import EPSILON
from bach_jax.stats.jackknife import Statistic, estimate_from_sums


def estimate_correlation(
    observed: np.ndarray, predicted: np.ndarray, patients: np.ndarray
) -> Statistic | None:
    """Pearson's r. None if either variable is constant."""
    if not (np.ptp(observed) and np.ptp(predicted)):
        return None
    x, y = ((values - values.mean()) / values.std() for values in (observed, predicted))

    def compute(*sums: np.ndarray) -> np.ndarray:
        count, sum_x, sum_y, sum_xx, sum_yy, sum_xy = sums
        variances = (sum_xx - sum_x**2 / count) * (sum_yy - sum_y**2 / count)
        variances = np.where(variances > EPSILON, variances, np.nan)
        return (sum_xy - sum_x * sum_y / count) / np.sqrt(variances)

    terms = np.stack([np.ones(len(x)), x, y, x * x, y * y, x * y])
    return estimate_from_sums(compute, terms, patients, (-1, 1))


def estimate_mean_error(errors: np.ndarray, patients: np.ndarray, power: int) -> Statistic | None:
    """The mean absolute error for `power=1`, and the root mean squared error for `power=2`."""
    terms = np.stack([np.ones(len(errors)), np.abs(errors) ** power])
    return estimate_from_sums(
        lambda count, total: (total / count) ** (1 / power), terms, patients, (0, math.inf)
    )


def estimate_r_squared(
    observed: np.ndarray, predicted: np.ndarray, patients: np.ndarray
) -> Statistic | None:
    """The coefficient of determination. None if `observed` is constant."""
    if not np.ptp(observed):
        return None
    x, errors = (observed - observed.mean(), observed - predicted) / observed.std()

    def compute(*sums: np.ndarray) -> np.ndarray:
        count, sum_x, sum_xx, squared_error = sums
        variance = sum_xx - sum_x**2 / count
        return 1 - squared_error / np.where(variance > EPSILON, variance, np.nan)

    terms = np.stack([np.ones(len(x)), x, x * x, errors**2])
    return estimate_from_sums(compute, terms, patients, (-math.inf, 1))


def estimate_kappa(
    observed: np.ndarray, predicted: np.ndarray, patients: np.ndarray, power: int
) -> Statistic | None:
    """Cohen's kappa of integer grades: linearly weighted for `power=1`, quadratically for 2."""
    grades = np.arange(max(observed.max(), predicted.max()) + 1)
    costs = np.abs(grades[:, None] - grades) ** power

    def compute(disagreement: np.ndarray, *counts: np.ndarray) -> np.ndarray:
        rows, columns = np.split(np.array(counts), 2)
        expected = np.einsum("i...,ij,j...->...", rows, costs, columns) / rows.sum(axis=0)
        return 1 - disagreement / expected

    one_hot = [grades[:, None] == values for values in (observed, predicted)]
    return estimate_from_sums(
        compute, np.vstack([costs[observed, predicted], *one_hot]), patients, (-1, 1)
    )
