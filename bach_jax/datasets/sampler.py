"""Samples training crops: their locations, orientations, color maps and augmentation."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from bach_jax.config.settings import StainSettings
from bach_jax.core.errors import InputError
from bach_jax.core.prefetch import get_cpu_count, prefetch_map
from bach_jax.datasets.dataset import Dataset
from bach_jax.images.crops import ORIENTATIONS, CropGeometry
from bach_jax.images.prepared_image import PreparedImage
from bach_jax.stain import normalize
from bach_jax.stain.augment import augment_stain

# Transforms the crops of one location, uint8 [scales, size, size, 3], using the given generator.
Augmentation = Callable[[np.ndarray, np.random.Generator], np.ndarray]


class StoredMaps(Protocol):
    """One sample's cached feature maps [windows, scales, ...], on disk."""

    def read(self, rows: np.ndarray, /) -> np.ndarray: ...


class CropRequest(NamedTuple):
    """Crops for the device to extract from a `DeviceDataset`."""

    image_indices: np.ndarray  # int32 [batch]
    candidates: np.ndarray  # float32 [batch, candidates, 4]: the fields of a CropLocation


class Batch(NamedTuple):
    # uint8 [batch, scales, size, size, 3], or bags [batch, windows, scales, size, size, 3]
    crops: np.ndarray | CropRequest
    color_maps: np.ndarray  # float32 [batch, 5, 3]
    labels: np.ndarray  # [batch, ...]: the targets


class Example(NamedTuple):
    sample_index: int  # in the cohort
    candidates: np.ndarray  # [windows, candidates, 4]: each window's candidate locations
    color_map: np.ndarray
    rng: np.random.Generator


def iterate_crops_and_color_maps(
    batches: Iterable[Batch],
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for batch in batches:
        yield from zip(np.asarray(batch.crops), batch.color_maps, strict=True)


def count_examples_per_epoch(crops: CropGeometry, image: PreparedImage) -> int:
    if crops.sampling == "grid":
        return len(image.centers) * len(ORIENTATIONS)
    return len(image.centers) if image.is_slide else 1


class CropSampler:
    """An infinite stream of examples, each of which depends only on the seed and its index."""

    def __init__(
        self,
        dataset: Dataset,
        labels: Mapping[int, int],
        seed: Sequence[int],
        stain: StainSettings,
        reference: normalize.StainFit | None = None,
        augmentation: Augmentation | None = None,
        bag_size: int | None = None,
        stain_augment: float = 0.0,
        targets: np.ndarray | None = None,
    ) -> None:
        """`labels` maps the cohort index of each training sample to its class or stratum.

        A batch holds these labels, or else the rows of `targets` [cohort samples, ...].
        """
        self._dataset, self._labels, self._seed = dataset, labels, seed
        self._stain_method, self._reference = stain.method, reference
        self._augmentation, self._stain_augment = augmentation, stain_augment
        self._bag_size, self._sample_indices, self._targets = bag_size, list(labels), targets
        images = [dataset.images[index] for index in labels]
        counts = [count_examples_per_epoch(dataset.crops, image) for image in images]
        self._starts, self._weights = [0, *itertools.accumulate(counts)], np.array(counts, float)
        # Slides differ too much in size for epochs, so they are sampled with replacement. Classes
        # are balanced, and the square root keeps one large slide from dominating its class.
        self._has_slides = any(image.is_slide for image in images)
        if self._has_slides:
            weights, classes = np.sqrt([len(x.centers) for x in images]), list(labels.values())
            self._weights = weights / np.bincount(classes, weights)[classes]
        self._cumulative_weights = np.cumsum(self._weights)
        self._get_epoch_order = functools.lru_cache(4)(self._shuffle_epoch)
        # Computing a color map for each example would take the host longer than a GPU's step.
        self._get_color_map = functools.cache(self._compute_color_map)

    def compute_class_fractions(self) -> np.ndarray:
        """Return each class's expected fraction [classes] of the examples."""
        return np.bincount(list(self._labels.values()), self._weights) / self._weights.sum()

    def create_batch(self, example_indices: Iterable[int], crop_on_host: bool = True) -> Batch:
        """Without `crop_on_host`, no pixels are read, and the batch holds a `CropRequest`."""
        examples = [self.create_example(index) for index in example_indices]
        if crop_on_host:
            crops = list(prefetch_map(self._read_crops, examples, get_cpu_count()))
            return self._collate_examples(examples, np.stack(crops))
        image_indices = np.array([example.sample_index for example in examples], np.int32)
        candidates = np.array([example.candidates[0] for example in examples], np.float32)
        return self._collate_examples(examples, CropRequest(image_indices, candidates))

    def create_feature_map_batch(
        self, get_feature_maps: Callable[[int], StoredMaps], example_indices: Iterable[int]
    ) -> Batch:
        """Take grid examples from cached feature maps. `get_feature_maps` takes a cohort index."""
        feature_maps, indices = [], []
        for example_index in example_indices:
            index, variant = self._select_sample(example_index, self._create_rng(example_index))
            window = variant // len(ORIENTATIONS)
            feature_maps.append(get_feature_maps(index).read(np.array([window]))[0])
            indices.append(index)
        color_maps = np.zeros((len(indices), 5, 3), np.float32)  # the crops are already normalized
        return Batch(np.stack(feature_maps), color_maps, self._get_targets(indices))

    def create_example(self, example_index: int) -> Example:
        rng = self._create_rng(example_index)
        index, variant = self._select_sample(example_index, rng)
        candidates = [self._create_candidates(index, variant, rng)]
        for _ in range((self._bag_size or 1) - 1):
            count = count_examples_per_epoch(self._dataset.crops, self._dataset.images[index])
            candidates.append(self._create_candidates(index, int(rng.integers(count)), rng))
        return Example(index, np.array(candidates), self._sample_color_map(index, rng), rng)

    def _create_rng(self, example_index: int) -> np.random.Generator:
        # NumPy converts a list to these words too, but takes twice as long.
        entropy = np.array([*self._seed, 1, example_index], np.uint32)
        return np.random.Generator(np.random.PCG64(entropy))

    def _select_sample(self, example_index: int, rng: np.random.Generator) -> tuple[int, int]:
        """Return a cohort index, and a variant: the index among that sample's examples."""
        if self._has_slides:
            threshold = rng.random() * self._cumulative_weights[-1]
            row = int(np.searchsorted(self._cumulative_weights, threshold))
            position = rng.integers(self._starts[row], self._starts[row + 1])
        else:
            epoch, offset = divmod(example_index, self._starts[-1])
            position = self._get_epoch_order(epoch).item(offset)
            row = bisect.bisect(self._starts, position) - 1
        return self._sample_indices[row], int(position - self._starts[row])

    def _shuffle_epoch(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([*self._seed, 0, epoch]).permutation(self._starts[-1])

    def _create_candidates(self, index: int, variant: int, rng: np.random.Generator) -> np.ndarray:
        if self._dataset.crops.sampling == "random":
            size, centers = (
                self._dataset.get_size(index),
                self._dataset.candidate_locations.get(index),
            )
            return self._dataset.crops.sample_candidates(size, rng, centers)
        window, orientation = divmod(variant, len(ORIENTATIONS))
        center = self._dataset.images[index].centers[window]
        return np.array([[*center, *ORIENTATIONS[orientation]]])

    def _sample_color_map(self, index: int, rng: np.random.Generator) -> np.ndarray:
        color_map = self._get_color_map(index)
        if not self._stain_augment:
            return color_map
        return augment_stain(self._stain_method, color_map, self._stain_augment, rng)

    def _compute_color_map(self, index: int) -> np.ndarray:
        stain = self._dataset.get_prepared_image(index, self._stain_method).stain
        return normalize.get_color_map(stain, self._reference)

    def _read_crops(self, example: Example) -> np.ndarray:
        image, geometry = self._dataset.get_image(example.sample_index), self._dataset.crops
        bag = []
        for candidates in example.candidates:
            location = geometry.select_location(image, candidates)
            crops = image.read_concentric_crops(location, geometry.fields_of_view, geometry.size)
            bag.append(self._augment_crops(crops, example.rng))
        return np.stack(bag) if self._bag_size else bag[0]

    def _augment_crops(self, crops: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if not self._augmentation:
            return crops
        augmented = np.asarray(self._augmentation(crops, rng))
        if augmented.shape != crops.shape or augmented.dtype != np.uint8:
            raise InputError(
                f"train.augmentation must return uint8 {crops.shape}, like its input, but "
                f"returned {augmented.dtype} {augmented.shape}."
            )
        return augmented

    def _collate_examples(
        self, examples: Sequence[Example], crops: np.ndarray | CropRequest
    ) -> Batch:
        targets = self._get_targets([example.sample_index for example in examples])
        return Batch(crops, np.array([example.color_map for example in examples]), targets)

    def _get_targets(self, indices: list[int]) -> np.ndarray:
        if self._targets is None:
            return np.array([self._labels[index] for index in indices], np.int32)
        return self._targets[indices]
