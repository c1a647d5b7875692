"""The image tiles that a slide page embeds, so that it works without a server."""

import math
from typing import Any

import numpy as np

from bach_jax.core.prefetch import prefetch_map
from bach_jax.images.slide import Slide, select_level
from bach_jax.inference.slides import SlideMap
from bach_jax.io import slide_files
from bach_jax.io.resize import downsample_image
from bach_jax.reports.page import create_data_url
from bach_jax.reports.viewer import encode_jpeg

_TILE_SIZE = 512
_MAX_TILES = 200  # about 20 MB
_MAX_COARSE_TILES = 80  # the part of _MAX_TILES that covers all tissue of a large slide
_FINE_MPP = 0.6  # resolves nuclei, as a 20× objective does
_MAX_READ_SIZE = 8192  # pixels along a side; only a slide without a pyramid exceeds it

type _Tile = dict[str, Any]


def render_slide_tiles(slide_map: SlideMap, targets: np.ndarray) -> tuple[list[_Tile], bool]:
    """Returns the tiles from coarse to fine, and whether some tissue has no fine tile.

    If the tissue needs over _MAX_TILES fine tiles, those nearest to `targets` [n, 2] are kept.
    """
    slide, overview = slide_map.tissue.slide, slide_map.tissue.overview
    overview_factor = slide.image_size[0] / overview.shape[1]
    tiles = [_encode_tile(overview, [0, 0, *slide.image_size])]
    offsets = slide_map.stride / 2 * np.array([(-1, -1), (-1, 1), (1, -1), (1, 1)])
    corners = (slide_map.centers[:, None] + offsets[None]).reshape(-1, 2)
    corners = np.clip(corners, 0, np.array(slide.image_size)[None] - 1)

    def find_tissue_tiles(downsample_factor: int) -> np.ndarray:
        """Returns the column and row [tiles, 2] of each tile that overlaps a window."""
        columns, rows = (corners // (_TILE_SIZE * downsample_factor)).astype(int).T
        has_tissue = np.zeros((columns.max() + 1, rows.max() + 1), bool)
        has_tissue[columns, rows] = True
        return np.argwhere(has_tissue)

    fine_factor = coarse_factor = 2 ** max(0, math.floor(math.log2(_FINE_MPP / slide.mpp)))
    indices = find_tissue_tiles(fine_factor)
    is_partial = len(indices) > _MAX_TILES
    if is_partial:
        while len(coarse_indices := find_tissue_tiles(coarse_factor)) > _MAX_COARSE_TILES:
            coarse_factor *= 2
        if coarse_factor < overview_factor / 1.5:
            tiles += _read_tiles(slide, coarse_factor, coarse_indices)
        targets = targets if len(targets) else slide_map.centers.mean(axis=0, keepdims=True)
        tile_centers = (indices + 0.5) * _TILE_SIZE * fine_factor
        distances = np.linalg.norm(tile_centers[:, None] - targets[None], axis=2).min(axis=1)
        indices = indices[np.argsort(distances, kind="stable")[: _MAX_TILES + 1 - len(tiles)]]
    if fine_factor < overview_factor:
        tiles += _read_tiles(slide, fine_factor, indices)
    return tiles, is_partial


def _read_tiles(slide: Slide, downsample_factor: int, indices: np.ndarray) -> list[_Tile]:
    file = slide_files.open_slide(slide.path)
    level = select_level(file, downsample_factor)
    level_factor, tile_size = file.downsamples[level], _TILE_SIZE * downsample_factor
    if tile_size / level_factor > _MAX_READ_SIZE:
        return []

    def read_tile(index: np.ndarray) -> _Tile:
        high = np.minimum((index + 1) * tile_size, slide.image_size)
        region = slide.read_region(level, index * tile_size, high)
        box = (*region.origin, *region.roi.image_size)
        width, height = (math.ceil(n * level_factor / downsample_factor) for n in box[2:])
        pixels = downsample_image(region.roi.pixels, (width, height))
        return _encode_tile(pixels, [float(level_factor * value) for value in box])

    return list(prefetch_map(read_tile, indices))


def _encode_tile(pixels: np.ndarray, box: list[Any]) -> _Tile:
    """`box` is the left, top, width and height in level-0 pixels."""
    url = create_data_url(encode_jpeg(pixels), "jpeg")
    return {"url": url, "box": box, "downsampleFactor": box[2] / pixels.shape[1]}
