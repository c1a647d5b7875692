"""Extracts crops inside an exported program, with the same result as OpenCV on the host.

The filter taps are the impulse responses of the host's own functions, so the two cannot diverge.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from bach_jax.images.image import CropLocation, warp_crop
from bach_jax.io.resize import Shape, compute_level_size, downsample_image


class _Taps(NamedTuple):
    """A resampling along one axis: each output is a weighted sum of a few inputs."""

    indices: np.ndarray  # [outputs, taps]
    weights: np.ndarray  # [outputs, taps]

    @classmethod
    def from_matrix(cls, matrix: np.ndarray) -> _Taps:
        """`matrix` [outputs, inputs] is sparse."""
        indices = np.argsort(-np.abs(matrix), axis=1)[:, : np.count_nonzero(matrix, axis=1).max()]
        return cls(indices.astype(np.int32), np.take_along_axis(matrix, indices, axis=1))


def extract_crops(
    image: Array,
    axes: Sequence[Sequence[float]],
    pixel_spacing: float,
    shape: Shape,
    sharp: bool = False,
) -> Array:
    """[h, w, 3] -> [locations, shape[1], shape[0], 3], at each x and y of `axes`, row by row."""
    (height, width, _), (xs, ys) = image.shape, axes
    columns, rows = compute_level_size((width, height), pixel_spacing)
    level = _resample(
        image,
        _compute_downsample_taps(height, rows),
        _compute_downsample_taps(width, columns),
        is_halved=(2 * columns, 2 * rows) == (width, height),
    )
    mosaic = _resample(
        level,
        _compute_crop_taps(height, rows, ys, pixel_spacing, shape[1], sharp),
        _compute_crop_taps(width, columns, xs, pixel_spacing, shape[0], sharp),
    )
    crops = mosaic.clip(0, 255).reshape(len(ys), shape[1], len(xs), shape[0], 3).swapaxes(1, 2)
    return crops.reshape(-1, shape[1], shape[0], 3)


def _resample(image: Array, rows: _Taps, columns: _Taps, is_halved: bool = False) -> Array:
    """[h, w, 3] -> [rows, columns, 3], rounded as OpenCV rounds to uint8."""
    image = (image[rows.indices] * rows.weights[:, :, None, None]).sum(axis=1)
    image = (image[:, columns.indices] * columns.weights[None, :, :, None]).sum(axis=2)
    # OpenCV rounds ties to even, except in its special case for a factor of 2.
    return jnp.floor(image + 0.5) if is_halved else jnp.round(image)


def _compute_downsample_taps(length: int, output_length: int) -> _Taps:
    impulses = np.eye(length, dtype=np.float32)
    return _Taps.from_matrix(downsample_image(impulses, (length, output_length)))


def _compute_crop_taps(
    length: int,
    level_length: int,
    centers: Sequence[float],
    pixel_spacing: float,
    size: int,
    sharp: bool,
) -> _Taps:
    """Return [centers × size, taps] into one axis of a pyramid level."""
    # Each row is one impulse. This height makes the warp leave the rows unchanged.
    impulses, height = np.eye(level_length, dtype=np.float32), level_length * pixel_spacing
    responses = [
        warp_crop(
            impulses,
            (length, height),
            CropLocation(center, height / 2),
            pixel_spacing,
            (size, level_length),
            sharp=sharp,
        )
        for center in centers
    ]
    return _Taps.from_matrix(np.concatenate(responses, axis=1).T.round(6))
