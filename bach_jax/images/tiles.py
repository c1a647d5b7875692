"""Reads upright tiles as other pathology tools do: at integer pixels, with Pillow's filter.

An encoder's features then agree with its published ones. An affine warp would blur each tile by an
amount that depends on its subpixel offset.
"""

import math

import numpy as np

from bach_jax.images.image import Image
from bach_jax.io.resampling import create_bicubic_filter, resample

_MIN_COVERAGE = 0.8  # of the rectangle around some tiles, for it to be read whole


def compute_tile_corners(centers: np.ndarray, tile_size: float) -> tuple[np.ndarray, int]:
    """Return the top left corners [tiles, 2] and `tile_size`, rounded to integer pixels."""
    rounded_size = max(1, round(tile_size))
    return np.floor(centers - rounded_size / 2 + 0.5).astype(np.int64), rounded_size


def read_tiles(
    image: Image, centers: np.ndarray, field_of_view: float, size: int, is_exact: bool = True
) -> list[np.ndarray]:
    """Return uint8 [size, size, 3] for each of `centers` [tiles, 2], which are close together.

    Unless `is_exact`, a slide is first reduced by a power of two, while it is decoded. A tile that
    needs no resizing is a view.
    """
    corners, tile_size = compute_tile_corners(centers, field_of_view * image.downsample_factor)
    level = image.select_level(tile_size / size / image.downsample_factor, stored_only=is_exact)
    tiles = {}
    for indices in _group_into_rectangles(corners, tile_size):
        group = corners[indices]
        region = image.read_region(level, group.min(axis=0), group.max(axis=0) + tile_size)
        pixels, level_tile_size = region.roi.pixels, tile_size / region.level_downsample
        level_corners = group / region.level_downsample - region.origin
        for index, (left, top) in zip(indices.tolist(), level_corners.tolist(), strict=True):
            tiles[index] = _resize_tile(pixels, left, top, level_tile_size, size)
    return [tiles[index] for index in range(len(corners))]


def _group_into_rectangles(corners: np.ndarray, tile_size: int) -> list[np.ndarray]:
    """Return all indices of `corners` [tiles, 2], or runs in rows if that would read much glass."""
    order = np.lexsort(corners.T)
    if len(corners) * tile_size**2 >= _MIN_COVERAGE * np.prod(np.ptp(corners, axis=0) + tile_size):
        return [order]
    x_steps, y_steps = np.diff(corners[order], axis=0).T
    return np.split(order, np.flatnonzero((x_steps > tile_size) | (y_steps != 0)) + 1)


def _resize_tile(
    pixels: np.ndarray, left: float, top: float, tile_size: float, size: int
) -> np.ndarray:
    """Resize a square of `pixels`, which are padded by reflection, to [size, size, 3]."""
    slices, padding = [], []
    for corner, length in zip((top, left), pixels.shape[:2], strict=True):
        low, high = math.floor(corner), math.ceil(corner + tile_size)
        start = min(max(low, 0), length - 1)
        stop = min(max(high, start + 1), length)
        slices.append(slice(start, stop))
        padding.append((max(start - low, 0), max(high - stop, 0)))
    tile = pixels[*slices]
    if padding != [(0, 0), (0, 0)]:
        tile = np.pad(tile, [*padding, (0, 0)], "symmetric")
    if tile_size == size and tile.shape[:2] == (size, size):
        return tile
    return resample(tile, *(create_bicubic_filter(x % 1, tile_size, size) for x in (left, top)))
