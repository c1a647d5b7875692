"""Reads a slide's annotations: ImageScope, HALO and ASAP XML, and QuPath GeoJSON."""

import collections
import gzip
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple
from xml.etree.ElementTree import Element, ParseError

import numpy as np
import shapely
from defusedxml import ElementTree

from bach_jax.core.errors import InputError
from bach_jax.io.predicted_regions import is_unchanged_prediction, list_polygons

SUFFIXES = (".xml", ".annotations", ".geojson", ".json")
CREATOR = "bach-jax"  # marks the GeoJSON that `predict` writes, so that it is never read as labels
CONTOUR_DIRECTORY = "contours_geojson"  # where TRIDENT writes its tissue masks
MAX_BYTES = 50 * 2**20
MAX_POLYGONS = 50_000
_MAX_COORDINATE = 1e8
_ASAP_HOLES = ("exclusion", "exclude", "hole", "holes")  # ASAP has no holes, only such groups
_CAMELYON16_GROUPS = {"_0": "Tumor", "_1": "Tumor", "_2": "Exclusion"}
_NOT_AREAS = "points and lines"
_UNCHANGED = "unchanged predictions"
_FRAME = "Region*"  # QuPath's class for the area that was examined
_QUPATH_NOT_LABELS = {
    "detection": "detections",
    "cell": "detections",
    "tile": "tiles",
    "tmacore": "TMA cores",
    "root": "",
}
# The keys that other programs use for the class, without case and punctuation.
_CLASS_KEYS = ("classification", "class", "classname", "label", "labelname", "category", "name")
_OTHER_KEYS = ("objecttype", "id", "color", "colour")  # these never contain a label
_SERIAL_NUMBER = re.compile(r"(?:(?:region|annotation|roi)[ _]?|#)?\d+", re.IGNORECASE)
_NUMBERED_CLASSES = re.compile(r"grad|gleason|isup|score|pattern|stage|class|label", re.IGNORECASE)


class LabeledPolygon(NamedTuple):
    label: str  # empty if it has none
    exterior: np.ndarray  # [vertices, 2]
    holes: Sequence[np.ndarray] = ()


class Annotations(NamedTuple):
    polygons: list[LabeledPolygon]
    # QuPath's origin is the corner of the scanned area. Other programs use that of the file.
    is_relative_to_bounds: bool
    path: Path = Path()
    skipped_summary: str = ""  # the objects that were skipped, as in "tiles (40)"
    is_tissue_mask: bool = False  # TRIDENT's contours, which outline all tissue and label none


type ParsedObjects = Iterator[LabeledPolygon | str]  # a string names the kind of a skipped object
# What the polygons are read for. Under "names", each one's label is its name and not its class.
type _Purpose = Literal["labels", "names", "mask"]


def is_prediction_file(path: Path) -> bool:
    """Whether `path` is the GeoJSON that `predict` wrote, or an unedited export of it."""
    if not path.name.lower().removesuffix(".gz").endswith("json"):
        return False
    try:
        return _has_creator(path) or _has_only_predictions(_parse_file(path))
    except InputError:  # `read_annotations` will report the error
        return False


def is_tissue_contour_file(path: Path) -> bool:
    """Whether `path` is a tissue mask that TRIDENT wrote."""
    try:
        return path.suffix.lower() == ".geojson" and _parse_file(path).is_tissue_mask
    except InputError:
        return False


def _has_creator(path: Path) -> bool:
    with path.open("rb") as file:
        return f'"creator": "{CREATOR}"'.encode() in file.read(100)


def _has_only_predictions(annotations: Annotations) -> bool:
    return not annotations.polygons and _UNCHANGED in annotations.skipped_summary


def read_annotations(path: Path) -> Annotations:
    """Read the polygons. Points, lines, tiles, detected cells and predictions are skipped."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path.")
    if _has_creator(path) or _has_only_predictions(annotations := _parse_file(path)):
        raise InputError(
            f"{path} holds predictions, not labels. In QuPath, reclassify, reshape or draw the "
            "regions that should be labels, and export it."
        )
    return annotations


def read_named_polygons(path: Path) -> Annotations:
    """Read the named polygons, such as the cores of a microarray. Each label is a name."""
    annotations = _parse_file(path, "names")
    return annotations._replace(polygons=[p for p in annotations.polygons if p.label])


def read_mask_polygons(path: Path) -> Annotations:
    """Read the polygons of any class, except those that QuPath's convention ignores."""
    annotations = _parse_file(path, "mask")
    polygons = [p for p in annotations.polygons if p.label == _FRAME or not p.label.endswith("*")]
    # An ignored polygon is a hole in any larger one.
    ignored = [
        p.exterior for p in annotations.polygons if p.label != _FRAME and p.label.endswith("*")
    ]
    return annotations._replace(polygons=[p._replace(holes=[*p.holes, *ignored]) for p in polygons])


def _parse_file(path: Path, purpose: _Purpose = "labels") -> Annotations:
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path.")
    name = path.name.lower()
    is_xml = not name.removesuffix(".gz").endswith("json")
    try:
        with gzip.open(path) if name.endswith(".gz") else path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(
                f"{path} is over 50 MB. Export the annotations alone, without detections."
            )
        document = ElementTree.fromstring(data) if is_xml else json.loads(data)
        objects = list((_parse_xml if is_xml else _parse_geojson)(document, purpose))
    except (
        ParseError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
        EOFError,
        gzip.BadGzipFile,
        zlib.error,
    ) as error:
        raise InputError(
            f"{path} is damaged, or is not ImageScope, HALO or ASAP XML or QuPath GeoJSON "
            f"({type(error).__name__}: {str(error)[:200]}). Export it again."
        ) from error
    objects = [
        item if isinstance(item, str) or len(item.exterior) >= 3 else _NOT_AREAS for item in objects
    ]
    polygons = [item for item in objects if isinstance(item, LabeledPolygon)]
    if len(polygons) > MAX_POLYGONS:
        raise InputError(f"{path} has over {MAX_POLYGONS:,} polygons. Export it without cells.")
    skipped_counts = collections.Counter(item for item in objects if isinstance(item, str) and item)
    skipped_summary = ", ".join(f"{kind} ({count})" for kind, count in skipped_counts.items())
    is_tissue_mask = not (is_xml or any(polygon.label for polygon in polygons)) and (
        b'"tissue_id"' in data or path.parent.name == CONTOUR_DIRECTORY
    )
    is_relative_to_bounds = not is_xml and b'"tissue_id"' not in data
    return Annotations(polygons, is_relative_to_bounds, path, skipped_summary, is_tissue_mask)


def _parse_ring(points: Any) -> np.ndarray:
    ring = np.array([(point[0], point[1]) for point in points], float).reshape(-1, 2)
    if not (np.abs(ring) < _MAX_COORDINATE).all():
        raise ValueError("a vertex coordinate is out of range")
    return ring


def _parse_xml_ring(vertices: Sequence[Element]) -> np.ndarray:
    # Both programs write decimal commas in some locales.
    return _parse_ring(
        [[float(v.attrib[axis].replace(",", ".")) for axis in "XY"] for v in vertices]
    )


def _parse_xml(root: Element, purpose: _Purpose) -> ParsedObjects:
    if root.tag == "ASAP_Annotations":
        return _parse_asap(root, purpose)
    if root.tag == "Annotations":
        return _parse_imagescope(root, purpose)
    raise ValueError(f"it starts with <{root.tag}>")


def _get_attribute_label(element: Element) -> str:
    """Return an attribute's value, or else its name unless that is an ImageScope default."""
    attributes = element.findall("Attributes/Attribute")
    values = [attribute.get("Value", "").strip() for attribute in attributes]
    names = [attribute.get("Name", "").strip() for attribute in attributes]
    custom_names = [name for name in names if name != "Description" and not name.isdecimal()]
    return next(filter(None, values + custom_names), "")


def _parse_imagescope(root: Element, purpose: _Purpose) -> ParsedObjects:
    """A negative region is a hole in its own layer, or else in the others if it overlaps none."""
    layers, unmatched_holes = [], []
    for layer in root.findall("Annotation"):
        holes: list[np.ndarray] = []  # shared by the layer's polygons
        objects = list(_parse_layer(layer, holes, purpose))
        layers.append(holes)
        boxes = shapely.STRtree(
            [_compute_envelope(o.exterior) for o in objects if isinstance(o, LabeledPolygon)]
        )
        unmatched_holes += [
            (holes, hole) for hole in holes if not len(boxes.query(_compute_envelope(hole)))
        ]
        yield from objects
    for holes in layers:
        holes.extend(hole for layer_holes, hole in unmatched_holes if layer_holes is not holes)


def _compute_envelope(ring: np.ndarray) -> shapely.Geometry:
    return shapely.envelope(shapely.multipoints(ring)) if len(ring) else shapely.Polygon()


def _parse_layer(layer: Element, holes: list[np.ndarray], purpose: _Purpose) -> ParsedObjects:
    """HALO's files differ only in the tag of a vertex and the names of the shapes."""
    name = layer.get("Name", "").strip()
    is_default = not name or re.fullmatch(r"Layer \d+", name)
    layer_label = (_get_attribute_label(layer) or name) if is_default else name
    # In a layer called `tumor`, 1 and 2 number the regions. In one called `grade`, they are labels.
    is_class = not re.fullmatch(r"(Layer \d+)?", layer_label)
    is_class &= not _NUMBERED_CLASSES.search(layer_label)
    for region in layer.findall("Regions/Region"):
        ring = _parse_xml_ring(region.findall("Vertices/Vertex") or region.findall("Vertices/V"))
        kind = region.get("Type", "0")
        if kind in ("3", "4", "Ruler", "Pin"):  # 3 is an arrow, and 4 a ruler
            yield _NOT_AREAS
            continue
        if kind in ("1", "Rectangle") and len(ring) == 2:
            ring = _scale_to_bounds(ring, np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]))
        elif kind in ("2", "Ellipse") and len(ring) in (2, 4):
            angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
            ring = _scale_to_bounds(ring, np.column_stack([np.cos(angles), np.sin(angles)]))
        if region.get("NegativeROA") == "1":
            holes.append(ring)
        elif purpose == "names":
            yield LabeledPolygon(
                region.get("Text", "").strip() or region.get("Id", ""), ring, holes
            )
        else:
            label = region.get("Text", "").strip() or _get_attribute_label(region) or layer_label
            if is_class and label != layer_label and _SERIAL_NUMBER.fullmatch(label):
                yield f"numbers on the regions of the layer {layer_label}"
                label = layer_label
            yield LabeledPolygon(label, ring, holes)


def _scale_to_bounds(corners: np.ndarray, shape: np.ndarray) -> np.ndarray:
    """Scale `shape` [vertices, 2], which spans -1 to 1, to the bounding box of `corners`."""
    low, high = corners.min(axis=0), corners.max(axis=0)
    return (low + high) / 2 + (high - low) / 2 * shape


def _parse_asap(root: Element, purpose: _Purpose) -> ParsedObjects:
    annotations = root.findall("Annotations/Annotation")
    groups = [annotation.get("PartOfGroup", "").strip() for annotation in annotations]
    if set(groups) <= {*_CAMELYON16_GROUPS, *_CAMELYON16_GROUPS.values(), "None"}:
        groups = [_CAMELYON16_GROUPS.get(group, group) for group in groups]
    parents = {g.get("Name"): g.get("PartOfGroup", "") for g in root.iter("Group")}

    holes: list[np.ndarray] = []
    for annotation, group in zip(annotations, groups, strict=True):
        if annotation.get("Type", "Polygon") not in ("Polygon", "Rectangle", "Spline"):
            yield _NOT_AREAS
            continue
        vertices = annotation.findall("Coordinates/Coordinate")
        ring = _parse_xml_ring(sorted(vertices, key=lambda vertex: int(vertex.get("Order", 0))))
        name = annotation.get("Name", "").strip()
        custom_name = "" if re.fullmatch(r"(Annotation |_)?\d*", name) else name
        label = custom_name if group in ("", "None") else group
        if label.casefold() in _ASAP_HOLES or parents.get(group, "").casefold() in _ASAP_HOLES:
            holes.append(ring)
        else:
            yield LabeledPolygon(name if purpose == "names" else label, ring, holes)


def _parse_geojson(document: Any, purpose: _Purpose) -> ParsedObjects:
    for feature in document if isinstance(document, list) else document.get("features", [document]):
        properties = feature.get("properties") or {}
        kind = properties.get("objectType") or properties.get("object_type") or feature.get("id")
        kind = re.sub(r"^path|object$|_", "", str(kind).casefold())  # older: PathTileObject
        if kind == "tmacore" and purpose != "labels":
            is_missing = properties.get("isMissing")
            yield from (
                ["missing cores"]
                if is_missing
                else _parse_feature(feature["geometry"], properties, purpose)
            )
        elif kind in _QUPATH_NOT_LABELS:
            yield _QUPATH_NOT_LABELS[kind]
        else:
            polygons = list(_parse_feature(feature["geometry"], properties, purpose))  # validates
            class_name = _get_class_name(properties.get("classification"))
            yield from [_UNCHANGED] if is_unchanged_prediction(feature, class_name) else polygons
        yield from _parse_geojson(properties.get("childObjects") or [], purpose)


def _parse_feature(geometry: Any, properties: Any, purpose: _Purpose) -> ParsedObjects:
    values = {re.sub(r"[\W_]", "", key.casefold()): value for key, value in properties.items()}
    names = [name for key in _CLASS_KEYS if (name := _get_class_name(values.get(key)))]
    if not values.get("classification"):  # prefer a word, since a number may be an id
        names.sort(key=str.isdecimal)
    label = names[0] if names else ""
    if purpose == "names":
        label = _get_class_name(values.get("name"))
    elif label == _FRAME and purpose == "labels":
        yield "frames of the class Region*"
        return

    polygons = list_polygons(geometry)
    for exterior, *holes in polygons:
        yield LabeledPolygon(label, _parse_ring(exterior), list(map(_parse_ring, holes)))
    if not polygons:
        yield _NOT_AREAS
    elif not label:
        for key, value in values.items():
            if value and isinstance(value, str) and key not in _OTHER_KEYS:
                yield f"the property {key} of polygons with no label"


def _get_class_name(value: Any) -> str:
    if isinstance(value, dict):
        value = value.get("name") or value.get("names") or value.get("label")
    if isinstance(value, list):
        value = ": ".join(map(str, value))
    return "" if value is None else str(value).strip()
