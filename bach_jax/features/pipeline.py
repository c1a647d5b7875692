"""The pure functions that map crops to features, with all their settings but the weights."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bach_jax.config.nuclei import NucleiThresholds
from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.images.crops import CropGeometry
from bach_jax.io.resize import Shape
from bach_jax.models.build import create_classifier
from bach_jax.models.classifier import Classifier
from bach_jax.models.dense import DenseClassifier
from bach_jax.models.fusions import ZConcat
from bach_jax.models.variables import Variables
from bach_jax.stain import normalize
from bach_jax.stain.nuclei import compute_cell_statistics

# (quarter turns, mirrored), ordered so that the first 2 and the first 4 differ as much as possible.
ORIENTATIONS = (
    (0, False),
    (1, True),
    (2, False),
    (3, True),
    (1, False),
    (0, True),
    (3, False),
    (2, True),
)
# A usual ImageNet batch. A larger one only increases the host's memory use and latency.
_ACCELERATOR_BATCH_PIXELS = 256 * 224**2


@dataclasses.dataclass(frozen=True)
class Pipeline:
    model: Classifier
    crops: CropGeometry
    stain_method: str
    augments_stain: bool = False
    orientations: int = 1
    nuclei: NucleiThresholds = dataclasses.field(default_factory=NucleiThresholds)
    # No kernel depends on it, so pipelines that differ in it share compiled programs.
    shares_windows: bool = dataclasses.field(default=False, compare=False)

    @classmethod
    def from_settings(cls, settings: Settings, class_count: int) -> Pipeline:
        pipeline = cls(
            create_classifier(settings, class_count),
            CropGeometry.from_settings(settings),
            settings.stain.method,
            settings.get("stain.augment") > 0,
            settings.model.orientations,
            settings.nuclei,
            settings.model.windows == "shared",
        )
        if pipeline.shares_windows:
            pipeline._check_shared_windows(is_fine_tuned=settings.method.frozen != "all")
        return pipeline

    def with_one_orientation(self) -> Pipeline:
        return dataclasses.replace(self, orientations=1)

    def _check_shared_windows(self, is_fine_tuned: bool) -> None:
        """Refuse a model whose overlapping windows cannot share one forward pass."""
        stride, crops = self.model.encoder.spec.shared_stride, self.crops
        is_plain = isinstance(self.model.fusion, ZConcat) and not self.model.aggregator
        has_one_view = len(crops.fields_of_view) == 1 and self.orientations == 1
        if not (stride and is_plain and has_one_view and is_fine_tuned):
            raise InputError(
                "Shared windows need a fine-tuned ResNet with one field of view, one orientation "
                "and no aggregator. Use separate windows (model.windows=separate)."
            )
        if crops.size % stride or crops.stride * crops.size % (stride * crops.fields_of_view[0]):
            raise InputError(
                f"Shared windows need crops.size, and crops.stride after resizing, to be multiples "
                f"of {stride}. Use separate windows (model.windows=separate)."
            )

    def get_max_micro_batch_size(self) -> int:
        """Return the windows per device. An accelerator uses fewer if it lacks the memory."""
        on_cpu = jax.default_backend() == "cpu"
        pixels = self.model.encoder.spec.pixels_per_pass if on_cpu else _ACCELERATOR_BATCH_PIXELS
        return max(1, pixels // (len(self.crops.fields_of_view) * self.crops.size**2))

    def fit_stain(self, pixels: np.ndarray | Array) -> normalize.StainFit | None:
        method = self.stain_method
        return None if method == "none" else normalize.fit_stain(method, pixels)

    def recolor(self, crops: Array | np.ndarray, colors: Array | np.ndarray) -> Array:
        """Apply the color maps [batch, 5, 3] to uint8 [batch, ..., 3], and return float32."""
        method = self.stain_method
        if method == "none" and self.augments_stain:
            method = "macenko"  # augmentation without normalization also maps optical densities
        return jax.vmap(functools.partial(normalize.apply_color_map, method))(crops, colors)

    def embed(self, variables: Variables, crops: Array, colors: Array) -> Array:
        """Map [batch, scales, size, size, 3] to [batch, features], averaged over orientations."""
        images = self.recolor(crops, colors)
        views = []
        for turns, mirrored in ORIENTATIONS[: self.orientations]:
            view = jnp.flip(images, axis=3) if mirrored else images
            views.append(jnp.rot90(view, turns, axes=(2, 3)))
        embeddings = self.model.apply(variables, jnp.concatenate(views), method="embed")
        return jnp.stack(jnp.split(jnp.asarray(embeddings), len(views))).mean(axis=0)

    def compute_tile_maps(
        self, variables: Variables, tiles: Array, color_maps: Array, nuclei_fits: Array
    ) -> Array:
        """Map uint8 [batch, size, size, 3] to float16 [batch, cells, cells, channels].

        `color_maps` is [batch, 5, 3], and `nuclei_fits` [batch, 5] comes from `fit_nuclei`.
        """
        model = self.model.bind(variables)
        assert isinstance(model, DenseClassifier)
        images, views = self.recolor(tiles, color_maps), []
        for turns, mirrored in ORIENTATIONS[: self.orientations]:
            view = jnp.rot90(jnp.flip(images, axis=2) if mirrored else images, turns, axes=(1, 2))
            view = jnp.rot90(jnp.concatenate(model.feature_map(view), axis=-1), -turns, axes=(1, 2))
            views.append(jnp.flip(view, axis=2) if mirrored else view)
        maps = jnp.stack(views).mean(axis=0)

        # The statistics are measured before stain normalization, at the coarsest scale.
        factor = model.downsample_factors[-1]
        size = tiles.shape[1] // factor
        coarse = tiles.reshape(len(tiles), size, factor, size, factor, 3).mean(axis=(2, 4))
        measure = functools.partial(
            compute_cell_statistics, cell_count=maps.shape[1], thresholds=self.nuclei
        )
        statistics = jnp.stack(jax.vmap(measure)(coarse, nuclei_fits), axis=-1)
        return jnp.concatenate([maps, statistics], axis=-1).astype(jnp.float16)

    def embed_sheets(
        self, variables: Variables, sheets: Array, colors: Array, shape: Shape
    ) -> Array:
        """Map sheets [batch, 1, h, w, 3] of `shape` windows to [batch, windows, features]."""
        encoder_stride = self.model.encoder.spec.shared_stride
        assert encoder_stride
        size = self.crops.size // encoder_stride  # of a window, in cells
        stride = self.crops.stride * size // self.crops.fields_of_view[0]
        encoded = self.model.apply(variables, self.recolor(sheets, colors), method="encode")
        maps = jnp.asarray(encoded, jnp.float32)[:, 0]
        # The only remaining stage is average pooling, here over each window's own cells.
        means = [
            maps[:, top : top + size, left : left + size].mean(axis=(1, 2))
            for top in range(0, shape[1] * stride, stride)
            for left in range(0, shape[0] * stride, stride)
        ]
        return jnp.stack(means, axis=1)
