"""Draws and writes small, distinct images."""

import zlib

import cv2
import numpy as np
from PIL import Image


def draw_image(seed, height=96, width=96):
    """Draw H&E-like blobs, which is far faster than drawing the synthetic cohort's tissue."""
    rng = np.random.default_rng(seed)

    def draw_blobs(sigma):
        noise = cv2.GaussianBlur(rng.standard_normal((height, width), np.float32), (0, 0), sigma)
        return noise / noise.std()

    concentrations = np.dstack(
        [np.clip(draw_blobs(2) - 0.4, 0, 1.5), np.clip(0.5 + draw_blobs(6) / 6, 0.1, 1)]
    )
    return (250 * np.exp(-concentrations @ [[0.6, 0.73, 0.33], [0.13, 0.93, 0.34]])).astype(
        np.uint8
    )


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.ascontiguousarray(pixels)).save(path, **options)
    return path


def write_images(root, names, size=24):
    for name in names:
        save_image(root / name, draw_image(zlib.crc32(name.encode()), size, size))
    return root
