"""Segments a slide's overview into glass, tissue, pen and folds, from optical densities."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from bach_jax.io.resize import Shape, compute_level_size, downsample_image
from bach_jax.stain.tissue import estimate_glass_color, has_stain_hue, sample_pixels

_MIN_TISSUE_DENSITY, _MIN_INK_DENSITY = 0.045, 0.5
_MAX_GLASS_DENSITY, _MAX_GLASS_TINT = 0.45, 0.15  # the mean and the range over the channels
_MAX_GLASS_VARIATION = 4  # in gray levels, among neighboring pixels
_MIN_GLASS_FRACTION = 0.01
_MIN_PADDING_INTENSITY = 254  # unscanned areas are pure white, unlike glass
_STRIP_HEIGHT = 64  # rows whose float32 densities fit in the CPU's cache
_COARSE_MICRONS = 8  # pixels of this size average single nuclei away
_MIN_STROKE_MICRONS, _MAX_FOLD_MICRONS, _MAX_GAP_MICRONS = 60, 500, 100  # widths
_MIN_FOLD_MICRONS = 500  # a length
_MIN_ELONGATION = 4  # of a fold or a line of marker: its length over its width
_MIN_LINE_DENSITY, _OPAQUE_DENSITY = 0.9, 1.7
_MIN_FOLD_SURROUNDING_FRACTION = 0.68  # of the pixels beside a fold that are tissue
_MAX_FOLD_HUE_CHANGE = 0.2  # of the red density over the green
_MAX_STROKE_VARIATION = 0.15  # of the density, among neighboring coarse pixels
_MIN_FOLD_DENSITY, _MIN_FOLD_RATIO = 0.6, 1.65


class Segmentation(NamedTuple):
    """Boolean masks [h, w] of the overview."""

    tissue: np.ndarray
    pen: np.ndarray  # marker, ink and any other dark color that no supported stain has
    fold: np.ndarray  # a subset of `tissue`


def find_glass_color(overview: np.ndarray) -> np.ndarray:
    """Return the color [3] of the pale, featureless area of uint8 [h, w, 3], whatever its tint."""
    step = max(1, max(overview.shape[:2]) // 512)
    pixels = np.ascontiguousarray(overview[::step, ::step])
    variation = _measure_variation(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))
    darkest = np.minimum.reduce(cv2.split(pixels)).astype(np.float32)
    is_glass = (variation <= _MAX_GLASS_VARIATION) & (darkest < _MIN_PADDING_INTENSITY)
    is_glass &= darkest > 255 * math.exp(-_MAX_GLASS_DENSITY)
    is_glass &= darkest > np.maximum.reduce(cv2.split(pixels)) * math.exp(-_MAX_GLASS_TINT)
    if is_glass.mean() >= _MIN_GLASS_FRACTION:
        return np.quantile(pixels[is_glass], 0.25, axis=0)  # padding may be brighter than glass
    scanned = sample_pixels(overview)
    scanned = scanned[scanned.min(axis=1) < 255]
    return estimate_glass_color(scanned) if len(scanned) else np.full(3, 255.0)


def segment_overview(overview: np.ndarray, glass_color: np.ndarray, mpp: float) -> Segmentation:
    """`overview` is uint8 [h, w, 3] at `mpp`."""
    intensities = np.maximum(np.arange(256, dtype=np.float32), 1)
    tables = [np.maximum(np.log(np.float32(white) / intensities), 0) for white in glass_color]

    def compute_densities(pixels: np.ndarray) -> list[np.ndarray]:
        return list(map(cv2.LUT, cv2.split(pixels), tables, strict=True))

    tissue, pen = np.empty((2, *overview.shape[:2]), bool)
    for top in range(0, len(overview), _STRIP_HEIGHT):
        rows = slice(top, top + _STRIP_HEIGHT)
        tissue[rows], pen[rows] = _classify_colors(*compute_densities(overview[rows]))

    size = (overview.shape[1], overview.shape[0])
    coarse_size = compute_level_size(size, 2 ** math.ceil(math.log2(_COARSE_MICRONS / mpp) - 0.2))
    coarse_mpp = mpp * size[0] / coarse_size[0]
    red, green, blue = compute_densities(downsample_image(overview, coarse_size))
    is_tissue = downsample_image(tissue.view(np.uint8), coarse_size).view(bool)
    strokes = _find_strokes(red, green, blue, is_tissue, coarse_mpp)
    folds = _find_folds(red, green, blue, is_tissue & ~strokes, coarse_mpp)
    if strokes.any():
        pen |= _upsample(strokes, size)
        tissue &= ~pen
    return Segmentation(tissue, pen, _upsample(folds, size) & tissue)


def _classify_colors(
    red: np.ndarray, green: np.ndarray, blue: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of tissue and pen, from each pixel's own optical densities."""
    is_stained = has_stain_hue(red, green, blue, min_ratio=1.2, noise_floor=0.01)
    is_stained &= (red < 1.4) | (red < 3.2 * blue)  # blue marker
    is_stained &= green > _MIN_TISSUE_DENSITY
    # Hematoxylin without eosin can be bluer. Blue marker absorbs almost no blue.
    is_counterstain = (green > 0.65 * red) & (green > 1.5 * blue) & (red < 4 * blue) & (red < 0.7)
    # DAB, with any amount of hematoxylin. Black ink absorbs more red, and red marker less.
    is_brown = (red < 0.8 * green) & (blue + 2 * red > 1.9 * green) & (blue < 2 * green)
    tissue = is_stained | ((is_counterstain | is_brown) & (green > 2 * _MIN_TISSUE_DENSITY))
    return tissue, (np.maximum(np.maximum(red, green), blue) > _MIN_INK_DENSITY) & ~tissue


def _find_strokes(
    red: np.ndarray, green: np.ndarray, blue: np.ndarray, is_tissue: np.ndarray, mpp: float
) -> np.ndarray:
    """Return the mask of navy and red marker, which have the hues of nuclei and of blood.

    Unlike those, a stroke is featureless where it is opaque or crosses glass. From there it is
    followed over the tissue, which can only make it darker.
    """
    is_red = (red < 0.3 * green) & (blue > 0.42 * green)
    is_red &= (green > 1) | ((blue > 0.65 * green) & (green > 0.6))
    is_navy = (red > 0.85 * green) & (red > 0.5)
    strokes, width = np.zeros(red.shape, bool), _MIN_STROKE_MICRONS / mpp
    # `density` is the channel that best separates the marker from tissue.
    for has_hue, is_tinted, density in (
        (is_navy, red > 0.7 * green, red),
        (is_red, blue > 1.2 * red, blue),
    ):
        strokes |= _select_lines(
            _open(is_tinted & (density > _MIN_LINE_DENSITY), width / 2), density
        )
        if not (has_hue := _open(has_hue, width)).any():
            continue
        is_flat = (_measure_variation(density) < _MAX_STROKE_VARIATION) | (
            density > _OPAQUE_DENSITY
        )
        if not (seeds := _open(has_hue & is_flat, width)).any():
            continue
        is_darker = is_tinted & np.logical_and.reduce(
            [plane > 0.85 * np.quantile(plane[seeds], 0.1) - 0.05 for plane in (red, green, blue)]
        )
        # If much of the tissue is that dark, the seeds are only its blurred or dense parts.
        other_tissue = is_tissue & ~_dilate(seeds, 5)
        if np.count_nonzero(is_darker & other_tissue) < 0.3 * np.count_nonzero(other_tissue):
            seeds = _select_components(_open(is_darker, width) | seeds, seeds)
        strokes |= seeds
    return _dilate(strokes, 5)


def _select_lines(mask: np.ndarray, density: np.ndarray) -> np.ndarray:
    """Keep the long, thin parts of `mask` at whose edges `density` falls abruptly."""
    lines = np.zeros(mask.shape, bool)
    for box, is_near in _iterate_components(_dilate(mask, 7)):
        line = mask[box] & is_near
        distances = cv2.distanceTransform(np.pad(line, 1).view(np.uint8), cv2.DIST_L2, 3)
        is_long = line.sum() > _MIN_ELONGATION * (2 * distances.max()) ** 2
        contrast = (
            np.median(density[box][line]) - np.median(density[box][is_near & ~line])
            if is_long
            else 0
        )
        if contrast > _MIN_LINE_DENSITY:
            lines[box] |= line
    return lines


def _find_folds(
    red: np.ndarray, green: np.ndarray, blue: np.ndarray, is_tissue: np.ndarray, mpp: float
) -> np.ndarray:
    """Return the mask of bands with about twice the stain of their surroundings.

    A fold multiplies both stains. Dense nuclei add only hematoxylin, and blood adds neither.
    """
    is_fold = _open(is_tissue & (green > _MIN_FOLD_DENSITY) & (green > 1.4 * blue), 3)  # not DAB
    if not is_fold.any():
        return is_fold
    kernel = _create_kernel(_MAX_FOLD_MICRONS / mpp)
    # These are mostly hematoxylin and mostly eosin. Only the latter is even across a slide.
    for density, is_even in ((red, False), (green - red, True)):
        levels = cv2.medianBlur(cv2.convertScaleAbs(np.maximum(density, 0), alpha=80), 5)
        filled = cv2.morphologyEx(levels, cv2.MORPH_CLOSE, _create_kernel(_MAX_GAP_MICRONS / mpp))
        background = cv2.morphologyEx(filled, cv2.MORPH_OPEN, kernel)
        # A narrow strip of tissue has a background of glass.
        min_background = np.quantile(levels[is_tissue], 0.5 if is_even else 0.25)
        is_fold &= levels > np.float32(_MIN_FOLD_RATIO) * np.maximum(
            background, int(min_background)
        )
    if not (is_fold := _open(is_fold, 30 / mpp)).any():
        return is_fold
    # Epithelium and lymphocytes can double both too, but have another hue than the stroma around.
    is_other = is_tissue & ~_dilate(is_fold, 5)
    sums = [cv2.blur(plane * is_other, kernel.shape)[is_fold] for plane in (red, green)]
    hue_changes = red[is_fold] / green[is_fold] - sums[0] / np.maximum(sums[1], 1e-6)
    is_fold[is_fold.copy()] = hue_changes < _MAX_FOLD_HUE_CHANGE
    return _select_bands(_dilate(_open(is_fold, 3), 3), is_tissue, mpp)


def _select_bands(mask: np.ndarray, is_tissue: np.ndarray, mpp: float) -> np.ndarray:
    """Keep the long, narrow parts of `mask` that have tissue on both sides.

    A nest of cells is round, and the lining of a duct has its lumen on one side.
    """
    bands = np.zeros(mask.shape, bool)
    for box, is_near in _iterate_components(_dilate(mask, _MAX_GAP_MICRONS / mpp)):
        band = mask[box] & is_near
        # These are the sides of a rectangle that has the same second moments.
        band_width, length = np.sqrt(12 * np.linalg.eigvalsh(np.cov(np.nonzero(band))).clip(0))
        is_long = length > max(_MIN_FOLD_MICRONS / mpp, _MIN_ELONGATION * band_width)
        if is_long and is_tissue[box][is_near & ~band].mean() > _MIN_FOLD_SURROUNDING_FRACTION:
            bands[box] |= band
    return bands


def _iterate_components(mask: np.ndarray) -> Iterator[tuple[tuple[slice, slice], np.ndarray]]:
    """Yield the slices around each connected component, and its mask within them."""
    if mask.any():
        _, labels, boxes, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
        for label, (left, top, width, height, _) in enumerate(boxes.tolist()[1:], start=1):
            box = np.s_[top : top + height, left : left + width]
            yield box, labels[box] == label


def _create_kernel(width: float) -> np.ndarray:
    return np.ones((max(3, round(width) | 1),) * 2, np.uint8)


def _measure_variation(plane: np.ndarray) -> np.ndarray:
    """Return the range of each pixel's 3×3 neighborhood."""
    return cv2.morphologyEx(plane, cv2.MORPH_GRADIENT, _create_kernel(3))


def _open(mask: np.ndarray, width: float) -> np.ndarray:
    """Remove the parts of `mask` that are narrower than `width` pixels."""
    return cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, _create_kernel(width)).view(bool)


def _dilate(mask: np.ndarray, width: float) -> np.ndarray:
    return cv2.dilate(mask.view(np.uint8), _create_kernel(width)).view(bool)


def _select_components(mask: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return the connected components of `mask` that contain any of `seeds`, a subset of it."""
    labels = cv2.connectedComponents(mask.view(np.uint8))[1]
    return np.isin(labels, np.unique(labels[seeds]))


def _upsample(mask: np.ndarray, size: Shape) -> np.ndarray:
    return cv2.resize(mask.view(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT).view(bool)
