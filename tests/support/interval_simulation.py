"""Simulates cohorts, to measure how often the 95% intervals contain the true value.

Each patient has one class, and 1 to `max_images` images. An image's logits are `margin` for its
class, plus noise of which the fraction `correlation` is common to the patient's images.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from bach_jax.stats import intervals
from bach_jax.stats.differences import estimate_paired_difference

# Models to compare with: the correlation of their noise with the first's, and their margin's ratio.
_BASELINES = {"similar": (0.98, 0.95), "dissimilar": (0.5, 0.6)}


class Scenario(NamedTuple):
    patients: int
    classes: int
    max_images: int
    correlation: float
    margin: float


def simulate_cohort(scenario: Scenario, rng: np.random.Generator) -> dict[str, tuple[float, list]]:
    """Each metric of one cohort, with its interval. The last class is the most frequent."""
    count, classes, max_images, correlation, margin = scenario
    patient_labels = np.minimum(np.arange(count) % (classes + 1), classes - 1)
    patients = np.repeat(np.arange(count), rng.integers(1, max_images + 1, count))
    labels = patient_labels[patients]

    def draw_noise() -> np.ndarray:
        common = rng.normal(0, np.sqrt(correlation), (count, classes))[patients]
        return common + rng.normal(0, np.sqrt(1 - correlation), common.shape)

    signal, noise = margin * np.eye(classes)[labels], draw_noise()
    probabilities = softmax(signal + noise, axis=1)
    predicted, confidence = probabilities.argmax(axis=1), probabilities.max(axis=1)
    hits, is_first = predicted == labels, labels == 0
    aucs = [
        intervals.estimate_auc(labels == i, probabilities[:, i], patients) for i in range(classes)
    ]
    estimate = intervals.estimate_proportion
    estimates = {
        "accuracy": estimate(hits, np.ones(len(hits)), patients),
        "balanced accuracy": intervals.estimate_balanced_proportion(hits, labels, patients),
        "sensitivity": estimate(is_first & hits, is_first, patients),
        "specificity": estimate(~is_first & (predicted != 0), ~is_first, patients),
        "AUC": aucs[0],
        "mean AUC": intervals.average_aucs(aucs),
    }
    metrics = {
        name: (result.value, result.compute_interval()) for name, result in estimates.items()
    }
    gaps, bins = confidence - hits, np.minimum(10 * confidence, 9).astype(int)
    metrics["calibration error"] = (
        np.abs(np.bincount(bins, gaps)).sum() / len(gaps),
        intervals.compute_calibration_interval(gaps, bins, patients, estimates["accuracy"]),
    )
    for name, (similarity, ratio) in _BASELINES.items():
        logits = ratio * signal + similarity * noise + np.sqrt(1 - similarity**2) * draw_noise()
        gain = 1.0 * hits - (logits.argmax(axis=1) == labels)
        difference = estimate_paired_difference(gain, labels, patients)
        for key in ("accuracy", "balanced_accuracy"):
            title = f"{key.replace('_', ' ')} minus {name} model's"
            metrics[title] = difference[key], difference[f"{key}_interval"]
    return metrics


def measure_coverage(scenario: Scenario, cohort_count: int) -> dict[str, tuple[float, float]]:
    """For each metric, the fraction of intervals that contain the truth, and their mean width."""
    rng = np.random.default_rng(0)
    true_metrics = simulate_cohort(scenario._replace(patients=100_000, max_images=1), rng)
    cohorts = [simulate_cohort(scenario, rng) for _ in range(cohort_count)]
    coverage = {}
    for name, (truth, _) in true_metrics.items():
        low, high = np.array([metrics[name][1] for metrics in cohorts]).T
        coverage[name] = np.mean((low <= truth) & (truth <= high)), np.mean(high - low)
    return coverage


def measure_scenarios(patient_count: int, cohort_count: int) -> dict[str, np.ndarray]:
    """For each metric, [scenarios, (coverage, mean width)]."""
    clusters = ((1, 0.0), (20, 0.3), (20, 0.9))
    results = [
        measure_coverage(Scenario(patient_count, classes, *cluster, margin), cohort_count)
        for classes, cluster, margin in itertools.product((2, 4), clusters, (1.0, 2.5))
    ]
    return {name: np.array([result[name] for result in results]) for name in results[0]}
