"""Keeps a cohort's ROIs on each device, and extracts crops from them inside the compiled step."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bach_jax.core import progress
from bach_jax.core.prefetch import prefetch_map
from bach_jax.images.crops import CropGeometry
from bach_jax.images.image import (
    WHITE_DOWNSAMPLE_FACTOR,
    CropLocation,
    Image,
    Roi,
    compute_affine_matrix,
    get_white_grid_size,
)
from bach_jax.io.resize import Shape, compute_level_size

MAX_BYTES = 4 * (2**31 - 1)  # pixel indices are int32


class DeviceDataset(NamedTuple):
    pixels: np.ndarray | Array  # uint32 [pixels]: packed RGB, so that one gather reads a pixel
    levels: np.ndarray | Array  # int32 [images, fields_of_view + 1, 3]: offset, width, height
    geometry: np.ndarray | Array  # float32 [images, 3]: width, height, downsample factor


class _Tap(NamedTuple):
    position: Array
    weight: Array
    is_inside: Array


def compute_packed_bytes(crops: CropGeometry, images: Sequence[Image]) -> int:
    """Return the size of the pixels of `pack_rois`, without reading any."""
    sizes: list[Shape] = []
    for image in images:
        factors = [field / crops.size * image.downsample_factor for field in crops.fields_of_view]
        sizes += {compute_level_size(image.image_size, factor) for factor in factors}
        sizes.append(compute_level_size(image.image_size, WHITE_DOWNSAMPLE_FACTOR))
    return 4 * sum(width * height for width, height in sizes)


def pack_rois(crops: CropGeometry, images: Sequence[Image]) -> DeviceDataset:
    """Concatenate the levels that `crops` samples. None of `images` may be a slide."""
    pixels, offset = np.empty(compute_packed_bytes(crops, images) // 4, np.uint32), 0

    def read_levels(image: Image) -> list[np.ndarray]:
        assert isinstance(image, Roi)
        levels = [image.get_level(field / crops.size) for field in crops.fields_of_view]
        return [*levels, image.white_mask]

    table = []
    with progress.track_task("Loading images onto the devices", len(images)) as update:
        for levels in prefetch_map(read_levels, images):
            rows = {}
            for shape, level in {level.shape: level for level in levels}.items():
                conversion = cv2.COLOR_RGB2RGBA if level.ndim == 3 else cv2.COLOR_GRAY2RGBA
                packed = cv2.cvtColor(level, conversion).view("<u4").ravel()
                pixels[offset : offset + len(packed)] = packed
                rows[shape] = offset, shape[1], shape[0]
                offset += len(packed)
            table.append([rows[level.shape] for level in levels])
            update(len(table), "")
    geometry = [(*image.image_size, image.downsample_factor) for image in images]
    return DeviceDataset(pixels, np.array(table, np.int32), np.array(geometry, np.float32))


def extract_crops(
    dataset: DeviceDataset, crops: CropGeometry, image_index: Array, candidates: Array
) -> Array:
    """Return one example's crops, uint8 [scales, size, size, 3].

    This is the device's equivalent of `CropGeometry.select_location` and `Image.read_crops`.
    """
    *image_size, downsample_factor = dataset.geometry[image_index]
    fields = crops.fields_of_view
    *levels, white_mask = jnp.asarray(dataset.levels[image_index])

    def sample_crop(
        level: Array, field_of_view: Array | int, candidate: Array, size: int, is_mask: bool = False
    ) -> Array:
        offset, *level_size = level
        location, spacing = CropLocation(*candidate), field_of_view * downsample_factor / size
        matrix = compute_affine_matrix(level_size, image_size, location, spacing, (size, size), jnp)
        return _sample_bilinear(dataset.pixels, offset, level_size, matrix, size, is_mask)

    def measure_white_fraction(candidate: Array) -> Array:
        masks = [
            sample_crop(white_mask, f, candidate, get_white_grid_size(f), True) for f in fields
        ]
        return jnp.stack([mask.mean() for mask in masks]).max() / 255

    selected = candidates[0]
    if len(candidates) > 1:
        # All candidates within `max_white` tie, and argmin returns the first.
        fractions = jax.vmap(measure_white_fraction)(candidates)
        selected = candidates[jnp.maximum(fractions, crops.max_white).argmin()]
    sample_scale = functools.partial(sample_crop, candidate=selected, size=crops.size)
    scales = jax.vmap(sample_scale)(jnp.stack(levels), jnp.array(fields))
    # Without the barrier, XLA samples again for each consumer.
    return jax.lax.optimization_barrier(scales.astype(jnp.uint8))


def _sample_bilinear(
    pixels: np.ndarray | Array,
    offset: Array,
    level_size: Sequence[Array],
    matrix: Sequence[Sequence[Array]],
    size: int,
    is_mask: bool,
) -> Array:
    """Return [size, size, channels], rounded. A mask is padded with 255, an image by reflection."""
    # The taps are unrolled, since XLA stores the indices and weights along an axis of taps.
    rows, columns = jnp.indices((size, size), jnp.float32)
    x_taps, y_taps = (
        _compute_taps(x_step * columns + y_step * rows + shift, length, is_mask)
        for (x_step, y_step, shift), length in zip(matrix, level_size, strict=True)
    )
    bit_shifts, terms = jnp.array([[(0,) if is_mask else (0, 8, 16)]], jnp.uint32), []
    for y, x in itertools.product(y_taps, x_taps):
        indices = offset + y.position * level_size[0] + x.position
        packed = jnp.take(pixels, indices, mode="clip")
        if is_mask:
            packed = jnp.where(y.is_inside & x.is_inside, packed, 255)
        terms.append((y.weight * x.weight)[..., None] * (packed[..., None] >> bit_shifts & 255))
    return jnp.round(functools.reduce(jnp.add, terms))


def _compute_taps(positions: Array, length: Array, is_mask: bool) -> list[_Tap]:
    """Return the two pixels around `positions` along an axis of `length`."""
    floor, taps = jnp.floor(positions), []
    for step, weight in enumerate((1 - (positions - floor), positions - floor)):
        index = floor.astype(jnp.int32) + step
        is_inside = (index >= 0) & (index < length)
        if not is_mask:
            index = jax.lax.rem(jnp.maximum(index, -1 - index), 2 * length)
            index = jnp.minimum(index, 2 * length - 1 - index)
        taps.append(_Tap(index, weight, is_inside))
    return taps
