"""The scores of an image's windows, before they are pooled into a prediction."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np


class Scores(NamedTuple):
    """One fold's output for one image. A field is None if the model does not compute it."""

    windows: np.ndarray  # probabilities [windows, classes]
    weights: np.ndarray | None = None  # [windows], in the vote
    novelty: np.ndarray | None = None  # [windows]: above 1 is outside the training distribution
    evidence: np.ndarray | None = None  # [windows]: the contributions to `bag`, which sum to 1
    bag: np.ndarray | None = None  # the aggregator's probabilities [classes]
    blurred_fraction: np.ndarray | None = None  # a scalar, of a slide's tissue

    def select(self, indices: np.ndarray | slice) -> Scores:
        """Return some windows, without the fields that describe the whole image."""
        by_window = self._replace(bag=None, blurred_fraction=None)
        return jax.tree.map(lambda array: array[indices], by_window)

    def get_vote_inputs(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the probabilities and the weights that a vote pools. A bag is a single voter."""
        return (self.windows, self.weights) if self.bag is None else (self.bag[None], None)

    def to_json(self) -> dict[str, list]:
        return {name: array.tolist() for name, array in self._asdict().items() if array is not None}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Scores:
        names = record.keys() & cls._fields
        return cls(**{name: np.array(record[name], np.float32) for name in names})


class WindowScores(NamedTuple):
    """All folds' output for some windows of one image."""

    folds: list[Scores]
    mean_features: np.ndarray  # [encoders × width]
    features: np.ndarray | None = None  # [encoders, windows, width], kept for an aggregator


def concatenate_scores(
    parts: Sequence[WindowScores], window_indices: Sequence[np.ndarray]
) -> WindowScores:
    """Join the parts of one image. `window_indices` has the indices of each part's windows."""
    order = np.argsort(np.concatenate(window_indices))
    folds, means, features = zip(*parts, strict=True)
    return WindowScores(
        jax.tree.map(lambda *arrays: np.concatenate(arrays)[order], *folds),
        np.average(means, axis=0, weights=list(map(len, window_indices))).astype(np.float32),
        jax.tree.map(lambda *arrays: np.concatenate(arrays, axis=1)[:, order], *features),
    )
