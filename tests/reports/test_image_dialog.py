"""The dialog in which the index opens an image or a feature file, in a real browser."""

import shutil

import h5py
import numpy as np
import pytest
from support import generated_images
from support.browser import PINK, PURPLE, create_stained_image, predict_with_detector
from support.browser_session import visit_page
from support.common import read_csv
from support.viewer import capture_pixels, read_readout, to_screen_position

from bach_jax.config.loading import load_config
from bach_jax.core.errors import InputError
from bach_jax.io import bach
from bach_jax.reports import previews
from bach_jax.workflows.predict import predict
from bach_jax.workflows.train import train
from bach_jax.workflows.view import serve_directory


def test_image_opens_with_its_heat_map_and_its_own_probabilities(browser, predicted_directory):
    (row,) = [r for r in read_csv(predicted_directory / "predictions.csv") if "half" in r["file"]]
    with visit_page(browser, predicted_directory / "index.html") as page:
        page.click("#results a", "half.png")
        page.wait_for_text("#legend", "Invasive")
        for name in bach.CLASSES:
            separator = ", with probability " if name == row["prediction"] else " "
            expected = f"{name}{separator}{100 * float(row[f'p_{name}']):.1f}%"
            assert expected in page.get_text("#prediction")
        assert read_readout(page) == ([], [])
        assert to_screen_position(page, 0, 384)[1] - to_screen_position(page, 0, 0)[1] > 380

        with_heat_map = capture_pixels(page, 40, 200)[0, 0]
        page.press("h")
        assert page.get_text("#legend") == ""
        pixels = [capture_pixels(page, x, 200)[0, 0] for x in (40, 440)]
        np.testing.assert_allclose(pixels, [PURPLE, PINK], atol=24)
        assert with_heat_map[2] - pixels[0][2] > 15

        text = page.read_printed_text()
        assert "half.png" in text and "not for diagnosis" in text and "dark.tif" not in text
        assert (np.abs(page.capture_printed_page() - np.array(PINK)) < 24).all(2).sum() > 20_000
        page.press("ESCAPE")
        page.click("#results a", "half.png")
        page.find("dialog")
        page.driver.back()
        page.wait_until(lambda: not page.is_visible("dialog"))


def test_status_names_the_source_of_the_pixels(browser, run, tmp_path, monkeypatch):
    monkeypatch.setattr(previews, "MAX_PREVIEWS", 1)
    for name, width in (("a #1%.png", 64), ("b.tif", 128), ("c.png", 448)):
        pixels = create_stained_image((0, 0, width, 384), size=(512, 384))
        generated_images.save_image(tmp_path / "in" / name, pixels)
    output_directory = predict_with_detector(run, [tmp_path / "in"], tmp_path / "out")
    assert len(list(output_directory.glob(".pages/*.large.jpg"))) == 1

    def check_status(name, pattern):
        page.click("#results a", name)
        page.wait_for_text("#name", name)
        page.wait_for_text("#status", pattern)
        page.click("#close")

    with visit_page(browser, output_directory / "index.html") as page:
        check_status("a #1%.png", "original file")
        check_status("b.tif", "thumbnail")
    with visit_page(browser, "about:blank", missing=r"\.pages/") as page:
        with serve_directory(output_directory) as server:
            page.goto(server.url)
            check_status("b.tif", "Full resolution")
            (tmp_path / "in/c.png").unlink()
            check_status("c.png", "saved copy.*c.png has been moved or deleted")
        check_status("a #1%.png", "view has stopped")


def test_feature_files_get_a_tile_table_a_heat_map_and_patient_predictions(
    chromium, tmp_path, monkeypatch
):
    rng = np.random.default_rng(0)
    coords = 256 * np.argwhere(np.ones((8, 5))) + (5000, 3000)
    for index in range(12):
        label, features = ("normal", "tumor")[index % 2], rng.normal(size=(40, 8))
        features[7, :2] += 8 * (index % 2)
        (tmp_path / "in" / label).mkdir(parents=True, exist_ok=True)
        with h5py.File(tmp_path / "in" / label / f"P{index}_a.h5", "w") as file:
            file["features"] = features.astype(np.float32)
            if index != 3:
                file["coords"] = coords
    overrides = {"data.root": str(tmp_path / "in"), "split.by": "image", "split.folds": "2"}
    overrides |= {"split.fold": "0", "model.aggregator": "gated_attention", "train.members": "1"}
    monkeypatch.setattr("bach_jax.reports.run_report._plot_figures", lambda *_: {})
    run, output_directory = train(load_config("mil", overrides), tmp_path / "run"), tmp_path / "out"
    assert "aggregated by gated attention [1]" in (run.path / "methods.txt").read_text()
    predict(run.path, [tmp_path / "in"], output_directory, patient=r"(P\d+)_")
    assert (
        len(read_csv(output_directory / "patients.csv"))
        == len(list(output_directory.glob("*/*.tiles.csv")))
        == 12
    )
    strongest = max(
        read_csv(output_directory / "tumor/P1_a.tiles.csv"), key=lambda row: float(row["evidence"])
    )
    x, y = float(strongest["x"]), float(strongest["y"])

    with visit_page(chromium, output_directory / "index.html") as page:
        assert page.get_text("#summary").startswith("12 feature files")
        page.click("#results a", "P1_a.h5")
        assert page.get_text("#layers [aria-pressed=true]") == "Evidence"
        left, top = page.evaluate("previews[currentKey].origin")
        page.hover(to_screen_position(page, x - left, y - top))
        position, values = read_readout(page)
        assert values[0] == "Evidence 100%" and position == pytest.approx([x, y], abs=5)
        page.click("#heat-map-toggle")
        np.testing.assert_array_equal(capture_pixels(page, 640, 640)[0, 0], [215] * 3)
        page.click("#close")
        page.click("#results a", "P3_a.h5")
        page.wait_for_text("#prediction", "no coordinates")

    row_count = len(read_csv(output_directory / "predictions.csv"))
    predict(
        run.path, [tmp_path / "in/tumor/P1_a.h5", tmp_path / "in/normal/P0_a.h5"], output_directory
    )
    assert (
        len(read_csv(output_directory / "predictions.csv"))
        == len(list(output_directory.rglob("*.tiles.csv")))
        == row_count
    )
    with pytest.raises(InputError, match="holds the results of"):
        predict(
            run.path,
            [shutil.copy(tmp_path / "in/normal/P0_a.h5", tmp_path / "P1_a.h5")],
            output_directory,
        )
