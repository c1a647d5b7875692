"""Generates viewer tiles from any supported slide, with OpenSlide's DeepZoomGenerator."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from openslide import AbstractSlide
from openslide.deepzoom import DeepZoomGenerator
from PIL import Image

from bach_jax.images.slide import compute_level_box, select_level
from bach_jax.io import slide_files
from bach_jax.io.resize import downsample_image

TILE_SIZE = 256
_MAX_READ_SIZE = 4096  # pixels along a side; only a slide without coarse levels exceeds it


class DeepZoom:
    def __init__(self, path: Path) -> None:
        self._generator = DeepZoomGenerator(_ScannedArea(path), TILE_SIZE, overlap=0)
        self.level_count = self._generator.level_count  # the last level has full resolution

    def get_tile(self, level: int, column: int, row: int) -> Image.Image:
        """Pads the tile with white to TILE_SIZE. Raises ValueError if the tile does not exist."""
        padded = Image.new("RGB", (TILE_SIZE, TILE_SIZE), "white")
        padded.paste(self._generator.get_tile(level, (column, row)))
        return padded


class _ScannedArea(AbstractSlide):
    """Adapts `slide_files` to OpenSlide's interface, so that tiles have prediction's coordinates.

    Every power of two is a level, because OpenCV downsamples several times faster than Pillow.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._image_size = path, slide_files.open_slide(path).image_size

    @property
    def level_count(self) -> int:
        return (max(self._image_size) - 1).bit_length() + 1

    @property
    def level_downsamples(self) -> tuple[float, ...]:
        return tuple(2**level for level in range(self.level_count))

    @property
    def level_dimensions(self) -> tuple[tuple[int, int], ...]:
        width, height = self._image_size
        return tuple((math.ceil(width / n), math.ceil(height / n)) for n in self.level_downsamples)

    def get_best_level_for_downsample(self, downsample: float) -> int:
        return int(downsample).bit_length() - 1

    def read_region(
        self, location: tuple[int, int], level: int, size: tuple[int, int]
    ) -> Image.Image:
        file, start = slide_files.open_slide(self._path), np.array(location)
        file_level, end = select_level(file, 2**level), start + np.array(size) * 2**level
        # Inset by half a pixel, so that an inexact level scale does not add a row and a column.
        inset = file.downsamples[file_level] / 2
        box = compute_level_box(file, file_level, start + inset, end - inset)
        if max(box.width, box.height) > _MAX_READ_SIZE:
            raise ValueError(f"The slide has no pyramid level near a downsample of {2**level}.")
        pixels = downsample_image(slide_files.read_region(self._path, file_level, box), size)
        return Image.fromarray(pixels).convert("RGBA")

    @property
    def properties(self) -> Mapping[str, str]:
        return {}

    @property
    def associated_images(self) -> Mapping[str, Image.Image]:
        return {}  # the label image can identify the patient

    @classmethod
    def detect_format(cls, filename: Any) -> None:
        return None

    def close(self) -> None:
        """`slide_files` shares the file handle, so it stays open."""
