"""Samples batches of bags. A batch depends only on the seed and the step, so a run can resume."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bach_jax.features.types import FeatureRows
from bach_jax.inference.scoring import get_bucket_size

_MIN_LENGTH = 256  # a shorter padding would save less time than its compilation takes


@dataclasses.dataclass(frozen=True)
class TrainingBag:
    slides: Sequence[FeatureRows]  # one, or all of a patient's
    target: np.ndarray  # a row of `Task.encode_targets`
    weight: float  # in the loss
    training_mask: np.ndarray  # bool [members]: False for the members that hold it out

    @functools.cached_property
    def tile_count(self) -> int:
        return sum(slide.tile_count for slide in self.slides)

    def read(self, max_tile_count: int, seed: Sequence[int] | np.random.Generator) -> np.ndarray:
        """Return [tiles, width]: all tiles, or a random sample of `max_tile_count`."""
        if self.tile_count <= max_tile_count:
            parts = [slide.read() for slide in self.slides]
        else:
            rng = np.random.default_rng(seed)
            rows = np.sort(rng.choice(self.tile_count, max_tile_count, replace=False))
            starts = np.cumsum([0, *(slide.tile_count for slide in self.slides[:-1])])
            by_slide = np.split(rows, np.searchsorted(rows, starts[1:]))
            parts = [
                slide.read(slide_rows - start)
                for slide, slide_rows, start in zip(self.slides, by_slide, starts, strict=True)
            ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class BagBatch(NamedTuple):
    tiles: np.ndarray  # float32 [batch, length, width]
    mask: np.ndarray  # bool [batch, length]: False for padding
    targets: np.ndarray  # [batch, ...]
    weights: np.ndarray  # float32 [batch]
    training_mask: np.ndarray  # bool [batch, members]


class BagSampler:
    def __init__(
        self, bags: Sequence[TrainingBag], batch_size: int, max_tile_count: int, seed: Sequence[int]
    ) -> None:
        self._bags, self._batch_size, self._seed = bags, batch_size, seed
        # Rounding gives most folds the same length, and so the same compiled step.
        largest_size = math.ceil(max(bag.tile_count for bag in bags) / 64) * 64
        self._max_tile_count = min(max_tile_count, largest_size)
        self._get_order = functools.lru_cache(2)(self._shuffle_bags)

    def sample_batch(self, step: int) -> BagBatch:
        bags, features = [], []
        for example_index in range(step * self._batch_size, (step + 1) * self._batch_size):
            epoch, position = divmod(example_index, len(self._bags))
            bags.append(self._bags[self._get_order(epoch)[position]])
            features.append(bags[-1].read(self._max_tile_count, [*self._seed, 1, example_index]))

        counts = np.array([len(rows) for rows in features])
        length = min(get_bucket_size(max(int(counts.max()), _MIN_LENGTH)), self._max_tile_count)
        tiles = np.zeros((len(bags), length, features[0].shape[1]), np.float32)
        for padded, rows in zip(tiles, features, strict=True):
            padded[: len(rows)] = rows
        return BagBatch(
            tiles,
            np.arange(length) < counts[:, None],
            np.array([bag.target for bag in bags]),
            np.array([bag.weight for bag in bags], np.float32),
            np.stack([bag.training_mask for bag in bags]),
        )

    def _shuffle_bags(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([*self._seed, 0, epoch]).permutation(len(self._bags))
