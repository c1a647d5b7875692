"""Reads DICOM and the vendors' formats other than Aperio's, with OpenSlide."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import openslide

from bach_jax.io import dicom_files, image_files
from bach_jax.io.pixel_spacing import PixelSpacing, parse_spacing
from bach_jax.io.pyramid import MIN_SIMILARITY, Pyramid
from bach_jax.io.stored_levels import REDUCTIONS, StoredLevel, store_reduced

_TILE_CACHE = openslide.OpenSlideCache(128 * 2**20)  # shared, to bound the total memory
_DEFAULT_TILE_SIZE, _MAX_TILE_SIZE = 256, 1024


class _Handle:
    """After one error, an OpenSlide object fails on every read, so it is replaced."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.slide = self._open()
        get_property = self.slide.properties.get
        left, top = (int(get_property(f"openslide.bounds-{axis}", 0)) for axis in "xy")
        width, height = self.slide.dimensions
        self.origin = (left, top)
        self.image_size = (
            int(get_property("openslide.bounds-width", width)),
            int(get_property("openslide.bounds-height", height)),
        )

    def _open(self) -> openslide.OpenSlide:
        slide = openslide.OpenSlide(self._path)
        slide.set_cache(_TILE_CACHE)
        return slide

    def read(self, corner: tuple[int, int], level: int, size: tuple[int, int]) -> np.ndarray | None:
        """Return RGBA pixels, or None if the region is damaged."""
        try:
            return np.asarray(self.slide.read_region(corner, level, size))
        except openslide.OpenSlideError:
            # Another thread may have caused the error, so the retry is on a private object.
            self.slide, private = self._open(), self._open()
        try:
            return np.asarray(private.read_region(corner, level, size))
        except openslide.OpenSlideError:
            return None


class _OpenSlideLevel(StoredLevel):
    def __init__(self, handle: _Handle, index: int) -> None:
        self._handle, self._index, slide = handle, index, handle.slide
        self.downsample_factor = slide.level_downsamples[index]
        size = slide.level_dimensions[index]
        if handle.image_size != slide.dimensions:
            width, height = (max(int(n / self.downsample_factor), 1) for n in handle.image_size)
            size = (width, height)

        def get_tile_size(name: str) -> int:
            length = int(slide.properties.get(f"openslide.level[{index}].tile-{name}", 0))
            is_usable = 64 <= length <= _MAX_TILE_SIZE and not length % REDUCTIONS[-1]
            return length if is_usable else _DEFAULT_TILE_SIZE

        super().__init__(size, (get_tile_size("width"), get_tile_size("height")))

    def decode_tiles(
        self, row: int, columns: Sequence[int], reduction: int, tiles: np.ndarray
    ) -> Iterator[tuple[int, bool]]:
        (width, height), (left, top) = self.tile_size, self._handle.origin
        top += round(row * height * self.downsample_factor)
        size_y = min(height, self.size[1] - row * height)
        for column in columns:
            corner = (left + round(column * width * self.downsample_factor), top)
            size = (min(width, self.size[0] - column * width), size_y)
            if (pixels := self._handle.read(corner, self._index, size)) is None:
                yield column, True
            else:
                tile = tiles[column - columns[0]]
                store_reduced(image_files.convert_to_rgb(pixels), reduction, tile)


def open_pyramid(path: Path) -> tuple[Pyramid, PixelSpacing | None, tuple[int, int]]:
    """Return the scanned area, its µm/px, and its corner in the file's level-0 pixels."""
    header = dicom_files.read_header(path)
    dicom_levels = dicom_files.list_levels(path, header) if header else {}
    handle = _Handle(path)
    slide = handle.slide
    pyramid = Pyramid(_OpenSlideLevel(handle, 0))
    for index, size in enumerate(slide.level_dimensions[1:], start=1):
        level = _OpenSlideLevel(handle, index)
        if size not in dicom_levels:
            if level.downsample_factor > pyramid.stored_downsamples[-1]:
                pyramid.append_level(level, level.downsample_factor)
            continue
        # OpenSlide's factor is the ratio of the sizes, which is wrong if a level is padded.
        (base_file, base), (file, header) = dicom_levels[slide.dimensions], dicom_levels[size]
        stated_factor = header.mpp / base.mpp if header.mpp and base.mpp else None
        factor = pyramid.find_factor(level, stated_factor)
        may_be_scene = stated_factor and stated_factor < 1.01
        if may_be_scene and not (
            factor and pyramid.measure_similarity(level, factor) >= MIN_SIMILARITY
        ):
            raise dicom_files.create_mixed_series_error(base_file, file)
        if factor:
            pyramid.append_level(level, factor)
    mpp_x, mpp_y = (slide.properties.get(f"openslide.mpp-{axis}") for axis in "xy")
    return pyramid, parse_spacing(mpp_x, mpp_y), handle.origin
