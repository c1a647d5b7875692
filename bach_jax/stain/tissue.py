"""Separates tissue from glass in a sample of pixels, and tests for the hue of H&E.

The fits use masks, fixed shapes and the array's own namespace. The same code therefore runs in
NumPy without compilation, and in JAX inside an exported model.
"""

import math
from typing import Any, NamedTuple

Array = Any  # a NumPy or a JAX array

_SAMPLE_PIXELS = 2**14
_MIN_DENSITY = 0.06  # a lower optical density is noise on the glass


class TissuePixels(NamedTuple):
    white: Array  # [3]: the glass color, from 0 to 255
    rgb: Array  # [pixels, 3]: transmittance, from 0 to 1
    density: Array  # [pixels, 3]: optical density
    mask: Array  # bool [pixels]: true for tissue
    max_density: Array  # []: the 99th percentile of the tissue's density
    has_tissue: Array  # bool []: whether there is enough tissue for a fit


def sample_pixels(image: Array) -> Array:
    """[h, w, 3] -> float32 [about 16,000, 3], sampled on a regular grid."""
    step = max(1, math.isqrt(image.shape[0] * image.shape[1] // _SAMPLE_PIXELS))
    return image[::step, ::step].reshape(-1, 3).astype("float32")


def masked_quantile(values: Array, mask: Array, q: float) -> Array:
    """Return the quantile `q` of `values[mask]`, or zero if `mask` is all false."""
    xp = values.__array_namespace__()
    ordered = xp.sort(xp.where(mask, values, xp.inf))
    return xp.where(mask.any(), ordered[(q * xp.maximum(mask.sum() - 1, 0)).astype("int32")], 0)


def masked_mean(values: Array, mask: Array) -> Array:
    """Return the mean [3] of `values[mask]`, or zero if `mask` is all false."""
    xp = values.__array_namespace__()
    weights = mask.astype("float32")
    return weights @ values / xp.maximum(weights.sum(), 1)


def compute_transmittance(rgb: Array, white: Array) -> Array:
    """Return `rgb` relative to the glass color `white`, from 1/255 to 1."""
    xp = rgb.__array_namespace__()
    return xp.clip(rgb / white, 1 / 255, 1)


def find_tissue(pixels: Array) -> TissuePixels:
    """Select the tissue among RGB `pixels` [pixels, 3]."""
    xp = pixels.__array_namespace__()
    white = estimate_glass_color(pixels)
    rgb = compute_transmittance(pixels, white[None])
    density = -xp.log(rgb)
    magnitude = xp.linalg.norm(density, axis=1)
    is_stained = (magnitude > _MIN_DENSITY) & (pixels.max(axis=1) > 12)  # black is a border or ink
    max_density = masked_quantile(magnitude, is_stained, 0.99)
    # The threshold is relative, so that a paler copy of the image selects the same pixels.
    mask = is_stained & (magnitude > 0.15 * max_density)
    has_tissue = (mask.sum() >= max(16, len(pixels) // 500)) & (max_density > 2 * _MIN_DENSITY)
    return TissuePixels(white, rgb, density, mask, max_density, has_tissue)


def estimate_glass_color(pixels: Array) -> Array:
    """Return the color [3] of the brightest `pixels` if they resemble glass, else pure white."""
    xp = pixels.__array_namespace__()
    brightness = pixels.sum(axis=1)
    is_brightest = brightness >= masked_quantile(brightness, brightness >= 0, 0.99)
    density = -xp.log(xp.maximum(masked_mean(pixels, is_brightest), 1) / 255)
    # Both stains absorb green most, however pale they are. The ramps keep the fit continuous.
    green_ratio = density[1] / ((density[0] + density[2]) / 2 + 1e-3)
    is_neutral = xp.clip((1.45 - green_ratio) / 0.15, 0, 1)
    is_bright = xp.clip((0.45 - density.mean()) / 0.1, 0, 1)
    return 255 * xp.exp(-is_neutral * is_bright * density)


def has_stain_hue(
    red: Array, green: Array, blue: Array, min_ratio: float, noise_floor: float = 0.0
) -> Array:
    """Whether optical densities could be H&E, whose two stains absorb green more than blue.

    Gray, brown, yellow and red fail `green > min_ratio * blue + noise_floor`. Green and cyan fail
    the comparison with `red`.
    """
    return (green > min_ratio * blue + noise_floor) & (green > 0.8 * red)
