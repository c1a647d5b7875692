"""Predicted regions after QuPath's import and export, as modeled from its source code."""

import json
import uuid

import numpy as np
import pytest
import shapely

from bach_jax.core.errors import InputError
from bach_jax.io.annotations import is_prediction_file, read_annotations
from bach_jax.io.predicted_regions import mark_feature


def create_predictions(seed):
    rng = np.random.default_rng(seed)
    features = []
    for index, name in enumerate(["Invasive", "Normal", "Tumor:grade 2", "Benign", "Benign"]):
        center = shapely.Point(rng.uniform(0, 200_000, 2))
        ring = center.buffer(rng.uniform(200, 5000)) - center.buffer(50)
        properties = {
            "name": f"{name} {index + 1}",
            "classification": {"name": name},
            "measurements": {"Area mm^2": 1.0, "Mean probability": 0.9},
        }
        geometry = shapely.geometry.mapping(shapely.set_precision(ring, 0.1))
        features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    return features


def export_like_qupath(path, features, variant="default"):
    """Vertices become float32 with two decimals, and rings start elsewhere and are reversed."""
    exported = json.loads(json.dumps(features))
    for feature in exported:
        shape = shapely.geometry.shape(feature["geometry"])
        shape = shapely.transform(shape, lambda xy: xy.astype("f4").astype(float).round(2))
        feature["geometry"] = shapely.geometry.mapping(shape.normalize().reverse())
        properties = feature["properties"]
        if ":" in (name := properties.get("classification", {}).get("name", "")):
            properties["classification"] = {"names": name.split(":")}
        if variant == "without_measurements":
            del properties["measurements"]
        elif variant == "new_ids":
            feature["id"] = str(uuid.uuid4())
        elif variant == "0.3":
            del feature["id"]
            pairs = properties["measurements"].items()
            properties["measurements"] = [{"name": key, "value": value} for key, value in pairs]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": exported}))
    return path


@pytest.mark.parametrize("variant", ["default", "without_measurements", "new_ids", "0.3"])
@pytest.mark.parametrize("seed", range(3))
def test_only_corrected_regions_are_labels(tmp_path, variant, seed):
    features = list(map(mark_feature, create_predictions(seed)))
    path = export_like_qupath(tmp_path / "a.geojson", features, variant)
    assert is_prediction_file(path)
    with pytest.raises(InputError, match="holds predictions"):
        read_annotations(path)

    features[0]["properties"]["classification"] = {"name": "InSitu"}
    shell, hole = map(np.array, features[1]["geometry"]["coordinates"])
    shell[5] += 20
    features[1]["geometry"] = {"type": "Polygon", "coordinates": [shell.tolist(), hole.tolist()]}
    del features[3]["properties"]["classification"]
    annotations = read_annotations(export_like_qupath(path, features, variant))
    assert not is_prediction_file(path)
    assert [polygon.label for polygon in annotations.polygons] == ["InSitu", "Normal"]
    assert annotations.skipped_summary == "unchanged predictions (3)"


def test_predictions_without_checksums_are_recognized_by_name_and_measurements(tmp_path):
    features = create_predictions(0)
    features[0]["properties"]["classification"] = {"name": "InSitu"}
    del features[1]["properties"]["measurements"]  # as QuPath does when a polygon is edited
    annotations = read_annotations(export_like_qupath(tmp_path / "a.geojson", features))
    assert [polygon.label for polygon in annotations.polygons] == ["InSitu", "Normal"]


def test_regions_that_predict_writes_are_not_labels_after_export(predicted_slide, tmp_path):
    features = json.loads((predicted_slide[1] / "a.geojson").read_text())["features"]
    features[0]["properties"]["classification"] = {"name": "Corrected"}
    path = export_like_qupath(tmp_path / "a.geojson", features, "without_measurements")
    annotations = read_annotations(path)
    assert {polygon.label for polygon in annotations.polygons} == {"Corrected"}
    assert annotations.skipped_summary == f"unchanged predictions ({len(features) - 1})"
