"""A classifier that keeps the encoder's feature map, from which any window can be pooled."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from bach_jax.models.classifier import Classifier, Outputs
from bach_jax.models.layers import standardize

STYLE_CHANNELS = 128  # enough to distinguish labs, at a third of the features' storage


def compute_moments(mean: Any, mean_square: Any) -> Any:
    """Concatenate the cells' mean [..., features] and their standard deviation."""
    xp = mean.__array_namespace__()
    return xp.concatenate([mean, xp.sqrt(xp.maximum(mean_square - mean**2, 1e-8))], axis=-1)


class WeightedTiles(NamedTuple):
    """An image as the input of a DenseClassifier. A window may span several tiles."""

    tiles: Array  # RGB [tiles, 1, h, w, 3]
    weights: Any  # [windows, tiles, cells, cells]: they sum to 1 for each window


class DenseClassifier(Classifier):
    """Takes tiles [batch, 1, h, w, 3] at the finest scale, and downsamples them for the others."""

    stage_indices: tuple[int, ...]  # indices of the stages whose cells are kept
    downsample_factors: tuple[int, ...]  # of the tile, for each scale, finest first

    def __call__(self, images: Array | WeightedTiles, *, train: bool = False) -> Outputs:
        """Each tile of a plain array is one window, with equal weights for its cells."""
        if not isinstance(images, WeightedTiles):
            return super().__call__(images, train=train)
        maps = self.encode(images.tiles, train=train)[:, 0]
        mean, mean_square = (
            jnp.tensordot(images.weights, x, axes=3, precision="highest") for x in (maps, maps**2)
        )
        return self.classify(compute_moments(mean, mean_square)[:, None], train=train)

    def feature_map(self, tiles: Array, *, train: bool = False) -> tuple[Array, Array]:
        """RGB [batch, h, w, 3] -> features [batch, cells, cells, F], and style [..., S].

        Style comes from an early stage, which encodes stain and optics more than morphology.
        """
        size = tiles.shape[1] // self.downsample_factors[-1]  # of the encoder's input
        scales = []
        for factor in self.downsample_factors:
            count = self.downsample_factors[-1] // factor  # tiles along each side
            images = _split_tiles(_average_pool(tiles, count * size), count)
            maps, style = self._compute_stage_maps(images, train)
            scales.append([_join_tiles(stage_map, count) for stage_map in maps])

        cells = scales[-1][-1].shape[1]
        joined = [
            jnp.concatenate([_average_pool(m, cells) for m in maps], axis=-1) for maps in scales
        ]
        stacked = jnp.stack(joined, axis=3)
        fused = self.fusion(stacked.reshape(-1, *stacked.shape[3:]), train=train)
        return fused.reshape(*stacked.shape[:3], -1), _average_pool(style, cells)

    def _compute_stage_maps(self, images: Array, train: bool) -> tuple[list[Array], Array]:
        x, maps = self.standardize_pixels(images), []
        for stage in self.encoder.spec.stages[: self.stage_indices[-1] + 1]:
            x = self.encoder(x, train=train, stages=[stage])
            maps.append(standardize(self.encoder.to_feature_map(x).astype(jnp.float32), 1e-6))
        style = maps[self.stage_indices[-1] // 4][..., :STYLE_CHANNELS]
        return [maps[index] for index in self.stage_indices], style

    def encode(self, images: Array, *, train: bool = False) -> Array:
        """[batch, 1, h, w, 3] -> [batch, 1, cells, cells, F]."""
        return self.feature_map(images.squeeze(axis=1), train=train)[0][:, None]

    def fuse(self, maps: Array, *, train: bool = False) -> Array:
        """Pool the cells of each tile with equal weights."""
        return compute_moments(maps.mean(axis=(1, 2, 3)), jnp.square(maps).mean(axis=(1, 2, 3)))


def _average_pool(x: Array, size: int) -> Array:
    """[n, h, h, c] -> [n, size, size, c], by an integer factor."""
    factor = x.shape[1] // size
    x = x[:, : size * factor, : size * factor].astype(jnp.float32)
    return x.reshape(len(x), size, factor, size, factor, -1).mean(axis=(2, 4))


def _split_tiles(x: Array, count: int) -> Array:
    """[n, count × h, count × h, c] -> [n × parts², h, h, c]."""
    size = x.shape[1] // count
    return x.reshape(-1, count, size, count, size, 3).swapaxes(2, 3).reshape(-1, size, size, 3)


def _join_tiles(x: Array, count: int) -> Array:
    """The inverse of `_split_tiles`."""
    _, size, _, channels = x.shape
    x = x.reshape(-1, count, count, size, size, channels).swapaxes(2, 3)
    return x.reshape(-1, count * size, count * size, channels)
