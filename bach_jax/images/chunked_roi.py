"""An ROI that is stored in chunks, of which a crop reads only those that it samples."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import cv2
import numpy as np

from bach_jax.images.image import CropLocation, Image, Roi, compute_affine_matrix, warp_crop
from bach_jax.io.resize import Shape, compute_level_size, downsample_image

_CHUNK_SIZE = 256
_KERNEL_RADIUS = 4  # in pixels, of the widest interpolation kernel
_DOWNSAMPLE_FACTORS = (1, 2, 4)  # the BACH configs use these; other levels are computed on use

type ChunkReader = Callable[[int], np.ndarray]  # returns an item of `split_into_chunks`


def split_into_chunks(pixels: np.ndarray) -> list[np.ndarray]:
    """Return the white mask, and then the chunks of each stored level in row-major order."""
    roi = Roi(pixels)
    return [roi.white_mask[..., None]] + [
        _get_chunk(roi.get_resized(size), row, column)
        for size, indices in _compute_chunk_indices(roi.image_size).items()
        for row, column in np.ndindex(indices.shape)
    ]


class ChunkedRoi(Roi):
    """Returns exactly the same crops as an `Roi` of the same pixels."""

    def __init__(
        self,
        read_chunk: ChunkReader,
        get_buffers: Callable[[], dict[Any, Any]],
        image_size: Shape,
        downsample_factor: float = 1.0,
        mpp: float | None = None,
    ) -> None:
        """All decoded pixels are kept in `get_buffers()`, which its owner may evict at any time."""
        Image.__init__(self, image_size, downsample_factor, mpp)
        self._read_chunk, self._get_buffers = read_chunk, get_buffers

    @property
    def white_mask(self) -> np.ndarray:
        return self._get_or_create("white_mask", lambda: self._read_chunk(0)[..., 0])

    def get_resized(self, size: Shape) -> np.ndarray:
        if size not in self._chunk_indices:
            return self._get_or_create(size, lambda: downsample_image(self.pixels, size))
        rows, columns = map(range, self._chunk_indices[size].shape)
        return self._load_chunks(size, 3, rows, columns)

    def read_crop(
        self, location: CropLocation, pixel_spacing: float, shape: Shape, sharp: bool = False
    ) -> np.ndarray:
        spacing = pixel_spacing * self.downsample_factor
        size = compute_level_size(self.image_size, spacing)
        if size not in self._chunk_indices:
            return super().read_crop(location, pixel_spacing, shape, sharp)
        matrix = compute_affine_matrix(size, self.image_size, location, spacing, shape, math)
        columns, rows = (_find_sampled_chunks(matrix[axis], shape, size[axis]) for axis in (0, 1))
        # OpenCV's bilinear warp gives the same values on four channels, in under half the time.
        level = self._load_chunks(size, 3 if sharp else 4, rows, columns)
        crop = warp_crop(level, self.image_size, location, spacing, shape, sharp=sharp)
        return crop if sharp else cv2.cvtColor(crop, cv2.COLOR_RGBA2RGB)

    @functools.cached_property
    def _chunk_indices(self) -> dict[Shape, np.ndarray]:
        return _compute_chunk_indices(self.image_size)

    def _load_chunks(
        self, size: Shape, channel_count: int, rows: Iterable[int], columns: Iterable[int]
    ) -> np.ndarray:
        """Return the level of `size`, in which at least these chunks are initialized.

        The array always has the level's full size, so that crops round as those of an `Roi` do.
        """
        indices, shape = self._chunk_indices[size], (size[1], size[0], channel_count)
        level, is_loaded = self._get_or_create(
            shape, lambda: (np.empty(shape, np.uint8), np.zeros(indices.shape, bool))
        )
        # No lock is needed, because concurrent threads write identical values.
        for position in itertools.product(rows, columns):
            if not is_loaded[position]:
                chunk, target = self._read_chunk(indices[position]), _get_chunk(level, *position)
                if channel_count == 3:
                    target[:] = chunk
                else:
                    cv2.cvtColor(chunk, cv2.COLOR_RGB2RGBA, dst=target)
                is_loaded[position] = True
        return level

    def _get_or_create[T](self, key: object, create: Callable[[], T]) -> T:
        buffers = self._get_buffers()
        return buffers[key] if key in buffers else buffers.setdefault(key, create())


def _compute_chunk_indices(image_size: Shape) -> dict[Shape, np.ndarray]:
    """Map each stored level's size to its chunks' indices [rows, columns]."""
    indices, start = {}, 1  # chunk 0 is the white mask
    for size in dict.fromkeys(compute_level_size(image_size, f) for f in _DOWNSAMPLE_FACTORS):
        column_count, row_count = (math.ceil(length / _CHUNK_SIZE) for length in size)
        indices[size] = start + np.arange(row_count * column_count).reshape(row_count, -1)
        start += indices[size].size
    return indices


def _get_chunk(level: np.ndarray, row: int, column: int) -> np.ndarray:
    top, left = row * _CHUNK_SIZE, column * _CHUNK_SIZE
    return level[top : top + _CHUNK_SIZE, left : left + _CHUNK_SIZE]


def _find_sampled_chunks(matrix_row: tuple[float, ...], shape: Shape, length: int) -> range:
    """Return the chunks along one axis that a crop samples, including by reflection."""
    x_step, y_step, offset = matrix_row
    ends = [offset + x_step * x + y_step * y for x in (0, shape[0] - 1) for y in (0, shape[1] - 1)]
    low, high = math.floor(min(ends)) - _KERNEL_RADIUS, math.ceil(max(ends)) + _KERNEL_RADIUS
    low, high = min(low, 2 * length - 1 - high), max(high, -1 - low)
    return range(max(low, 0) // _CHUNK_SIZE, min(high, length - 1) // _CHUNK_SIZE + 1)
