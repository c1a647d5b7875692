"""Marks predicted GeoJSON features, and recognizes the unchanged ones after QuPath exports them.

QuPath drops a collection's own members. It keeps a feature's UUID (from 0.4), name and class, and
its measurements unless the export omits them or the polygon is edited. So a checksum of the class
and the geometry is stored twice, as the UUID and as a measurement.
"""

import hashlib
import re
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

GRID_SIZE = 0.1  # in pixels. QuPath stores float32 vertices, and exports two decimals.
_CHECKSUM = "Prediction checksum"
_PREDICTED_MEASUREMENTS = {"Mean probability", "Mean evidence"}


def mark_feature(feature: Mapping[str, Any]) -> dict[str, Any]:
    """Return `feature` with its checksums. Its vertices must be multiples of GRID_SIZE."""
    properties = feature["properties"]
    identifier, checksum = _compute_checksums(
        properties["classification"]["name"], feature["geometry"]
    )
    measurements = {**properties["measurements"], _CHECKSUM: checksum}
    return {**feature, "id": identifier, "properties": {**properties, "measurements": measurements}}


def is_unchanged_prediction(feature: Mapping[str, Any], class_name: str) -> bool:
    """`class_name` is the feature's present classification, or "" if it has none."""
    properties = feature.get("properties") or {}
    measurements = _read_measurements(properties.get("measurements"))
    predicted_class = re.sub(r" \d+$", "", str(properties.get("name")))  # as in "Invasive 2"
    class_name = class_name or predicted_class
    if _CHECKSUM not in measurements and "Area mm^2" in measurements:  # 0.4.0 wrote no checksum
        has_same_class = _split_class(class_name) == _split_class(predicted_class)
        return has_same_class and not _PREDICTED_MEASUREMENTS.isdisjoint(measurements)
    if not (feature.get("id") or _CHECKSUM in measurements):
        return False
    identifier, checksum = _compute_checksums(class_name, feature["geometry"])
    return feature.get("id") == identifier or measurements.get(_CHECKSUM) == checksum


def _split_class(name: str) -> list[str]:
    """QuPath exports a derived class as its parts, without the spaces between them."""
    return [part.strip() for part in name.split(":")]


def _read_measurements(measurements: Any) -> Mapping[Any, Any]:
    if isinstance(measurements, list):  # before QuPath 0.4
        return {
            item.get("name"): item.get("value") for item in measurements if isinstance(item, dict)
        }
    return measurements if isinstance(measurements, dict) else {}


def _compute_checksums(class_name: str, geometry: Any) -> tuple[str, int]:
    """Return a UUID, and an integer that float32 holds exactly.

    The area and the bounds do not change when rings are reordered, reversed or stripped of
    collinear vertices. In units of GRID_SIZE both are exact.
    """
    doubled_area, vertices = 0, [np.empty((0, 2), np.int64)]
    for polygon in list_polygons(geometry):
        for index, ring in enumerate(filter(None, polygon)):
            coordinates = np.array([point[:2] for point in ring], float)
            points = np.rint(coordinates / GRID_SIZE).astype(np.int64)
            x, y = points.T
            doubled_area += abs(int(x @ np.roll(y, 1) - y @ np.roll(x, 1))) * (-1 if index else 1)
            vertices.append(points)
    points = np.concatenate(vertices)
    bounds = [points.min(axis=0).tolist(), points.max(axis=0).tolist()] if len(points) else []
    description = repr((_split_class(class_name), doubled_area, bounds))
    digest = hashlib.sha256(description.encode()).digest()
    return str(uuid.UUID(bytes=digest[:16], version=4)), int.from_bytes(digest[:3])


def list_polygons(geometry: Any) -> list[Any]:
    """Return the rings of each polygon in a GeoJSON geometry."""
    match geometry and geometry["type"]:
        case "Polygon":
            return [geometry["coordinates"]]
        case "MultiPolygon":
            return list(geometry["coordinates"])
        case "GeometryCollection":
            return [polygon for part in geometry["geometries"] for polygon in list_polygons(part)]
    return []
