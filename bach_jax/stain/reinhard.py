"""Reinhard's method: matches the tissue's mean and standard deviation in CIELAB."""

from typing import NamedTuple

import numpy as np

from bach_jax.stain.planes import Planes, approximate_power, materialize_planes, mix_planes
from bach_jax.stain.tissue import Array, TissuePixels, masked_mean

# Linear sRGB to XYZ, scaled so that D65 white is (1, 1, 1).
_XYZ = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
)
_XYZ = (_XYZ / _XYZ.sum(axis=1, keepdims=True)).T.astype(np.float32)
_LAB = np.array([[0, 500, 0], [116, -500, 200], [0, 0, -200]], np.float32)
_BLACK = (16, 0, 0)
_KNEE = 6 / 29


class Moments(NamedTuple):
    white: Array  # [3]
    mean: Array  # [3]
    spread: Array  # [3]: standard deviations; zero for a blank image


def to_lab(rgb: Planes) -> Planes:
    """Convert sRGB planes with values from 0 to 1 to CIELAB."""
    xp = rgb[0].__array_namespace__()
    linear = [
        xp.where(v > 0.04045, approximate_power((v + 0.055) / 1.055, 2.4, 0.09), v / 12.92)
        for v in rgb
    ]
    xyz = mix_planes(materialize_planes(linear), _XYZ)
    toe = _KNEE**3
    f = [
        xp.where(v > toe, approximate_power(v, 1 / 3, toe), v / (3 * _KNEE**2) + 4 / 29)
        for v in xyz
    ]
    lab = mix_planes(materialize_planes(f), _LAB)
    return [v - black for v, black in zip(lab, _BLACK, strict=True)]


def from_lab(lab: Planes) -> Planes:
    xp = lab[0].__array_namespace__()
    f = mix_planes([v + black for v, black in zip(lab, _BLACK, strict=True)], np.linalg.inv(_LAB))
    xyz = [xp.where(v > _KNEE, v * v * v, 3 * _KNEE**2 * (v - 4 / 29)) for v in f]
    linear = [xp.clip(v, 0, 1) for v in mix_planes(xyz, np.linalg.inv(_XYZ))]
    toe = 0.0031308
    return [
        xp.where(v > toe, 1.055 * approximate_power(v, 1 / 2.4, toe) - 0.055, 12.92 * v)
        for v in linear
    ]


def fit_reinhard(tissue: TissuePixels) -> Moments:
    xp = tissue.rgb.__array_namespace__()
    lab = xp.stack(to_lab(list(tissue.rgb.T)), axis=1)
    mean = masked_mean(lab, tissue.mask)
    spread = xp.sqrt(masked_mean((lab - mean[None]) ** 2, tissue.mask))
    return Moments(tissue.white, mean, xp.maximum(spread, 0.1) * tissue.has_tissue)


def compute_mapping(source: Moments, target: Moments) -> tuple[Array, Array]:
    """Return the matrix [3, 3] and shift [3] that map CIELAB values from `source` to `target`."""
    xp = source.mean.__array_namespace__()
    gains = xp.clip(target.spread / xp.maximum(source.spread, 0.1), 0.2, 5)
    return xp.diag(gains), target.mean - source.mean * gains
