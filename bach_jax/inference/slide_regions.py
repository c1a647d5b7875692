"""Finds the region of a slide that decides its prediction, in testing and prediction alike."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from bach_jax.tasks.class_order import find_cancer_classes, has_bach_names, sort_by_severity

# A region must be this large to decide the prediction, because single windows are often wrong.
MIN_LESION_MM2, MIN_LESION_FRACTION = 0.1, 0.01
# A nest is a connected component that can join its neighbors. Smaller ones are mostly errors.
_MIN_NEST_MM2, _MIN_NEST_CELLS = 0.01, 2
_MIN_MIXED_FRACTION, _MIN_MIXED_REGION_MM2 = 0.1, 0.02  # thresholds of the flag `mixed`
MIN_TISSUE_MM2 = 0.25  # threshold of the flag `thin`


def get_grid_indices(centers: np.ndarray, stride: float) -> np.ndarray:
    """Return the column and row [windows, 2] of `centers`, which lie on a grid of `stride`."""
    return np.rint((centers - centers.min(axis=0)) / stride).astype(int)


class Region(NamedTuple):
    """A connected component of the cells of one class, or a group of nests that lie close."""

    name: str  # "Invasive 2" is that class's second largest
    label: int
    windows: np.ndarray  # indices


@dataclasses.dataclass(frozen=True)
class SlideGrid:
    windows: np.ndarray  # probabilities [windows, classes]
    cells: np.ndarray  # grid indices [windows, 2]
    cell_microns: float  # the side length of a cell
    classes: Sequence[str]
    max_gap_microns: float = 0  # along each axis, between the nests of one lesion

    @functools.cached_property
    def regions(self) -> list[list[Region]]:
        """The regions of each class, largest first."""
        return [self._find_regions(label) for label in range(len(self.classes))]

    def find_deciding_region(self) -> Region | None:
        """Return the largest region of the most severe class that forms a lesion."""
        min_size = max(MIN_LESION_MM2 / self._cell_mm2, MIN_LESION_FRACTION * len(self.windows))
        for label in self._labels_by_severity[:-1]:
            if self._get_largest_region_size(label) >= min_size:
                return self.regions[label][0]
        return None

    def get_deciding_windows(self) -> np.ndarray:
        """Return the indices of the deciding region, or of all windows if there is none."""
        region = self.find_deciding_region()
        return region.windows if region else np.arange(len(self.windows))

    def is_mixed(self, predicted_class: int) -> bool:
        """Return whether the slide has enough of another class to need review."""
        if order := self._labels_by_severity:
            # A class that `refit` added may have no rank. It never decides, yet may be a lesion.
            unranked = {*range(len(self.classes))} - {*order, predicted_class}
            size = max(map(self._get_largest_region_size, unranked), default=0)
            is_cancer = predicted_class in self._cancer_labels
            if size * self._cell_mm2 >= MIN_LESION_MM2 and not is_cancer:
                return True
            more_severe = order[: [*order, predicted_class].index(predicted_class)]
            labels = {*more_severe} & {*self._cancer_labels}
            min_size = max(1, _MIN_MIXED_REGION_MM2 / self._cell_mm2)
            return any(self._get_largest_region_size(label) > min_size for label in labels)
        window_labels = self.windows.argmax(axis=1)
        return any(
            np.mean(window_labels == label) >= _MIN_MIXED_FRACTION
            or self._get_largest_region_size(label) >= MIN_LESION_MM2 / self._cell_mm2
            for label in set(window_labels.tolist()) - {predicted_class}
        )

    @property
    def _cell_mm2(self) -> float:
        return (self.cell_microns / 1000) ** 2

    @property
    def _labels_by_severity(self) -> list[int]:
        """Most severe first. Empty unless all classes are BACH's: the lesion sizes suit those."""
        return sort_by_severity(self.classes)[::-1] if has_bach_names(self.classes) else []

    @property
    def _cancer_labels(self) -> Sequence[int]:
        # Without the extra name, the result would be empty if all classes were cancers.
        return find_cancer_classes([*self.classes, "normal"])

    def _get_largest_region_size(self, label: int) -> int:
        return len(self.regions[label][0].windows) if self.regions[label] else 0

    def _find_regions(self, label: int) -> list[Region]:
        indices = np.flatnonzero(self.windows.argmax(axis=1) == label)
        if not len(indices):
            return []
        mask = np.zeros(self.cells.max(axis=0) + 1, bool)
        mask[*self.cells[indices].T] = True
        id_map = ndimage.label(mask)[0]
        if self.max_gap_microns and label in self._labels_by_severity[:-1]:
            id_map = self._join_nests(id_map)
        _, component_ids = np.unique(id_map[*self.cells[indices].T], return_inverse=True)
        components = np.split(
            indices[np.argsort(component_ids, kind="stable")],
            np.bincount(component_ids).cumsum()[:-1],
        )
        components.sort(key=len, reverse=True)
        return [
            Region(f"{self.classes[label]} {rank}", label, component)
            for rank, component in enumerate(components, start=1)
        ]

    def _join_nests(self, id_map: np.ndarray) -> np.ndarray:
        """Give one new id to each group of nearby nests in `id_map`, whose background is 0."""
        min_size = max(_MIN_NEST_CELLS, _MIN_NEST_MM2 / self._cell_mm2)
        is_nest = (id_map > 0) & (np.bincount(id_map.ravel())[id_map] >= min_size)
        # Two cells that are dilated to this size touch if their gap is at most max_gap_microns.
        size = min(int(self.max_gap_microns / self.cell_microns), max(id_map.shape)) + 1
        group_ids = ndimage.label(ndimage.maximum_filter(is_nest, size), np.ones((3, 3)))[0]
        return np.where(is_nest, id_map.max() + group_ids, id_map)
