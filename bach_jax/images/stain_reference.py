"""Fits the stain of the image that `stain.reference` names."""

from pathlib import Path

from bach_jax.core.errors import InputError
from bach_jax.io.image_files import ImageLike, load_pixels
from bach_jax.stain import normalize


def fit_reference(method: str, image: ImageLike) -> normalize.StainFit:
    stain = normalize.fit_stain(method, load_pixels(image))
    if not normalize.has_tissue(stain):
        name = f" {image}" if isinstance(image, str | Path) else ""
        raise InputError(f"The stain reference{name} is blank. Choose a well-stained image.")
    return stain
