"""Samples a cohort's tiles, and projects feature vectors to two dimensions."""

import numpy as np
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

VERSION = 1  # of the cached maps
_MIN_TSNE_POINTS = 30
_COMPONENT_COUNT = 50


def sample_tiles(tile_counts: np.ndarray, sample_size: int, seed: int) -> np.ndarray:
    """Return sorted tile ids. Each slide gives an equal number, or all if it has fewer."""
    rng = np.random.default_rng(seed)
    offsets, samples = np.cumsum(tile_counts) - tile_counts, []
    order = np.lexsort([rng.random(len(tile_counts)), tile_counts])
    for position, index in enumerate(order):
        count = min(tile_counts[index], sample_size // (len(order) - position))
        samples.append(offsets[index] + rng.choice(tile_counts[index], count, replace=False))
        sample_size -= count
    return np.sort(np.concatenate(samples))


def get_projection_name(point_count: int) -> str:
    return "t-SNE" if point_count >= _MIN_TSNE_POINTS else "PCA"


def project_vectors(vectors: np.ndarray, seed: int) -> np.ndarray:
    """Return float32 [points, 2] from -1 to 1, for `vectors` [points, width]."""
    points = np.zeros((len(vectors), 2), np.float32)
    if not np.ptp(vectors, axis=0).any():
        return points
    reduced = PCA(min(_COMPONENT_COUNT, *vectors.shape), random_state=seed).fit_transform(vectors)
    points[:, : reduced.shape[1]] = reduced[:, :2]
    if get_projection_name(len(vectors)) == "t-SNE" and reduced.shape[1] > 1:
        perplexity = min(30, (len(vectors) - 1) / 3)
        tsne = TSNE(perplexity=perplexity, max_iter=500, angle=0.8, random_state=seed)
        points = tsne.fit_transform(reduced / reduced.std())
    points -= (points.min(axis=0) + points.max(axis=0)) / 2
    return points / np.abs(points).max()
