"""Fusions of concentric fields of view, after Tong, Sha and Wang (2019).

A plain fusion merges the encoder's vectors, [batch, scales, features] -> [batch, any features].
A `MapFusion` merges maps from inside the encoder. Scales are narrowest first.
"""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from bach_jax.models.layers import Conv


class ZConcat(nn.Module):
    """Concatenates the scales' vectors."""

    def __call__(self, z: Array, *, train: bool) -> Array:
        return z.reshape(len(z), -1)


class ZMean(nn.Module):
    """Averages the scales' vectors."""

    def __call__(self, z: Array, *, train: bool) -> Array:
        return z.mean(axis=1)


class MapFusion(nn.Module):
    """Merges the maps of the stage `after` into one, which is the input of the next stage."""

    after: str  # a stage of the encoder, or one of its `fusion_points`

    def __call__(self, maps: Array, next_stage: Callable[[Array], Array], *, train: bool) -> Array:
        """[batch, scales, h, w, c] -> [batch, h, w, any channels]."""
        raise NotImplementedError


class ConvConcat(MapFusion):
    """Stacks the scales' maps as channels."""

    def __call__(self, maps: Array, next_stage: Callable[[Array], Array], *, train: bool) -> Array:
        return jnp.concatenate(jnp.unstack(maps, axis=1), axis=-1)


class PartialFusion(MapFusion):
    """Downsamples each map, and averages it into the same region of the next wider map."""

    @nn.compact
    def __call__(self, maps: Array, next_stage: Callable[[Array], Array], *, train: bool) -> Array:
        squeeze = Conv(maps.shape[-1], (1, 1), name="squeeze")
        x, *wider_maps = jnp.unstack(maps, axis=1)
        for outer in wider_maps:
            inner = squeeze(next_stage(x))  # half the size, and the same channels
            start = (outer.shape[1] - inner.shape[1]) // 2
            center = slice(start, start + inner.shape[1])
            x = outer.at[:, center, center].set((outer[:, center, center] + inner) / 2)
        return x


FUSIONS: dict[str, Callable[[], nn.Module]] = {
    "none": ZConcat,  # for a single field of view
    "z_concat": ZConcat,
    "z_mean": ZMean,
    "conv3_concat": lambda: ConvConcat(after="conv3"),
    "conv4_concat": lambda: ConvConcat(after="conv4"),
    "partial": lambda: PartialFusion(after="conv1"),
}
