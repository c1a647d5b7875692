"""Gives the class at each point of a slide, from its annotations."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import shapely

from bach_jax.cohorts.labels import normalize_label
from bach_jax.io.annotations import Annotations, LabeledPolygon

_MIN_ENCLOSED_FRACTION = 0.8  # of the vertices, since hand-drawn polygons cross edges slightly


@dataclasses.dataclass(frozen=True, eq=False)
class SlideLabels:
    """A slide's ground truth. Each polygon's label is a class, or "" where tissue is ignored."""

    path: Path
    annotations: Annotations
    unmarked: str  # the class of the tissue outside all polygons, or ""
    core: str = ""  # the name of a tissue microarray's core, to which `annotations` are limited

    def list_classes(self) -> list[str]:
        labels = [polygon.label for polygon in self.annotations.polygons]
        return list(dict.fromkeys(filter(None, [*labels, self.unmarked])))

    def compute_digest(self) -> str:
        """Hash every vertex and class."""
        header = self.unmarked, self.annotations.is_relative_to_bounds
        hasher = hashlib.sha256(repr(header).encode())
        layers: dict[int, int] = {}
        for label, ring, holes in self.annotations.polygons:
            new_holes = () if id(holes) in layers else holes
            layer = layers.setdefault(id(holes), len(layers))
            hasher.update(repr((normalize_label(label), layer, len(ring), len(holes))).encode())
            for vertices in (ring, *new_holes):
                hasher.update(vertices.tobytes())
        return hasher.hexdigest()[:32]


def get_point_labels(points: np.ndarray, slide_labels: SlideLabels) -> np.ndarray:
    """Return the class at each of `points` [count, 2], in the annotations' coordinates.

    Where polygons overlap, the smaller one applies. Only points are tested, so self-intersecting
    polygons need no repair.
    """
    order = np.argsort(points[:, 0])
    xs, ys = points[order].T

    def find_points(ring: np.ndarray) -> np.ndarray:
        (left, top), (right, bottom) = ring.min(axis=0), ring.max(axis=0)
        start, stop = np.searchsorted(xs, (left, right))
        in_box = start + np.flatnonzero((ys[start:stop] >= top) & (ys[start:stop] <= bottom))
        return in_box[shapely.contains_xy(shapely.polygons(ring), xs[in_box], ys[in_box])]

    labels = np.full(len(points), slide_labels.unmarked, object)
    layers: dict[int, _HoleIndex] = {}  # the polygons of one layer share their holes
    polygons = sorted(slide_labels.annotations.polygons, key=lambda p: -_compute_area(p.exterior))
    for label, ring, holes in polygons:
        indices = find_points(ring)
        if len(holes) and len(indices):
            if id(holes) not in layers:
                layers[id(holes)] = _HoleIndex(holes, find_points)
            indices = np.setdiff1d(indices, layers[id(holes)].find_excluded_points(ring))
        labels[order[indices]] = label
    return labels


def find_enclosed_labels(
    frames: Sequence[LabeledPolygon], polygons: Sequence[LabeledPolygon]
) -> list[set[str]]:
    """Return, for each frame, the labels of the `polygons` inside it."""
    tree = shapely.STRtree([shapely.polygons(polygon.exterior) for polygon in polygons])
    return [
        {polygons[i].label for i in tree.query(shape) if _is_enclosing(shape, polygons[i].exterior)}
        for shape in (shapely.polygons(frame.exterior) for frame in frames)
    ]


def _is_enclosing(polygon: shapely.Polygon, ring: np.ndarray) -> bool:
    is_larger = polygon.area > _compute_area(ring)
    return bool(is_larger and shapely.intersects_xy(polygon, ring).mean() > _MIN_ENCLOSED_FRACTION)


class _HoleIndex:
    def __init__(self, rings: Sequence[np.ndarray], find_points: Callable[..., np.ndarray]) -> None:
        rings = [ring for ring in rings if len(ring) >= 3]
        self._points = [find_points(ring) for ring in rings]
        self._tree = shapely.STRtree([shapely.polygons(ring) for ring in rings])

    def find_excluded_points(self, ring: np.ndarray) -> np.ndarray:
        """Return the points in the holes of `ring`. A hole that encloses `ring` is not one."""
        holes = self._tree.query(shapely.polygons(ring))
        holes = [index for index in holes if not _is_enclosing(self._tree.geometries[index], ring)]
        return np.concatenate([np.empty(0, int), *(self._points[index] for index in holes)])


def _compute_area(ring: np.ndarray) -> float:
    return float(shapely.area(shapely.polygons(ring)))
