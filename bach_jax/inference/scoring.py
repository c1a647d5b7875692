"""Applies a fold's aggregator and head to features."""

import functools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bach_jax.features.types import FeatureRows
from bach_jax.models.classifier import Classifier
from bach_jax.models.correction import Correction
from bach_jax.models.variables import Variables
from bach_jax.ops.precision import Precision, use_precision

# Windows are scored in chunks of a fixed size, which compiles once and always rounds alike.
WINDOW_CHUNK_SIZE, TILE_CHUNK_SIZE = 32, 512
_CORRECTED_CHUNK_SIZE = 128  # `view` rescores a whole slide after each refit
_TILES_PER_READ = 8 * TILE_CHUNK_SIZE


@functools.partial(jax.jit, static_argnums=0)
def compute_probabilities(
    model: Classifier, variables: Variables, bags: Array, mask: Array | None = None
) -> Array:
    """Features [batch, windows, width] -> [batch, classes]."""
    with use_precision(Precision()):
        logits, _ = model.apply(variables, bags, mask, method="classify")
    return jax.nn.softmax(jnp.asarray(logits))


def score_windows(
    model: Classifier, variables: Variables, values: np.ndarray, chunk_size: int = WINDOW_CHUNK_SIZE
) -> np.ndarray:
    """Features [windows, width] -> probabilities [windows, classes], each window on its own."""
    chunks = [
        compute_probabilities(model, variables, _pad_rows(chunk, chunk_size)[:, None])
        for chunk in iterate_chunks(values, chunk_size)
    ]
    return np.concatenate(chunks)[: len(values)]


@functools.partial(jax.jit, static_argnums=0)
def _compute_corrected_outputs(
    model: Classifier, variables: Variables, values: Array
) -> tuple[Array, Array]:
    """XLA computes the distances to the correction's centers once for both outputs."""
    correction = Correction.from_variables(variables)
    assert correction
    probabilities = compute_probabilities(model, variables, values[:, None])
    return probabilities, correction.compute_offsets(values)[1]


def score_corrected_windows(
    model: Classifier, variables: Variables, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Like `score_windows` for a refitted model. Also return the cellularity offsets [windows]."""
    outputs = [
        _compute_corrected_outputs(model, variables, _pad_rows(chunk, _CORRECTED_CHUNK_SIZE))
        for chunk in iterate_chunks(values, _CORRECTED_CHUNK_SIZE)
    ]
    probabilities, offsets = (np.concatenate(x)[: len(values)] for x in zip(*outputs, strict=True))
    return probabilities, offsets


def iterate_chunks(
    values: np.ndarray | FeatureRows, chunk_size: int = TILE_CHUNK_SIZE
) -> Iterator[np.ndarray]:
    """Yield [at most chunk_size, width], so that a bag on disk need not fit in memory."""
    if isinstance(values, np.ndarray):
        yield from np.split(values, range(chunk_size, len(values), chunk_size))
        return
    for start in range(0, values.tile_count, _TILES_PER_READ):
        rows = np.arange(start, min(start + _TILES_PER_READ, values.tile_count))
        yield from iterate_chunks(values.read(rows), chunk_size)


def get_bucket_size(count: int) -> int:
    """Return the length to which a bag is padded. Few distinct lengths mean few compilations.

    They are powers of two. Above 2,048, where padding costs more than compiling, each doubling
    has four steps.
    """
    power = max(WINDOW_CHUNK_SIZE, 1 << (count - 1).bit_length())
    step = power // 8 if power > 2048 else power
    return math.ceil(count / step) * step


def pad_bag(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[windows, width] -> a batch of one bag [1, length, width], and its mask [1, length]."""
    length = get_bucket_size(len(values))
    if length > WINDOW_CHUNK_SIZE:  # a bag is scored too rarely to compile each short length
        length = max(length, TILE_CHUNK_SIZE)
    return _pad_rows(values, length)[None], np.arange(length)[None] < len(values)


def _pad_rows(rows: np.ndarray, length: int) -> np.ndarray:
    if len(rows) == length:
        return np.asarray(rows, np.float32)
    padded = np.zeros((length, rows.shape[1]), np.float32)
    padded[: len(rows)] = rows
    return padded


def select_head_variables(variables: Variables) -> Variables:
    """Keep the aggregator and head: every argument of a jitted call costs time, even if unused."""
    return {
        collection: {part: tree for part, tree in parts.items() if part in ("aggregator", "head")}
        for collection, parts in variables.items()
    }


def copy_to_cpu(variables: Variables) -> Variables:
    """On an accelerator, each chunk of windows would queue behind an encoder batch."""
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS excludes the CPU
        return variables
    return jax.device_put(jax.device_get(variables), cpu)


def compute_mean_feature(slides: Sequence[np.ndarray | FeatureRows]) -> np.ndarray:
    """Return the mean [width] of all the tiles of `slides`, reading one chunk at a time."""
    chunks = (chunk for slide in slides for chunk in iterate_chunks(slide))
    sums, counts = zip(*((x.sum(axis=0, dtype=float), len(x)) for x in chunks), strict=True)
    return np.sum(sums, axis=0) / sum(counts)
