"""Grad-CAM (Selvaraju et al. 2017) for each scale, at one location or stitched over an image."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import cv2
import jax
import numpy as np
from jax import Array

from bach_jax.features.dense_pooling import compute_cell_weights
from bach_jax.features.pipeline import Pipeline
from bach_jax.images.image import CropLocation
from bach_jax.images.prepared_image import PreparedImage
from bach_jax.inference.ensemble import Ensemble
from bach_jax.models.correction import Correction
from bach_jax.models.dense import compute_moments
from bach_jax.models.variables import Variables, merge_variables
from bach_jax.ops.precision import Precision, use_precision
from bach_jax.stain.normalize import get_color_map

_STITCHED_MAP_SIZE = 512  # the longer side, in pixels


@dataclasses.dataclass(frozen=True)
class WindowExplanation:
    """One location, as in Figure 7 of the multi-scale paper."""

    location: CropLocation
    crops: np.ndarray  # uint8 [scales, size, size, 3]
    evidence: np.ndarray  # [scales, h, w]


@functools.partial(jax.jit, static_argnums=(0, 5))
def compute_grad_cam(
    pipeline: Pipeline,
    variables: Variables,
    crops: Array,
    color_maps: Array,
    target: Array,
    is_score: bool = False,
) -> Array:
    """Return the evidence [batch, scales, h, w] for class `target` in each scale's last map.

    With `is_score`, only the difference between the two logits was trained, and it is explained.
    """

    def compute_logit(maps: Array) -> Array:
        model = pipeline.model.bind(variables)
        # Unlike the logit's, the probability's gradient vanishes for a confident prediction.
        logits = model.classify(model.fuse(maps)[:, None]).logits.sum(axis=0)
        return logits[target] - logits[1 - target] if is_score else logits[target]

    with use_precision(Precision.for_hardware("float32")):
        maps = pipeline.model.bind(variables).encode(pipeline.recolor(crops, color_maps))
        gradients = jax.grad(compute_logit)(maps)
    maps, gradients = map(pipeline.model.encoder.to_feature_map, (maps, gradients))
    return jax.nn.relu((maps * gradients.mean(axis=(-3, -2), keepdims=True)).sum(axis=-1))


def compute_evidence(
    ensemble: Ensemble, source: PreparedImage, locations: Sequence[CropLocation], target: int
) -> np.ndarray:
    """Return [locations, scales, h, w], averaged over the folds. Scales are not normalized."""
    pipeline, weights = ensemble.pipeline, [fold.weights for fold in ensemble.folds]
    if pipeline.crops.is_dense:
        return _compute_cell_evidence(ensemble, source, locations, target)
    if ensemble.is_frozen and len(ensemble.encoder.distinct_weights) == 1:
        # The logit is linear in the head, so the folds' mean head gives their mean logit.
        heads = [fold.variables["params"]["head"] for fold in weights]
        head = jax.tree.map(lambda *arrays: sum(arrays) / len(arrays), *heads)
        variables = merge_variables(weights[0].variables, {"params": {"head": head}})
        weights = [weights[0]._replace(variables=variables)]
    color_maps = [get_color_map(source.stain, fold.reference)[None] for fold in weights]
    evidence, options = [], (np.int32(target), not ensemble.task.has_classes)
    for location in locations:
        crops = source.image.read_concentric_crops(
            location, pipeline.crops.fields_of_view, pipeline.crops.size
        )
        folds = [
            compute_grad_cam(pipeline, fold.variables, crops[None], color_map, *options)[0]
            for fold, color_map in zip(weights, color_maps, strict=True)
        ]
        evidence.append(np.mean(folds, axis=0))
    return np.stack(evidence)


def _compute_cell_evidence(
    ensemble: Ensemble, source: PreparedImage, locations: Sequence[CropLocation], target: int
) -> np.ndarray:
    """A dense tile's logits are the weighted mean of its cells', so no gradient is needed."""
    encoder, evidence = ensemble.encoder, []
    maps = np.stack(encoder.encode_tiles(source._replace(key=""), locations), axis=1)
    for fold, index in zip(encoder.weights, encoder.distinct_indices, strict=True):
        features = maps[index][..., encoder.channels.features].astype(np.float32)
        statistics = maps[index][..., encoder.channels.statistics].astype(np.float32)
        weights = compute_cell_weights(ensemble.pipeline, statistics, fold.weighting)
        fractions = (weights / weights.sum(axis=(1, 2), keepdims=True))[..., None]
        mean, mean_square = (
            (fractions * x).sum((1, 2), keepdims=True) for x in (features, features**2)
        )
        # Each cell replaces the tile's mean. The standard deviation remains the tile's.
        head = jax.device_get(fold.variables["params"]["head"]["logits"])
        moments = compute_moments(mean, mean_square)
        logits = moments @ head["kernel"] + head["bias"]
        if correction := Correction.from_variables(fold.variables):
            logits += np.asarray(correction.compute_offsets(moments[:, 0, 0])[0])[:, None, None]
        logits = logits + (features - mean) @ head["kernel"][: features.shape[-1]]
        margins = logits[..., target] - np.delete(logits, target, axis=-1).max(axis=-1)
        evidence.append(weights * np.maximum(margins, 0))
    return np.mean(evidence, axis=0)[:, None]


def explain_top_window(
    ensemble: Ensemble, source: PreparedImage, windows: np.ndarray, target: int
) -> WindowExplanation:
    """Explain the window with the highest probability of `target` in `windows` [n, classes]."""
    geometry = ensemble.pipeline.crops
    location = CropLocation(*source.centers[windows[:, target].argmax()].tolist())
    crops = source.image.read_concentric_crops(location, geometry.fields_of_view, geometry.size)
    return WindowExplanation(
        location, crops, compute_evidence(ensemble, source, [location], target)[0]
    )


def stitch_evidence(ensemble: Ensemble, source: PreparedImage, target: int) -> np.ndarray:
    """Return the evidence [scales, h, w] over the whole image, at a reduced size."""
    image, crops = source.image, ensemble.pipeline.crops
    # The test grid leaves a margin that only the widest field of view covers. This one has none.
    tile_sizes = [size * image.downsample_factor for size in crops.fields_of_view]
    stride = min(crops.stride * image.downsample_factor, tile_sizes[0])

    def compute_axis(length: int) -> list[float]:
        inset = min(tile_sizes[0], length) / 2
        count = math.ceil((length - 2 * inset) / stride) + 1
        return np.linspace(inset, length - inset, count).tolist()

    xs, ys = map(compute_axis, image.image_size)
    locations = [CropLocation(x, y) for y in ys for x in xs]
    evidence = compute_evidence(ensemble, source, locations, target)
    return np.stack(
        [
            _blend_tiles(evidence[:, scale], locations, tile_size, image.image_size)
            for scale, tile_size in enumerate(tile_sizes)
        ]
    )


def _blend_tiles(
    tiles: np.ndarray,
    locations: Sequence[CropLocation],
    tile_size: float,
    image_size: tuple[int, int],
) -> np.ndarray:
    """Average `tiles` [locations, h, w], each `tile_size` pixels wide, where they overlap."""
    factor = max(1, max(image_size) / _STITCHED_MAP_SIZE)
    width, height = (max(1, round(length / factor)) for length in image_size)
    size = math.ceil(tile_size / factor) + 2  # the extra pixels close gaps left by rounding
    # The taper suppresses the edges of a tile, where padding distorts its map.
    taper = np.outer(*[np.bartlett(size + 2)[1:-1]] * 2)
    total, weight = np.zeros((2, height + 2 * size, width + 2 * size))
    for tile, location in zip(tiles, locations, strict=True):
        top, left = (round(center / factor + size / 2) for center in (location.y, location.x))
        total[top : top + size, left : left + size] += taper * cv2.resize(tile, (size, size))
        weight[top : top + size, left : left + size] += taper
    return (total / np.maximum(weight, 1e-12))[size:-size, size:-size].astype(np.float32)
