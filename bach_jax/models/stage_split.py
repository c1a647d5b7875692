"""A classifier split after a stage, so that the maps of the early stages can be stored.

Both parts read the whole classifier's variables.
"""

import jax.numpy as jnp
from jax import Array

from bach_jax.models.classifier import Classifier, Outputs
from bach_jax.models.fusions import MapFusion


class EarlyStages(Classifier):
    stage_count: int

    def encode(self, images: Array, *, train: bool = False) -> Array:
        """[batch, scales, h, w, 3] -> maps [batch, scales, ...]."""
        x = self.standardize_pixels(images.reshape(-1, *images.shape[2:]))
        x = self.encoder(x, train=train, stages=self.encoder.spec.stages[: self.stage_count])
        return x.reshape(*images.shape[:2], *x.shape[1:])

    def fuse(self, maps: Array, *, train: bool = False) -> Array:
        """Return the maps themselves, in the type in which they are stored."""
        return maps.astype(jnp.float16)


class LateStages(Classifier):
    """Takes the maps [batch, scales, ...] of the early stages instead of images."""

    skipped_stage_count: int

    def __call__(self, maps: Array, *, train: bool = False) -> Outputs:
        """A convolutional map is [h, w, c], and a transformer's is [tokens, width]."""
        embeddings = self.embed(maps, train=train)
        return self.classify(embeddings.reshape(len(maps), 1, -1), train=train)

    def encode(self, maps: Array, *, train: bool = False) -> Array:
        x = maps.reshape(-1, *maps.shape[2:]).astype(jnp.float32)
        stages = self.encoder.spec.stages[self.skipped_stage_count : self.fusion_index]
        x = self.encoder(x, train=train, stages=stages)
        return x.reshape(*maps.shape[:2], *x.shape[1:])

    @property
    def fusion_index(self) -> int:
        return max(self.skipped_stage_count, super().fusion_index)


def split_classifier(model: Classifier, stage_count: int) -> tuple[EarlyStages, LateStages]:
    """Split after `stage_count` stages, but before the pooling stage and before maps are fused."""
    parts = (model.encoder, model.fusion, model.aggregator, model.head)
    fuses_maps = isinstance(model.fusion, MapFusion)
    limit = model.fusion_index if fuses_maps else len(model.encoder.spec.stages) - 1
    stage_count = min(stage_count, limit)
    return EarlyStages(*parts, stage_count), LateStages(*parts, stage_count)
