"""The tiling rule, which positions every window and tile, and the overlaps between them."""

import dataclasses
import functools
import math
from typing import Literal

import numpy as np

from bach_jax.io.resize import Shape

# What to do with the remainder of an axis that is shorter than one stride:
# "drop" leaves it uncovered, "pad" adds a tile and extends beyond the image at both ends, and
# "overlap" adds a tile and reduces the stride so that the outer tiles end at the image's edges.
type EdgeMode = Literal["drop", "pad", "overlap"]

_MAX_UNCOVERED_FRACTION = 0.02  # of a tile; a narrower strip is not worth another row of tiles


def compute_grid_axis(
    length: int, tile_size: float, stride: float, edge_mode: EdgeMode, tolerance: float = 0.0
) -> np.ndarray:
    """Return the centers [tiles] of at least one tile, evenly spaced and centered on `length`.

    `length` counts as a whole number of strides if it is within `tolerance` of one.
    """
    remaining = length - tile_size
    if edge_mode == "drop":
        step_count = max(0, int((remaining + tolerance) // stride))
    else:
        step_count = max(0, math.ceil((remaining - tolerance) / stride))
    if edge_mode == "overlap" and step_count:
        # A tolerated remainder is divided evenly among the tiles.
        stride = min(remaining / step_count, max(stride, length / (step_count + 1)))
    return length / 2 + (np.arange(step_count + 1) - step_count / 2) * stride


def group_by_block(centers: np.ndarray, block_size: float | np.ndarray) -> list[np.ndarray]:
    """Group the indices of `centers` [points, 2] by the block of `block_size` they lie in."""
    keys = (centers // block_size).astype(int)
    order = np.lexsort(keys.T)
    return np.split(order, np.flatnonzero(np.diff(keys[order], axis=0).any(axis=1)) + 1)


@dataclasses.dataclass(frozen=True)
class TileAxis:
    """The tiles of a dense map along one axis of an image. Lengths are in image pixels."""

    length: int
    tile_size: float

    @functools.cached_property
    def centers(self) -> np.ndarray:
        """[tiles]. No tile contains padding unless the image is smaller than one tile."""
        tolerance = _MAX_UNCOVERED_FRACTION * self.tile_size
        return compute_grid_axis(self.length, self.tile_size, self.tile_size, "overlap", tolerance)

    @functools.cached_property
    def borders(self) -> np.ndarray:
        """[tiles + 1]. A point where two tiles overlap belongs to the nearer one."""
        return np.concatenate([[0], (self.centers[:-1] + self.centers[1:]) / 2, [self.length]])

    def find_tile_range(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and stop indices of the tiles that each interval intersects."""
        inner = self.borders[1:-1]
        return np.searchsorted(inner, low, "right"), np.searchsorted(inner, high, "left") + 1

    def compute_overlaps(
        self, centers: np.ndarray, width: float, tiles: range, cell_count: int
    ) -> np.ndarray:
        """Return [windows, tiles × cell_count]: the fraction of each window that a cell covers."""
        offsets = (np.arange(cell_count + 1) / cell_count - 0.5) * self.tile_size
        borders = self.borders[tiles.start : tiles.stop + 1, None]
        edges = (self.centers[tiles][:, None] + offsets).clip(borders[:-1], borders[1:])
        low = np.maximum(edges[:, :-1].ravel(), centers[:, None] - width / 2)
        high = np.minimum(edges[:, 1:].ravel(), centers[:, None] + width / 2)
        return (np.maximum(high - low, 0) / width).astype(np.float32)


def create_tile_axes(image_size: Shape, tile_size: float) -> tuple[TileAxis, TileAxis]:
    """Return the x axis and the y axis."""
    return TileAxis(image_size[0], tile_size), TileAxis(image_size[1], tile_size)
