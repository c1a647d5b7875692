"""Fits a linear head to features, without gradient steps."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import scipy.linalg

from bach_jax.core import progress
from bach_jax.core.errors import InputError
from bach_jax.core.prefetch import prefetch_map
from bach_jax.datasets.sampler import Batch
from bach_jax.models.heads import clip_small_std, create_linear_head_variables
from bach_jax.models.variables import Variables
from bach_jax.tasks.task import Task

_PROBE_BATCH_SIZE = 32
_IMAGES_PER_CHUNK = 64  # bounds memory, for a cohort of any size


def fit_discriminant_head(
    get_features: Callable[[int], np.ndarray],
    get_weights: Callable[[int], np.ndarray],
    labels: Mapping[int, int],
    penalty: float,
) -> Variables:
    """Linear discriminant analysis with equal priors, of each sample in `labels`.

    A sample has features [windows, width] and weights [windows]. `penalty` is added to the
    diagonal of the within-class covariance of the standardized features.
    """
    one_hot = np.eye(max(labels.values()) + 1)
    sums, totals, std = _sum_features(
        get_features, get_weights, {index: one_hot[label] for index, label in labels.items()}
    )
    class_means, mean = sums / totals[:, None], sums.sum(axis=0) / totals.sum()

    def compute_deviations(index: int) -> np.ndarray:
        standardized = (get_features(index) - class_means[labels[index]]) / std
        return standardized * np.sqrt(get_weights(index) / totals.sum())[:, None]

    targets = ((class_means - mean) / std).astype(np.float32).T
    directions = _solve_covariance(compute_deviations, list(labels), targets, penalty)
    kernel = directions.astype(float) / std[:, None]
    bias = -(targets * directions).sum(axis=0) / 2 - mean @ kernel
    return create_linear_head_variables(kernel, bias)


def fit_ridge_head(
    get_features: Callable[[int], np.ndarray],
    get_weights: Callable[[int], np.ndarray],
    values: Mapping[int, float],
    penalty: float,
) -> Variables:
    """Ridge regression of each sample's value on its windows, as the difference of two logits.

    The arguments are as in `fit_discriminant_head`.
    """
    coefficients = {index: np.array([1, value]) for index, value in values.items()}
    sums, (total, value_sum), std = _sum_features(get_features, get_weights, coefficients)
    mean, mean_value = sums[0] / total, value_sum / total

    def compute_deviations(index: int) -> np.ndarray:
        return (get_features(index) - mean) / std * np.sqrt(get_weights(index) / total)[:, None]

    covariances = ((sums[1] / total - mean_value * mean) / std).astype(np.float32)[:, None]
    kernel = (
        _solve_covariance(compute_deviations, list(values), covariances, penalty) / std[:, None]
    )
    bias, signs = mean_value - mean @ kernel, np.array([-0.5, 0.5])
    return create_linear_head_variables(kernel * signs, bias * signs)


def _sum_features(
    get_features: Callable[[int], np.ndarray],
    get_weights: Callable[[int], np.ndarray],
    coefficients: Mapping[int, np.ndarray],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sum the weighted windows [k, width] and the weights [k], times `coefficients` [k].

    Also returns the features' weighted standard deviation [width].
    """
    sums, totals, moments, total_weight = (np.zeros(()),) * 4
    for index, row in coefficients.items():
        features, weights = get_features(index).astype(float), get_weights(index)
        sample_moments = np.stack([weights @ features, weights @ np.square(features)])
        sums, totals = sums + np.outer(row, sample_moments[0]), totals + row * weights.sum()
        moments, total_weight = moments + sample_moments, total_weight + weights.sum()
    mean, mean_square = moments / total_weight
    return sums, totals, clip_small_std(np.sqrt(np.maximum(mean_square - mean**2, 0)))


def _solve_covariance(
    compute_deviations: Callable[[int], np.ndarray],
    indices: Sequence[int],
    targets: np.ndarray,
    penalty: float,
) -> np.ndarray:
    """Solve `(rows.T @ rows + penalty) x = targets` [width, k] for the rows of all `indices`."""
    width, pending, covariance = len(targets), [], None
    for chunk in itertools.batched(indices, _IMAGES_PER_CHUNK, strict=False):
        pending += [compute_deviations(index).astype(np.float32) for index in chunk]
        if covariance is not None or sum(map(len, pending)) >= width:
            rows, pending = np.concatenate(pending), []
            covariance = rows.T @ rows + (0 if covariance is None else covariance)
    if covariance is not None:
        return _solve_ridge(covariance, penalty, targets)
    rows = np.concatenate(pending)  # fewer than `width`, so the Woodbury identity is cheaper
    return (targets - rows.T @ _solve_ridge(rows @ rows.T, penalty, rows @ targets)) / penalty


def _solve_ridge(gram: np.ndarray, penalty: float, targets: np.ndarray) -> np.ndarray:
    """Overwrites `gram`."""
    gram.flat[:: len(gram) + 1] += penalty
    return scipy.linalg.cho_solve(scipy.linalg.cho_factor(gram.T, overwrite_a=True), targets)


def fit_probe_head(
    create_batch: Callable[[Iterable[int]], Batch],
    encode: Callable[[Iterable[Batch]], Iterable[np.ndarray]],
    example_count: int,
    task: Task,
    class_weights: np.ndarray | None = None,
) -> Variables:
    """Fit a head from which to start fine-tuning. `encode` yields each example's features [width].

    Gradient steps need many batches to fit a random head, and meanwhile damage the encoder. This
    needs only forward passes, so a short schedule can spend its steps on the encoder.
    """
    targets: list[np.ndarray] = []

    def iterate_batches() -> Iterator[Batch]:
        indices = itertools.batched(range(example_count), _PROBE_BATCH_SIZE, strict=False)
        for batch in prefetch_map(create_batch, indices):
            targets.extend(batch.labels)
            yield batch

    features: list[np.ndarray] = []
    with progress.track_task("Fitting the head", example_count) as update:
        for row in encode(iterate_batches()):
            features.append(row)
            update(len(features), "")
    if task.has_classes and len(np.unique(targets)) < task.output_count:
        raise InputError(
            f"train.probe={example_count} examples miss a class. Raise it, in a new --workdir."
        )
    values = np.array(features, float)
    mean, std = values.mean(axis=0), clip_small_std(values.std(axis=0))
    weights = None if class_weights is None else class_weights[targets]
    fit = task.fit_linear(
        (values - mean) / std, np.array(targets), task.default_penalty, weights=weights
    )
    kernel = fit.kernel / std[:, None]
    return create_linear_head_variables(kernel, fit.bias - mean @ kernel)
