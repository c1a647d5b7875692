"""Draws sections of tissue at 0.5 µm/px, with and without artifacts."""

import functools

import cv2
import numpy as np

HEMATOXYLIN, EOSIN = np.array([0.65, 0.70, 0.29]), np.array([0.07, 0.99, 0.11])
DAB = np.array([0.27, 0.57, 0.78])
TILE_SIZE = 224


@functools.cache
def draw_densities(kind, width, height, seed=0):
    """Return the optical densities [height, width, 3] of cells, stroma, fat or immunostain."""
    rng = np.random.default_rng(seed)

    def generate_noise(*sigmas):
        noise = cv2.GaussianBlur(rng.standard_normal((height, width), np.float32), (0, 0), *sigmas)
        return noise[..., None] / noise.std()

    if kind == "fat":
        return (np.abs(generate_noise(9)) < 0.2) * 0.3 * EOSIN[None, None]
    if kind == "stroma":
        return (0.4 + 0.05 * np.sign(generate_noise(12, None, 2))) * EOSIN[None, None]
    nuclei = (0.25 + 0.7 * (generate_noise(3) > 1)) * HEMATOXYLIN[None, None]
    return (
        nuclei + {"cells": 0.4 * EOSIN, "dab": 0.7 * DAB, "counterstain": 0 * DAB}[kind][None, None]
    )


def draw_slide(kinds, size=(672, 672), glass=(242, 242, 242), seed=0):
    """Return blocks of `size` side by side, inside a margin of one tile of glass."""
    densities = np.hstack([draw_densities(kind, *size, seed) for kind in kinds])
    densities = np.pad(densities, [(TILE_SIZE, TILE_SIZE)] * 2 + [(0, 0)])
    return (np.array([[glass]]) * np.exp(-densities)).astype(np.uint8)


def blur_columns(pixels, start, sigma):
    """Blur the columns from `start` on, and add a scanner's noise to them."""
    blurred = cv2.GaussianBlur(pixels[:, start:], (0, 0), sigma)
    noise = np.random.default_rng(0).integers(-3, 4, blurred.shape)
    return np.hstack([pixels[:, :start], (blurred + noise).clip(0, 255).astype(np.uint8)])


def draw_stroke(pixels, left, color, is_opaque):
    """Draw a vertical stroke of marker, one tile wide."""
    pixels, stroke = pixels.copy(), np.s_[:, left : left + TILE_SIZE]
    pixels[stroke] = color if is_opaque else pixels[stroke] * (np.array([[color]]) / 255)
    return pixels
