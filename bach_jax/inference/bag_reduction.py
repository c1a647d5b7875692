"""Reduces a bag to a few numbers for each tile, in chunks, so that it need not fit in memory."""

import functools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bach_jax.features.types import FeatureRows
from bach_jax.inference.scoring import get_bucket_size, iterate_chunks
from bach_jax.models.mil import BagEnsemble, TileSummaries
from bach_jax.models.variables import Variables
from bach_jax.ops.precision import Precision, use_precision

_MIN_LENGTH = 256  # of a padded bag. Each length takes seconds to compile.


class ReducedBag(NamedTuple):
    """A batch of one bag, padded to `length` tiles."""

    values: TileSummaries  # [1, length, any features] each
    tangents: TileSummaries | None  # their derivatives with respect to each tile's scale
    mask: np.ndarray  # [1, length]
    # From the training mean, in standard deviations: of the mean tile, and the RMS over tiles.
    distances: np.ndarray  # [2]


def reduce_bag(
    ensemble: BagEnsemble,
    variables: Variables,
    slides: Iterable[np.ndarray | FeatureRows],
    with_tangents: bool = False,
) -> ReducedBag:
    """`variables` are those of `ensemble`. `slides` have the bag's features [tiles, width]."""
    summaries, moments, tile_count = [], [], 0
    for chunk in (chunk for slide in slides for chunk in iterate_chunks(slide)):
        outputs = _summarize_chunk(ensemble, with_tangents, variables, *_pad_tiles(chunk))
        summary, chunk_moments = jax.device_get(outputs)
        summaries.append(jax.tree.map(operator.itemgetter(np.s_[0, : len(chunk)]), summary))
        moments.append(chunk_moments)
        tile_count += len(chunk)

    values, tangents = jax.tree.map(lambda *x: _pad_tiles(np.concatenate(x))[0], *summaries)
    mask = np.arange(jax.tree.leaves(values)[0].shape[1])[None] < tile_count
    mean, mean_square = np.sum(moments, axis=0, dtype=float) / tile_count
    return ReducedBag(values, tangents, mask, np.sqrt([np.mean(mean**2), mean_square.mean()]))


def _pad_tiles(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[tiles, width] -> float32 [1, length, width], and its mask [1, length]."""
    padded = np.zeros((1, get_bucket_size(max(len(values), _MIN_LENGTH)), values.shape[1]), "f4")
    padded[0, : len(values)] = values
    return padded, np.arange(padded.shape[1])[None] < len(values)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _summarize_chunk(
    ensemble: BagEnsemble, with_tangents: bool, variables: Variables, tiles: Array, mask: Array
) -> tuple[Any, Array]:
    """Also return the sums [2, width] of the standardized tiles and of their squares."""

    def summarize(gates: Array | None) -> Any:
        return ensemble.apply(variables, tiles, gates=gates, method="summarize_tiles")

    with use_precision(Precision()):
        ones = jnp.ones(mask.shape)
        summary = jax.jvp(summarize, [ones], [ones]) if with_tangents else (summarize(None), None)
        standardized = ensemble.bind(variables).whitening(tiles)[0][0]
    return summary, jnp.stack([standardized, standardized**2]).sum(axis=1, where=mask[:, :, None])
