import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import shapely
from support import slides
from support.common import copy_run_with_changes, create_quick_config, get_probabilities, read_csv
from support.detector import create_darkness_detector

import bach_jax
from bach_jax.core.errors import InputError
from bach_jax.images.prepared_image import PreparedImage
from bach_jax.images.tissue_mask import detect_tissue
from bach_jax.inference import slides as mapping
from bach_jax.inference.ensemble import Ensemble
from bach_jax.inference.slide_regions import SlideGrid
from bach_jax.io import bach, slide_files
from bach_jax.reports.slide_tables import trace_polygon
from bach_jax.workflows.evaluate import evaluate
from bach_jax.workflows.inputs import PredictOptions
from bach_jax.workflows.predict import predict
from bach_jax.workflows.train import train


def get_centers(rows):
    return np.array([(float(row["x"]), float(row["y"])) for row in rows])


def test_the_files_agree_with_each_other_and_with_python(run, predicted_slide):
    path, output_directory = predicted_slide
    tiles, (result,) = (
        read_csv(output_directory / "a.tiles.csv"),
        read_csv(output_directory / "predictions.csv"),
    )
    assert list(tiles[0]) == ["x", "y", "prediction", *(f"p_{name}" for name in run.classes)]
    features = json.loads((output_directory / "a.geojson").read_text())["features"]
    shapes = [shapely.geometry.shape(feature["geometry"]) for feature in features]
    names = [feature["properties"]["classification"]["name"] for feature in features]
    assert all(shape.is_valid for shape in shapes)
    for row, point in zip(tiles, shapely.points(get_centers(tiles)), strict=True):
        assert [n for n, s in zip(names, shapes, strict=True) if s.contains(point)] == [
            row["prediction"]
        ]
    for name in run.classes:
        cells = sum(row["prediction"] == name for row in tiles)
        area = float(result[f"area_mm2_{name}"])
        assert cells * 0.032**2 / 2 <= area <= cells * 0.032**2 + 1e-6  # some cells hold glass
        stated = [
            f["properties"]["measurements"]["Area mm^2"]
            for f in features
            if f["properties"]["classification"]["name"] == name
        ]
        assert sum(stated) == pytest.approx(area, abs=1e-5)

    prediction = bach_jax.load(run.path).predict(path)
    np.testing.assert_allclose(prediction.windows, get_probabilities(tiles), atol=1e-6)
    np.testing.assert_array_equal(prediction.centres, get_centers(tiles))
    assert prediction.label == result["prediction"]


def test_a_window_predicts_as_the_same_pixels_do_in_a_image(run, tmp_path):
    # Levels at whole factors share their pixel grid with the ROI, so the crops are the same.
    settings = run.settings.to_flat() | {"crops.fields": [32, 64, 256]}
    predictor = bach_jax.load(copy_run_with_changes(run, tmp_path / "run", settings=settings))
    pixels = slides.draw_section()
    tissue = detect_tissue(slides.write_svs(tmp_path / "a.svs", pixels), 0.5, 0.5)
    stain = predictor.pipeline.fit_stain(tissue.stain_sample)
    locations = tissue.compute_window_centers(predictor.pipeline.crops)[::9]
    on_slide = next(
        predictor.predict_inputs([PreparedImage(tissue.slide, stain, locations)])
    ).windows
    image_paths = [pixels[y - 128 : y + 128, x - 128 : x + 128] for x, y in locations.astype(int)]
    alone = predictor.predict_inputs(
        predictor.read(image_path)._replace(stain=stain) for image_path in image_paths
    )
    assert np.ptp(on_slide, axis=0).max() > 0.1
    np.testing.assert_allclose(on_slide, [item.probabilities for item in alone], atol=0.005)


def create_lesion_slide(scale=1):
    pixels = np.full((1024 * scale, 1536 * scale, 3), (235, 180, 215), np.uint8)
    pixels[600 * scale : 680 * scale, 1110 * scale : 1190 * scale] = (70, 40, 110)
    return pixels


@pytest.mark.parametrize(("scale", "windows"), [(1, "separate"), (2, "separate"), (1, "shared")])
def test_a_lesion_is_located_at_its_own_coordinates(tmp_path, scale, windows):
    path = slides.write_svs(tmp_path / "a.svs", create_lesion_slide(scale), str(0.5 / scale))
    prediction = create_darkness_detector(windows=windows).predict(path)
    assert (
        np.abs(prediction.centres[prediction.windows[:, 3].argmax()] / scale - (1150, 640)).max()
        <= 32
    )
    assert (
        np.abs(prediction.centres[prediction.windows.argmax(1) == 3] / scale - (1150, 640)).max()
        < 100
    )


def test_bounds_shift_the_table_but_not_what_qupath_reads(run, tmp_path, monkeypatch, without_page):
    import openslide

    stated = openslide.OpenSlide.properties.fget
    bounds = {
        f"openslide.bounds-{k}": v
        for k, v in {"x": "400", "y": "240", "width": "1536", "height": "1024"}.items()
    }
    predict(
        run.path,
        [slides.write_svs(tmp_path / "plain.svs", slides.draw_section())],
        tmp_path / "out",
    )
    monkeypatch.setattr("bach_jax.io.slide_files._TIFFFILE_VENDORS", ())  # use OpenSlide
    monkeypatch.setattr(
        openslide.OpenSlide, "properties", property(lambda s: {**stated(s), **bounds})
    )
    path = slides.write_svs(
        tmp_path / "a.svs", np.pad(slides.draw_section(), ((240, 40), (400, 40), (0, 0)))
    )
    predict(run.path, [path], tmp_path / "out")

    plain, shifted = (read_csv(tmp_path / f"out/{name}.tiles.csv") for name in ("plain", "a"))
    np.testing.assert_array_equal(get_centers(shifted) - (400, 240), get_centers(plain))
    assert (tmp_path / "out/a.geojson").read_text() == (tmp_path / "out/plain.geojson").read_text()

    counts = []
    for write, (x, y) in ((slides.write_qupath, (128, 128)), (slides.write_asap, (528, 368))):
        file = write(path, [("cords_smooth", slides.get_corners(x - 1, y - 1, 258, 258), [])])
        (tmp_path / "t.csv").write_text(f"slide,annotations\na.svs,{file.name}\n")
        counts.append(
            evaluate(run.path, tmp_path / "t.csv", tmp_path / "e")["windows"]["cords_smooth"]
        )
    assert counts == [25, 25]


@pytest.mark.parametrize("seed", range(20))
def test_polygons_are_valid_and_smooth_and_hold_exactly_their_cells(seed):
    mask = np.random.default_rng(seed).random((12, 15)) < (seed + 1) / 20
    cells = np.argwhere(np.ones_like(mask))[:, ::-1]
    grid = SlideGrid(np.eye(2)[mask.ravel().astype(int)], cells, 50, "ab")
    regions = [region for regions in grid.regions for region in regions]
    shapes = [trace_polygon(cells[region.windows]) for region in regions]
    for region, shape in zip(regions, shapes, strict=True):
        assert shape.is_valid and shape.geom_type == "Polygon"
        inside = np.flatnonzero(shapely.contains_xy(shape, cells + 0.5))
        np.testing.assert_array_equal(inside, region.windows)
        sides = np.diff(np.array(shape.exterior.coords) @ [1, 1j])
        assert np.abs(np.angle(sides[1:] / sides[:-1], deg=True)).max() < 50
    assert shapely.union_all(shapes).area > 0.99 * sum(shape.area for shape in shapes)
    sizes = [len(region.windows) for region in grid.regions[1]]
    assert (grid.regions[1][0].name, sizes) == ("b 1", sorted(sizes, reverse=True))


def test_a_lesion_decides_the_prediction_and_stray_windows_do_not(tmp_path):
    pixels = create_lesion_slide()
    predictor = create_darkness_detector(classes=bach.CLASSES)
    tiny = predictor.predict(slides.write_svs(tmp_path / "speck.svs", pixels))
    assert (tiny.label, tiny.review) == ("Normal", "")
    pixels[100:450, 100:450] = (70, 40, 110)  # 0.03 mm²
    small = predictor.predict(slides.write_svs(tmp_path / "small.svs", pixels))
    assert (small.label, small.review) == ("Normal", "mixed")
    pixels[100:800, 100:800] = (70, 40, 110)
    result = predictor.predict(slides.write_svs(tmp_path / "lesion.svs", pixels))
    assert (result.label, np.mean(result.windows.argmax(axis=1) == 3) < 0.5) == ("Invasive", True)


def test_a_missing_scale_is_asked_for_and_then_works(run, predicted_slide, tmp_path):
    bare = slides.write_svs(tmp_path / "a.svs", slides.draw_section(), None)
    with pytest.raises(InputError, match=r"does not state its µm/px\. Give it with --mpp"):
        predict(run.path, [bare], tmp_path / "out")
    in_pixels = copy_run_with_changes(run, tmp_path / "run", mpp=None)
    with pytest.raises(InputError, match="--run-mpp"):
        predict(in_pixels, [predicted_slide[0]], tmp_path / "out")
    predict(in_pixels, [bare], tmp_path / "out", 0.5, options=PredictOptions(run_mpp=0.5))
    assert read_csv(tmp_path / "out/a.tiles.csv") == read_csv(predicted_slide[1] / "a.tiles.csv")


def test_a_directory_resumes_and_continues_after_a_bad_file(
    run, predicted_slide, tmp_path, monkeypatch
):
    directory, output_directory = tmp_path / "in", tmp_path / "out"
    directory.mkdir()
    (directory / "a.svs").write_bytes(predicted_slide[0].read_bytes()[:90_000])
    for name in "bc":
        shutil.copy(predicted_slide[0], directory / f"{name}.svs")
    monkeypatch.setattr(mapping, "_BLOCKS_PER_PART", 2)
    parts, score_inputs = [], Ensemble.score_inputs

    def interrupt_once(self, inputs):
        for image, scores in score_inputs(self, inputs):
            parts.append(image.image.path.stem)
            if parts.count("c") == 2 and parts[-1] == "c":
                raise KeyboardInterrupt
            yield image, scores

    monkeypatch.setattr(Ensemble, "score_inputs", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        predict(run.path, [directory], output_directory)
    assert len(read_csv(output_directory / "predictions.csv")) == 1
    with pytest.raises(InputError, match=r"a\.svs is damaged"):
        predict(run.path, [directory], output_directory)
    assert parts.count("c") == parts.count("b") + 1 > 3
    assert [row["file"][-5:] for row in read_csv(output_directory / "predictions.csv")] == [
        "b.svs",
        "c.svs",
    ]
    assert read_csv(output_directory / "c.tiles.csv") == read_csv(output_directory / "b.tiles.csv")


def test_annotations_are_never_overwritten_nor_predictions_taken_for_them(
    run, predicted_slide, tmp_path
):
    path = shutil.copy(predicted_slide[0], tmp_path / "a.svs")
    annotation_path = slides.write_qupath(
        path, [("cords_smooth", slides.get_corners(*slides.TISSUE_BOXES[0]), [])]
    )
    before = annotation_path.read_text()
    with pytest.raises(InputError, match="would be lost"):
        predict(run.path, [path], tmp_path)
    assert annotation_path.read_text() == before
    shutil.copy(predicted_slide[1] / "a.geojson", annotation_path)
    with pytest.raises(InputError, match="annotation file of the same name"):
        evaluate(run.path, tmp_path, tmp_path / "out")


def test_a_real_jpeg_2000_slide(run, real_data, tmp_path):
    path = real_data / "slides/tcga-cr-7395-01a-01-ts1.svs"
    predict(run.path, [path], tmp_path, mpp=0.125)
    centers = get_centers(read_csv(tmp_path / f"{path.stem}.tiles.csv"))
    assert len(centers) > 20
    assert (centers < slide_files.open_slide(path).image_size).all()


def test_windows_spread_over_several_devices_give_the_same_table(run, predicted_slide, tmp_path):
    path, output_directory = predicted_slide
    command = [sys.executable, "-m", "bach_jax", "predict", run.path, path, "--out", tmp_path]
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "3"}
    subprocess.run(command, env={**os.environ, **devices}, check=True)
    tables = [
        get_probabilities(read_csv(directory / "a.tiles.csv"))
        for directory in (tmp_path, output_directory)
    ]
    np.testing.assert_allclose(*tables, atol=1e-5)


def test_a_slide_with_one_label_gets_one_prediction_from_every_command(tmp_path, without_page):
    for seed in range(4):
        pixels = np.tile(slides.draw_tissue("cords_smooth", seed), (2, 2, 1))
        if seed % 2:
            pixels[:384, :512] = slides.draw_tissue("nests_speckled", seed) // 2
        label = ("Normal", "Invasive")[seed % 2]
        slides.write_svs(tmp_path / f"in/{label}/{seed}.svs", pixels, "1")
        annotated = slides.write_svs(tmp_path / f"annotated/{seed}.svs", pixels, "1")
        slides.write_qupath(annotated, [(label, slides.get_corners(0, 0, 512, 384), [])])
    changes = {"data__mpp": None, "split__by": "image", "split__fold": 0, "stain__method": "none"}
    run = train(
        create_quick_config(tmp_path / "annotated", train__steps=60, **changes), tmp_path / "run"
    )
    evaluate(run.path, tmp_path / "in", tmp_path / "e")
    predict(run.path, [tmp_path / "in"], tmp_path / "p")

    tables = [read_csv(tmp_path / f"{name}/predictions.csv") for name in ("e", "p")]
    assert len(tables[0]) == 4
    for tested in tables[0]:
        rows = [next(r for r in table if r["file"].endswith(tested["file"])) for table in tables]
        prediction = bach_jax.load(run.path).predict(tmp_path / "in" / tested["file"])
        np.testing.assert_allclose(
            get_probabilities(rows), [prediction.probabilities] * 2, atol=1e-6
        )
        if (
            tested["label"] == "Invasive"
        ):  # its lesion makes the result, not the mean of its windows
            assert prediction.probabilities[1] > prediction.windows[:, 1].mean() + 0.02


def test_a_slides_low_margin_windows_are_scored_separately(tmp_path):
    pixels = create_lesion_slide()
    pixels[:, :700] = np.linspace((70, 40, 110), (235, 180, 215), 700)
    path = slides.write_svs(tmp_path / "a.svs", pixels)
    shared, separate = (
        create_darkness_detector(windows=w).predict(path) for w in ("shared", "separate")
    )
    assert not np.array_equal(shared.windows, separate.windows)
    np.testing.assert_array_equal(shared.windows.argmax(axis=1), separate.windows.argmax(axis=1))
