"""The routes of `view` that save regions, refit the model and save it."""

import base64
import contextlib
import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import openslide
import pytest
import shapely
from support import slides
from support.common import get_probabilities, read_csv
from support.corrections import DENSE_CORNERS, RUN, SPARSE_CORNERS, predict_slides

import bach_jax
from bach_jax.core.errors import InputError
from bach_jax.features.batching import BatchedProgram
from bach_jax.features.store import FeatureStore
from bach_jax.io.annotations import read_annotations
from bach_jax.reports.colors import get_class_colors
from bach_jax.reports.page_files import read_input_files
from bach_jax.workflows.local_server import create_app
from bach_jax.workflows.predict import predict
from bach_jax.workflows.refit_session import RefitSession
from bach_jax.workflows.view import open_routes


class Page:
    """Makes the requests of one slide's page."""

    def __init__(self, client, directory, name):
        (key,) = (key for key, x in read_input_files(directory).items() if x.path.name == name)
        self._client, self._url = client, f"http://127.0.0.1/token/.corrections/{key}"

    def post(self, path, **body):
        return self._client.post(f"{self._url}/{path}", json=body)

    def draw(self, label, corners, region_id="first"):
        return self.post("regions", id=region_id, replacement=create_region(label, corners))

    def get_status(self):
        """Waits until the worker is idle."""
        deadline = time.monotonic() + 300
        while (status := self._client.get(f"{self._url}/status").json)["isBusy"]:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        assert not status["error"]
        return status

    def update(self):
        self.post("update")
        return self.get_status()


@contextlib.contextmanager
def open_pages(directory, *names, run_path=None):
    with open_routes(directory, run_path) as routes:
        client = create_app(routes, "token").test_client()
        yield [Page(client, directory, name) for name in names or ["a.svs"]]


def create_region(label, corners):
    shape = shapely.box(*corners[0], *corners[1]) if len(corners) == 2 else shapely.Polygon(corners)
    return {"label": label, "geometry": shapely.geometry.mapping(shape)}


def get_bounds(region):
    return shapely.geometry.shape(region["geometry"]).bounds


def get_percentages(status):
    values = np.frombuffer(base64.b64decode(status["results"]["grid"]["percentages"]), np.uint8)
    return values.reshape(-1, len(status["results"]["classConfig"]["classes"]))


def compute_percentages(run_path, slide):
    prediction = bach_jax.load(run_path).predict(slide)
    return 100 * prediction.windows[np.lexsort(prediction.centres.T)]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def deny_writing(monkeypatch, *directories):
    """Permission bits do not restrict root, as which CI runs."""
    access = os.access
    monkeypatch.setattr(
        os, "access", lambda x, *a, **k: x not in directories and access(x, *a, **k)
    )


@pytest.fixture(scope="module")
def shared_directory(tmp_path_factory):
    return predict_slides(tmp_path_factory.mktemp("corrections"), ("a", "b"))


@pytest.fixture
def directory(shared_directory):
    """The predictions of a.svs and b.svs. Files that a test adds are deleted afterwards."""
    root = shared_directory.parent
    initial_paths = set(root.rglob("*"))
    yield shared_directory
    for path in sorted(set(root.rglob("*")) - initial_paths, reverse=True):
        path.rmdir() if path.is_dir() else path.unlink()


def test_saved_model_is_that_of_refit_and_gives_the_displayed_maps(directory, monkeypatch):
    inputs = directory.parent / "slides"
    ring = slides.get_corners(*SPARSE_CORNERS[0], 200, 200)
    slides.write_imagescope(inputs / "a.svs", [("Dense", ring, []), ("Sparce", ring[::-1], [])])
    initial_files = read_files(directory.parent)
    with open_pages(directory, "a.svs", "b.svs") as (first, second), monkeypatch.context() as patch:
        patch.delattr(BatchedProgram, "run")  # nothing is encoded again
        assert first.post("open").json["annotations"]["name"] == "a.xml"
        first.draw("Crowded", DENSE_CORNERS)
        second.draw("DENSE", SPARSE_CORNERS)
        second.draw("", DENSE_CORNERS, "unclassified")
        assert first.get_status()["isStale"]
        statuses = [first.update(), second.get_status()]
        expected = {"regionCount": 2, "slideCount": 2, "isStale": False}
        expected |= {"annotationFiles": ["a.xml"], "ignoredLabels": ["Sparce"]}
        assert statuses[1].items() >= expected.items()
        assert first.post("save", version="earlier").status_code == 409
        (directory / "refit-1").mkdir()
        saved = Path(first.post("save", version=statuses[0]["version"]).json["path"])
    assert saved == directory / "refit-2"
    assert read_files(directory.parent).items() >= initial_files.items()

    reference = directory.parent / "reference"
    bach_jax.refit(RUN, inputs, reference, labels="Sparce=")
    for status, slide in zip(statuses, (inputs / "a.svs", inputs / "b.svs"), strict=True):
        actual = compute_percentages(saved, slide)
        # `refit` pools other groups of windows, which can change a float16 feature's last bit.
        np.testing.assert_allclose(actual, compute_percentages(reference, slide), atol=0.05)
        np.testing.assert_allclose(get_percentages(status), actual, atol=0.6)
    assert 3 in get_percentages(statuses[0]).argmax(axis=1)  # the new class


def test_removing_a_region_restores_the_earlier_map(directory):
    with open_pages(directory) as (page,):
        page.draw("sparse", DENSE_CORNERS)
        expected = page.update()["results"]
        page.draw("dense", SPARSE_CORNERS, "second")
        assert page.update()["results"] != expected
        page.post("regions", id="second", expected=create_region("dense", SPARSE_CORNERS))
        assert page.update()["results"] == expected
        page.post("regions", id="first", expected=create_region("sparse", DENSE_CORNERS))
        status = page.update()
        assert "version" not in status and not status["isStale"]


def test_new_classes_may_resemble_other_classes(directory):
    with open_pages(directory) as (page,):
        assert page.post("class", name=" Sparse").json == {"name": "sparse", "similar": None}
        assert page.post("class", name="Sparce").json == {"name": "Sparce", "similar": "sparse"}
        page.draw("Sparce", DENSE_CORNERS)
        page.draw("a=b, c", SPARSE_CORNERS, "second")
        assert page.update()["results"]["classConfig"]["classes"][3:] == ["a=b, c", "Sparce"]


@pytest.mark.parametrize(
    ("label", "corners", "message"),
    [
        ("dense", [(-300, -300), (-10, -10)], "outside the slide"),
        ("dense", [(100, 100), (200, 200), (300, 300)], "no area"),
        ("dense", [(700, 10), (1000, 200)], "on glass"),
        ("dense", [(0, 201), (1024, 202)], "at least"),
        ("x" * 61, DENSE_CORNERS, "1 to 60"),
        ("a\0", DENSE_CORNERS, "printable"),
        ("Ignore*", DENSE_CORNERS, "cannot end in *"),
    ],
)
def test_unusable_region_is_rejected_with_its_reason(directory, label, corners, message):
    with open_pages(directory) as (page,):
        response = page.draw(label, corners)
        assert response.status_code == 422 and message in response.text
        assert page.get_status()["regions"] == {}


def test_region_smaller_than_a_cell_labels_its_cell(directory):
    with open_pages(directory) as (page,):
        page.draw("Crowded", [(201, 201), (202, 202)])
        assert (get_percentages(page.update()).argmax(axis=1) == 3).any()


def test_outline_is_repaired_and_clipped(directory):
    with open_pages(directory) as (page,):
        page.draw("dense", [(-100, 0), (400, 400), (400, 0), (-100, 400)])
        region = page.get_status()["regions"]["first"]
    assert shapely.geometry.shape(region["geometry"]).is_valid
    assert get_bounds(region) == (0, 0, 400, 400)


def test_two_servers_and_a_later_prediction_keep_all_regions(directory):
    with open_pages(directory) as (first,), open_pages(directory) as (second,):
        first.draw("dense", DENSE_CORNERS)
        second.draw("sparse", SPARSE_CORNERS, "second")
        assert second.draw("normal", DENSE_CORNERS).status_code == 422
        predict(directory.parent / "run", [directory.parent / "slides"], directory)
        assert first.get_status()["regions"].keys() == {"first", "second"}


def test_regions_of_a_read_only_slide_are_saved_with_the_results(directory, monkeypatch):
    inputs, name = directory.parent / "slides", "a.svs.corrections.geojson"
    with open_pages(directory) as (page,):
        page.draw("dense", SPARSE_CORNERS)
        initial_files = read_files(inputs)
        deny_writing(monkeypatch, inputs)
        page.draw("Crowded", DENSE_CORNERS, "second")
        assert read_files(inputs) == initial_files
        assert [p.label for p in read_annotations(directory / name).polygons] == [
            "dense",
            "Crowded",
        ]
        deny_writing(monkeypatch, directory)
        assert "read-only" in page.post("open").json["refusal"]
    output = directory.parent / "refitted"
    bach_jax.refit(RUN, inputs / "a.svs", output, corrections=directory)
    assert "Crowded" in bach_jax.load(output).classes


def test_missing_features_are_encoded_with_progress(directory, monkeypatch):
    tasks = []
    monkeypatch.setattr(FeatureStore, "load", lambda *_: None)
    monkeypatch.setattr(RefitSession, "_report_task", lambda _, task, **__: tasks.append(task))
    with open_pages(directory) as (page,):
        page.post("open")
        page.get_status()
    assert tasks[-1] == "The features of a.svs are not in the cache. Encoding them again: 100%"


def test_moved_model_is_reported_and_can_be_given(tmp_path):
    directory, moved = (
        predict_slides(tmp_path, run=RUN.with_name("dense_probe_pack")),
        tmp_path / "moved",
    )
    (tmp_path / "run").rename(moved)
    with open_pages(directory) as (page,):
        assert "--run" in page.post("open").json["refusal"]
    with open_pages(directory, run_path=moved) as (page,):
        page.draw("sparse", DENSE_CORNERS)
        assert page.update()["results"]
    with pytest.raises(InputError, match="is not the model that made these predictions"):
        bach_jax.view(directory, run=RUN.with_name("linear_probe"))
    predict(moved, [tmp_path / "slides"], directory)
    with open_pages(directory) as (page,):
        assert "refusal" not in page.post("open").json


def test_model_without_stored_features_encodes_only_on_request(tmp_path, monkeypatch):
    with open_pages(predict_slides(tmp_path, run=RUN.with_name("linear_probe"))) as (page,):
        with monkeypatch.context() as patch:
            patch.delattr(BatchedProgram, "run")
            page.post("open")
            page.get_status()
        page.draw("Crowded", DENSE_CORNERS)
        actual, slide = get_percentages(page.update()), tmp_path / "slides/a.svs"
    bach_jax.refit(tmp_path / "run", slide, tmp_path / "reference")
    np.testing.assert_allclose(actual, compute_percentages(tmp_path / "reference", slide), atol=0.6)


def test_model_that_cannot_be_refitted_says_why(tmp_path):
    with open_pages(predict_slides(tmp_path, run=RUN.with_name("mil_slides"))) as (page,):
        assert "learned from bags" in page.post("open").json["refusal"]


def test_coordinates_start_at_the_scanned_area(tmp_path, monkeypatch):
    stated = openslide.OpenSlide.properties.fget
    bounds = {"x": "48", "y": "32", "width": "960", "height": "720"}
    bounds = {f"openslide.bounds-{key}": value for key, value in bounds.items()}
    monkeypatch.setattr("bach_jax.io.slide_files._TIFFFILE_VENDORS", ())  # use OpenSlide
    monkeypatch.setattr(
        openslide.OpenSlide, "properties", property(lambda s: {**stated(s), **bounds})
    )
    slide, directory = slides.write_svs(tmp_path / "a.svs", slides.draw_section()), tmp_path / "out"
    predict(RUN, [slide], directory)
    slides.write_imagescope(slide, [("dense", slides.get_corners(148, 132, 100, 100), [])])
    with open_pages(directory) as (page,):
        (geometry,) = page.post("open").json["annotations"]["geometries"]
        page.draw("dense", DENSE_CORNERS)
    assert get_bounds({"geometry": geometry}) == (100, 100, 200, 200)  # ImageScope's has no bounds
    (feature,) = json.loads(Path(f"{slide}.corrections.geojson").read_text())["features"]
    assert get_bounds(feature) == (70, 70, 440, 380)


def test_regions_on_a_core_are_saved_in_the_coordinates_of_its_slide(directory):
    root = directory.parent / "tma"
    root.mkdir()
    shutil.copy(directory.parent / "slides/a.svs", root)
    features = [
        {**create_region("", corners), "properties": {"objectType": "tmaCore", "name": name}}
        for name, corners in {
            "A-1": [(48, 48), (464, 400)],
            "A-2": [(560, 368), (976, 720)],
        }.items()
    ]
    (root / "a.geojson").write_text(json.dumps(features))
    (root / "cores.csv").write_text("slide,core,patient\na.svs,A-1,P1\na.svs,A-2,P2\n")
    predict(RUN, [root / "cores.csv"], root / "out")
    with open_pages(root / "out", "a.svs#A-1", "a.svs#A-2") as (first, second):
        second.draw("Crowded", [(20, 20), (400, 330)])
        status = second.update()
        assert first.get_status()["regions"] == {}
        saved = Path(second.post("save", version=status["version"]).json["path"])
    assert get_bounds(status["regions"]["first"]) == (20, 20, 400, 330)
    predict(saved, [root / "cores.csv"], root / "refitted")
    rows = read_csv(root / "refitted/a/A-2.tiles.csv")
    rows.sort(key=lambda row: (float(row["y"]), float(row["x"])))
    np.testing.assert_allclose(get_percentages(status), 100 * get_probabilities(rows), atol=0.6)
    assert np.median(get_percentages(status)[:, 3]) > 50  # the new class
    (feature,) = json.loads((root / "a.svs.corrections.geojson").read_text())["features"]
    assert get_bounds(feature) == (580, 388, 960, 698)


@pytest.mark.parametrize("classes", [["Normal", "InSitu", "Invasive"], ["a", "b"], ["Benign", "b"]])
def test_new_class_keeps_the_colors_of_the_others(classes):
    *colors, new_color = get_class_colors([*classes, "Necrosis"])
    assert colors == get_class_colors(classes) and new_color not in colors
