"""A slide's page, through user interactions in a real browser."""

import dataclasses
import json
import re
import shutil

import numpy as np
import pytest
from selenium.webdriver import Keys
from support import slides
from support.browser import (
    DISTANT_LESION,
    LESION,
    PINK,
    PURPLE,
    SMALL_LESION,
    create_stained_image,
    predict_with_detector,
)
from support.browser_session import HIGH_DPI, LAPTOP, PHONE, visit_page
from support.common import read_csv
from support.detector import create_darkness_detector
from support.viewer import capture_pixels, get_zoom, read_readout, to_screen_position

from bach_jax.io import bach
from bach_jax.reports import slide_tiles
from bach_jax.reports.colors import get_class_colors
from bach_jax.workflows.view import serve_directory


@pytest.fixture
def lesion_page(predicted_directory):
    return predicted_directory / "deep/lesion.html"


@pytest.fixture
def windows(lesion_page):
    """The rows of the table of windows, by center."""
    rows = read_csv(lesion_page.with_suffix(".tiles.csv"))
    return {(round(float(row["x"])), round(float(row["y"]))): row for row in rows}


def format_values(row):
    return [f"{name} {round(100 * float(row[f'p_{name}']))}%" for name in bach.CLASSES]


def get_center(page, selector):
    return np.reshape(page.get_box(selector), (2, 2)).mean(axis=0).tolist()


def count_pixels(pixels, color):
    return int((np.abs(pixels.astype(int) - color).max(axis=2) < 20).sum())


def test_page_explains_its_prediction_and_jumps_to_its_targets(browser, lesion_page, windows):
    with visit_page(browser, lesion_page) as page:
        area = page.get_text("#regions td + td")
        assert re.search(f"is Invasive.*region Invasive 1 of {area} ", page.get_text("#prediction"))
        assert "based on a small area of tissue" in page.get_text("#review-flags")
        for center in list(windows)[3::90]:
            page.hover(to_screen_position(page, *center))
            assert read_readout(page)[1] == format_values(windows[center])

        initial_bounds = page.evaluate("viewer.map.getBounds().toBBoxString()")
        for button, (left, top, width, height) in (
            (("#regions button", "Invasive 2"), DISTANT_LESION),
            (("#prediction button",), LESION),
        ):
            page.click(*button)
            (x, y), values = read_readout(page)
            assert left < x < left + width and top < y < top + height
            assert values == format_values(windows[x, y])

        captions = page.get_texts("#hotspots button")
        percentages = [int(re.fullmatch(r"[A-I] Cancer (\d+)%", text)[1]) for text in captions]
        assert len(percentages) > 2 and percentages == sorted(percentages, reverse=True)
        for button, percentage in zip(page.find_all("#hotspots button"), percentages, strict=True):
            page.click(button)
            row = windows[tuple(read_readout(page)[0])]
            assert round(100 * (float(row["p_InSitu"]) + float(row["p_Invasive"]))) == percentage
        pixel_count = to_screen_position(page, 100, 0)[0] - to_screen_position(page, 0, 0)[0]
        left, _, right, _ = page.get_box("#scale-bar")
        assert page.get_text("#scale-bar") == "50 µm"
        assert right - left == pytest.approx(pixel_count, abs=1)

        # After a jump, the map has the keyboard.
        longitude = page.evaluate("viewer.map.getCenter().lng")
        page.press("ARROW_LEFT")
        page.wait_until(f"viewer.map.getCenter().lng < {longitude} - 79")
        page.press("SHIFT", "a")
        assert page.evaluate("viewer.map.getBounds().toBBoxString()") == initial_bounds


def test_readout_stays_on_its_marked_location_which_the_url_restores(browser, lesion_page):
    with visit_page(browser, lesion_page) as page:
        assert not page.is_visible("#readout-marker")
        page.click("#regions button", "Invasive 2")
        expected, zoom = read_readout(page), get_zoom(page)
        page.hover(to_screen_position(page, 1400, 500))
        assert read_readout(page)[1] != expected[1]
        page.click(".leaflet-control-zoom-in")
        assert (read_readout(page), get_zoom(page)) == (expected, zoom + 1)
        page.hover("#readout")
        assert read_readout(page) == expected
        position = to_screen_position(page, *expected[0])
        assert get_center(page, "#readout-marker") == pytest.approx(position, abs=1)

        page.click("#layers button", "Benign")
        x, y = expected[0]
        page.wait_until(lambda: page.driver.current_url.endswith(f"Benign#x={x}&y={y}&mpp=0.25"))
        other = page.open_tab(page.driver.current_url)
        assert (read_readout(other), get_zoom(other)) == (expected, zoom + 1)
        assert other.get_text("#layers [aria-pressed=true]") == "Benign"
        other.goto(other.driver.current_url.partition("#")[0] + "#x=512&y=448")
        other.wait_for_text("#readout", "x 512, y 448")


def test_each_layer_is_aligned_and_a_class_has_one_color(browser, lesion_page, windows):
    colors = dict(zip(bach.CLASSES, get_class_colors(bach.CLASSES), strict=True))
    with visit_page(browser, lesion_page) as page:
        swatches = page.evaluate(
            "[...document.querySelectorAll('.swatch')]"
            ".filter(swatch => swatch.parentNode.textContent.trim() == 'Normal')"
            ".map(swatch => getComputedStyle(swatch).backgroundColor)"
        )
        assert swatches == [f"rgb{tuple(colors['Normal'])}"] * 3  # button, legend and table
        page.find("#opacity").send_keys(Keys.END)
        for x, y, tissue in ((512, 512, PURPLE), (1216, 256, PINK)):
            for name in ("Normal", "Invasive"):
                page.click("#layers button", name)
                alpha = float(windows[x, y][f"p_{name}"])
                expected = alpha * np.array(colors[name]) + (1 - alpha) * np.array(tissue)
                np.testing.assert_allclose(capture_pixels(page, x, y)[0, 0], expected, atol=5)
            page.press("SHIFT", "h")
            np.testing.assert_allclose(capture_pixels(page, x, y)[0, 0], tissue, atol=4)
            assert "Probability of" not in page.get_text("#legend")


def test_marks_differ_and_remain_without_the_heat_map_and_in_print(browser, lesion_page):
    black, red = (0, 0, 0), (224, 0, 0)
    with visit_page(browser, lesion_page) as page:
        page.click("#regions button", "Invasive 2")
        page.press("a")
        page.press("h")
        assert page.get_texts("#legend > span") == [
            "Region that decides the prediction",
            "Selected",
        ]
        deciding, selected = capture_pixels(page, 128, 512, 80), capture_pixels(page, 1696, 576, 80)
        assert count_pixels(deciding, black) > 40 and not count_pixels(deciding, red)
        assert count_pixels(selected, red) > 20 and not count_pixels(selected, black)

        page.evaluate(
            "void (window.labels = [], CanvasRenderingContext2D.prototype.fillText = new Proxy("
            "CanvasRenderingContext2D.prototype.fillText,"
            "{apply: (f, context, values) => (labels.push(values[0]), f.apply(context, values))}))"
        )
        assert count_pixels(page.capture_printed_page(), PINK) > 20_000
        listed = page.get_texts("#regions button, #hotspots b")
        assert set(page.evaluate("labels")) == set(listed) > {"Invasive 1", "Invasive 2", "A"}


def test_touch_pans_zooms_and_reads_a_window_on_a_phone(browser, lesion_page, windows):
    with visit_page(browser, lesion_page, screen=PHONE) as page:
        page.tap("#regions button", "Invasive 1")
        assert page.get_box("#map")[1] >= 0 and page.get_box("#legend")[3] <= PHONE.height + 1
        assert page.get_box("#readout")[1] >= page.get_box("#map")[3]
        zoom, (x, y) = get_zoom(page), get_center(page, "#map")
        page.pinch((x, y), 80, 160)
        page.wait_until(lambda: get_zoom(page) == pytest.approx(zoom + 1, abs=0.05))
        start = to_screen_position(page, 512, 512)
        page.swipe((x, y), (x + 30, y + 20), (x + 60, y + 40))
        moved = np.subtract(to_screen_position(page, 512, 512), start)
        assert moved.tolist() == pytest.approx([60, 40], abs=8)
        page.tap(to_screen_position(page, 448, 448))
        page.wait_until(lambda: read_readout(page)[0] == pytest.approx([448, 448], abs=3))
        assert read_readout(page)[1] == format_values(windows[448, 448])
        assert page.is_visible("#readout-marker")


def test_layer_choices_carry_over_to_the_next_slide_and_image(browser, predicted_directory):
    def read_choices(page):
        return page.evaluate(
            "[viewer.controls.layer?.name, getElement('opacity').value,"
            " getElement('heat-map-toggle').checked]"
        )

    with visit_page(browser, predicted_directory / "deep/lesion.html") as page:
        page.click("#layers button", "InSitu")
        page.find("#opacity").send_keys(Keys.END)
        page.press("h")
        page.click("#next-slide")  # half.png is in between
        page.wait_for_text("h1", "small.svs")
        assert read_choices(page) == ["InSitu", "1", False]
        page.press("SHIFT", "p")
        page.wait_for_text("#name", "half.png")
        page.wait_until(lambda: read_choices(page) == ["InSitu", "1", False])
        page.press("SHIFT", "n")
        page.wait_for_text("h1", "small.svs")
        assert read_choices(page) == ["InSitu", "1", False]


def test_links_are_updated_when_slides_are_added_and_the_directory_moves(
    chromium, run, predicted_directory, tmp_path
):
    moved = shutil.copytree(predicted_directory, tmp_path / "moved")
    before = (moved / "small.html").read_bytes()
    (moved / "predictions.csv").unlink()
    path = slides.write_svs(tmp_path / "new.svs", create_stained_image((0, 0, 1536, 1024)))
    predict_with_detector(run, [path], moved)
    assert (moved / "small.html").read_bytes() == before
    # Deleting the table removed the assets of the images.
    assert len(list(moved.glob(".pages/*.jpg"))) == 4
    with visit_page(chromium, moved / "small.html") as page:
        assert page.get_text("#position") == "3 of 4"
        for name in ("lesion.svs", "new.svs"):
            page.click("#previous")
            page.wait_for_text("h1", name)

    standalone_page = shutil.copy(moved / "small.html", tmp_path / "alone.html")
    with visit_page(chromium, standalone_page, missing="links.js") as page:
        assert not page.is_visible("nav")
        page.press("h")
        np.testing.assert_allclose(capture_pixels(page, 1000, 800)[0, 0], PINK, atol=4)


@pytest.fixture(scope="module")
def large_slide_directory(run, tmp_path_factory):
    """A slide with more tissue than its page can embed. It is a.svs, beside the directory."""
    directory = tmp_path_factory.mktemp("large")
    pixels = create_stained_image((128, 128, 384, 384), size=(3072, 1024))
    pixels[:, np.arange(3072) % 4 < 2] -= 30  # stripes, which the overview averages away
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slide_tiles, "_MAX_TILES", 5)
        patch.setattr(slide_tiles, "_MAX_COARSE_TILES", 1)
        path = slides.write_svs(directory / "a.svs", pixels)
        return predict_with_detector(run, [path], directory / "out")


def measure_contrast(page, x, y):
    page.evaluate(f"void viewer.map.setView([{-y}, {x}], 0)")
    return np.ptp(capture_pixels(page, x, y + 20, 12)[6, :, 1])


def test_large_slide_has_fine_tiles_at_hotspots_and_everywhere_when_served(
    browser, large_slide_directory
):
    with visit_page(browser, large_slide_directory / "a.html") as page:
        assert "bach-jax view" in page.get_text("#status")
        assert all(page.get_box(name)[3] <= LAPTOP.height for name in ("#legend", "#status"))
        page.press("h")
        assert measure_contrast(page, 320, 320) > 20 and measure_contrast(page, 2800, 700) < 8

    missing = "ERR_CONNECTION_|ERR_EMPTY_RESPONSE"  # once the server has stopped
    with visit_page(browser, "about:blank", missing, screen=HIGH_DPI) as page:
        with serve_directory(large_slide_directory) as server:
            page.goto(server.url + "a.html")
            # A tile of 256 pixels is enlarged by at most 1.2 in device pixels.
            left, _, right, _ = page.get_box(".leaflet-tile-loaded")
            assert 0.6 < HIGH_DPI.pixel_ratio * (right - left) / 256 <= 1.2
            page.goto(server.url + "a.html?heat-map=off#x=2800&y=700")
            page.wait_for_text("#status", "Full resolution")
            assert measure_contrast(page, 2800, 700) > 20 and measure_contrast(page, 500, 320) > 20
            inside, outside = (capture_pixels(page, x, 320)[0, 0, 0] for x in (509, 515))
            assert inside < 100 < outside
        page.evaluate("void viewer.map.setView([-500, 1600], 0)")
        page.wait_for_text("#status", "embedded tiles.*view has stopped")


def test_served_page_names_a_moved_slide(chromium, large_slide_directory, request):
    path = large_slide_directory.with_name("a.svs")
    moved = path.rename(path.with_name("moved.svs"))
    request.addfinalizer(lambda: moved.rename(path))
    with (
        serve_directory(large_slide_directory) as server,
        visit_page(chromium, server.url + "a.html?heat-map=off", missing="slide.json") as page,
    ):
        page.wait_for_text("#status", "a.svs has been moved or deleted")
        assert measure_contrast(page, 320, 320) > 20


def create_evidence_detector():
    """A detector whose evidence, like that of a multiple-instance model, is the dark tissue."""
    predictor = create_darkness_detector(bach.CLASSES)
    pool_scores = predictor.pool_scores

    def add_evidence(bag):
        (prediction,) = pool_scores(bag)
        (fold,) = prediction.fold_scores
        fold = fold._replace(bag=prediction.probabilities, evidence=fold.windows[:, 3] ** 4)
        return [dataclasses.replace(prediction, fold_scores=[fold])]

    predictor.pool_scores = add_evidence
    return predictor


def test_slide_with_evidence_shows_it_and_lists_no_lesion(chromium, run, tmp_path):
    path = slides.write_svs(tmp_path / "a.svs", create_stained_image(SMALL_LESION))
    output_directory = predict_with_detector(
        run, [path], tmp_path / "out", predictor=create_evidence_detector()
    )
    strongest = max(
        read_csv(output_directory / "a.tiles.csv"), key=lambda row: float(row["evidence"])
    )
    assert float(strongest["evidence"]) == 1
    features = json.loads((output_directory / "a.geojson").read_text())["features"]
    assert [item["properties"]["name"] for item in features] == ["Evidence 1"]
    assert not any("area" in column for column in read_csv(output_directory / "predictions.csv")[0])
    with visit_page(chromium, output_directory / "a.html") as page:
        assert page.get_texts("#layers button") == ["Evidence", *bach.CLASSES]
        assert not page.is_visible("#regions")
        page.click("#hotspots button")
        position, values = read_readout(page)
        assert (position, values[0]) == ([float(strongest[axis]) for axis in "xy"], "Evidence 100%")
