"""Aggregators pool a bag of windows, [batch, windows, features] -> [batch, any features].

Bags are padded to a common length. `mask` [batch, windows] is False for the padding.
"""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bach_jax.models.layers import Dense


class MeanAggregator(nn.Module):
    def __call__(self, windows: Array, mask: Array, *, train: bool) -> Array:
        return windows.mean(axis=1, where=mask[:, :, None])


class ByteDropout(nn.Dropout):
    """Draws 8 random bits for each value in place of 32, with `rate` rounded to a 256th.

    On a CPU, Flax's masks take a third of gated attention's step.
    """

    @nn.compact
    def __call__(self, x: Array, deterministic: bool | None = None, rng: Any = None) -> Array:
        if nn.merge_param("deterministic", self.deterministic, deterministic):
            return x
        key = self.make_rng(self.rng_collection) if rng is None else rng
        words = jax.random.bits(key, (*x.shape[:-1], math.ceil(x.shape[-1] / 4)), jnp.uint32)
        draws = lax.bitcast_convert_type(words, jnp.uint8).reshape(*x.shape[:-1], -1)
        threshold = min(round(256 * self.rate), 255)
        return jnp.where(draws[..., : x.shape[-1]] >= threshold, x * (256 / (256 - threshold)), 0)


class GatedAttention(nn.Module):
    """Gated attention (Ilse et al. 2018), after one layer that embeds each window."""

    embedding_size: int = 512
    hidden_size: int = 384
    dropout: float = 0.25

    def __call__(self, windows: Array, mask: Array, *, train: bool) -> Array:
        return pool_by_attention(*self.score_windows(windows, train=train), mask)

    @nn.compact
    def score_windows(self, windows: Array, *, train: bool) -> tuple[Array, Array]:
        """Each window's embedding [batch, windows, embedding] and score [batch, windows, 1]."""
        x = nn.relu(Dense(self.embedding_size, name="embed")(windows))
        x = ByteDropout(self.dropout, deterministic=not train)(x)
        content = nn.tanh(Dense(self.hidden_size, name="content")(x))
        gate = nn.sigmoid(Dense(self.hidden_size, name="gate")(x))
        return x, Dense(1, use_bias=False, name="score")(content * gate)


def pool_by_attention(values: Array, scores: Array, mask: Array) -> Array:
    """Average `values` [batch, windows, features] by the softmax of [batch, windows, 1]."""
    return (nn.softmax(scores, axis=1, where=mask[:, :, None]) * values).sum(axis=1)


class TopK(nn.Module):
    """Scores each window with linear detectors, and averages each detector's `k` highest scores.

    `k` is at most a tenth of the bag. Above `reference_bag_size` windows it grows in proportion to
    the bag, so that a whole bag scores like the random subsets that were used in training.
    """

    detector_count: int = 16
    k: int = 8
    reference_bag_size: int = 2048

    def __call__(self, windows: Array, mask: Array, *, train: bool) -> Array:
        return self.pool_scores(self.score_windows(windows), mask)

    @nn.compact
    def score_windows(self, windows: Array) -> Array:
        """[batch, windows, features] -> [batch, windows, detectors]."""
        # Near zero, so that the data rather than the seed determines the first top windows.
        init = nn.initializers.normal(1e-4)
        return Dense(self.detector_count, use_bias=False, kernel_init=init, name="detect")(windows)

    def pool_scores(self, scores: Array, mask: Array) -> Array:
        """[batch, windows, detectors] -> [batch, detectors]."""
        scores = jnp.where(mask[:, None, :], scores.swapaxes(1, 2), -jnp.inf)
        max_count = int(self._compute_k(np.array(mask.shape[1])))
        top_scores, _ = lax.top_k(scores, max_count)
        is_selected = jnp.arange(max_count)[None, :] < self._compute_k(mask.sum(axis=1))[:, None]
        return top_scores.mean(axis=2, where=is_selected[:, None, :])

    def _compute_k(self, window_counts: Array | np.ndarray) -> Any:
        k = (self.k * window_counts // self.reference_bag_size).clip(min=self.k)
        return (window_counts // 10).clip(1, k)


AGGREGATORS: dict[str, Callable[[], nn.Module | None]] = {
    "none": lambda: None,  # each window is classified alone, and `model.vote` pools them
    "mean": MeanAggregator,
    "gated_attention": GatedAttention,
    "top_k": TopK,
}
