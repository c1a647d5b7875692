"""A ridge-penalized linear model for any task, with the penalty selected by cross-validation."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bach_jax.tasks.task import LinearFit, Task

type RowSplit = tuple[np.ndarray, np.ndarray]  # the rows to fit, and the rows to hold out

_PENALTIES = np.logspace(2, -3, 11)  # for blocks of unit variance, from the strongest
_DEFAULT_PENALTY = 1.0  # where no row can be held out
_MAX_STEPS_WITHOUT_GAIN = 2  # along _PENALTIES


class LinearModel(NamedTuple):
    fit: LinearFit  # on all rows, for features that are not standardized
    penalty: float
    split_fits: list[LinearFit]  # on each split's training rows, with the same penalty


def fit_linear_model(
    task: Task,
    blocks: Sequence[np.ndarray],
    targets: np.ndarray,
    splits: Sequence[RowSplit],
    weights: np.ndarray,
) -> LinearModel:
    """Fit the concatenated `blocks`, each [n, block width], with the loss `weights` [n].

    Each block is scaled to a total variance of 1, so that a clinical column is not penalized like
    one of a thousand image features. The penalty with the lowest loss on `splits` is used.
    """
    features = np.concatenate(blocks, axis=1, dtype=float)
    mean, scales = features.mean(axis=0), np.concatenate(list(map(_compute_scales, blocks)))
    standardized = (features - mean[None]) * scales
    axes = _compute_principal_axes(standardized)
    components = standardized @ axes  # uncorrelated, so that each fit needs few iterations

    def fit_rows(rows: np.ndarray, penalty: float, initial: LinearFit | None) -> LinearFit:
        return task.fit_linear(
            components[rows], targets[rows], penalty, weights=weights[rows], initial=initial
        )

    def convert_to_features(fit: LinearFit) -> LinearFit:
        kernel = scales[:, None] * (axes @ fit.kernel)
        return LinearFit(kernel, fit.bias - mean @ kernel)

    best_loss, best_step, best_penalty, best_fits = np.inf, 0, _DEFAULT_PENALTY, []
    fits: list[LinearFit] = []
    for step, penalty in enumerate(_PENALTIES.tolist() if splits else []):
        starts = itertools.zip_longest(splits, fits)
        fits = [fit_rows(train, penalty, initial) for (train, _), initial in starts]
        loss = 0.0
        for (_, rows), fit in zip(splits, fits, strict=True):
            logits = fit.compute_logits(components[rows])
            loss += weights[rows] @ task.compute_negative_log_likelihood(logits, targets[rows])
        if loss < best_loss:
            best_loss, best_step, best_penalty, best_fits = loss, step, penalty, fits
        elif step - best_step >= _MAX_STEPS_WITHOUT_GAIN:
            break
    fit = fit_rows(np.arange(len(features)), best_penalty, next(iter(best_fits), None))
    return LinearModel(
        convert_to_features(fit), best_penalty, list(map(convert_to_features, best_fits))
    )


def _compute_scales(block: np.ndarray) -> np.ndarray:
    """Return [width], with 0 for a constant column.

    Boolean columns keep a common scale, since standardizing them would favor rare categories.
    """
    variances = block.var(axis=0, dtype=float) * (block != block[:1]).any(axis=0)
    varies = variances > 0
    totals = variances.sum() if block.dtype == bool else variances * varies.sum()
    return np.divide(1, np.sqrt(totals), out=np.zeros(len(varies)), where=varies)


def _compute_principal_axes(features: np.ndarray) -> np.ndarray:
    """Return orthonormal [width, rank], from the smaller of the two Gram matrices."""
    is_wide = features.shape[1] > len(features)
    values, vectors = np.linalg.eigh(features @ features.T if is_wide else features.T @ features)
    is_kept = values > 1e-10 * values.max()
    if is_wide:
        return features.T @ vectors[:, is_kept] / np.sqrt(values[is_kept])
    return vectors[:, is_kept]
