"""The metrics of `Classification`. All values are fractions, or None where undefined.

The key `photos` counts samples of any type. It keeps the name that metrics.json documents.
"""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from bach_jax.stats.intervals import (
    Auc,
    Estimate,
    average_aucs,
    compute_calibration_interval,
    compute_class_weights,
    estimate_auc,
    estimate_balanced_proportion,
    estimate_proportion,
    format_estimates,
)
from bach_jax.tasks.class_order import Ranks, find_cancer_classes, has_bach_names
from bach_jax.tasks.patients import pool_patients
from bach_jax.tasks.results import Failure, SampleResult, get_group_indices
from bach_jax.tasks.task import Metrics

Results = Sequence[SampleResult]


def compute_accuracies(results: Results) -> Metrics:
    """Return the accuracies over samples, over windows and over center windows."""
    if not results:
        undefined = format_estimates(accuracy=None, balanced_accuracy=None, auc=None)
        return {**undefined, "photos": 0, "patients": None, "failed": 0}
    groups = get_group_indices(results)
    metrics = _estimate_sample_accuracies(results)
    metrics |= format_estimates(patch_accuracy=_estimate_window_accuracy(results))
    if (has_center := np.array([result.center is not None for result in results])).any():
        hits = np.array([r.center is not None and r.center.argmax() == r.label for r in results])
        metrics |= format_estimates(centre_accuracy=estimate_proportion(hits, has_center, groups))
    return metrics | {
        "photos": len(results),
        "groups": int(groups.max()) + 1,
        "photos_without_patient": sum(not result.patient for result in results),
    }


def compute_overall_metrics(
    results: Results, failures: Sequence[Failure], classes: Sequence[str], ranks: Ranks
) -> Metrics:
    """Return the accuracies, and the metrics per class and per patient."""
    metrics = compute_accuracies(results)
    metrics["failed"] = len(failures)
    if not results:
        return metrics
    metrics["patient_count"] = len({result.patient for result in results} - {""})
    metrics |= _compute_class_metrics(results, classes, count_key="photos")
    metrics["patients"] = _compute_patient_metrics(results, failures, classes, ranks)
    failure_counts = collections.Counter(failure.label for failure in failures)
    for label, name in enumerate(classes):
        metrics["per_class"][name]["failed"] = failure_counts[label]
    if "carcinoma" in metrics:
        carcinomas = find_cancer_classes(classes)
        metrics["carcinoma"]["failed"] = sum(failure_counts[label] for label in carcinomas)
    return metrics


def compute_subgroup_metrics(
    subgroups: Mapping[str, tuple[Results, Sequence[Failure]]], classes: Sequence[str], ranks: Ranks
) -> Metrics:
    """Return the overall metrics of each subgroup, without those that it would distort."""
    patient_labels = collections.defaultdict(set)
    for results, _ in subgroups.values():
        for result in results:
            patient_labels[result.patient].add(result.label)
    by_value = {}
    for value, (results, failures) in subgroups.items():
        metrics = by_value[value] = compute_overall_metrics(results, failures, classes, ranks)
        if len({result.label for result in results}) < 2:  # it would equal the accuracy
            metrics |= format_estimates(balanced_accuracy=None)
        # A column such as the subtype separates a patient's samples by label, which leaks it.
        patients = pool_patients(results, ranks)
        if any(patient.labels != patient_labels[patient.name] for patient in patients):
            metrics["patients"] = None
    return by_value


def score_within_sites(results: Results, sample_sites: Sequence[str]) -> Metrics:
    """Return the mean of the sites' balanced accuracies, weighted by their sample counts.

    A model that only recognizes the site scores at chance. Sites with one class are excluded.
    """
    sites = np.array([sample_sites[result.index] for result in results])
    labels, weights = np.array([result.label for result in results]), np.zeros(len(results))
    for site in set(sites) - {""}:
        members = sites == site
        if (class_count := len(set(labels[members]))) > 1:
            weights[members] = compute_class_weights(labels[members]) * members.sum() / class_count
    hits, is_counted = np.array([result.is_correct for result in results]), weights > 0
    estimate = estimate_proportion(hits, is_counted, get_group_indices(results), weights)
    return {**format_estimates(balanced_accuracy=estimate), "photos": int(is_counted.sum())}


def compute_confidence_metrics(results: Results) -> Metrics:
    """Return the expected calibration error, and the accuracy of the samples with no flag."""
    confidences, hits, bins = _bin_confidences(results)
    groups, totals = get_group_indices(results), np.ones(len(results))
    is_flagged = np.array([bool(result.review) for result in results])
    accuracy = estimate_proportion(hits, totals, groups)
    flagged = estimate_proportion(is_flagged, totals, groups)
    unflagged = estimate_proportion(hits & ~is_flagged, ~is_flagged, groups)
    assert accuracy and flagged
    gaps = confidences - hits
    return {
        "calibration_error": float(np.abs(np.bincount(bins, gaps)).sum() / len(gaps)),
        "calibration_error_interval": compute_calibration_interval(gaps, bins, groups, accuracy),
        "review": {
            "share": flagged.value,
            "accuracy_of_rest": unflagged.value if unflagged else None,
            "reasons": dict(collections.Counter(r.review for r in results if r.review)),
        },
        "review_share_interval": flagged.compute_interval(),
        "accuracy_of_rest_interval": unflagged.compute_interval() if unflagged else None,
    }


def compute_reliability_curve(results: Results) -> np.ndarray:
    """Return [bins, (sample count, mean confidence, accuracy)] for the bins that are not empty."""
    confidences, hits, bins = _bin_confidences(results)
    masks = bins == np.unique(bins)[:, None]
    return np.array([(mask.sum(), confidences[mask].mean(), hits[mask].mean()) for mask in masks])


def compute_window_metrics(results: Results, classes: Sequence[str]) -> Metrics:
    """Score the annotated windows of slides. Dice is undefined for a class with no annotation."""
    if not (regions := [result for result in results if result.is_annotated]):
        return {}
    groups, one_hot = get_group_indices(regions), np.eye(len(classes), dtype=int)
    # Window counts [regions, classes].
    predicted = np.stack([one_hot[r.windows.argmax(axis=1)].sum(axis=0) for r in regions])
    annotated = np.stack([len(r.windows) * one_hot[r.label] for r in regions])
    hits, totals = np.where(annotated > 0, predicted, 0), annotated + predicted
    dice: dict[str, Estimate | None] = dict.fromkeys(classes)
    for label in np.flatnonzero(annotated.any(axis=0)).tolist():
        dice[classes[label]] = estimate_proportion(2 * hits[:, label], totals[:, label], groups)
    return {
        "slides": len({region.file for region in regions}),
        **format_estimates(window_accuracy=_estimate_window_accuracy(regions)),
        "windows": dict(zip(classes, annotated.sum(axis=0).tolist(), strict=True)),
        "dice": {name: estimate and estimate.value for name, estimate in dice.items()},
        "dice_interval": {
            name: estimate and estimate.compute_interval() for name, estimate in dice.items()
        },
    }


def estimate_macro_auc(
    labels: np.ndarray, probabilities: np.ndarray, patients: np.ndarray
) -> Auc | None:
    """Average each class's AUC against the rest. Of two classes, return that of the second."""
    class_count = probabilities.shape[1]
    classes = [1] if class_count == 2 else range(class_count)
    return average_aucs([estimate_auc(labels == c, probabilities[:, c], patients) for c in classes])


def _estimate_accuracies(hits: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> Metrics:
    return format_estimates(
        accuracy=estimate_proportion(hits, np.ones(len(hits)), groups),
        balanced_accuracy=estimate_balanced_proportion(hits, labels, groups),
    )


def _estimate_sample_accuracies(results: Results) -> Metrics:
    hits, labels = np.array([(result.is_correct, result.label) for result in results]).T
    return _estimate_accuracies(hits, labels, get_group_indices(results))


def _estimate_window_accuracy(results: Results) -> Estimate | None:
    hits = np.array([np.sum(result.windows.argmax(axis=1) == result.label) for result in results])
    totals = np.array([len(result.windows) for result in results])
    is_labeled = np.array([not result.is_bag for result in results])
    return estimate_proportion(hits * is_labeled, totals * is_labeled, get_group_indices(results))


def _compute_class_metrics(results: Results, classes: Sequence[str], count_key: str) -> Metrics:
    """Score each class against the rest. Sample counts are stored under `count_key`."""
    labels, groups = np.array([result.label for result in results]), get_group_indices(results)
    probabilities = np.stack([result.probabilities for result in results])
    predicted = probabilities.argmax(axis=1)

    def estimate_against_rest(positives: list[int]) -> dict[str, Estimate | None]:
        is_positive, is_predicted = np.isin(labels, positives), np.isin(predicted, positives)
        return {
            "sensitivity": estimate_proportion(is_positive & is_predicted, is_positive, groups),
            "specificity": estimate_proportion(~is_positive & ~is_predicted, ~is_positive, groups),
            "auc": estimate_auc(is_positive, probabilities[:, positives].sum(axis=1), groups),
        }

    confusion = np.zeros((len(classes), len(classes)), int)
    np.add.at(confusion, (labels, predicted), 1)
    estimates = [estimate_against_rest([label]) for label in range(len(classes))]
    metrics = {
        **format_estimates(auc=estimate_macro_auc(labels, probabilities, groups)),
        "confusion": confusion.tolist(),
        "per_class": {
            name: {count_key: int(confusion[label].sum()), **format_estimates(**estimates[label])}
            for label, name in enumerate(classes)
        },
    }
    if has_bach_names(classes) and (carcinomas := find_cancer_classes(classes)):
        is_carcinoma = np.isin(labels, carcinomas)
        hits = is_carcinoma == np.isin(predicted, carcinomas)
        metrics["carcinoma"] = {
            **_estimate_accuracies(hits, is_carcinoma.astype(int), groups),
            count_key: int(is_carcinoma.sum()),
            **format_estimates(**estimate_against_rest(carcinomas)),
        }
    return metrics


def _compute_patient_metrics(
    results: Results, failures: Sequence[Failure], classes: Sequence[str], ranks: Ranks
) -> Metrics | None:
    """Return None if no patient is known, or if some patient has no most severe label."""
    patients = pool_patients(results, ranks, failures)
    if not patients or any(patient.label is None for patient in patients):
        return None

    def score(pooled: Results) -> Metrics:
        class_metrics = _compute_class_metrics(pooled, classes, count_key="cases")
        return _estimate_sample_accuracies(pooled) | class_metrics

    # One false positive decides a patient's most severe prediction. The mean is more robust, and
    # valid if all of a patient's images share a label.
    by_mean = None
    rules_differ = any(
        np.ptp([image.probabilities for image in patient.images], axis=0).any()
        for patient in patients
    )
    if ranks and rules_differ and all(len(patient.labels) == 1 for patient in patients):
        by_mean = score([patient.to_result() for patient in pool_patients(results, None)])
    return {
        "patients": len(patients),
        "cases": len(patients),
        "photos": sum(len(patient.images) for patient in patients),
        "failed": sum(bool(failure.patient) for failure in failures),
        "rule": "most_severe" if ranks else "mean_probability",
        **score([patient.to_result() for patient in patients]),
        "by_mean_probability": by_mean,
    }


def _bin_confidences(results: Results) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each result's largest probability, its correctness, and its bin out of 10."""
    confidences = np.array([result.probabilities.max() for result in results], float)
    hits = np.array([result.is_correct for result in results])
    return confidences, hits, np.searchsorted(np.linspace(0, 1, 11)[1:-1], confidences)
