"""The corrections file is valid GeoJSON after any edit, and no edit overwrites another."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import shapely
from matplotlib.path import Path as Outline

from bach_jax.core.errors import InputError
from bach_jax.io.annotations import is_prediction_file, read_annotations
from bach_jax.io.correction_files import (
    MAX_VERTICES,
    Correction,
    RejectedEditError,
    parse_geometry,
    read_corrections,
    repair_geometry,
    replace_correction,
)

SIZE = (1000, 800)
SQUARE = Correction("Tumor", shapely.box(10, 20, 110, 120))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.svs.corrections.geojson"


def test_file_has_the_form_of_a_qupath_export(path):
    replace_correction(path, "first", None, SQUARE, SIZE, [0, 0, 200])
    (feature,) = json.loads(path.read_text())["features"]
    assert (feature["type"], feature["geometry"]["type"]) == ("Feature", "Polygon")
    assert feature["properties"] == {
        "objectType": "annotation",
        "classification": {"name": "Tumor", "color": [0, 0, 200]},
    }
    annotations = read_annotations(path)
    assert annotations.is_relative_to_bounds and not is_prediction_file(path)
    assert shapely.Polygon(annotations.polygons[0].exterior).equals(SQUARE.geometry)


@pytest.mark.parametrize("seed", range(20))
def test_repaired_outline_is_valid_and_covers_its_interior_on_the_slide(path, seed):
    rng = np.random.default_rng(seed)
    ring = rng.uniform(-200, 1200, (rng.integers(4, 12), 2))
    drawn = parse_geometry({"type": "Polygon", "coordinates": [ring.tolist()]})
    shape = repair_geometry(drawn, SIZE)
    assert shape.is_valid and shapely.box(0, 0, *SIZE).covers(shape)
    points = rng.uniform(0, SIZE, (500, 2))
    points = points[Outline(ring).contains_points(points)]
    assert shapely.dwithin(shape, shapely.points(points), 0.2).all()
    # A page that was offline refers to the region by the outline that it drew.
    replace_correction(path, "first", None, Correction("a", shape), SIZE)
    replace_correction(path, "first", Correction("a", drawn), None, SIZE)
    assert read_corrections(path) == {}


@pytest.mark.parametrize(
    "geometry",
    [
        None,
        {"type": "Point", "coordinates": [1, 2]},
        {"type": "Polygon", "coordinates": [[[0, 0], [1, 1]]]},
        {"type": "Polygon", "coordinates": [[[0, 0], [1, "a"], [2, 0]]]},
        {"type": "Polygon", "coordinates": [[[0, 0], [1, float("inf")], [2, 0]]]},
        {"type": "Polygon", "coordinates": [[[i, i % 2] for i in range(MAX_VERTICES + 1)]]},
    ],
)
def test_malformed_geometry_is_rejected(geometry):
    with pytest.raises(RejectedEditError):
        parse_geometry(geometry)


def test_edit_is_idempotent_and_a_stale_edit_is_rejected(path):
    benign = SQUARE._replace(label="Benign")
    for _ in range(2):
        replace_correction(path, "first", None, SQUARE, SIZE)
    replace_correction(path, "first", SQUARE, benign, SIZE)
    for replacement in (None, SQUARE._replace(geometry=shapely.box(10, 20, 111, 120))):
        with pytest.raises(RejectedEditError, match="Another tab"):
            replace_correction(path, "first", SQUARE, replacement, SIZE)
    assert read_corrections(path) == {"first": benign}


def test_concurrent_writers_lose_no_region(path):
    ids = [str(index) for index in range(12)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda id_: replace_correction(path, id_, None, SQUARE, SIZE), ids))
    assert read_corrections(path).keys() == set(ids)


def test_features_that_qupath_exported_are_kept(path):
    point = {"type": "Feature", "id": "p", "geometry": {"type": "Point", "coordinates": [1, 2]}}
    properties = {"name": "note", "classification": {"names": ["Tumor", "Grade 2"]}}
    geometry = shapely.geometry.mapping(SQUARE.geometry)
    path.write_text(json.dumps([point, {"geometry": geometry, "properties": properties}]))
    ((region_id, region),) = read_corrections(path).items()
    assert region.label == "Tumor: Grade 2"
    replace_correction(path, region_id, region, SQUARE, SIZE)
    first, second = json.loads(path.read_text())["features"]
    assert (first, second["properties"]["name"]) == (point, "note")


@pytest.mark.parametrize("text", ["", '{"features": [', '{"notes": 1}', "[1]"])
def test_damaged_file_is_not_overwritten(path, text):
    path.write_text(text)
    with pytest.raises(InputError, match=r"a\.svs\.corrections\.geojson is damaged"):
        replace_correction(path, "first", None, SQUARE, SIZE)
    assert path.read_text() == text
