"""One resolution of a slide as its file stores it: a grid of tiles, which are decoded once."""

import abc
import collections
import math
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bach_jax.io.resize import Shape, downsample_image

REDUCTIONS = (1, 2, 4, 8)  # the factors by which JPEG can be downsampled while it is decoded
UNSCANNED_VALUE = 255
_CACHE_BYTES = 2**27  # the border between two rows of blocks of a 100,000 px slide takes 77 MB


class Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int


class Gap(NamedTuple):
    """A stored tile that gives no pixels."""

    box: Box
    is_damaged: bool  # otherwise the file omits it


class _TileCache:
    """The least recently used tiles are evicted. All slides share it, to bound the total memory."""

    def __init__(self) -> None:
        self._tiles = collections.OrderedDict[Hashable, np.ndarray]()
        self._byte_count, self._lock = 0, threading.Lock()

    def get(self, key: Hashable) -> np.ndarray | None:
        with self._lock:
            if (tile := self._tiles.get(key)) is not None:
                self._tiles.move_to_end(key)
            return tile

    def add(self, key: Hashable, tile: np.ndarray) -> None:
        with self._lock:
            if self._tiles.setdefault(key, tile) is tile:
                self._byte_count += tile.nbytes
            while self._byte_count > _CACHE_BYTES:
                self._byte_count -= self._tiles.popitem(last=False)[1].nbytes


_CACHE = _TileCache()


class StoredLevel(abc.ABC):
    """Implementations differ in how they decode tiles."""

    def __init__(self, size: Shape, tile_size: Shape) -> None:
        """Both sides of `tile_size` are multiples of all `REDUCTIONS`."""
        self.size, self.tile_size = size, tile_size
        self.column_count = math.ceil(size[0] / tile_size[0])
        self.row_count = math.ceil(size[1] / tile_size[1])
        self._cache_key = object()  # `self` would keep the file open while a tile is cached

    @abc.abstractmethod
    def decode_tiles(
        self, row: int, columns: Sequence[int], reduction: int, tiles: np.ndarray
    ) -> Iterator[tuple[int, bool]]:
        """Decode each of `columns` into `tiles[column - columns[0]]`, uint8 [height, width, 3].

        Yield the column of each tile that has no pixels, and whether it is damaged.
        """

    def get_tile_weights(self) -> np.ndarray:
        """Return [rows × columns], higher for the tiles that are likelier to have detail."""
        return np.zeros(self.row_count * self.column_count)

    def read(self, box: Box, reduction: int = 1) -> tuple[np.ndarray, list[Gap]]:
        """Return uint8 [height, width, 3], in which each pixel averages `reduction`² stored ones.

        `box` and the gaps are in those reduced pixels. Rows of the result may not be contiguous.
        """
        width, height = (length // reduction for length in self.tile_size)
        right, bottom = box.left + box.width, box.top + box.height
        columns = range(box.left // width, math.ceil(right / width))
        rows = range(box.top // height, math.ceil(bottom / height))
        canvas = np.empty((len(rows), height, len(columns), width, 3), np.uint8)
        tiles, gaps = np.empty((len(columns), height, width, 3), np.uint8), []
        for row, canvas_row in zip(rows, canvas, strict=True):
            # Only a tile that `box` covers in part is needed again, by a neighboring read.
            is_border = row * height < box.top or (row + 1) * height > bottom
            border = columns if is_border else {box.left // width, right // width}
            for column, is_damaged in self._load_row(row, columns, border, reduction, tiles):
                gaps.append(Gap(Box(column * width, row * height, width, height), is_damaged))
            canvas_row[:] = tiles.swapaxes(0, 1)
        pixels = canvas.reshape(len(rows) * height, -1, 3)
        left, top = columns.start * width, rows.start * height
        pixels[max(math.ceil(self.size[1] / reduction) - top, 0) :] = UNSCANNED_VALUE
        pixels[:, max(math.ceil(self.size[0] / reduction) - left, 0) :] = UNSCANNED_VALUE
        return pixels[box.top - top : bottom - top, box.left - left : right - left], gaps

    def _load_row(
        self, row: int, columns: range, border: range | set[int], reduction: int, tiles: np.ndarray
    ) -> list[tuple[int, bool]]:
        """Fill `tiles` [columns, h, w, 3] from the cache or the file, and return the gaps."""
        pending = []
        for column in columns if row < self.row_count else ():
            if (tile := _CACHE.get((self._cache_key, reduction, row, column))) is not None:
                tiles[column - columns.start] = tile
            elif column < self.column_count:
                pending.append(column)
        if not pending:
            return []
        gaps = dict(self.decode_tiles(row, pending, reduction, tiles[pending[0] - columns.start :]))
        for column in pending:
            if column in gaps:
                tiles[column - columns.start] = UNSCANNED_VALUE
            elif column in border:
                key = (self._cache_key, reduction, row, column)
                _CACHE.add(key, tiles[column - columns.start].copy())
        return list(gaps.items())


def store_reduced(pixels: np.ndarray, reduction: int, tile: np.ndarray) -> None:
    """Average `pixels` [h, w, 3] into the top left of `tile`. They are fewer at a level's edge."""
    if reduction > 1:
        padding = [(0, -length % reduction) for length in pixels.shape[:2]]
        if any(after for _, after in padding):
            pixels = np.pad(pixels, [*padding, (0, 0)], "edge")
        pixels = downsample_image(
            pixels, (pixels.shape[1] // reduction, pixels.shape[0] // reduction)
        )
    tile[: pixels.shape[0], : pixels.shape[1]] = pixels


def crop_to_box(pixels: np.ndarray, pixels_box: Box, box: Box) -> tuple[np.ndarray, Box]:
    """Return the view of `pixels`, which cover `pixels_box`, that lies in `box`, and its box."""
    left, top = max(pixels_box.left, box.left), max(pixels_box.top, box.top)
    view = pixels[top - pixels_box.top :, left - pixels_box.left :]
    view = view[: max(box.top + box.height - top, 0), : max(box.left + box.width - left, 0)]
    return view, Box(left, top, view.shape[1], view.shape[0])
