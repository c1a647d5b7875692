"""Removes the tile grid's pattern from a dense map, by smoothing within connected epithelium.

A transformer's cells depend on their whole tile. A lesion's rim therefore gets another class than
its interior, wherever its tile has enough stroma. Overlapping tiles only move that rim.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from bach_jax.inference.scores import Scores
from bach_jax.inference.window_rule import WindowRule
from bach_jax.tasks.class_order import rank_by_severity

_DECAY_CELLS = 24  # three windows: the distance over which a cell's influence falls by e
_MIN_CELLULARITY = 0.05
_MIN_CONFIDENT_PROBABILITY = 0.7


def smooth_map(
    folds: Sequence[Scores], rules: Sequence[WindowRule], cells: np.ndarray, classes: Sequence[str]
) -> list[Scores]:
    """`cells` [windows, 2] are grid indices. Without weighting by nuclei, nothing changes."""
    pairs = list(zip(folds, rules, strict=True))
    weights = next((fold.weights for fold, rule in pairs if rule.weighting == "nuclei"), None)
    # A refit corrects the cellularity separately in each fold that has a background class.
    fold_weights = {
        index: fold.weights
        for index, (fold, rule) in enumerate(pairs)
        if rule.background is not None and fold.weights is not None
    }
    if fold_weights:
        weights = np.min(list(fold_weights.values()), axis=0)
    if weights is None or not len(indices := np.flatnonzero(weights > _MIN_CELLULARITY + 0.01)):
        return list(folds)
    cellularity = weights[indices, None].astype(float) - 0.01

    # These are the head's probabilities times the cellularity, without the background's part.
    weighted = np.stack([fold.windows[indices] for fold in folds], axis=1, dtype=float)
    ratios = np.ones((len(indices), len(folds), 1))  # of each fold's cellularity to the lowest
    for index, rule in enumerate(rules):
        if rule.background is None:
            weighted[:, index] *= cellularity
        else:
            fold_cellularity = fold_weights[index][indices].astype(float) - 0.01
            weighted[:, index, rule.background] -= 1 - fold_cellularity
            ratios[:, index, 0] = fold_cellularity / cellularity[:, 0]
    weighted /= ratios
    matrix = _create_diffusion_matrix(cells[indices], cellularity[:, 0])
    solver = splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    smoothed = solver.solve(weighted.reshape(len(indices), -1)) * cellularity
    changes = (smoothed.reshape(weighted.shape) - weighted) * ratios

    before = np.mean([fold.windows[indices] for fold in folds], axis=0)
    changes[_find_protected_windows(before, before + changes.mean(axis=1), classes)] = 0
    results = [fold._replace(windows=fold.windows.copy()) for fold in folds]
    for index, fold in enumerate(results):
        fold.windows[indices] = (fold.windows[indices] + changes[:, index]).clip(0, 1)
    return results


def _create_diffusion_matrix(cells: np.ndarray, cellularity: np.ndarray) -> sparse.csc_array:
    """Return the weights plus the graph Laplacian, in which stroma insulates neighboring cells."""
    grid = np.full(cells.max(axis=0) + 2, -1)
    grid[*cells.T] = np.arange(len(cells))
    neighbors = np.stack([grid[cells[:, 0] + 1, cells[:, 1]], grid[cells[:, 0], cells[:, 1] + 1]])
    first, second = np.nonzero(neighbors >= 0)[1], neighbors[neighbors >= 0]
    edge_cellularity = np.minimum(cellularity[first], cellularity[second])
    conductances = _DECAY_CELLS**2 * edge_cellularity**2
    adjacency = sparse.coo_array((conductances, (first, second)), shape=(len(cells),) * 2)
    adjacency += adjacency.T
    return (sparse.diags_array(cellularity + adjacency.sum(axis=1)) - adjacency).tocsc()


def _find_protected_windows(
    before: np.ndarray, after: np.ndarray, classes: Sequence[str]
) -> np.ndarray:
    """Return bool [windows]. A focus must not be lost in a large lesion of another class."""
    old_labels, new_labels = before.argmax(axis=1), after.argmax(axis=1)
    is_protected = (new_labels != old_labels) & (before.max(axis=1) > _MIN_CONFIDENT_PROBABILITY)
    if ranks := rank_by_severity(classes):
        is_protected |= np.take(ranks, new_labels) < np.take(ranks, old_labels)
    return is_protected
