"""Pools the cells of dense maps into windows, in NumPy, or in JAX for an exported model."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bach_jax.features.pipeline import Pipeline
from bach_jax.features.types import Features, Weighting
from bach_jax.images.crops import CropGeometry
from bach_jax.images.grid import TileAxis, create_tile_axes
from bach_jax.images.image import CropLocation
from bach_jax.images.prepared_image import PreparedImage
from bach_jax.models.dense import compute_moments
from bach_jax.stain.nuclei import CellStatistics, compute_nuclei_weight

type Array = Any  # of NumPy or JAX

# Maps are float16, and only this many of their channels are held in float32 at a time.
_CHANNELS_PER_CHUNK = 128
_BAND_SIZE = 8  # neighboring windows along one axis, which overlap nearly the same cells


class Channels(NamedTuple):
    """The sections of the last axis of a dense map."""

    features: slice
    style: slice
    statistics: slice


class TileGrid(NamedTuple):
    """The rectangle of tiles that covers some windows of one image."""

    centers: np.ndarray  # [windows, 2]
    downsample_factor: float
    axes: tuple[TileAxis, TileAxis]  # x and y, for the whole image
    columns: range
    rows: range
    tile_mask: np.ndarray  # bool [rows, columns]: the tiles that a window overlaps

    @classmethod
    def from_image(cls, image: PreparedImage, crops: CropGeometry) -> TileGrid:
        """Cover the windows at `image.centers`."""
        factor = image.image.downsample_factor
        axes = create_tile_axes(image.image.image_size, crops.fields_of_view[0] * factor)
        radius = crops.window * factor / 2
        (left, right), (top, bottom) = (
            axis.find_tile_range(centers - radius, centers + radius)
            for axis, centers in zip(axes, image.centers.T, strict=True)
        )
        mask = np.zeros((bottom.max(), right.max()), bool)
        for box in np.unique(np.column_stack([top, bottom, left, right]), axis=0):
            mask[box[0] : box[1], box[2] : box[3]] = True
        columns, rows = range(left.min(), right.max()), range(top.min(), bottom.max())
        return cls(image.centers, factor, axes, columns, rows, mask[rows.start :, columns.start :])

    def list_locations(self) -> list[CropLocation]:
        """List the centers of the tiles in `tile_mask`, in row-major order."""
        xs, ys = self.axes[0].centers[self.columns], self.axes[1].centers[self.rows]
        return [CropLocation(float(xs[j]), float(ys[i])) for i, j in np.argwhere(self.tile_mask)]

    def compute_overlaps(
        self, xs: np.ndarray, ys: np.ndarray, window_size: float, cell_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the cells' fractions of each window, [xs, cell columns] and [ys, cell rows]."""
        size = window_size * self.downsample_factor
        return (
            self.axes[0].compute_overlaps(xs, size, self.columns, cell_count),
            self.axes[1].compute_overlaps(ys, size, self.rows, cell_count),
        )


def compute_cell_weights(pipeline: Pipeline, statistics: Array, weighting: Weighting) -> Array:
    """Map [..., statistics channels] to [...]. No weight is 0, so that glass has a mean too."""
    cells = CellStatistics(*statistics.__array_namespace__().unstack(statistics, axis=-1))
    if weighting == "nuclei":
        return compute_nuclei_weight(cells.nuclei, pipeline.nuclei) + 0.05 * cells.tissue + 1e-4
    return cells.tissue + 1e-4


def _multiply_banded(matrix: np.ndarray, values: Array) -> Array:
    """Return `matrix` [m, n] @ `values` [batch, n, c], without most of the matrix's zeros."""
    products = []
    for band in np.split(matrix, range(_BAND_SIZE, len(matrix), _BAND_SIZE)):
        is_used = band.any(axis=0)
        span = slice(int(is_used.argmax()), len(is_used) - int(is_used[::-1].argmax()))
        products.append(band[None, :, span] @ values[:, span])
    return values.__array_namespace__().concatenate(products, axis=1)


def pool_maps(
    pipeline: Pipeline,
    grid: TileGrid,
    maps: Sequence[Array],
    channels: Channels,
    weightings: Collection[Weighting],
) -> dict[Weighting, Features]:
    """Pool `maps`, [cells, cells, channels] for each of `grid.list_locations()`, into windows."""
    xp, cell_count = maps[0].__array_namespace__(), len(maps[0])
    row_count, column_count = grid.tile_mask.shape
    # A tile outside `tile_mask` overlaps no window, so any map can stand in for it.
    map_indices = np.maximum(grid.tile_mask.cumsum() - 1, 0).tolist()
    xs, x_indices = np.unique(grid.centers[:, 0], return_inverse=True)
    ys, y_indices = np.unique(grid.centers[:, 1], return_inverse=True)
    window_overlaps = grid.compute_overlaps(xs, ys, pipeline.crops.window, cell_count)
    center_overlaps = grid.compute_overlaps(xs, ys, pipeline.crops.slide_stride, cell_count)

    def create_mosaic(section: slice) -> Array:
        """Return float32 [cell rows, cell columns, channels of `section`]."""
        tiles = xp.stack([maps[index][..., section] for index in map_indices], dtype=xp.float32)
        tiles = tiles.reshape(row_count, column_count, cell_count, cell_count, -1)
        return tiles.swapaxes(1, 2).reshape(row_count * cell_count, column_count * cell_count, -1)

    def average_windows(mosaic: Array, overlaps: tuple = window_overlaps) -> Array:
        """Map [cell rows, cell columns, c] to [windows, c]. A box filter is separable."""
        by_row = _multiply_banded(overlaps[1], mosaic.reshape(1, len(mosaic), -1))
        by_row = by_row.reshape(len(ys), mosaic.shape[1], -1)
        return _multiply_banded(overlaps[0], by_row)[y_indices, x_indices]

    statistics, style = create_mosaic(channels.statistics), create_mosaic(channels.style)
    weights = {w: compute_cell_weights(pipeline, statistics, w)[..., None] for w in weightings}
    mean_weights = {w: average_windows(weights[w]) for w in weightings}

    moments: dict[Weighting, list[Array]] = {w: [] for w in weightings}
    for start in range(0, channels.features.stop, _CHANNELS_PER_CHUNK):
        chunk = create_mosaic(
            slice(start, min(start + _CHANNELS_PER_CHUNK, channels.features.stop))
        )
        for weighting in weightings:
            weighted = chunk * weights[weighting]
            mean = average_windows(weighted) / mean_weights[weighting]
            mean_square = average_windows(weighted * chunk) / mean_weights[weighting]
            moments[weighting].append(compute_moments(mean, mean_square).reshape(len(mean), 2, -1))

    center_statistics = CellStatistics(*average_windows(statistics, center_overlaps).T)
    return {
        weighting: Features(
            xp.concatenate(moments.pop(weighting), axis=-1).reshape(len(grid.centers), -1),
            grid.centers,
            mean_weights[weighting][:, 0],
            average_windows(style * weights[weighting]) / mean_weights[weighting],
            center_statistics,
        )
        for weighting in weightings
    }


def compute_pooling_weights(
    pipeline: Pipeline,
    grid: TileGrid,
    maps: Iterable[np.ndarray],
    channels: Channels,
    weighting: Weighting,
) -> np.ndarray:
    """Return the weights [windows, tiles, cells, cells] that `pool_maps` applies to `maps`."""
    statistics = np.stack([tile[..., channels.statistics] for tile in maps], dtype=np.float32)
    window_count, cell_count = len(grid.centers), statistics.shape[1]
    xs, ys = grid.centers.T
    by_column, by_row = (
        overlaps.reshape(window_count, -1, cell_count)
        for overlaps in grid.compute_overlaps(xs, ys, pipeline.crops.window, cell_count)
    )
    rows, columns = np.nonzero(grid.tile_mask)
    weights = by_row[:, rows, :, None] * by_column[:, columns, None, :]
    weights *= compute_cell_weights(pipeline, statistics, weighting)[None]
    return weights / weights.sum(axis=(1, 2, 3), keepdims=True)
