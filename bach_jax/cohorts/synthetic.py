"""Generated, H&E-like tissue for the demo and the tests. It is not histology.

A class is a pair of traits. Whether nuclei are smooth or speckled shows only at full resolution.
Whether cells gather in nests or in cords shows only across a wide field. No one scale sees both.
"""

import csv
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from bach_jax.core.cache.entries import explain_write_errors, pin_directory
from bach_jax.core.files import compute_short_hash, replace_atomically
from bach_jax.core.locks import hold_lock

NAME = "builtin:synthetic"
CLASSES = ("cords_smooth", "cords_speckled", "nests_smooth", "nests_speckled")
_VERSION = 1  # increment when the generated images change, so that cached ones are replaced
_HEIGHT, _WIDTH = 384, 512
_STAINS = np.array([[0.60, 0.73, 0.33], [0.13, 0.93, 0.34]])


def _generate_noise(rng: np.random.Generator, blur: float) -> np.ndarray:
    """Return noise [h, w] of unit variance, with features about `blur` pixels in radius."""
    noise = cv2.GaussianBlur(rng.standard_normal((_HEIGHT, _WIDTH), np.float32), (0, 0), blur)
    return noise / noise.std()


def _generate_waves(
    rng: np.random.Generator, turns: list[float], wavelength: float, distortion: float
) -> np.ndarray:
    """Return a sum [h, w] of plane waves. Their directions are `turns` plus a random angle."""
    y, x = np.indices((_HEIGHT, _WIDTH), np.float32)
    x, y = x + distortion * _generate_noise(rng, 14), y + distortion * _generate_noise(rng, 14)
    angles = 2 * np.pi * (rng.random() + np.array(turns))
    x, y = x + rng.uniform(0, 9 * wavelength), y + rng.uniform(0, 9 * wavelength)
    return np.sum(
        [np.cos(2 * np.pi / wavelength * (x * np.cos(a) + y * np.sin(a))) for a in angles.tolist()],
        axis=0,
    )


def draw(label: str, rng: np.random.Generator, stains: np.ndarray = _STAINS) -> np.ndarray:
    """Return one image of class `label`, uint8 [384, 512, 3]."""
    layout, texture = label.split("_")
    pattern = _generate_waves(
        rng, [0] if layout == "cords" else [0, 1 / 3, 2 / 3], rng.uniform(62, 78), distortion=1
    )
    # Ranks give both layouts the same density histogram, which hides them from a narrow field.
    rank = pattern.ravel().argsort().argsort().reshape(pattern.shape) / pattern.size
    epithelium = np.clip((rank - 0.35) / 0.5, 0, 1)

    nuclei = np.zeros((_HEIGHT, _WIDTH), np.uint8)
    for y, x in np.ndindex(_HEIGHT // 11, _WIDTH // 11):
        center = (11 * x + int(rng.integers(2, 9)), 11 * y + int(rng.integers(2, 9)))
        if rng.random() < 0.3 + 0.7 * epithelium[center[1], center[0]]:
            axes = (int(rng.integers(4, 6)), int(rng.integers(3, 5)))
            angle, shade = rng.uniform(0, 180), int(rng.integers(170, 255))
            cv2.ellipse(nuclei, center, axes, angle, 0, 360, shade, -1, cv2.LINE_AA)
    nucleus_density = nuclei / 255

    # These are the darkest pixels in every class, so the stain fit cannot reveal the texture.
    lymphocytes = np.clip(4 * (_generate_noise(rng, 1.6) - 1.6), 0, 1)
    nucleus_density *= 1 - lymphocytes

    hematoxylin = 0.05 + 0.6 * epithelium + 0.5 * nucleus_density + 1.5 * lymphocytes
    eosin = np.maximum(0.5 - 0.25 * epithelium + 0.1 * _generate_noise(rng, 1.5), 0) * (
        1 - 0.8 * nucleus_density
    )
    if texture == "speckled":
        # Under three pixels in period, and zero in the mean of the light that passes, so a wider
        # field averages it away.
        light = 1 + 0.17 * nucleus_density * _generate_waves(rng, [0, 1 / 4], 2.7, distortion=0)
        hematoxylin = hematoxylin - np.log(light) / stains[0].mean()
    rgb = 255 * np.exp(-np.stack([hematoxylin, eosin], axis=-1) @ stains)
    return np.clip(rgb + rng.normal(0, 2, rgb.shape), 0, 255).astype(np.uint8)


def write_cohort(directory: Path, patients_per_class: int, seed: int = 0) -> Path:
    """Write two images for each patient, and return the path of their table."""
    rng = np.random.default_rng(seed)
    rows = [("path", "label", "patient")]
    for label in CLASSES:
        (directory / label).mkdir(parents=True, exist_ok=True)
        for _ in range(patients_per_class):
            patient = f"S{seed}-{len(rows) // 2:02}"
            stains = _STAINS * rng.uniform(0.85, 1.15, (2, 3)) * rng.uniform(0.75, 1.25, (2, 1))
            for letter in "ab":
                name = f"{label}/synthetic_{patient}{letter}.png"
                Image.fromarray(draw(label, rng, stains)).save(directory / name, compress_level=1)
                rows.append((name, label, patient))
    with (
        replace_atomically(directory / "synthetic.csv") as temporary_path,
        temporary_path.open("w", newline="") as file,
    ):
        csv.writer(file).writerows(rows)
    return directory / "synthetic.csv"


def is_generated(file: str, label: str) -> bool:
    return label in CLASSES and Path(file).name.startswith("synthetic_")


@explain_write_errors()
def cached_cohort() -> Path:
    directory = pin_directory(f"synthetic-{compute_short_hash(_VERSION)}")
    with hold_lock(directory / ".lock"):
        table = directory / "synthetic.csv"
        return table if table.exists() else write_cohort(directory, patients_per_class=8)
