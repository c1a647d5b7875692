"""Detects nuclei from color and local contrast, so that pooling can weight cells by them.

Like the stain fits, `fit_nuclei` and the weights run in both NumPy and JAX.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bach_jax.config.nuclei import NucleiThresholds
from bach_jax.stain.tissue import (
    Array,
    compute_transmittance,
    has_stain_hue,
    masked_quantile,
    sample_pixels,
)

NUCLEI_PER_LOGIT = 0.015  # the nuclei fraction that raises the logit of the cellularity by 1


class CellStatistics(NamedTuple):
    """Values from 0 to 1 for each cell of a feature map."""

    nuclei: Array  # the fraction of the cell's pixels that are nuclei
    tissue: Array
    unreadable: Array  # the cell is dark but has no distinct nuclei: blurred or folded


def fit_nuclei(image: Array, thresholds: NucleiThresholds) -> Array:
    """RGB [h, w, 3] -> [5]: the glass color, eosin's red/green ratio and peak hematoxylin."""
    xp, pixels = image.__array_namespace__(), sample_pixels(image)
    white = xp.maximum(xp.quantile(pixels, 0.99, axis=0), thresholds.min_glass_intensity)
    red, green, blue = -xp.log(compute_transmittance(pixels, white[None])).T
    is_stained = has_stain_hue(red, green, blue, thresholds.min_green_blue_ratio)
    eosin_ratio = masked_quantile(red / xp.maximum(green, 0.01), is_stained & (green > 0.25), 0.1)
    eosin_ratio = xp.minimum(eosin_ratio, thresholds.max_eosin_ratio)
    hematoxylin = red - eosin_ratio * green
    high, extreme = (masked_quantile(hematoxylin, is_stained, q) for q in (0.99, 0.999))
    # Without epithelium there are too few nuclei to determine `high`. Debris can inflate `extreme`.
    peak = xp.maximum(xp.clip(0.76 * extreme, high, 1.3 * high), thresholds.min_peak_hematoxylin)
    return xp.concatenate([white, xp.stack([eosin_ratio, peak])]).astype("float32")


def compute_cell_statistics(
    tile: Array, fit: Array, cell_count: int, thresholds: NucleiThresholds
) -> CellStatistics:
    """RGB [size, size, 3] -> statistics [cell_count, cell_count]. `fit` is from `fit_nuclei`."""
    white, eosin_ratio, peak = fit[:3], fit[3], fit[4]
    density = -jnp.log(compute_transmittance(tile, white[None, None]))
    red, green, blue = jnp.unstack(density, axis=-1)
    hematoxylin = red - eosin_ratio * green
    is_blue = has_stain_hue(red, green, blue, thresholds.min_green_blue_ratio)
    is_blue &= hematoxylin > thresholds.min_hematoxylin_ratio * green
    eroded = _filter_window(hematoxylin, jnp.minimum, thresholds.background_kernel_size)
    background = _filter_window(eroded, jnp.maximum, thresholds.background_kernel_size)
    min_darkness = thresholds.min_darkness_fraction * peak
    has_contrast = hematoxylin - background > thresholds.min_contrast_fraction * peak

    def average_cells(values: Array) -> Array:
        shape = (cell_count, cell_count)
        return jax.image.resize(values.astype(jnp.float32), shape, "linear", precision="highest")

    nuclei = average_cells(is_blue & (hematoxylin > min_darkness) & has_contrast)
    is_smooth = average_cells(is_blue & (hematoxylin > min_darkness / 2)) > 0.5
    is_smooth &= nuclei < thresholds.half_weight_fraction / 5
    mean_green = average_cells(green)
    is_thick_stroma = (mean_green > thresholds.thick_stroma_density) & (
        average_cells(hematoxylin) < thresholds.thick_stroma_hematoxylin_ratio * mean_green
    )
    is_folded = average_cells(green > thresholds.fold_density) > 0.8
    unreadable = (is_smooth | is_folded | is_thick_stroma).astype(jnp.float32)
    # Cautery smears the tissue beside ink into dark streaks that resemble nuclei.
    ink = average_cells((blue > 0.9 * green) & (blue > 0.5))
    nearby_ink = _filter_window(ink, jnp.maximum, thresholds.ink_kernel_size)
    nuclei *= jnp.clip(2 - nearby_ink / 0.03, 0, 1) * (1 - unreadable)
    tissue = jnp.clip(average_cells(density.max(axis=-1) > 0.1) / 0.3, 0, 1)
    return CellStatistics(nuclei, tissue, unreadable)


def compute_nuclei_weight(nuclei_fraction: Array, thresholds: NucleiThresholds) -> Array:
    """Return a pooling weight: near 1 in epithelium, and near 0 in plain stroma and fat."""
    return _sigmoid((nuclei_fraction - thresholds.half_weight_fraction) / 0.025)


def compute_cellularity(nuclei_fraction: Array, thresholds: NucleiThresholds) -> Array:
    """Like `compute_nuclei_weight`, with a higher threshold and a steeper slope."""
    return _sigmoid(compute_cellularity_logit(nuclei_fraction, thresholds))


def compute_cellularity_logit(nuclei_fraction: Array, thresholds: NucleiThresholds) -> Array:
    return (nuclei_fraction - thresholds.cellular_fraction) / NUCLEI_PER_LOGIT


def is_glass(tile: np.ndarray, fit: np.ndarray) -> bool:
    """Whether an RGB tile [size, size, 3] is empty. `fit` is from `fit_nuclei`."""
    return bool((tile[::2, ::2, 1] < 0.9 * fit[1]).mean() < 0.001)


def _sigmoid(x: Array) -> Array:
    return (1 + x.__array_namespace__().tanh(x / 2)) / 2


def _filter_window(image: Array, combine: Callable[..., Array], kernel_size: int) -> Array:
    """Reduce the square around each pixel of [h, w] with `combine`: a minimum or maximum."""
    x = jnp.pad(image, kernel_size // 2, mode="edge")
    for axis, length in enumerate(image.shape):
        x = jax.lax.optimization_barrier(x)
        shifts = [jax.lax.slice_in_dim(x, i, i + length, 1, axis) for i in range(kernel_size)]
        x = functools.reduce(combine, shifts)
    return x
