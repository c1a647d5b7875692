"""One core of a tissue microarray, as a small slide of its own."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from bach_jax.core.errors import InputError
from bach_jax.images.image import LevelRegion, Roi
from bach_jax.images.slide import Slide
from bach_jax.io.annotations import Annotations, LabeledPolygon
from bach_jax.io.mask_files import rasterize_polygons
from bach_jax.io.resize import Shape
from bach_jax.io.slide_files import Box, check_single_scene, open_slide

_ALIGNMENT = 16  # in level-0 pixels, so that the box starts at a whole pixel of the overview


class Core(NamedTuple):
    polygons: list[LabeledPolygon]
    offset: np.ndarray  # [2]: the corner of `box` in the polygons' coordinates
    box: Box  # around the polygons, in level-0 pixels of the scanned area

    @classmethod
    def from_annotations(cls, path: Path, annotations: Annotations) -> Core:
        check_single_scene(path)
        file = open_slide(path)
        origin = np.array((0, 0) if annotations.is_relative_to_bounds else file.origin)
        vertices = np.vstack([polygon.exterior for polygon in annotations.polygons]) - origin
        low = (vertices.min(axis=0) // _ALIGNMENT * _ALIGNMENT).clip(0, file.image_size).astype(int)
        high = np.ceil(vertices.max(axis=0)).clip(0, file.image_size).astype(int)
        if (high - low < _ALIGNMENT).any():
            raise InputError(
                f"{annotations.path} has a core outside {path}, from x {vertices[0, 0]:.0f} and "
                f"y {vertices[0, 1]:.0f}. Check that it was drawn on this slide."
            )
        return cls(annotations.polygons, low + origin, Box(*low.tolist(), *(high - low).tolist()))

    def rasterize(self, corner: np.ndarray, scale: np.ndarray | float, shape: Shape) -> np.ndarray:
        """Return the core's mask at `scale`, from `corner` [2] in level-0 pixels of `box`."""
        return rasterize_polygons(self.polygons, self.offset + corner, scale, shape)


class CoreSlide(Slide):
    """Locations are relative to the core's box. Other patients' cores read as glass."""

    def __init__(
        self,
        path: Path,
        overview: np.ndarray,
        mpp: float,
        downsample_factor: float,
        core: Core,
        glass_color: np.ndarray,
    ) -> None:
        super().__init__(path, overview, mpp, downsample_factor)
        self._core, self._corner = core, np.array(core.box[:2])
        self._glass_color = glass_color.round().astype(np.uint8)
        self.image_size = core.box.width, core.box.height
        self.origin = self.origin[0] + core.box.left, self.origin[1] + core.box.top

    def read_region(self, level: int, low: np.ndarray, high: np.ndarray) -> LevelRegion:
        region = super().read_region(level, low + self._corner, high + self._corner)
        pixels, factor = region.roi.pixels, region.level_downsample
        origin = region.origin - self._corner / factor
        is_inside = self._core.rasterize(origin * factor, 1 / factor, region.roi.image_size)
        pixels = np.where(is_inside[..., None], pixels, self._glass_color[None, None])
        return LevelRegion(Roi(pixels, region.roi.downsample_factor), tuple(origin), factor)

    def find_damaged(self, centers: np.ndarray, size: float) -> np.ndarray:
        return super().find_damaged(centers + self._corner, size)
