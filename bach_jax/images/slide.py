"""A whole slide as an `Image`."""

from pathlib import Path

import numpy as np

from bach_jax.images.image import Image, LevelRegion, Roi
from bach_jax.io import slide_files
from bach_jax.io.resize import compute_level_size, downsample_image
from bach_jax.io.slide_files import Box, SlideFile

_THUMBNAIL_SIZE = 1024
_MAX_UPSAMPLING_FACTOR = 1.015  # so that a 40× scan at 0.253 µm/px is halved for 0.5 µm/px


class Slide(Image):
    """Locations are in level-0 pixels of the scanned area, whose corner in the file is `origin`."""

    mpp: float

    def __init__(
        self, path: Path, overview: np.ndarray, mpp: float, downsample_factor: float
    ) -> None:
        """`overview` is uint8 [h, w, 3]. Only a thumbnail of it stays in memory."""
        file = slide_files.open_slide(path)
        super().__init__(file.image_size, downsample_factor, mpp)
        self.path, self.origin = path, file.origin
        size = (overview.shape[1], overview.shape[0])
        thumbnail_size = compute_level_size(size, max(size) / _THUMBNAIL_SIZE)
        self._thumbnail = downsample_image(overview, thumbnail_size)

    @property
    def pixels(self) -> np.ndarray:
        return self._thumbnail

    def select_level(self, pixel_spacing: float, stored_only: bool = False) -> int:
        file = slide_files.open_slide(self.path)
        return select_level(file, pixel_spacing * self.downsample_factor, stored_only)

    def read_region(self, level: int, low: np.ndarray, high: np.ndarray) -> LevelRegion:
        file = slide_files.open_slide(self.path)
        box, level_downsample = compute_level_box(file, level, low, high), file.downsamples[level]
        pixels = slide_files.read_region(self.path, level, box)
        roi = Roi(pixels, self.downsample_factor / level_downsample)
        return LevelRegion(roi, (box.left, box.top), level_downsample)

    def find_damaged(self, centers: np.ndarray, size: float) -> np.ndarray:
        is_damaged = np.zeros(len(centers), bool)
        for left, top, width, height in slide_files.open_slide(self.path).damaged_boxes:
            distances = np.abs(centers - (left + width / 2, top + height / 2))
            is_damaged |= (distances < ((size + width) / 2, (size + height) / 2)).all(axis=1)
        return is_damaged


def select_level(file: SlideFile, downsample_factor: float, stored_only: bool = False) -> int:
    """Return the coarsest level that needs no noticeable upsampling."""
    factors = file.stored_downsamples if stored_only else file.downsamples
    limit = _MAX_UPSAMPLING_FACTOR * downsample_factor
    return file.downsamples.index(max((x for x in factors if x <= limit), default=1))


def get_level_size(file: SlideFile, level: int) -> np.ndarray:
    return np.maximum(np.array(file.image_size) / file.downsamples[level] + 1e-6, 1).astype(int)


def compute_level_box(file: SlideFile, level: int, low: np.ndarray, high: np.ndarray) -> Box:
    """Convert corners [2] in level-0 pixels to a non-empty box inside `level`."""
    level_downsample, level_size = file.downsamples[level], get_level_size(file, level)
    start = np.clip(np.floor(low / level_downsample), 0, level_size - 1).astype(int)
    stop = np.clip(np.ceil(high / level_downsample), start + 1, level_size).astype(int)
    return Box(*start.tolist(), *(stop - start).tolist())
