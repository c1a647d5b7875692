"""Downsamples images without aliasing."""

import math

import cv2
import numpy as np

Shape = tuple[int, int]  # width and height


def downsample_image(pixels: np.ndarray, size: Shape) -> np.ndarray:
    """Resize `pixels` to `size` (width, height) by area averaging."""
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def compute_level_size(image_size: Shape, downsample_factor: float) -> Shape:
    """Return the size of the level to sample if a crop's pixel spans `downsample_factor` pixels.

    Levels are a quarter of an octave apart, so a warp downsamples by under 1.19 and aliases little.
    """
    factor = 2 ** (max(0, math.floor(4 * math.log2(downsample_factor) + 1e-9)) / 4)
    return max(1, round(image_size[0] / factor)), max(1, round(image_size[1] / factor))
