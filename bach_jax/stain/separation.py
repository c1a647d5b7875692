"""Finds an image's hematoxylin and eosin vectors, by Macenko's method or Vahadane's."""

import math
from typing import NamedTuple

import numpy as np

from bach_jax.stain.tissue import Array, TissuePixels, masked_mean, masked_quantile

# Ruifrok and Johnston (2001). They are the fallback for a stain that an image lacks.
STANDARD_VECTORS = np.array([[0.651, 0.701, 0.290], [0.070, 0.991, 0.110]], np.float32)
_MIN_ANGLE = math.radians(10)
_SPARSITY = 0.02  # the L1 penalty, relative to the tissue's `max_density`
_ITERATIONS = 20


class Stains(NamedTuple):
    white: Array  # [3]
    vectors: Array  # [2, 3]: unit optical densities, hematoxylin first
    strengths: Array  # [2]: the 99th percentile of each concentration; zero for an absent stain


def fit_macenko(tissue: TissuePixels) -> Stains:
    return _create_stains(tissue, *_find_extreme_directions(tissue))


def fit_vahadane(tissue: TissuePixels) -> Stains:
    """Sparse non-negative factorization, initialized deterministically with Macenko's vectors."""
    xp = tissue.density.__array_namespace__()
    extremes, has_two_stains = _find_extreme_directions(tissue)
    vectors = extremes
    density = tissue.density.T * tissue.mask[None]
    for _ in range(_ITERATIONS):
        codes = _solve_lasso(density, vectors, _SPARSITY * tissue.max_density)
        gram, correlation = codes @ codes.T, codes @ density.T
        # The small multiple of the previous vector preserves a vector that no pixel uses.
        first = _normalize_vector(correlation[0] - gram[0, 1] * vectors[1] + 1e-3 * vectors[0])
        second = _normalize_vector(correlation[1] - gram[0, 1] * first + 1e-3 * vectors[1])
        vectors = xp.stack([first, second])
    # The penalty reduces the angle between the vectors, and nearly parallel ones cannot be unmixed.
    are_distinct = vectors[0] @ vectors[1] < math.cos(_MIN_ANGLE / 2)
    return _create_stains(tissue, xp.where(are_distinct, vectors, extremes), has_two_stains)


def compute_unmixing_matrix(vectors: Array) -> Array:
    """Return the matrix [3, 2] that maps optical densities to least-squares concentrations."""
    xp = vectors.__array_namespace__()
    cosine = vectors[0] @ vectors[1]
    duals = xp.stack([vectors[0] - cosine * vectors[1], vectors[1] - cosine * vectors[0]], axis=1)
    return duals / (1 - cosine**2)


def _normalize_vector(vector: Array) -> Array:
    xp = vector.__array_namespace__()
    vector = xp.maximum(vector, 1e-9)
    return vector / xp.linalg.norm(vector)


def _find_extreme_directions(tissue: TissuePixels) -> tuple[Array, Array]:
    """Return the two extreme directions [2, 3] of the densities, and whether they are distinct."""
    xp = tissue.density.__array_namespace__()
    density = tissue.density * tissue.mask[:, None]
    # Not centered: mixtures of two stains lie in a plane through the origin.
    axes = xp.linalg.eigh(density.T @ density)[1]
    major_axis, minor_axis = xp.abs(axes[:, 2]), axes[:, 1]
    x, y = density @ major_axis, density @ minor_axis
    angles = [masked_quantile(xp.arctan2(y, x), tissue.mask, q) for q in (0.01, 0.99)]
    vectors = xp.stack(
        [_normalize_vector(xp.cos(a) * major_axis + xp.sin(a) * minor_axis) for a in angles]
    )
    # Noise alone spreads the angles of pale pixels, but leaves them close to one line.
    is_off_axis = masked_quantile(xp.abs(y), tissue.mask, 0.99) > 0.04 * tissue.max_density
    return vectors, is_off_axis & (vectors[0] @ vectors[1] < math.cos(_MIN_ANGLE))


def _solve_lasso(density: Array, vectors: Array, penalty: Array) -> Array:
    """Return the non-negative lasso codes [2, pixels] of `density` [3, pixels], in closed form."""
    xp = density.__array_namespace__()
    cosine = xp.minimum(vectors[0] @ vectors[1], 0.999)
    a, b = vectors @ density - penalty
    second = xp.maximum((b - cosine * a) / (1 - cosine**2), 0)
    first = xp.maximum(a - cosine * second, 0)
    return xp.stack([first, xp.maximum(b - cosine * first, 0)])


def _create_stains(tissue: TissuePixels, vectors: Array, has_two_stains: Array) -> Stains:
    xp = vectors.__array_namespace__()
    ordered = xp.where(vectors[0, 0] >= vectors[1, 0], vectors, vectors[::-1])  # H absorbs more red

    mean_direction = _normalize_vector(masked_mean(tissue.density, tissue.mask))
    is_dominant = xp.arange(2) == xp.argmax(xp.asarray(STANDARD_VECTORS) @ mean_direction)
    single_stain = xp.where(is_dominant[:, None], mean_direction[None], STANDARD_VECTORS)
    vectors = xp.where(has_two_stains, ordered, single_stain)

    concentrations = (tissue.density @ compute_unmixing_matrix(vectors)).T
    strengths = xp.stack([masked_quantile(row, tissue.mask, 0.99) for row in concentrations])
    is_present = (has_two_stains | is_dominant) & tissue.has_tissue
    return Stains(tissue.white, vectors, xp.maximum(strengths, 0) * is_present)


def compute_mapping(source: Stains, target: Stains) -> Array:
    """Return the matrix [3, 3] that maps optical densities from `source` to `target`."""
    xp = source.vectors.__array_namespace__()
    is_present = (source.strengths > 0) & (target.strengths > 0)
    gains = xp.clip(target.strengths / xp.maximum(source.strengths, 1e-6), 0.1, 10) * is_present
    # An absent stain takes the other's gain, so its traces are not amplified to full strength.
    gains = xp.where(is_present, gains, xp.where(is_present.any(), gains.sum(), 1))
    return (compute_unmixing_matrix(source.vectors) * gains[None]) @ target.vectors
