"""Fits a `Correction` to the annotated windows of slides. docs/corrections.md has the method."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, special
from sklearn.cluster import KMeans
from sklearn.metrics.pairwise import euclidean_distances

from bach_jax.models.correction import Correction, compute_activations

UNLABELED = -1
_TARGET_PROBABILITY = 0.9  # an annotated window that already has this is not changed

# A radius is a multiple of the median distance between adjacent windows that do not overlap. Noise
# increases that distance, and features are noisier with few nuclei or without a dense map.
_RADIUS_FACTOR, _STROMA_RADIUS_FACTOR, _SEPARATE_WINDOW_RADIUS_FACTOR = 1.25, 1.0, 0.8
_MIN_RELATIVE_RADIUS = 0.02  # of a center's norm, for tissue whose windows are identical
_MAX_UNITS_PER_CLASS, _MIN_UNITS_PER_CLASS = 12, 2  # on one slide
_UNIT_BUDGET = 512  # divided among the slides, since every unit slows each prediction
_MIN_WINDOWS_PER_UNIT = 8
_CORRECT_WINDOW_WEIGHT = 0.05  # in clustering, where a misclassified window has about 1
_MAX_ANCHOR_RATIO = 0.4  # of the unlabeled weight to the annotated weight, for each unit
_CELLULAR_ANCHOR_WEIGHT = 0.1  # unlabeled epithelium may be more of the annotated lesion
_PENALTY = 0.02
_TOLERANCE = 1e-5  # of L-BFGS: the relative decrease of the loss at which it stops


class FoldWindows(NamedTuple):
    """Some windows of one slide, with one fold's features and its outputs before the refit."""

    features: np.ndarray  # [windows, width]
    logits: np.ndarray  # [windows, classes]
    cellularity_logits: np.ndarray | None  # [windows], of a dense map
    labels: np.ndarray  # [windows]: a class index, or UNLABELED
    weights: np.ndarray  # [windows]
    adjacent_indices: np.ndarray  # [windows]: of the window that is one window size away


class _Units(NamedTuple):
    centers: np.ndarray  # [units, width]
    radii: np.ndarray  # [units]
    labels: np.ndarray  # [units]
    activations: np.ndarray  # [windows of all slides, units]


def fit_corrections(
    folds: Sequence[Sequence[FoldWindows]], backgrounds: Sequence[int | None]
) -> list[Correction]:
    """Return each fold's correction. `folds` has the same windows of each slide for every fold.

    `backgrounds` has each fold's `WindowRule.background`.
    """
    slides = list(zip(*folds, strict=True))
    group_count = sum(len(set(slide[0].labels.tolist()) - {UNLABELED}) for slide in slides)
    unit_count = int(
        np.clip(_UNIT_BUDGET // group_count, _MIN_UNITS_PER_CLASS, _MAX_UNITS_PER_CLASS)
    )
    memberships = [_cluster_windows(slide, backgrounds, unit_count) for slide in slides]
    corrections, units = [], dict[int, _Units]()
    for windows, background in zip(folds, backgrounds, strict=True):
        if (key := id(windows[0].features)) not in units:  # a frozen encoder's folds share them
            units[key] = _create_units(windows, memberships)
        corrections.append(_fit_fold(windows, units[key], background))
    return corrections


def _cluster_windows(
    folds: Sequence[FoldWindows], backgrounds: Sequence[int | None], max_count: int
) -> np.ndarray:
    """Return the weights [units, windows] of each center, which favor misclassified windows."""
    first, rows = folds[0], []
    outputs = zip(folds, backgrounds, strict=True)
    probabilities = np.mean([_mix(x.logits, x.cellularity_logits, b)[0] for x, b in outputs], 0)
    for label in sorted(set(first.labels.tolist()) - {UNLABELED}):
        indices = np.flatnonzero(first.labels == label)
        errors = 1 - probabilities[indices, label]
        weights = first.weights[indices] * (errors + _CORRECT_WINDOW_WEIGHT)
        features = first.features[indices].astype(np.float32)
        distinct_count = len({row.tobytes() for row in features})
        count = int(np.clip(distinct_count // _MIN_WINDOWS_PER_UNIT, 1, max_count))
        clusters = KMeans(count, max_iter=10, random_state=0).fit_predict(features, None, weights)
        for cluster in np.unique(clusters):
            row = np.zeros(len(first.labels), np.float32)
            row[indices] = weights * (clusters == cluster)
            rows.append(row / row.sum())
    return np.stack(rows)


def _create_units(slides: Sequence[FoldWindows], memberships: Sequence[np.ndarray]) -> _Units:
    parts = map(_locate_units, slides, memberships, strict=True)
    centers, radii, labels = map(np.concatenate, zip(*parts, strict=True))
    distances = [
        euclidean_distances(slide.features.astype(np.float32), centers, squared=True)
        for slide in slides
    ]
    activations = compute_activations(np.concatenate(distances), radii)
    return _Units(centers, radii, labels, activations.astype(float))


def _locate_units(slide: FoldWindows, memberships: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the centers [units, width], the radii [units] and the classes [units]."""
    features = slide.features.astype(np.float32)
    centers, unit_labels = memberships @ features, slide.labels[memberships.argmax(axis=1)]
    radii = _MIN_RELATIVE_RADIUS * np.linalg.norm(centers, axis=1) + 1e-6
    for label in np.unique(unit_labels):
        indices = np.flatnonzero(slide.labels == label)
        differences = features[indices] - features[slide.adjacent_indices[indices]]
        factor = _SEPARATE_WINDOW_RADIUS_FACTOR
        if slide.cellularity_logits is not None:
            is_stroma = np.median(slide.cellularity_logits[indices]) < 0
            factor = _STROMA_RADIUS_FACTOR if is_stroma else _RADIUS_FACTOR
        radius = factor * np.median(np.linalg.norm(differences, axis=1))
        radii[unit_labels == label] = radii[unit_labels == label].clip(min=radius)
    return centers, radii, unit_labels


def _fit_fold(slides: Sequence[FoldWindows], units: _Units, background: int | None) -> Correction:
    def concatenate_field(name: str) -> np.ndarray:
        return np.concatenate([getattr(slide, name) for slide in slides])

    logits, labels, weights = map(concatenate_field, ("logits", "labels", "weights"))
    cellularity_logits = np.zeros(len(logits))  # unused without a background class
    if background is not None:
        cellularity_logits = concatenate_field("cellularity_logits")
    probabilities, _, cellularity = _mix(logits, cellularity_logits, background)
    targets = _compute_targets(probabilities, labels)
    is_anchor, activations = labels == UNLABELED, units.activations
    if background is not None:
        weights *= 1 - (1 - _CELLULAR_ANCHOR_WEIGHT) * cellularity[:, 0] * is_anchor
    weighted_targets = _limit_anchor_weights(weights, is_anchor, activations)[:, None] * targets

    def compute_loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        """The cross-entropy of `targets` with a ridge penalty, and its gradient."""
        offsets = activations @ flat.reshape(len(units.centers), -1)
        probabilities, head, cellularity = _mix(
            logits + offsets[:, :-1], cellularity_logits + offsets[:, -1], background
        )
        ratios = weighted_targets / probabilities
        expected = (ratios * head).sum(axis=1, keepdims=True)
        gradients = np.hstack(
            [
                cellularity * head * (expected - ratios),
                cellularity * (1 - cellularity) * (ratios[:, [background or 0]] - expected),
            ]
        )
        loss = _PENALTY / 2 * flat @ flat - np.vdot(weighted_targets, np.log(probabilities))
        return loss, _PENALTY * flat + (activations.T @ gradients).ravel()

    # A unit can only favor its class, so an annotation never makes that class less probable.
    is_own = np.eye(logits.shape[1], dtype=bool)[units.labels]
    is_positive = np.column_stack([is_own, units.labels != background]).ravel()
    bounds = optimize.Bounds(np.where(is_positive, 0, -np.inf), np.where(is_positive, np.inf, 0))
    initial = np.zeros(is_positive.size)
    solution = optimize.minimize(compute_loss, initial, jac=True, bounds=bounds, tol=_TOLERANCE).x
    coefficients = solution.reshape(len(units.centers), -1).astype(np.float32)
    return Correction(units.centers, units.radii, coefficients[:, :-1], coefficients[:, -1])


def _mix(
    logits: np.ndarray, cellularity_logits: np.ndarray | None, background: int | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the probabilities of `WindowRule.create_scores`, the head's, and the cellularity."""
    head = special.softmax(logits.astype(float), axis=1).clip(min=1e-200)
    if background is None or cellularity_logits is None:
        return head, head, np.ones((len(head), 1))
    cellularity = special.expit(cellularity_logits.astype(float))[:, None].clip(min=1e-50)
    probabilities = head * cellularity
    probabilities[:, background] += 1 - cellularity[:, 0]
    return probabilities, head, cellularity


def _compute_targets(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Raise each label's probability to _TARGET_PROBABILITY. Unlabeled windows keep theirs."""
    targets, indices = probabilities.copy(), np.flatnonzero(labels != UNLABELED)
    indices = indices[probabilities[indices, labels[indices]] < _TARGET_PROBABILITY]
    errors = 1 - probabilities[indices, labels[indices]]
    targets[indices] *= ((1 - _TARGET_PROBABILITY) / errors)[:, None]
    targets[indices, labels[indices]] = _TARGET_PROBABILITY
    return targets


def _limit_anchor_weights(
    weights: np.ndarray, is_anchor: np.ndarray, activations: np.ndarray
) -> np.ndarray:
    """Scale down the unlabeled windows' weights, so that they cannot outweigh an annotation."""
    limits = _MAX_ANCHOR_RATIO * (weights * ~is_anchor) @ activations
    factors = (limits / ((weights * is_anchor) @ activations + 1e-9)).clip(max=1)
    return np.where(is_anchor, weights * factors[activations.argmax(axis=1)], weights)
