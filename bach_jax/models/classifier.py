"""The model: encoder, fusion, aggregator and head."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from bach_jax.models.encoders.base import Encoder
from bach_jax.models.fusions import MapFusion


class Outputs(NamedTuple):
    logits: Array  # [batch, classes]
    embedding: Array  # [batch, features]: the input of the head


class Classifier(nn.Module):
    encoder: Encoder
    fusion: nn.Module
    aggregator: nn.Module | None
    head: nn.Module

    def __call__(self, images: Array, *, train: bool = False) -> Outputs:
        """Classify RGB [batch, scales, h, w, 3] from 0 to 255, narrowest field of view first.

        With an aggregator, it also accepts bags [batch, windows, scales, h, w, 3].
        """
        if images.ndim != 5 and not (images.ndim == 6 and self.aggregator):
            raise ValueError(f"images must be [batch, scales, h, w, 3], not {images.shape}.")
        embeddings = self.embed(images.reshape(-1, *images.shape[-4:]), train=train)
        return self.classify(embeddings.reshape(len(images), -1, embeddings.shape[-1]), train=train)

    def embed(self, images: Array, *, train: bool = False) -> Array:
        """[batch, scales, h, w, 3] -> [batch, features]."""
        return self.fuse(self.encode(images, train=train), train=train)

    def encode(self, images: Array, *, train: bool = False) -> Array:
        """[batch, scales, h, w, 3] -> [batch, scales, ...]: each scale's maps before fusion."""
        # Scales are in the batch axis, so they share weights by construction.
        x = self.standardize_pixels(images.reshape(-1, *images.shape[2:]))
        x = self.encoder(x, train=train, stages=self.encoder.spec.stages[: self.fusion_index])
        return x.reshape(*images.shape[:2], *x.shape[1:])

    def fuse(self, maps: Array, *, train: bool = False) -> Array:
        """The output of `encode` -> [batch, features]."""
        later_stages = self.encoder.spec.stages[self.fusion_index :]
        encoder = functools.partial(self.encoder, train=train)
        if isinstance(self.fusion, MapFusion):
            next_stage = functools.partial(encoder, stages=later_stages[:1])
            return encoder(self.fusion(maps, next_stage, train=train), stages=later_stages)
        vectors = encoder(maps.reshape(-1, *maps.shape[2:]), stages=later_stages)
        return self.fusion(vectors.reshape(*maps.shape[:2], -1), train=train)

    def classify(self, bags: Array, mask: Array | None = None, *, train: bool = False) -> Outputs:
        """Classify embeddings [batch, windows, features]. Without an aggregator, `windows` is 1."""
        if self.aggregator:
            mask = jnp.ones(bags.shape[:2], bool) if mask is None else mask
            embedding = self.aggregator(bags, mask, train=train)
        else:
            embedding = bags.squeeze(axis=1)
        return Outputs(self.head(embedding, train=train), embedding)

    def standardize_pixels(self, images: Array) -> Array:
        """Scale [n, h, w, 3] from 0 to 255 by the encoder's mean and standard deviation."""
        spec = self.encoder.spec
        return (images / 255 - jnp.array([[[spec.mean]]])) / jnp.array([[[spec.std]]])

    @property
    def fusion_index(self) -> int:
        """The number of encoder stages that `encode` runs."""
        spec = self.encoder.spec
        if isinstance(self.fusion, MapFusion):
            stage = spec.fusion_points.get(self.fusion.after, self.fusion.after)
        else:
            stage = spec.stages[spec.map_stage]
        return spec.stages.index(stage) + 1
