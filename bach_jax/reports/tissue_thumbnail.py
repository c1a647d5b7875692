"""Draws a slide's tissue mask, its tiles and their artifacts."""

import cv2
import numpy as np
from PIL import Image

from bach_jax.images.tile_quality import ScoredTiles
from bach_jax.images.tissue_mask import TissueMask
from bach_jax.io.resize import downsample_image

ARTIFACT_COLORS = {
    "pen": (0, 200, 255),
    "fold": (255, 130, 0),
    "blur": (60, 60, 60),
    "damaged": (230, 0, 0),
}
TILE_COLOR, TISSUE_COLOR, BACKGROUND_COLOR = (0, 130, 50), (255, 210, 0), (150, 175, 200)
_MIN_GRID_SPACING = 16  # in thumbnail pixels; denser lines would hide the tissue


def draw_tissue(mask: TissueMask, tiles: ScoredTiles, tile_size: float) -> Image.Image:
    """Outline the kept tiles, and tint the artifacts, the other tissue and the background."""
    pixels = mask.slide.pixels
    shape = (pixels.shape[1], pixels.shape[0])
    is_tissue = downsample_image(mask.tissue.view(np.uint8), shape).view(bool)
    scale = max(shape) / max(mask.slide.image_size)
    corners = np.hstack([tiles.centers - tile_size / 2, tiles.centers + tile_size / 2])
    boxes = np.rint(corners * scale).astype(int)

    def fill_tiles(selection: np.ndarray) -> np.ndarray:
        canvas = np.zeros(is_tissue.shape, np.uint8)
        for box in boxes[selection].tolist():
            cv2.rectangle(canvas, box[:2], box[2:], (1,), cv2.FILLED)
        return canvas

    # Each pixel gets an index into `palette`.
    palette = np.array([BACKGROUND_COLOR, TISSUE_COLOR, *ARTIFACT_COLORS.values()], np.uint8)
    kept, indices = fill_tiles(tiles.is_kept), is_tissue.astype(np.uint8)
    artifacts = tiles.scores.find_artifacts()
    for index, name in enumerate(ARTIFACT_COLORS, start=2):
        indices[fill_tiles(artifacts == name).view(bool)] = index
    tinted = cv2.addWeighted(pixels, 0.55, palette[indices], 0.45, 0)
    cv2.copyTo(pixels, kept & (indices < 2), tinted)

    if tile_size * scale >= _MIN_GRID_SPACING:
        for box in boxes[tiles.is_kept].tolist():
            cv2.rectangle(tinted, box[:2], box[2:], TILE_COLOR)
    else:
        contours, _ = cv2.findContours(kept, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(tinted, contours, -1, TILE_COLOR)
    return Image.fromarray(tinted)
