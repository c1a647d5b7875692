"""Samples the windows of an annotated slide on which `refit` fits its correction."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely
from scipy.spatial import KDTree

from bach_jax.cohorts.slide_labels import SlideLabels, get_point_labels
from bach_jax.images.crops import CropGeometry
from bach_jax.images.slide import Slide
from bach_jax.io.annotations import Annotations
from bach_jax.io.slide_files import open_slide

_MAX_WINDOWS_PER_CLASS = 256
_ANCHOR_COUNT = 256  # unlabeled windows: this many around the annotations, and as many anywhere
_MIN_POLYGON_WEIGHT = 16  # in windows, so that a small polygon counts beside a large one
_DIRECTIONS = np.array([(1, 0), (0, 1), (-1, 0), (0, -1)])


class WindowSample(NamedTuple):
    indices: np.ndarray  # [windows], increasing: into the slide's centers
    labels: np.ndarray  # [windows]: a class name, or ""
    weights: np.ndarray  # [windows]: 0 for a window that is only another's adjacent window
    adjacent_indices: np.ndarray  # [windows]: into these arrays


class PolygonAssignment(NamedTuple):
    polygon_indices: np.ndarray  # [windows]: into the polygons of all layers, or -1 outside them
    labels: np.ndarray  # [windows]: a class name, or "" if it is unmarked or ignored
    unused_indices: list[int]  # of the labeled polygons that have no window


def assign_polygons(
    slide: Slide, centers: np.ndarray, crops: CropGeometry, layers: Sequence[Annotations]
) -> PolygonAssignment:
    """Find the polygon of each of `centers`. Where polygons overlap, a later layer applies."""
    polygon_indices, names = np.full(len(centers), -1), list[str]()
    cell_radius = crops.slide_stride * slide.downsample_factor / 2
    for layer in layers:
        origin = open_slide(slide.path).origin if layer.is_relative_to_bounds else 0
        points = centers + np.subtract(slide.origin, origin)
        numbered = [p._replace(label=str(i)) for i, p in enumerate(layer.polygons, len(names))]
        layer_indices = get_point_labels(
            points, SlideLabels(slide.path, layer._replace(polygons=numbered), "-1")
        ).astype(int)
        # A polygon that is too small to contain a center gets the cell in which it lies.
        tree, used = KDTree(points), set(layer_indices.tolist())
        for index, polygon in enumerate(layer.polygons, len(names)):
            if polygon.label and index not in used:
                shape = shapely.polygons(polygon.exterior)
                distance, nearest = tree.query(polygon.exterior.mean(axis=0), p=np.inf)
                if distance <= cell_radius and shape.area < (4 * cell_radius) ** 2:
                    layer_indices[nearest] = index
        polygon_indices = np.where(layer_indices < 0, polygon_indices, layer_indices)
        names += [polygon.label for polygon in layer.polygons]
    used = set(polygon_indices.tolist())
    unused = [index for index, name in enumerate(names) if name and index not in used]
    return PolygonAssignment(
        polygon_indices, np.array([*names, ""], object)[polygon_indices], unused
    )


def sample_windows(
    centers: np.ndarray, assignment: PolygonAssignment, window_size: float
) -> WindowSample:
    """Sample each class's windows, and unlabeled anchors, whose predictions should not change.

    `window_size` is in the units of `centers`.
    """
    polygon_indices, labels, _ = assignment
    order, weights = np.random.default_rng(0).permutation(len(centers)), np.zeros(len(centers))
    for label in set(labels) - {""}:
        candidates = order[labels[order] == label]
        # The polygons take turns, so that a small one is not left out.
        turns = np.argsort(_rank_within_groups(polygon_indices[candidates]), kind="stable")
        selected = candidates[turns[:_MAX_WINDOWS_PER_CLASS]]
        _, groups, counts = np.unique_all(polygon_indices[selected])[1:]
        weights[selected] = (_MIN_POLYGON_WEIGHT / counts[groups]).clip(min=1)
    labeled = np.flatnonzero(weights)

    unmarked = order[(polygon_indices[order] < 0) & (labels[order] == "")]
    distances = KDTree(centers[labels != ""]).query(centers[unmarked], p=np.inf)[0]
    weights[unmarked[distances < window_size / 2][:_ANCHOR_COUNT]] = 1
    weights[unmarked[:_ANCHOR_COUNT]] = 1

    offsets = window_size * _DIRECTIONS[order[labeled] % len(_DIRECTIONS)]
    tree = KDTree(centers)
    forward, backward = (tree.query(centers[labeled] + x) for x in (offsets, -offsets))
    adjacent = np.arange(len(centers))
    adjacent[labeled] = np.where(forward[0] <= backward[0], forward[1], backward[1])
    indices = np.union1d(np.flatnonzero(weights), adjacent[labeled])
    return WindowSample(
        indices,
        np.where(weights[indices] > 0, labels[indices], ""),
        weights[indices],
        np.searchsorted(indices, adjacent[indices]),
    )


def _rank_within_groups(groups: np.ndarray) -> np.ndarray:
    """Return how many earlier elements of `groups` [n] equal each element."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), int)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks
