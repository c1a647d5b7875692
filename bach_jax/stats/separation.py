"""Measures how well a variable agrees between slides that are neighbors in feature space."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

NEIGHBOR_COUNT = 5
MIN_PATIENT_COUNT = 8


class Separation(NamedTuple):
    score: float  # 0 is chance, and 1 is the best agreement that the values allow
    standard_error: float
    patient_count: int

    def exceeds(self, other: Separation | None = None) -> bool:
        """A two-sided test at 5% against `other`, or else against chance."""
        score, standard_error, _ = other or (0, 0, 0)
        return self.score - score > 1.96 * math.hypot(self.standard_error, standard_error)


def measure_separation(
    similarities: np.ndarray, patients: np.ndarray, values: np.ndarray, is_numeric: bool
) -> Separation | None:
    """Return (chance - observed) / (chance - best) of the disagreement between neighbors.

    `similarities` is [slides, slides]. `patients` has integer codes, and `values` has numbers or
    category codes, with NaN where missing. Disagreement is a mismatch of categories, or the squared
    difference of ranks. A patient's own slides are never neighbors, and patients have equal weight.
    The result is None if too few patients remain.
    """
    is_used = ~np.isnan(values)
    if not is_numeric:  # a category of one patient can never agree
        pairs = np.unique(np.column_stack([values, patients])[is_used], axis=0)
        categories, counts = np.unique(pairs[:, 0], return_counts=True)
        is_used &= np.isin(values, categories[counts > 1])
    _, patients, slide_counts = np.unique(
        patients[is_used], return_inverse=True, return_counts=True
    )
    values = values[is_used]
    if len(slide_counts) < MIN_PATIENT_COUNT or not np.ptp(values):
        return None

    ranks = stats.rankdata(values).astype(np.float32)
    distances = np.square(ranks[:, None] - ranks)
    distances = distances if is_numeric else np.sign(distances)
    is_other = patients[:, None] != patients
    # Shuffling breaks ties at random: files are often named, and so ordered, by their hospital.
    order = np.random.default_rng(0).permutation(len(values))
    candidates = np.where(is_other, -similarities[np.ix_(is_used, is_used)], np.inf)[:, order]
    neighbors = order[np.argpartition(candidates, NEIGHBOR_COUNT)[:, :NEIGHBOR_COUNT]]
    observed = np.take_along_axis(distances, neighbors, axis=1)
    best = np.partition(np.where(is_other, distances, np.inf), NEIGHBOR_COUNT)[:, :NEIGHBOR_COUNT]

    # As in Cohen's kappa, chance uses how often each slide is a neighbor.
    weights = 1 / slide_counts[patients]
    frequencies = np.bincount(neighbors.ravel(), weights.repeat(NEIGHBOR_COUNT), len(values))
    chance = (distances * is_other) @ frequencies / (is_other @ frequencies)
    ranges = chance - best.mean(axis=1)
    if (total_range := weights @ ranges) <= 0:
        return None
    score = weights @ (chance - observed.mean(axis=1)) / total_range

    # Each pair's residual counts for both of its patients, since pairs that share one correlate.
    column_means = weights @ distances / weights.sum()
    column_effects = column_means - np.average(column_means, weights=frequencies)
    residuals = (chance - score * ranges)[:, None] + column_effects[neighbors] - observed
    residuals *= weights[:, None] / NEIGHBOR_COUNT
    sums = np.bincount(patients, residuals.sum(axis=1))
    sums += np.bincount(patients[neighbors].ravel(), residuals.ravel(), len(sums))
    return Separation(float(score), float(np.linalg.norm(sums) / total_range), len(sums))
