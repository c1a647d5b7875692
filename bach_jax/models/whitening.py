"""Scales tile features for multiple-instance learning, with constants from the training bags."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from bach_jax.models.heads import clip_small_std
from bach_jax.models.variables import Variables
from bach_jax.ops.matmul import matmul
from bach_jax.ops.precision import get_current_precision

WHITENED_COMPONENTS = 256


class Whitening(nn.Module):
    """Standardizes features, and then attenuates their leading principal components.

    Those mostly encode stain and tissue type. With few slides, they would dominate the lesion's
    signal.
    """

    @nn.compact
    def __call__(self, tiles: Array) -> tuple[Array, Array]:
        """Return the standardized and the whitened tiles, both [batch, tiles, width]."""
        width = tiles.shape[-1]
        rank = min(width, WHITENED_COMPONENTS)
        mean = self.variable("constants", "mean", jnp.zeros, width).value
        std = self.variable("constants", "spread", jnp.ones, width).value
        basis = self.variable("constants", "basis", jnp.zeros, (width, rank)).value
        gain = self.variable("constants", "gain", jnp.ones, ()).value

        x = (tiles - mean[None, None]) / std[None, None]
        bfloat16 = get_current_precision().bfloat16
        return x, gain * (x - matmul(matmul(x, basis, bfloat16), basis.T, bfloat16))

    def whiten_kernel(self, kernel: Array) -> Array:
        """Convert a kernel [width, outputs] for whitened tiles into one for standardized tiles."""
        basis, gain = (self.variables["constants"][name] for name in ("basis", "gain"))
        projection = jnp.matmul(basis.T, kernel, precision="highest")
        return gain * (kernel - jnp.matmul(basis, projection, precision="highest"))


def fit_whitening(tiles: np.ndarray, shrinkage: float) -> Variables:
    """Return the constants of a Whitening, from `tiles` [tiles, width].

    `shrinkage` is added to each component's variance. A standardized feature's variance is 1.
    """
    exact_mean = tiles.mean(axis=0, dtype=float)
    mean, std = quantize_moments(exact_mean, clip_small_std(tiles.std(axis=0, dtype=float)))
    standardized = ((tiles - exact_mean) / std).astype(np.float32)
    covariance = standardized.T @ standardized / len(tiles)
    variances, components = np.linalg.eigh(covariance.astype(float))

    rank = min(len(mean), WHITENED_COMPONENTS)
    min_variance = variances[-rank]  # smaller components are not attenuated
    shrunk_variances = np.maximum(variances, min_variance) + shrinkage
    attenuation = np.sqrt((min_variance + shrinkage) / shrunk_variances)
    total_std = np.sqrt(max(np.mean(variances * attenuation**2), 1e-12))
    constants = {
        "mean": mean,
        "spread": std,
        "gain": 1 / total_std,
        "basis": components[:, -rank:] * np.sqrt(1 - attenuation[-rank:]),
    }
    return {name: np.asarray(array, np.float32) for name, array in constants.items()}


def quantize_moments(mean: np.ndarray, std: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Round `std` [width] to a quarter of an octave, and `mean` [width] to half of `std`.

    A pack stores these values. From exact ones, least squares could recover which bags were
    averaged.
    """
    std = 2 ** (np.round(4 * np.log2(std)) / 4)
    return np.round(2 * mean / std) * std / 2, std
