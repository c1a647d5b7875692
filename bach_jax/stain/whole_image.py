"""Normalizes the stain of a whole image."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from bach_jax.stain import normalize
from bach_jax.stain.planes import materialize_planes

# With two fixed chunk sizes, images of all sizes need at most two compilations.
_SMALL_CHUNK_PIXELS, _LARGE_CHUNK_PIXELS = 2**15, 2**19


@functools.partial(jax.jit, static_argnums=0)
def _apply_color_map_uint8(method: str, pixels: jax.Array, color_map: jax.Array) -> jax.Array:
    planes = normalize.apply_color_map_to_planes(method, pixels, color_map)
    rounded = [(plane + 0.5).astype(jnp.uint8) for plane in planes]
    return jnp.stack(materialize_planes(rounded), axis=1)


def normalize_image(method: str, image: np.ndarray, reference: normalize.StainFit) -> np.ndarray:
    """Return `image` as uint8 [h, w, 3] with the stain of `reference`."""
    color_map = normalize.compute_color_map(normalize.fit_stain(method, image), reference)
    pixels = image.reshape(-1, 3)
    chunk_size = (
        _LARGE_CHUNK_PIXELS if len(pixels) >= 2 * _LARGE_CHUNK_PIXELS else _SMALL_CHUNK_PIXELS
    )
    chunks = np.split(pixels, range(chunk_size, len(pixels), chunk_size))
    if padding := chunk_size - len(chunks[-1]):
        chunks[-1] = np.pad(chunks[-1], ((0, padding), (0, 0)))
    normalized = np.concatenate(
        [_apply_color_map_uint8(method, chunk, color_map) for chunk in chunks]
    )
    return normalized[: len(pixels)].reshape(image.shape)
