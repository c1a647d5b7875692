"""The `Image` contract, its implementation for an ROI in memory, and the geometry of a crop.

Locations are in the image's own pixels. Fields of view and pixel spacings are in run pixels, each
of which spans `Image.downsample_factor` image pixels.
"""

import abc
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from bach_jax.io.resampling import create_lanczos_filter, resample
from bach_jax.io.resize import Shape, compute_level_size, downsample_image

WHITE_THRESHOLD = 220  # a gray level above this is background
WHITE_DOWNSAMPLE_FACTOR = 8
_MARGIN, _SHARP_MARGIN = 2, 5  # crop pixels that interpolation needs around a crop


class CropLocation(NamedTuple):
    """A crop's center, measured from the image's top left corner, and its orientation."""

    x: float
    y: float
    angle: float = 0.0  # degrees
    mirrored: bool = False


class LevelRegion(NamedTuple):
    """The decoded pixels of a rectangle in one level of an image."""

    roi: Roi
    origin: tuple[int, int] = (0, 0)  # the rectangle's top left corner, in the level's pixels
    level_downsample: float = 1.0

    def read_crop(
        self, location: CropLocation, pixel_spacing: float, shape: Shape, sharp: bool = False
    ) -> np.ndarray:
        """Like `Roi.read_crop`, with `location` in the pixels of the whole image."""
        x = location.x / self.level_downsample - self.origin[0]
        y = location.y / self.level_downsample - self.origin[1]
        return self.roi.read_crop(CropLocation(x, y, *location[2:]), pixel_spacing, shape, sharp)


class Image(abc.ABC):
    """An ROI or a slide. Implementations differ in how they read a region."""

    def __init__(self, image_size: Shape, downsample_factor: float, mpp: float | None) -> None:
        self.image_size, self.downsample_factor, self.mpp = image_size, downsample_factor, mpp

    @property
    @abc.abstractmethod
    def pixels(self) -> np.ndarray:
        """uint8 [h, w, 3]: an ROI at full resolution, or a thumbnail of a slide."""

    @abc.abstractmethod
    def select_level(self, pixel_spacing: float, stored_only: bool = False) -> int:
        """Return the coarsest level that needs no upsampling for `pixel_spacing`.

        `stored_only` excludes the levels that are computed from finer ones.
        """

    @abc.abstractmethod
    def read_region(self, level: int, low: np.ndarray, high: np.ndarray) -> LevelRegion:
        """Read at least the part of `level` between the corners `low` and `high` [2]."""

    def find_damaged(self, centers: np.ndarray, size: float) -> np.ndarray:
        """Return whether each square at `centers` [squares, 2] has pixels that failed to decode.

        `size` is in image pixels. Damage is known only once the squares have been read.
        """
        return np.zeros(len(centers), bool)

    def read_crops(
        self,
        locations: Sequence[CropLocation],
        fields_of_view: Sequence[int],
        size: int,
        sharp: bool = False,
        bounds: Sequence[CropLocation] = (),
    ) -> np.ndarray:
        """Return concentric crops, uint8 [locations, fields_of_view, size, size, 3].

        One region is read for all `locations`, so they should be close together. Resampling depends
        slightly on that region. With `bounds`, which enclose `locations`, it is always the same.
        """
        regions = self._read_regions([*bounds, *locations], fields_of_view, size, sharp)
        crops = [
            region.read_crop(location, field_of_view / size, (size, size), sharp)
            for location in locations
            for region, field_of_view in zip(regions, fields_of_view, strict=True)
        ]
        return np.stack(crops).reshape(len(locations), -1, size, size, 3)

    def read_sheet(
        self, bounds: Sequence[CropLocation], field_of_view: int, size: int, shape: Shape
    ) -> np.ndarray:
        """Return one crop of `shape` that contains the crops at both `bounds` and all between."""
        (region,) = self._read_regions(bounds, [field_of_view], size, sharp=False)
        x, y = np.mean(bounds, axis=0)[:2].tolist()
        return region.read_crop(CropLocation(x, y), field_of_view / size, shape)

    def _read_regions(
        self,
        locations: Sequence[CropLocation],
        fields_of_view: Sequence[int],
        size: int,
        sharp: bool,
    ) -> list[LevelRegion]:
        """Return a region for each field of view. Those that use the same level share one."""
        centers = np.array([location[:2] for location in locations])
        low, high = centers.min(axis=0), centers.max(axis=0)
        diagonal = math.sqrt(2) if any(location.angle % 90 for location in locations) else 1
        relative_radius = diagonal / 2 + (_SHARP_MARGIN if sharp else _MARGIN) / size
        levels = [self.select_level(field_of_view / size) for field_of_view in fields_of_view]
        regions = {}
        # `fields_of_view` is in ascending order, so the dict keeps each level's widest.
        for level, field_of_view in dict(zip(levels, fields_of_view, strict=True)).items():
            radius = relative_radius * field_of_view * self.downsample_factor
            regions[level] = self.read_region(level, low - radius, high + radius)
        return [regions[level] for level in levels]

    def read_concentric_crops(
        self, location: CropLocation, fields_of_view: Sequence[int], size: int, sharp: bool = False
    ) -> np.ndarray:
        """Return `read_crops` for one location: uint8 [fields_of_view, size, size, 3]."""
        return self.read_crops([location], fields_of_view, size, sharp)[0]

    @functools.cached_property
    def white_mask(self) -> np.ndarray:
        """uint8 [h, w] at low resolution: the fraction of background, from 0 to 255."""
        gray = cv2.cvtColor(self.pixels, cv2.COLOR_RGB2GRAY)
        mask = cv2.threshold(gray, WHITE_THRESHOLD, 255, cv2.THRESH_BINARY)[1]
        mask_size = compute_level_size(self.image_size, WHITE_DOWNSAMPLE_FACTOR)
        return downsample_image(mask, min(mask_size, gray.shape[::-1]))

    def measure_white_fraction(self, location: CropLocation, field_of_view: int) -> float:
        """Return the fraction of a crop that is background or lies outside the image."""
        size = get_white_grid_size(field_of_view)
        spacing = field_of_view * self.downsample_factor / size
        crop = warp_crop(self.white_mask, self.image_size, location, spacing, (size, size), 255)
        return cv2.mean(crop)[0] / 255


class Roi(Image):
    """An image that fits in memory. Downsampled copies are computed on first use."""

    def __init__(
        self, pixels: np.ndarray, downsample_factor: float = 1.0, mpp: float | None = None
    ) -> None:
        """`pixels` is uint8 [h, w, 3]."""
        super().__init__((pixels.shape[1], pixels.shape[0]), downsample_factor, mpp)
        self._resized = {self.image_size: pixels}

    @property
    def pixels(self) -> np.ndarray:
        return self.get_resized(self.image_size)

    def select_level(self, pixel_spacing: float, stored_only: bool = False) -> int:
        return 0

    def read_region(self, level: int, low: np.ndarray, high: np.ndarray) -> LevelRegion:
        return LevelRegion(self)

    def _read_regions(
        self,
        locations: Sequence[CropLocation],
        fields_of_view: Sequence[int],
        size: int,
        sharp: bool,
    ) -> list[LevelRegion]:
        # Computing bounds that an ROI does not need would slow the sampling of training crops.
        return [LevelRegion(self)] * len(fields_of_view)

    def read_crop(
        self, location: CropLocation, pixel_spacing: float, shape: Shape, sharp: bool = False
    ) -> np.ndarray:
        """Return a crop of `shape` (width, height) whose pixels are `pixel_spacing` apart."""
        level, spacing = self.get_level(pixel_spacing), pixel_spacing * self.downsample_factor
        return warp_crop(level, self.image_size, location, spacing, shape, sharp=sharp)

    def get_level(self, pixel_spacing: float) -> np.ndarray:
        """Return the downsampled copy from which crops with `pixel_spacing` are sampled."""
        factor = pixel_spacing * self.downsample_factor
        return self.get_resized(compute_level_size(self.image_size, factor))

    def get_resized(self, size: Shape) -> np.ndarray:
        if size not in self._resized:
            self._resized[size] = downsample_image(self.pixels, size)
        return self._resized[size]


def get_white_grid_size(field_of_view: int) -> int:
    """Return the side length of the grid on which a crop's background is measured."""
    return min(max(field_of_view // WHITE_DOWNSAMPLE_FACTOR, 16), 64)


def compute_affine_matrix(
    level_size: Sequence[Any],
    image_size: Sequence[Any],
    location: CropLocation,
    pixel_spacing: Any,
    shape: Shape,
    xp: Any,
) -> tuple[tuple[Any, ...], ...]:
    """Return the matrix [2, 3] that maps a crop's column and row to a level's.

    `shape` is the crop's (width, height), and `pixel_spacing` is in image pixels. `xp` is `math` on
    the host and `jax.numpy` on a device.
    """
    cos, sin = xp.cos(xp.radians(location.angle)), xp.sin(xp.radians(location.angle))
    flip = 1 - 2 * location.mirrored

    def compute_row(axis: int, x_step: Any, y_step: Any) -> tuple[Any, ...]:
        scale = level_size[axis] / image_size[axis]
        x_step, y_step = x_step * pixel_spacing * scale, y_step * pixel_spacing * scale
        center_offset = (x_step * (shape[0] - 1) + y_step * (shape[1] - 1)) / 2
        return x_step, y_step, location[axis] * scale - 0.5 - center_offset

    return compute_row(0, cos * flip, -sin), compute_row(1, sin * flip, cos)


def warp_crop(
    level: np.ndarray,
    image_size: tuple[float, float],
    location: CropLocation,
    pixel_spacing: float,
    shape: Shape,
    fill_value: int | None = None,
    sharp: bool = False,
) -> np.ndarray:
    """Sample a crop from `level`, a copy of the image at any resolution.

    The image is padded with `fill_value`, or by reflection if that is None. `sharp` selects Lanczos
    interpolation, whose blur depends far less on scale and offset than that of bilinear.
    """
    level_size = level.shape[1::-1]
    matrix = compute_affine_matrix(level_size, image_size, location, pixel_spacing, shape, math)
    is_upright = not (location.angle or location.mirrored)
    if sharp and is_upright and level.ndim == 3 and fill_value is None:
        # For an upright RGB crop, the filter is separable and takes a tenth of the time.
        x_filter, y_filter = (
            create_lanczos_filter(row[2], row[axis], shape[axis], level_size[axis])
            for axis, row in enumerate(matrix)
        )
        return resample(level, x_filter, y_filter)
    return cv2.warpAffine(
        level,
        np.array(matrix),
        shape,
        flags=(cv2.INTER_LANCZOS4 if sharp else cv2.INTER_LINEAR) | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REFLECT if fill_value is None else cv2.BORDER_CONSTANT,
        borderValue=fill_value or 0,
    )
