"""Resamples upright rectangles with separable filters, as matrix products that release the GIL."""

import functools
import math
from typing import NamedTuple

import cv2
import numpy as np

_BAND_SIZE = 4  # output pixels in one product; a larger band multiplies more zeros
_LANCZOS_RADIUS, _PHASE_COUNT = 4, 32  # OpenCV rounds positions to a 32nd of a pixel


class AxisFilter(NamedTuple):
    """A banded matrix that maps the pixels along one axis to `size` pixels."""

    span: slice  # the pixels that it uses
    indices: np.ndarray  # [bands, taps]: the pixels of each band, within `span`
    weights: np.ndarray  # float32 [bands, _BAND_SIZE, taps]
    size: int

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """Map uint8 [pixels of `span`, width, 3] to [size, width, 3]."""
        bands = pixels.reshape(len(pixels), -1).take(self.indices, axis=0, mode="clip")
        values = (self.weights @ bands.astype(np.float32)).reshape(-1, bands.shape[2])
        cv2.threshold(values, 0, 0, cv2.THRESH_TOZERO, dst=values)
        rounded = cv2.convertScaleAbs(values, beta=1e-4)  # it rounds .5 up, and saturates at 255
        return rounded[: self.size].reshape(self.size, -1, 3)


@functools.lru_cache(256)
def create_bicubic_filter(start: float, length: float, size: int) -> AxisFilter:
    """Return Pillow's antialiased filter from `length` pixels at `start`, under 1, to `size`."""
    step = length / size
    scale = max(step, 1)
    indices, offsets = _list_taps(start - 0.5 + (np.arange(size) + 0.5) * step, 2 * scale)
    distances = np.abs(offsets) / scale
    near = (1.5 * distances - 2.5) * distances**2 + 1
    far = ((2.5 - 0.5 * distances) * distances - 4) * distances + 2
    weights = np.select([distances < 1, distances < 2], [near, far])
    pixel_count = math.ceil(start + length)
    weights *= ((indices >= 0) & (indices < pixel_count))[:, None]
    return _create_filter(indices.clip(0, pixel_count - 1), weights, size)


@functools.lru_cache(256)
def create_lanczos_filter(first: float, step: float, size: int, pixel_count: int) -> AxisFilter:
    """Return the filter of OpenCV's warps, for `size` positions `step` apart from `first`.

    The axis has `pixel_count` pixels, and is padded by reflection.
    """
    positions = np.floor((first + np.arange(size) * step) * _PHASE_COUNT + 0.5) / _PHASE_COUNT
    indices, offsets = _list_taps(positions, _LANCZOS_RADIUS)
    weights = np.sinc(offsets) * np.sinc(offsets / _LANCZOS_RADIUS)
    weights *= np.abs(offsets) < _LANCZOS_RADIUS
    indices %= 2 * pixel_count
    return _create_filter(np.minimum(indices, 2 * pixel_count - 1 - indices), weights, size)


def _list_taps(positions: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels [bands, taps] near ascending `positions`, and their offsets from each."""
    bands = np.pad(positions, (0, -len(positions) % _BAND_SIZE), "edge").reshape(-1, _BAND_SIZE)
    first = np.floor(bands[:, :1] - radius).astype(int) + 1
    indices = first + np.arange(math.ceil((bands[:, -1:] + radius - first).max()))
    return indices, indices[:, None] - bands[..., None]


def _create_filter(indices: np.ndarray, weights: np.ndarray, size: int) -> AxisFilter:
    start, normalized = int(indices.min()), weights / weights.sum(axis=2, keepdims=True)
    span = slice(start, int(indices.max()) + 1)
    return AxisFilter(span, indices - start, normalized.astype(np.float32), size)


def resample(pixels: np.ndarray, x_filter: AxisFilter, y_filter: AxisFilter) -> np.ndarray:
    """Map uint8 [h, w, 3] to [y_filter.size, x_filter.size, 3].

    As in Pillow, rows are resampled first, and the result of each pass is rounded.
    """
    columns = cv2.transpose(pixels[y_filter.span, x_filter.span])
    return y_filter.apply(cv2.transpose(x_filter.apply(columns)))
