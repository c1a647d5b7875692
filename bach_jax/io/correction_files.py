"""Reads and edits the GeoJSON file of the regions that a user draws on a slide in `view`.

An edit changes one region under a lock, so that tabs and servers do not overwrite one another.
Other features and properties, such as those of an export from QuPath, are kept.
"""

import json
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from bach_jax.core.errors import InputError
from bach_jax.core.files import replace_atomically
from bach_jax.core.locks import hold_lock
from bach_jax.io.annotations import MAX_BYTES
from bach_jax.io.predicted_regions import GRID_SIZE

MAX_VERTICES = 10_000  # of one region
_MAX_COORDINATE = 1e8
_POLYGON_TYPES = ("Polygon", "MultiPolygon")
_PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)


class RejectedEditError(InputError):
    """An edit that cannot succeed if it is repeated."""


class Correction(NamedTuple):
    label: str  # empty until the user picks a class
    geometry: shapely.Geometry  # in level-0 pixels of the scanned area, as in QuPath


def parse_geometry(geometry: Any) -> shapely.Geometry:
    """Parse a GeoJSON polygon that a page sent."""
    try:
        shape = shapely.force_2d(shapely.geometry.shape(geometry))
    except (*_PARSE_ERRORS, shapely.errors.ShapelyError) as error:
        raise RejectedEditError("A region must be a GeoJSON polygon.") from error
    vertices = shapely.get_coordinates(shape)
    if shape.geom_type not in _POLYGON_TYPES or not (np.abs(vertices) < _MAX_COORDINATE).all():
        raise RejectedEditError("A region must be a GeoJSON polygon with coordinates in pixels.")
    if len(vertices) > MAX_VERTICES:
        raise RejectedEditError(f"A region can have at most {MAX_VERTICES:,} vertices.")
    return shape


def repair_geometry(shape: shapely.Geometry, image_size: Sequence[int]) -> shapely.Geometry:
    """Return the part of `shape` on the slide as valid polygons, which QuPath imports unchanged.

    All lobes and loops of a self-intersecting outline are inside it.
    """
    valid = shapely.make_valid(shape, method="structure", keep_collapsed=False)
    clipped = shapely.intersection(valid, shapely.box(0, 0, *image_size), grid_size=GRID_SIZE)
    parts = [part for part in shapely.get_parts(clipped) if part.area]
    return parts[0] if len(parts) == 1 else shapely.MultiPolygon(parts)


def read_corrections(path: Path) -> dict[str, Correction]:
    """Return the regions by their IDs. A missing file has none."""
    return {id_: region for id_, (_, region) in _read_features(path).items() if region}


def replace_correction(
    path: Path,
    region_id: str,
    expected: Correction | None,
    replacement: Correction | None,
    image_size: Sequence[int],
    color: Sequence[int] = (),
    initial_path: Path | None = None,
) -> None:
    """Compare and swap one region, where None is its absence. Repeating a call has no effect.

    If `path` does not exist, it starts as a copy of `initial_path`.
    """
    with hold_lock(path.with_name(f".{path.name}.lock")):
        features = _read_features(path if path.exists() else initial_path or path)
        feature, current = features.get(region_id, ({}, None))
        if _are_equal(current, replacement, image_size):
            return
        if not _are_equal(current, expected, image_size):
            raise RejectedEditError("Another tab or program has changed or deleted this region.")
        if replacement:
            features[region_id] = _update_feature(feature, replacement, color), replacement
        else:
            del features[region_id]
        items = [{"type": "Feature", **item, "id": id_} for id_, (item, _) in features.items()]
        text = json.dumps({"type": "FeatureCollection", "features": items})
        if len(text) > MAX_BYTES:
            raise RejectedEditError(f"{path} would be over {MAX_BYTES >> 20} MB.")
        with replace_atomically(path) as temporary_path:
            temporary_path.write_text(text)


def _are_equal(
    first: Correction | None, second: Correction | None, image_size: Sequence[int]
) -> bool:
    """A page that was offline has the outline as it was drawn, and the file has it repaired."""
    if not (first and second):
        return first is second
    shapes = [repair_geometry(region.geometry, image_size) for region in (first, second)]
    return first.label == second.label and (
        shapely.equals(*shapes) or shapely.hausdorff_distance(*shapes) <= 2 * GRID_SIZE
    )


def _update_feature(
    feature: dict[str, Any], region: Correction, color: Sequence[int]
) -> dict[str, Any]:
    properties = {"objectType": "annotation", **(feature.get("properties") or {})}
    properties.pop("classification", None)
    if region.label:
        properties["classification"] = {"name": region.label, "color": list(color)}
    geometry = shapely.geometry.mapping(region.geometry)
    return {**feature, "geometry": geometry, "properties": properties}


def _read_features(path: Path) -> dict[str, tuple[dict[str, Any], Correction | None]]:
    """Return each feature by its ID, with its region if it is a polygon."""
    if not path.exists():
        return {}
    features = {}
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES >> 20} MB")
        document = json.loads(path.read_bytes())
        items = document if isinstance(document, list) else document.get("features", [document])
        for index, feature in enumerate(items):
            region_id = feature.get("id")
            if not isinstance(region_id, str) or region_id in features:
                region_id = str(uuid.uuid5(uuid.NAMESPACE_OID, json.dumps([index, feature])))
            features[region_id] = feature, _parse_feature(feature)
    except (*_PARSE_ERRORS, shapely.errors.ShapelyError) as error:
        raise InputError(
            f"{path} is damaged, or is not GeoJSON ({str(error)[:200]}). Repair it or move it away."
        ) from error
    return features


def _parse_feature(feature: dict[str, Any]) -> Correction | None:
    if feature["geometry"]["type"] not in _POLYGON_TYPES:
        return None
    classification = (feature.get("properties") or {}).get("classification") or {}
    label = classification.get("name") or ": ".join(classification.get("names", []))
    return Correction(str(label), shapely.force_2d(shapely.geometry.shape(feature["geometry"])))
