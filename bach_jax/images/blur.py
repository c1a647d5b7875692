"""Measures where a slide is out of focus, from its detail in three bands of spatial frequency.

Only ratios between the bands are used. Sharp fat and stroma have little contrast, but their edges
are as steep as those of nuclei.
"""

import math

import cv2
import numpy as np

from bach_jax.core.prefetch import prefetch_map
from bach_jax.images.slide import Slide
from bach_jax.io.resize import downsample_image

# Finer detail depends on the scanner and its compression, and costs far more to decode.
_MIN_MPP, _MIN_DOWNSAMPLE_FACTOR = 1.65, 4
_CELL_SIZE, _CELLS_PER_BLOCK = 28, 24
_KERNEL_SIZES = (3, 5, 13)  # successive box filters, whose differences are the bands
_NOISE_LEVEL, _MIN_COARSE_DETAIL = 0.7, 0.3  # root mean squares, in gray levels
# Of each band to the next coarser one. A Gaussian blur of 1.5 µm gives the first ratio.
_MIN_RATIOS = (0.88, 0.38)


def measure_blur(slide: Slide, tissue: np.ndarray) -> np.ndarray:
    """Return the blur from 0 to 100, as uint8 [h, w] like the mask `tissue`. Over 50 is blurred."""
    factor = max(_MIN_DOWNSAMPLE_FACTOR, 2 ** math.ceil(math.log2(_MIN_MPP / slide.mpp)))
    level, cell_size = slide.select_level(factor / slide.downsample_factor), factor * _CELL_SIZE
    image_size, mask_size = np.array(slide.image_size), np.array(tissue.shape[::-1])
    # Cells are stretched slightly, so that a whole number of them covers the slide.
    cell_counts = np.maximum(image_size // cell_size, 1)
    cell_edges = [
        np.linspace(0, n, count + 1) for n, count in zip(image_size, cell_counts, strict=True)
    ]
    blur = np.zeros(cell_counts[::-1], np.uint8)

    def measure_block(corner: tuple[int, int]) -> None:
        first, last = np.array(corner), np.minimum(np.add(corner, _CELLS_PER_BLOCK), cell_counts)
        low, high = (np.array([cell_edges[0][x], cell_edges[1][y]]) for x, y in (first, last))
        (left, top), (right, bottom) = np.rint([low, high] / image_size * mask_size).astype(int)
        if not tissue[top:bottom, left:right].any():
            return
        region = slide.read_region(level, low, high)
        gray = cv2.cvtColor(region.roi.pixels, cv2.COLOR_RGB2GRAY)
        if (remaining_factor := factor / region.level_downsample) > 1.05:
            size = np.maximum(np.array(gray.shape[::-1]) / remaining_factor, 1).astype(int)
            gray = downsample_image(gray, tuple(size.tolist()))
        blur[first[1] : last[1], first[0] : last[0]] = _score_cells(gray, *(last - first).tolist())

    columns, rows = (range(0, count, _CELLS_PER_BLOCK) for count in cell_counts)
    list(prefetch_map(measure_block, [(column, row) for row in rows for column in columns]))
    return cv2.resize(blur, mask_size.tolist(), interpolation=cv2.INTER_NEAREST_EXACT)


def _score_cells(gray: np.ndarray, column_count: int, row_count: int) -> np.ndarray:
    """Return the blur [row_count, column_count] of the cells that evenly divide `gray` [h, w]."""
    pixels: np.ndarray = gray.astype(np.float32)
    bands = []
    for kernel_size in _KERNEL_SIZES:
        smoothed = cv2.blur(pixels, (kernel_size, kernel_size))
        energy = np.square(np.subtract(pixels, smoothed, out=pixels), out=pixels)
        bands.append(downsample_image(energy, (column_count, row_count)))
        pixels = smoothed
    bands[0] = np.maximum(bands[0] - _NOISE_LEVEL**2, 0)
    fine, medium, coarse = np.sqrt(bands) + 1e-6
    # The second ratio detects a heavy blur, which leaves only noise in the finest band.
    sharpness = np.minimum(fine / medium / _MIN_RATIOS[0], medium / coarse / _MIN_RATIOS[1])
    return np.rint(100 * np.clip(1.5 - sharpness, 0, 1) * (coarse > _MIN_COARSE_DETAIL))
