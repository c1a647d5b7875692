"""Reads tiles of level 0 with another library, in row-major order, and does nothing with them."""

import itertools
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.measurement import Timing

type ReadTile = Callable[[int, int], object]


def _open_openslide(path: Path, size: int) -> ReadTile:
    import openslide

    slide = openslide.OpenSlide(path)
    return lambda x, y: slide.read_region((x, y), 0, (size, size))


def _open_lazyslide(path: Path, size: int) -> ReadTile:
    from wsidata import open_wsi  # LazySlide's reader

    reader = open_wsi(path, store=None, attach_thumbnail=False).reader
    return lambda x, y: reader.get_region(x, y, size, size, level=0)


def _open_tiatoolbox(path: Path, size: int) -> ReadTile:
    from tiatoolbox.wsicore.wsireader import WSIReader

    reader = WSIReader.open(path)
    return lambda x, y: reader.read_rect((x, y), (size, size))


def _open_cucim(path: Path, size: int) -> ReadTile:
    from cucim.clara import CuImage

    CuImage.cache("per_process", memory_capacity=256)  # by default it caches no tile
    slide = CuImage(str(path))
    return lambda x, y: slide.read_region((x, y), (size, size), 0, device="cpu")


READERS = {
    "OpenSlide": _open_openslide,
    "LazySlide": _open_lazyslide,
    "TIAToolbox": _open_tiatoolbox,
    "cuCIM": _open_cucim,
}


def time_reader(name: str, path: Path, tile_size: int, shape: tuple[int, int]) -> Timing:
    """Return the CPU seconds per tile of a grid of `shape`, without imports and opening."""
    read_tile, start = READERS[name](path, tile_size), time.process_time()
    for row, column in itertools.product(*map(range, shape)):
        read_tile(column * tile_size, row * tile_size)
    return Timing((time.process_time() - start) / (shape[0] * shape[1]))
