"""Pools window probabilities into an image's. It runs in NumPy, and in JAX when exported."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from bach_jax.tasks.scalar import compute_scores

Array = Any


def softmax(logits: Array, axis: int = -1) -> Array:
    xp = logits.__array_namespace__()
    weights = xp.exp(logits - logits.max(axis=axis, keepdims=True))
    return weights / weights.sum(axis=axis, keepdims=True)


def _safe_log(probabilities: Array) -> Array:
    xp = probabilities.__array_namespace__()
    return xp.log(xp.maximum(probabilities, 1e-30))


def _normalize_weights(windows: Array, weights: Array | None) -> Array:
    """Return [..., windows, 1], which sum to 1."""
    xp = windows.__array_namespace__()
    weights = xp.ones_like(windows[..., 0]) if weights is None else weights
    return (weights / weights.sum(axis=-1, keepdims=True))[..., None]


@dataclasses.dataclass(frozen=True)
class Vote:
    vote: str
    temperature: float = 1.0
    # Of the learned vote, for each class: 0 averages the windows' logits, and larger values
    # approach their maximum.
    sharpness: Sequence[float] = ()

    def __call__(self, windows: Array, weights: Array | None = None) -> Array:
        """Pool `windows` [..., windows, classes] with `weights` [..., windows]."""
        pool = self._pool_by_attention if self.vote == "learned" else self._pool_by_vote
        pooled = pool(windows, _normalize_weights(windows, weights))
        return pooled if self.temperature == 1 else softmax(_safe_log(pooled) / self.temperature)

    def _pool_by_vote(self, windows: Array, normalized_weights: Array) -> Array:
        mean = (normalized_weights * windows).sum(axis=-2).clip(max=1)  # the weights are rounded
        if self.vote == "mean":
            return mean
        # The mean counts as one more vote, which breaks ties and cannot overturn a majority.
        xp, count = windows.__array_namespace__(), windows.shape[-2]
        one_hot = xp.eye(windows.shape[-1])[windows.argmax(axis=-1)]
        votes = (count * normalized_weights * one_hot).sum(axis=-2)
        return (votes + mean) / (count + 1)

    def _pool_by_attention(self, windows: Array, normalized_weights: Array) -> Array:
        return softmax(self._pool_logits(windows, normalized_weights))

    def _pool_logits(self, windows: Array, normalized_weights: Array) -> Array:
        logits = _safe_log(windows)
        logits = logits - logits.mean(axis=-1, keepdims=True)
        sharpness = np.broadcast_to(np.array(self.sharpness or 0, np.float32), logits.shape)
        attention = softmax(sharpness * logits + _safe_log(normalized_weights), axis=-2)
        return (attention * logits).sum(axis=-2)


@dataclasses.dataclass(frozen=True)
class ScalarVote(Vote):
    """Pools the scores of a regression or survival model. Its `majority` is their median."""

    mean: float = 0.0  # with `std`, converts a score to the target's units
    std: float = 1.0
    cut: float | None = None  # the training patients' median score, which separates risk groups

    def __call__(self, windows: Array, weights: Array | None = None) -> Array:
        return convert_to_probabilities(self.compute_score(windows, weights))

    def compute_score(self, windows: Array, weights: Array | None = None) -> Array:
        """Pool `windows` [..., windows, 2] into a calibrated score [...], relative to `cut`."""
        return (self.pool_scores(windows, weights) - (self.cut or 0)) / self.temperature

    def pool_scores(self, windows: Array, weights: Array | None = None) -> Array:
        """Like `compute_score`, before `cut` and `temperature` apply."""
        xp, normalized_weights = windows.__array_namespace__(), _normalize_weights(windows, weights)
        if self.vote != "majority":
            return compute_scores(self._pool_logits(windows, normalized_weights))
        scores = compute_scores(_safe_log(windows))
        order = xp.argsort(scores, axis=-1)
        cumulative = xp.take_along_axis(normalized_weights[..., 0], order, axis=-1).cumsum(axis=-1)
        # The two middle indices differ if exactly half of the weight is on each side.
        middle = xp.stack([(cumulative < 0.5 + x).sum(axis=-1) for x in (-1e-6, 1e-6)], axis=-1)
        return xp.take_along_axis(xp.sort(scores, axis=-1), middle, axis=-1).mean(axis=-1)


def convert_to_probabilities(scores: Array) -> Array:
    """Scores [...] -> the probabilities [..., 2] of their two signs."""
    return softmax(scores.__array_namespace__().stack([-scores / 2, scores / 2], axis=-1))
