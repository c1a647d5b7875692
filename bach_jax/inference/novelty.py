"""Measures how far a window's features are from those of the training images."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from bach_jax.features.types import Features

_MAX_COMPONENTS = 32
_MAX_CHANNELS = 64
_MAX_WINDOWS_PER_IMAGE = 20


@dataclasses.dataclass(frozen=True)
class NoveltyModel:
    """The norm of a window's residual, after the training set's principal components."""

    mean: np.ndarray  # [channels]
    residual: np.ndarray  # [channels, channels]: standardizes, and projects the components out

    @classmethod
    def fit(cls, images: Iterable[Features]) -> NoveltyModel:
        rows = np.concatenate(
            [x[:: math.ceil(len(x) / _MAX_WINDOWS_PER_IMAGE)] for x in map(_get_channels, images)]
        )
        mean, std = rows.mean(axis=0), rows.std(axis=0) + 1e-3
        standardized = (rows - mean) / std
        # Few windows cannot determine many components.
        component_count = min(_MAX_COMPONENTS, len(rows) // 10, rows.shape[1] // 4)
        basis = np.linalg.eigh(standardized.T @ standardized)[1][:, ::-1][:, :component_count]
        return cls(mean, (np.eye(len(mean)) - basis @ basis.T) / std[:, None])

    def __call__(self, features: Features) -> np.ndarray:
        """Return float32 [windows]."""
        residuals = (_get_channels(features) - self.mean) @ self.residual
        return np.linalg.norm(residuals, axis=1).astype(np.float32)

    def normalize_by(self, threshold: float) -> NoveltyModel:
        """Return a model that gives 1 where this one gives `threshold`."""
        return NoveltyModel(self.mean, self.residual / threshold)

    def to_json(self) -> dict[str, Any]:
        return {"mean": self.mean.tolist(), "residual": self.residual.round(7).tolist()}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> NoveltyModel:
        return cls(np.array(record["mean"]), np.array(record["residual"]))


def _get_channels(features: Features) -> np.ndarray:
    """Return [windows, channels]: a dense map's early features, or else groups of the last ones.

    Summing a group, unlike selecting a channel, is robust to ReLU units that rarely activate.
    """
    if features.style is not None:
        return features.style
    values = features.read()
    group_size = math.ceil(values.shape[1] / _MAX_CHANNELS)
    return np.add.reduceat(values, range(0, values.shape[1], group_size), axis=1)
