"""Exports a whole run as one StableHLO function from images to predictions."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bach_jax.features.dense_pooling import TileGrid, pool_maps
from bach_jax.features.types import Features
from bach_jax.images.crops import Block
from bach_jax.images.image import Roi
from bach_jax.images.prepared_image import PreparedImage
from bach_jax.inference import shared_windows
from bach_jax.inference.ensemble import Ensemble
from bach_jax.inference.export_resampling import extract_crops
from bach_jax.inference.scores import Scores
from bach_jax.inference.scoring import compute_probabilities, select_head_variables
from bach_jax.io.resize import Shape
from bach_jax.stain.normalize import get_color_map
from bach_jax.stain.nuclei import fit_nuclei


def export_predictor(
    predictor: Ensemble, image_size: Shape, downsample_factor: float, name: str = "bach_jax"
) -> bytearray:
    """Serialize uint8 [batch, height, width, 3] -> float32 [batch, classes], for any batch size.

    For regression and survival, the output is the value or the risk [batch].
    """

    def predict_batch(images: Array) -> Array:
        # One image at a time, so that memory does not grow with the batch.
        return jax.lax.map(
            lambda x: _TracedImage(predictor, x, downsample_factor).predict(), images
        )

    predict_batch.__name__ = name
    (batch_size,) = jax.export.symbolic_shape("batch")
    images = jax.ShapeDtypeStruct((batch_size, image_size[1], image_size[0], 3), jnp.uint8)
    with jax.default_matmul_precision("highest"):
        export = jax.export.export(jax.jit(predict_batch), platforms=("cpu", "cuda", "tpu"))
        return export(images).serialize()


class _TracedImage:
    """Applies the encoder's kernels, the heads and the votes to one traced image."""

    def __init__(self, ensemble: Ensemble, pixels: Array, downsample_factor: float) -> None:
        self._ensemble, self._pipeline, self._pixels = ensemble, ensemble.pipeline, pixels
        self._crops, self._factor = ensemble.pipeline.crops, downsample_factor
        self._size = (pixels.shape[1], pixels.shape[0])
        self._centers = self._crops.compute_window_centers(self._size, downsample_factor)
        stain = ensemble.pipeline.fit_stain(pixels)
        # Variables on the host become constants of the program.
        self._encoders = [
            (
                jax.device_get(weights.variables),
                jnp.asarray(get_color_map(stain, jax.tree.map(jnp.asarray, weights.reference))),
            )
            for weights in ensemble.encoder.distinct_weights
        ]

    def predict(self) -> Array:
        pool = self._ensemble.rule.compute_output
        if self._crops.is_dense:
            return pool(self._score(self._pool_dense_maps()))
        separate = self._score(self._select_folds(self._encode_windows(slice(None))))
        if self._ensemble.settings.model.windows != "shared":
            return pool(separate)

        blocks = self._crops.split_into_blocks(self._centers, self._size, self._factor)
        parts = [
            self._encode_sheet(block)
            if block.is_shareable
            else self._encode_windows(block.window_indices)
            for block in blocks
        ]
        order = np.argsort(np.concatenate([block.window_indices for block in blocks]))
        shared = self._score(self._select_folds(jnp.concatenate(parts, axis=1)[:, order]))
        is_rescored = shared_windows.select_low_margin_windows(shared, self._ensemble.rule)
        return pool(
            jax.tree.map(functools.partial(jnp.where, is_rescored[:, None]), separate, shared)
        )

    def _score(self, folds: Sequence[Features]) -> list[Scores]:
        model, scores = self._pipeline.model, []
        for fold, features in zip(self._ensemble.folds, folds, strict=True):
            head = jax.device_get(select_head_variables(fold.weights.variables))
            values = jnp.asarray(features.values)
            bag = compute_probabilities(model, head, values[None])[0] if model.aggregator else None
            windows = compute_probabilities(model, head, values[:, None])
            scores.append(Scores(windows, features.weights, bag=bag))
        return scores

    def _select_folds(self, values: Array) -> list[Features]:
        """[distinct encoders, windows, width] -> each fold's features."""
        indices = self._ensemble.encoder.distinct_indices
        return [Features(values[index], self._centers) for index in indices]  # type: ignore[arg-type]

    def _extract(self, axes: Sequence, field_of_view: int, shape: Shape | None = None) -> Array:
        size, pixels = self._crops.size, self._pixels.astype(jnp.float32)
        pixel_spacing = field_of_view / size * self._factor
        return extract_crops(
            pixels, axes, pixel_spacing, shape or (size, size), self._crops.is_dense
        )

    def _encode_windows(self, indices: np.ndarray | slice) -> Array:
        """Return [distinct encoders, windows, width]."""
        axes = [axis.tolist() for axis in self._crops.compute_window_axes(self._size, self._factor)]
        crops = jnp.stack([self._extract(axes, x)[indices] for x in self._crops.fields_of_view], 1)
        return jnp.stack(
            [
                self._pipeline.embed(variables, crops, color_map[None].repeat(len(crops), axis=0))
                for variables, color_map in self._encoders
            ]
        )

    def _encode_sheet(self, block: Block) -> Array:
        """Return [distinct encoders, the block's windows, width]."""
        axes = [[block.center.x], [block.center.y]]
        sheet = self._extract(
            axes, self._crops.fields_of_view[0], self._crops.get_sheet_size(block)
        )[None]
        values = [
            self._pipeline.embed_sheets(variables, sheet, color_map[None], block.shape)[0]
            for variables, color_map in self._encoders
        ]
        return jnp.stack(values)[:, block.positions]

    def _pool_dense_maps(self) -> list[Features]:
        placeholder = Roi(np.broadcast_to(np.uint8(0), self._pixels.shape), self._factor)
        grid = TileGrid.from_image(PreparedImage(placeholder, None, self._centers), self._crops)
        axes = [
            grid.axes[0].centers[grid.columns].tolist(),
            grid.axes[1].centers[grid.rows].tolist(),
        ]
        tiles = self._extract(axes, self._crops.fields_of_view[0])[grid.tile_mask.ravel()]
        nuclei_fits = fit_nuclei(self._pixels, self._ensemble.settings.nuclei)[None].repeat(
            len(tiles), axis=0
        )
        encoder = self._ensemble.encoder
        weightings = sorted({weights.weighting for weights in encoder.weights})
        pooled = []
        for variables, color_map in self._encoders:
            color_maps = color_map[None].repeat(len(tiles), axis=0)
            maps = self._pipeline.compute_tile_maps(variables, tiles, color_maps, nuclei_fits)
            pooled.append(pool_maps(self._pipeline, grid, list(maps), encoder.channels, weightings))
        folds = zip(encoder.distinct_indices, encoder.weights, strict=True)
        return [pooled[index][weights.weighting] for index, weights in folds]
