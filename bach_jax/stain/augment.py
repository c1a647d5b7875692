"""Stain augmentation: a random perturbation of the color map that normalizes an image."""

import numpy as np

from bach_jax.stain.separation import STANDARD_VECTORS

_RESIDUAL = np.cross(*STANDARD_VECTORS)
_BASIS = np.vstack([STANDARD_VECTORS, _RESIDUAL / np.linalg.norm(_RESIDUAL)])
_UNMIXING = np.linalg.inv(_BASIS)
_TYPICAL_LAB = np.array([65.0, 20.0, -15.0])  # of H&E tissue; contrast is scaled around it


def augment_stain(
    method: str, color_map: np.ndarray, strength: float, rng: np.random.Generator
) -> np.ndarray:
    """Return a color map [5, 3] that applies `color_map` and then a random change of stain.

    At strength 1, a stain's concentration changes by up to 1.65 times, and its hue by about 7°.
    """
    gains = np.exp(strength * rng.uniform(-0.5, 0.5, 3))
    if method == "reinhard":
        matrix = np.diag(np.sqrt(gains))
        shift = _TYPICAL_LAB @ (np.eye(3) - matrix) + strength * rng.uniform(-10, 10, 3)
    else:
        stains = np.abs(STANDARD_VECTORS + strength * rng.normal(0, 0.08, (2, 3)))
        stains *= gains[:2, None] / np.linalg.norm(stains, axis=1, keepdims=True)
        matrix, shift = _UNMIXING @ np.vstack([stains, _BASIS[2]]), np.zeros(3)
    rows = [color_map[0], color_map[1:4] @ matrix, color_map[4] @ matrix + shift]
    return np.vstack(rows).astype("float32")
