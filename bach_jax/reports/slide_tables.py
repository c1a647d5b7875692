"""Writes a slide's windows as CSV, and its regions as GeoJSON for QuPath."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import contourpy
import numpy as np
import shapely

from bach_jax.core.files import replace_atomically
from bach_jax.inference.prediction import Prediction
from bach_jax.inference.slide_regions import Region
from bach_jax.inference.slides import SlideMap
from bach_jax.io.annotations import CREATOR
from bach_jax.io.predicted_regions import GRID_SIZE, mark_feature
from bach_jax.reports.colors import EVIDENCE_COLOR, get_class_colors
from bach_jax.reports.tables import Row, write_rows

_MIN_REGION_EVIDENCE = 0.5  # relative to the slide's maximum

type _Annotation = tuple[Region, dict[str, Any], dict[str, Any]]  # classification, measurements


def write_windows(path: Path, prediction: Prediction) -> None:
    probabilities, evidence = prediction.windows, prediction.evidence

    def create_row(index: int) -> Row:
        x, y = prediction.centres[index].round(2).tolist()
        row = {"x": x, "y": y, **prediction.get_window_columns(index)}
        return row if evidence is None else {**row, "evidence": round(float(evidence[index]), 6)}

    write_rows(path, list(create_row(0)), map(create_row, range(len(probabilities))))


def create_area_columns(slide_map: SlideMap) -> Row:
    """The usable tissue, the tissue that is not, and each class's part of the former."""
    total, flagged = float(slide_map.window_areas.sum()), slide_map.flagged_areas
    row: dict[str, Any] = {"tissue_mm2": round(total, 6)}
    if slide_map.has_class_areas:
        areas = dict(
            zip(slide_map.ensemble.classes, slide_map.compute_class_areas().tolist(), strict=True)
        )
        row |= {f"area_mm2_{name}": round(area, 6) for name, area in areas.items()}
        for name, area in areas.items():
            row[f"fraction_{name}"] = round(area / total, 6) if total else None
    row |= {"blurred_mm2": round(flagged["blur"], 6), "folded_mm2": round(flagged["fold"], 6)}
    row["pen_mm2"] = round(flagged["pen"], 6)
    if slide_map.has_class_areas:
        row["deciding_region"] = slide_map.deciding_region.name if slide_map.deciding_region else ""
    return row


def trace_polygon(cells: np.ndarray) -> shapely.Geometry:
    """Returns the polygon, with holes, around connected `cells` [n, 2], in units of cells.

    Its boundary is midway between inside and outside cell centers, with rounded corners.
    """
    origin = cells.min(axis=0) - 1
    mask = np.zeros((cells.max(axis=0) - origin + 2)[::-1])
    mask[*(cells - origin).T[::-1]] = 1
    # A level just above 0.5 separates cells that touch only at a corner.
    filled: Any = contourpy.contour_generator(z=mask, fill_type="OuterOffset").filled(0.501, 2)
    polygons = []
    for vertices, offsets in zip(*filled, strict=True):
        shell, *holes = map(_smooth_ring, np.split(vertices + origin + 0.5, offsets[1:-1]))
        polygons.append(shapely.Polygon(shell, holes))
    return shapely.union_all(polygons).simplify(0.01)


def _smooth_ring(ring: np.ndarray) -> np.ndarray:
    """Applies two iterations of Chaikin's algorithm to a closed ring [points, 2]."""
    points = ring[:-1]
    for _ in range(2):
        next_points = np.roll(points, -1, axis=0)
        pairs = np.stack([3 * points + next_points, points + 3 * next_points], axis=1) / 4
        points = pairs.reshape(-1, 2)
    return points


def create_polygon_tracer(slide_map: SlideMap) -> Callable[[np.ndarray], shapely.Geometry]:
    """Returns a function from a region's window indices to its polygon in level-0 pixels."""
    cells, origin, stride = slide_map.slide_grid.cells, slide_map.grid_origin, slide_map.stride
    bounds = shapely.box(0, 0, *slide_map.tissue.slide.image_size)
    cache: dict[bytes, shapely.Geometry] = {}  # a noisy map has thousands of regions of few shapes

    def trace_region(windows: np.ndarray) -> shapely.Geometry:
        first_cell = cells[windows[0]]
        relative_cells = cells[windows] - first_cell
        if (key := relative_cells.tobytes()) not in cache:
            cache[key] = trace_polygon(relative_cells)
        polygon = shapely.transform(
            cache[key], lambda points: (origin + (first_cell + points) * stride).round(1)
        )
        if bounds.contains(polygon) and polygon.is_valid:  # QuPath would alter an invalid polygon
            return polygon
        return shapely.intersection(shapely.make_valid(polygon), bounds, grid_size=GRID_SIZE)

    return trace_region


def write_regions(path: Path, slide_map: SlideMap) -> None:
    """Coordinates are relative to the corner of the scanned area, which is QuPath's origin."""
    trace_region, features = create_polygon_tracer(slide_map), []
    for region, classification, measurements in _iterate_annotations(slide_map):
        area = round(float(slide_map.window_areas[region.windows].sum()), 6)
        properties = {
            "objectType": "annotation",
            "name": region.name,
            "classification": classification,
            "measurements": {"Area mm^2": area, **measurements},
        }
        geometry = shapely.geometry.mapping(trace_region(region.windows))
        feature = {"type": "Feature", "geometry": geometry, "properties": properties}
        features.append(mark_feature(feature))
    collection = {"type": "FeatureCollection", "creator": CREATOR, "features": features}
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(collection))


def _iterate_annotations(slide_map: SlideMap) -> Iterator[_Annotation]:
    """A model that gives evidence had no window labels, so its regions are not named as lesions."""
    grid, evidence = slide_map.slide_grid, slide_map.evidence
    if evidence is not None:
        is_high = evidence >= _MIN_REGION_EVIDENCE
        windows = np.column_stack([~is_high, is_high])
        grid = dataclasses.replace(grid, windows=windows, classes=("", "Evidence"))
        for region in grid.regions[1]:
            measurements = {"Mean evidence": round(float(evidence[region.windows].mean()), 3)}
            yield region, {"name": "Evidence", "color": EVIDENCE_COLOR}, measurements
        return
    colors, deciding_region = get_class_colors(grid.classes), slide_map.deciding_region
    for name, color, regions in zip(grid.classes, colors, grid.regions, strict=True):
        for region in regions:
            probability = float(slide_map.windows[region.windows, region.label].mean())
            measurements = {
                "Mean probability": round(probability, 3),
                "Deciding region": int(region is deciding_region),
            }
            yield region, {"name": name, "color": color}, measurements
