"""The levels of one scanned image, and the rules that give a stored level its downsample factor."""

import bisect
import functools
import math
from typing import NamedTuple

import cv2
import numpy as np

from bach_jax.io.resize import downsample_image
from bach_jax.io.stored_levels import REDUCTIONS, Box, StoredLevel, crop_to_box

_MIN_LEVEL_RATIO = 1.3  # a reduction that is closer to the next stored level is not worth having
_PROBE_COUNT, _PROBE_SIZE, _PROBE_REDUCTION = 16, 256, 4
_MIN_LAPLACIAN, _MIN_DETAIL_PIXELS = 3, 50  # in gray levels; a probe with fewer pixels is blank
_MAX_BLANK_DIFFERENCE = 12  # in gray levels
# Levels of one image reach 0.8, and focal planes 0.5. Unrelated tissue stays under 0.2.
MIN_SIMILARITY = 0.35


class _Level(NamedTuple):
    stored_index: int
    reduction: int


class Pyramid:
    """Stored levels, and the reductions of each that fill the interval up to the next.

    A file with only level 0 thus has the same first levels as one with a full pyramid.
    """

    def __init__(self, base: StoredLevel) -> None:
        self.image_size = base.size
        self.stored_levels: list[StoredLevel] = []
        self.stored_downsamples: list[float] = []
        self._levels: dict[float, _Level] = {}  # by downsample factor, in ascending order
        self.damaged_boxes: set[Box] = set()  # the level-0 tiles that have failed to decode so far
        self.append_level(base, 1)

    @property
    def downsamples(self) -> list[float]:
        return list(self._levels)

    def append_level(self, level: StoredLevel, factor: float) -> None:
        """`factor` exceeds those of the earlier levels."""
        self._levels = {
            other_factor: other
            for other_factor, other in self._levels.items()
            if other.reduction == 1 or other_factor * _MIN_LEVEL_RATIO < factor
        }
        for reduction in REDUCTIONS:
            if reduction <= min(level.size):
                self._levels[factor * reduction] = _Level(len(self.stored_levels), reduction)
        self.stored_levels.append(level)
        self.stored_downsamples.append(factor)

    def read(self, downsample_factor: float, box: Box) -> np.ndarray:
        """Return uint8 [height, width, 3]. `box` is in pixels of one of `downsamples`.

        A tile that is damaged or omitted is read from a finer level, and at level 0 is white.
        """
        index, reduction = self._levels[downsample_factor]
        pixels, gaps = self.stored_levels[index].read(box, reduction)
        for gap in gaps:
            if index:
                view, part = crop_to_box(pixels, box, gap.box)
                view[:] = self._read_resized(index - 1, downsample_factor, part)
            elif gap.is_damaged:
                self.damaged_boxes.add(Box(*(reduction * value for value in gap.box)))
        return pixels

    def _read_resized(self, index: int, downsample_factor: float, box: Box) -> np.ndarray:
        """Read `box`, which is in pixels of `downsample_factor`, from the stored level `index`."""
        factors = [factor for factor, level in self._levels.items() if level.stored_index == index]
        factor = max(factor for factor in factors if factor <= downsample_factor)
        source_box = Box(*(round(value * downsample_factor / factor) for value in box))
        return downsample_image(self.read(factor, source_box), (box.width, box.height))

    def find_factor(self, level: StoredLevel, stated_factor: float | None) -> float | None:
        """Return the downsample factor of `level`, or None if it cannot be this image's next level.

        The pixels decide if the level may be padded.
        """
        factors = self._list_factors(level, stated_factor)
        if len(factors) == 1 and abs(self.image_size[0] / factors[0] - level.size[0]) < 2:
            return factors[0]
        scores = [round(self.measure_similarity(level, factor), 1) for factor in factors]
        return factors[np.argmax(scores)] if max(scores, default=0) >= MIN_SIMILARITY else None

    def _list_factors(self, level: StoredLevel, stated_factor: float | None) -> list[float]:
        """Return the downsample factors that the size of `level` allows, the likeliest first.

        Sizes are rounded either way, and may be padded to whole tiles. So the ratio of two sizes is
        inexact or plainly wrong, and it is the last resort.
        """
        base_size, size = np.array(self.image_size), np.array(level.size)
        # Level 0 may be padded too.
        base_tile_size = np.array(self.stored_levels[0].tile_size)
        min_base_size = base_size - (base_size % base_tile_size == 0) * (base_tile_size - 1)

        def fits_with_padding(factor: float) -> bool:
            too_large = size >= base_size / factor + np.array(level.tile_size) + 1
            return not (too_large | (size < min_base_size / factor - 2)).any()

        longer_axis = int(base_size.argmax())
        ratio = float(base_size[longer_axis] / size[longer_axis])
        factors: list[float] = []
        if stated_factor and stated_factor > 1.01 and fits_with_padding(stated_factor):
            is_integer = math.isclose(stated_factor, round(stated_factor), rel_tol=2e-3)
            factors.append(round(stated_factor) if is_integer else stated_factor)
        else:
            if (np.abs(size - base_size / max(round(ratio), 1)) < 2).all():
                factors.append(round(ratio))
            if not (size % level.tile_size).any():
                powers = [2 ** (round(math.log2(ratio)) + offset) for offset in range(3)]
                factors += filter(fits_with_padding, powers)
            if not factors and (np.abs(size - base_size / ratio) < 2 + size / 50).all():
                factors.append(ratio)
        return [x for x in dict.fromkeys(factors) if x > 1.01 * self.stored_downsamples[-1]]

    def measure_similarity(self, level: StoredLevel, factor: float) -> float:
        """Return about 1 if `level` is this image downsampled by `factor`, and 0 if it is another.

        The signs of fine detail are compared, since two scenes can have the same outline.
        """
        box, index = find_detailed_box(level), bisect.bisect(self.stored_downsamples, factor) - 1
        damaged_boxes = self.damaged_boxes.copy()
        expected = self._read_resized(index, factor * _PROBE_REDUCTION, box)
        self.damaged_boxes = damaged_boxes  # they are reported when a caller reads them
        actual = level.read(box, _PROBE_REDUCTION)[0]
        details = np.stack([_compute_laplacian(actual), _compute_laplacian(expected)])
        has_detail = (np.abs(details) >= _MIN_LAPLACIAN).all(axis=0)
        if has_detail.sum() < _MIN_DETAIL_PIXELS:
            return float(cv2.absdiff(actual, expected).mean() < _MAX_BLANK_DIFFERENCE)
        return float(np.sign(details).prod(axis=0)[has_detail].mean())


@functools.lru_cache(1)
def find_detailed_box(level: StoredLevel) -> Box:
    """Return a small box with much detail, in pixels that are reduced by `_PROBE_REDUCTION`."""
    weights = level.get_tile_weights()
    shuffled = np.random.default_rng(0).permutation(len(weights))  # so that ties are spread out
    indices = shuffled[np.argsort(-weights[shuffled], kind="stable")[:_PROBE_COUNT]]
    size = np.minimum(_PROBE_SIZE, level.size)
    corners = np.column_stack(np.divmod(indices, level.column_count)[::-1]) * level.tile_size
    corners = np.minimum(corners, level.size - size) // _PROBE_REDUCTION
    width, height = np.maximum(size // _PROBE_REDUCTION, 1).tolist()
    boxes = [Box(left, top, width, height) for left, top in corners.tolist()]
    return max(boxes, key=lambda box: _measure_detail(level.read(box, _PROBE_REDUCTION)[0]))


def read_probe(level: StoredLevel, box: Box) -> np.ndarray:
    """Read a box from `find_detailed_box` at the full resolution of `level`."""
    return level.read(Box(*(_PROBE_REDUCTION * value for value in box)))[0]


def find_sharpest(planes: list[StoredLevel]) -> int:
    """Return the index of the focal plane with the most fine detail."""
    box = find_detailed_box(planes[0])
    return int(np.argmax([_measure_detail(read_probe(plane, box)) for plane in planes]))


def _measure_detail(pixels: np.ndarray) -> float:
    return float(np.abs(_compute_laplacian(pixels)).mean())


def _compute_laplacian(pixels: np.ndarray) -> np.ndarray:
    return cv2.Laplacian(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.CV_16S)
