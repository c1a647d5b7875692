"""Detects a slide's tissue at low resolution, scores the tiles on it, and samples its stain."""

import dataclasses
import functools
import logging
import math
from pathlib import Path

import cv2
import numpy as np

from bach_jax.config.nuclei import NucleiThresholds
from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_short_hash
from bach_jax.core.prefetch import prefetch_map
from bach_jax.images.blur import measure_blur
from bach_jax.images.core_slide import Core, CoreSlide
from bach_jax.images.crops import CropGeometry
from bach_jax.images.hashing import compute_digest
from bach_jax.images.prepared_image import PreparedImage
from bach_jax.images.segmentation import find_glass_color, segment_overview
from bach_jax.images.slide import Slide, compute_level_box, select_level
from bach_jax.images.tile_quality import ARTIFACT_LIMITS, KEEP_ADVICE, ScoredTiles, TileScores
from bach_jax.images.tissue_options import DEFAULT_TISSUE_OPTIONS, TissueOptions
from bach_jax.io.annotations import Annotations
from bach_jax.io.mask_files import read_mask
from bach_jax.io.resize import downsample_image
from bach_jax.io.slide_files import Box, open_slide, read_region
from bach_jax.stain.normalize import StainFit
from bach_jax.stain.nuclei import fit_nuclei

MAX_WINDOWS = 20_000_000
_OVERVIEW_SIZE = 4096
_READ_SIZE = 2048  # the side length of one read, in level pixels
_MIN_TISSUE_FRACTION = 0.15  # of the square around a window's center
_MIN_BLUR_MICRONS = 112  # a smaller square has too few edges to judge
_MAX_LUMEN_MICRONS = 30  # a narrower gap counts toward the area of the surrounding tissue
_MIN_STAINED_FRACTION = 0.02  # of a user's mask; fat has more
_STAIN_TILE_COUNT, _STAIN_TILE_SIZE = 62, 64


class NoTissueError(InputError):
    def __init__(self, path: Path, thumbnail: np.ndarray, has_pen: bool) -> None:
        advice = f" Its colors count as pen or ink. {KEEP_ADVICE}" if has_pen else ""
        super().__init__(
            f"No H&E tissue was found in {path}. Check that it is the right file.{advice}"
        )
        self.thumbnail = thumbnail


@dataclasses.dataclass(frozen=True)
class TissueMask:
    slide: Slide
    overview: np.ndarray  # uint8 [h, w, 3]
    tissue: np.ndarray  # bool [h, w]: the user's mask, or else `stained`
    stained: np.ndarray  # bool [h, w]: the part of `tissue` that is neither glass nor pen
    pen: np.ndarray  # bool [h, w]
    fold: np.ndarray  # bool [h, w]
    stain_sample: np.ndarray  # uint8 [h', w', 3]: random tissue tiles, for stain and nuclei fits
    options: TissueOptions
    _grids: dict[CropGeometry, ScoredTiles] = dataclasses.field(default_factory=dict, init=False)

    @functools.cached_property
    def blur(self) -> np.ndarray:
        """uint8 [h, w], from 0 to 100. It is 0 outside `stained`."""
        return measure_blur(self.slide, self.stained) * self.stained

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the slide's thumbnail."""
        return compute_digest(self.slide.pixels)

    @functools.cached_property
    def detail_hash(self) -> str:
        """A hash of the file's size and of `stain_sample`, which has finer detail."""
        file_size = self.slide.path.stat().st_size
        return compute_short_hash((file_size, compute_digest(self.stain_sample)))

    def create_prepared_image(
        self, stain: StainFit | None, centers: np.ndarray, thresholds: NucleiThresholds
    ) -> PreparedImage:
        """Training and prediction get the same `key`, so they share stored features."""
        nuclei, key = fit_nuclei(self.stain_sample, thresholds), self.digest + self.detail_hash
        return PreparedImage(self.slide, stain, centers, nuclei=nuclei, key=key)

    def compute_window_centers(self, crops: CropGeometry) -> np.ndarray:
        """Return the grid's centers [windows, 2] that lie on usable tissue."""
        tiles = self.score_grid(crops)
        return tiles.centers[tiles.is_kept]

    def score_grid(self, crops: CropGeometry) -> ScoredTiles:
        if crops in self._grids:
            return self._grids[crops]
        slide = self.slide
        stride = crops.slide_stride * slide.downsample_factor
        if math.prod(slide.image_size) / stride**2 > MAX_WINDOWS:
            raise InputError(f"{slide.path} has over {MAX_WINDOWS:,} windows. Check its µm/px.")
        centers = crops.compute_window_centers(slide.image_size, slide.downsample_factor, True)
        return self._grids.setdefault(crops, self.score_tiles(centers, crops))

    def score_tiles(self, centers: np.ndarray, crops: CropGeometry) -> ScoredTiles:
        """Score those of `centers` [points, 2] that lie on tissue, or on pen that may hide some.

        A tile of a bag is scored whole. Any other window represents its cell of the map.
        """
        size = crops.window if crops.is_bag else crops.slide_stride
        tissue, pen = (
            self._average(self.tissue, centers, size),
            self._average(self.pen, centers, size),
        )
        cell_tissue = (
            tissue
            if size == crops.slide_stride
            else self._average(self.tissue, centers, crops.slide_stride)
        )
        is_selected = cell_tissue >= _MIN_TISSUE_FRACTION
        if not self.options.masks:
            is_selected |= pen > ARTIFACT_LIMITS["pen"]
        centers, tissue, pen = centers[is_selected], tissue[is_selected], pen[is_selected]

        blur_size = max(size, _MIN_BLUR_MICRONS / self.slide.mpp / self.slide.downsample_factor)
        blur = self._average(self.blur, centers, blur_size) / 100
        blur /= np.maximum(self._average(self.stained, centers, blur_size), 1e-9)
        scores = TileScores(tissue, blur.clip(0, 1), pen, self._average(self.fold, centers, size))
        return ScoredTiles(centers, scores, scores.find_artifacts(self.options.exclude_tiles))

    def _average(self, values: np.ndarray, centers: np.ndarray, size: float) -> np.ndarray:
        """Return the means [points] of `values` [h, w] in squares of `size` run pixels."""
        mask_size = np.array(values.shape[::-1])
        scale, radius = mask_size / self.slide.image_size, size * self.slide.downsample_factor / 2
        low = np.clip(np.rint((centers - radius) * scale), 0, mask_size - 1).astype(int)
        high = np.clip(np.rint((centers + radius) * scale), low + 1, mask_size).astype(int)
        return (_sum_boxes(values, low, high) / (high - low).prod(axis=1)).astype(np.float32)

    def measure_areas(self, centers: np.ndarray, crops: CropGeometry) -> np.ndarray:
        """Return the tissue area [windows] in mm² of the grid cells at `centers`.

        Small lumens count as tissue. The grid's outermost cells extend to the edges of the slide.
        """
        slide, mask_size = self.slide, np.array(self.tissue.shape[::-1])
        scale = mask_size / slide.image_size
        radius = crops.slide_stride * slide.downsample_factor / 2
        axes = crops.compute_window_axes(slide.image_size, slide.downsample_factor, True)
        is_first = centers == [axis[0] for axis in axes]
        is_last = centers == [axis[-1] for axis in axes]
        low, high = centers - radius, centers + radius
        low, high = np.where(is_first, 0, low), np.where(is_last, slide.image_size, high)
        low, high = np.rint(np.stack([low, high]) * scale).clip(0, mask_size).astype(int)

        filled: np.ndarray = self.tissue.view(np.uint8)
        if not self.options.masks:
            diameter = round(_MAX_LUMEN_MICRONS / slide.mpp * scale[0]) | 1
            kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter))
            filled = cv2.morphologyEx(filled, cv2.MORPH_CLOSE, kernel)
        return _sum_boxes(filled, low, high) * (slide.mpp / 1000) ** 2 / scale.prod()


def detect_tissue(
    path: Path,
    mpp: float,
    run_mpp: float,
    options: TissueOptions = DEFAULT_TISSUE_OPTIONS,
    core: Annotations | None = None,
) -> TissueMask:
    """Raise InputError if the slide at `path`, scanned at `mpp`, has no tissue.

    With `core`, the mask's slide is only the area within those polygons.
    """
    mask_path = options.masks and options.masks.find_mask(path)
    region = core and Core.from_annotations(path, core)
    box = region.box if region else Box(0, 0, *open_slide(path).image_size)
    overview = _read_overview(path, box)
    shape, glass_color = (overview.shape[1], overview.shape[0]), find_glass_color(overview)
    if region:
        is_inside = region.rasterize(np.zeros(2), np.divide(shape, box[2:]), shape)
        overview[~is_inside] = glass_color.round()
        slide: Slide = CoreSlide(path, overview, mpp, run_mpp / mpp, region, glass_color)
    else:
        slide = Slide(path, overview, mpp, run_mpp / mpp)

    stained, pen, fold = segment_overview(overview, glass_color, mpp * box.width / shape[0])
    tissue = stained
    if mask_path:
        tissue = read_mask(mask_path, path, box[:2], box[2:], shape) & (
            is_inside if region else True
        )
        stained = stained & tissue
        _check_mask(mask_path, path, tissue, stained | pen & tissue)
    elif not tissue.any() and ("pen" in options.exclude_tiles or not pen.any()):
        raise NoTissueError(path, slide.pixels, has_pen=bool(pen.any()))
    sample_mask = next(mask for mask in (stained, tissue, pen) if mask.any())
    stain_sample = _read_stain_sample(slide, sample_mask, glass_color)
    return TissueMask(slide, overview, tissue, stained, pen, fold, stain_sample, options)


def _check_mask(mask_path: Path, path: Path, tissue: np.ndarray, is_dark: np.ndarray) -> None:
    advice = "Polygons must be in level-0 pixels, and an image must be zero outside the tissue."
    if not tissue.any():
        raise InputError(f"The mask {mask_path} selects nothing of {path}. {advice}")
    if np.count_nonzero(is_dark) < _MIN_STAINED_FRACTION * np.count_nonzero(tissue):
        logging.getLogger(__name__).warning("The mask %s selects only glass. %s", mask_path, advice)


def _sum_boxes(mask: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Sum `mask`, bool or uint8 [h, w], between the corners `low` and `high` [boxes, 2]."""
    if not mask.any():  # most slides have no pen or fold
        return np.zeros(len(low))
    (left, top), (right, bottom), sums = low.T, high.T, cv2.integral(mask.view(np.uint8))
    return sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]


def _read_overview(path: Path, area: Box) -> np.ndarray:
    """Downsample `area` block by block, so memory is bounded even without a pyramid."""
    file = open_slide(path)
    downsample_factor = max(4, 2 ** math.ceil(math.log2(max(area[2:]) / _OVERVIEW_SIZE)))
    level = select_level(file, downsample_factor)
    factor = math.ceil(downsample_factor / file.downsamples[level] - 0.05)
    x, y, width, height = compute_level_box(
        file, level, np.array(area[:2]), np.add(area[:2], area[2:])
    )
    step = max(_READ_SIZE // factor, 1) * factor

    def read_block(corner: tuple[int, int]) -> np.ndarray:
        box = Box(
            x + corner[0],
            y + corner[1],
            min(step, width - corner[0]),
            min(step, height - corner[1]),
        )
        size = (math.ceil(box.width / factor), math.ceil(box.height / factor))
        return downsample_image(read_region(path, level, box), size)

    lefts, tops = range(0, width, step), range(0, height, step)
    blocks = prefetch_map(read_block, [(left, top) for top in tops for left in lefts])
    return np.vstack([np.hstack([next(blocks) for _ in lefts]) for _ in tops])


def _read_stain_sample(slide: Slide, tissue: np.ndarray, glass_color: np.ndarray) -> np.ndarray:
    """Read tiles at the run's scale, because downsampling further would mix the two stains."""
    # Listing the indices of all tissue pixels would take longer than reading the tiles.
    row_stops = np.count_nonzero(tissue, axis=1).cumsum()
    ranks = np.random.default_rng(0).choice(row_stops[-1], _STAIN_TILE_COUNT)
    rows = np.searchsorted(row_stops, ranks, "right")
    columns = [
        np.flatnonzero(tissue[row])[rank - row_stops[row]]
        for row, rank in zip(rows, ranks, strict=True)
    ]
    centers = (np.column_stack([columns, rows]) + 0.5) * slide.image_size / tissue.shape[::-1]
    level, radius = slide.select_level(1), _STAIN_TILE_SIZE * max(slide.downsample_factor, 1) / 2

    def read_tile(center: np.ndarray) -> np.ndarray:
        region = slide.read_region(level, center - radius, center + radius)
        return downsample_image(region.roi.pixels, (_STAIN_TILE_SIZE, _STAIN_TILE_SIZE))

    # Two tiles of glass give the fit its white point, even if the tissue has no gaps.
    glass = np.full((2 * _STAIN_TILE_SIZE, _STAIN_TILE_SIZE, 3), glass_color.round(), np.uint8)
    return np.vstack([*prefetch_map(read_tile, centers), glass])
