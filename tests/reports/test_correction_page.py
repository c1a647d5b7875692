"""A user corrects a slide's map in the browser, with a mouse or by touch."""

import re
import urllib.parse

import pytest
from support.browser_session import PHONE, visit_page
from support.corrections import (
    DENSE_CORNERS,
    SPARSE_CORNERS,
    draw_region,
    predict_slides,
    start_view_process,
    to_viewport,
    update_map,
)

from bach_jax.io.correction_files import read_corrections
from bach_jax.workflows.view import serve_directory

POLYGON = [(80, 80), (430, 90), (420, 370), (90, 360)]
MARKUP = '<img src=x onerror="fail()">'


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return predict_slides(tmp_path_factory.mktemp("corrections"))


@pytest.fixture
def read_regions(directory):
    """Returns a function that lists the saved regions."""
    path = directory.parent / "slides/a.svs.corrections.geojson"
    path.unlink(missing_ok=True)
    return lambda: list(read_corrections(path).values())


@pytest.fixture
def url(directory, read_regions):
    with serve_directory(directory) as server:
        yield server.url + "a.html"


def get_results(page):
    return [page.get_text(selector) for selector in ("#prediction", "#classes", "#legend")]


def wait_for_labels(page, expected):
    page.wait_until(lambda: sorted(page.get_texts(".region-label")) == expected)


def test_draw_update_compare_save_and_undo(browser, url, read_regions, directory):
    with visit_page(browser, url) as page:
        before = get_results(page)
        draw_region(page, POLYGON)
        page.fill("#new-class", MARKUP)
        page.click("#add-class")
        update_map(page)
        (region,) = read_regions()
        assert region.label == MARKUP
        assert region.geometry.bounds == pytest.approx((80, 80, 430, 370), abs=4)
        after, map_box = get_results(page), page.get_box("#map")
        assert MARKUP in after[1] and MARKUP in after[2] and not page.find_all("img[src=x]")
        page.hover(to_viewport(page, (250, 220)))
        page.wait_for_text("#readout", f"{re.escape(MARKUP)} [6-9]\\d%")

        page.click("#show-before")
        assert get_results(page) == before and page.get_text("#model-notice").startswith("Before")
        assert page.get_box("#map") == map_box
        page.press("b")
        assert get_results(page) == after

        page.click("#save-model")
        page.wait_for_text("#correction-status", f"saved in {re.escape(str(directory))}/refit-")
        page.driver.refresh()
        page.wait_for_text("#model-notice", "1 region on 1 slide")
        assert get_results(page) == after
        page.click("#undo")
        page.wait_until(lambda: get_results(page) == before)
        assert read_regions() == [] and not page.is_visible("#model-notice")


def test_two_tabs_reshape_reclassify_and_delete(browser, url, read_regions):
    with visit_page(browser, url, missing="status of 422") as first:
        draw_region(first, DENSE_CORNERS, "sparse")
        second = first.open_tab(url)
        second.click("#draw-polygon")
        for point in [(580, 390), (950, 390), (950, 700), (580, 700)]:
            second.click(to_viewport(second, point))
        second.press("ENTER")
        second.click("#region-classes button", "dense")
        update_map(second)
        wait_for_labels(first, ["dense", "sparse"])
        first.wait_for_text("#model-notice", "2 regions")

        first.click(to_viewport(first, (250, 220)))
        first.drag(*(to_viewport(first, point) for point in [(70, 70), (120, 120), (220, 220)]))
        first.wait_for_text("#model-notice", "out of date")
        first.wait_until(lambda: read_regions()[0].geometry.area < 0.7 * 370 * 310)
        first.click("#region-classes button", "normal")
        wait_for_labels(second, ["dense", "normal"])

        first.click(to_viewport(first, (750, 550)))
        first.click("#delete-region")
        wait_for_labels(second, ["normal"])
        first.press("CONTROL", "z")
        wait_for_labels(second, ["dense", "normal"])

        draw_region(first, [(700, 30), (1000, 200)])
        first.wait_for_text("#correction-error", "not saved. The region is on glass")
        assert [region.label for region in read_regions()] == ["normal", "dense"]


def test_touch_draws_and_reshapes_on_a_phone(browser, url, read_regions):
    with visit_page(browser, url, screen=PHONE) as page:
        draw_region(page, POLYGON, "sparse", uses_touch=True)
        draw_region(page, SPARSE_CORNERS, "dense", uses_touch=True)
        update_map(page, uses_touch=True)
        assert read_regions()[1].geometry.bounds == pytest.approx((580, 390, 950, 700), abs=8)
        page.tap(to_viewport(page, (250, 220)))
        page.swipe(*(to_viewport(page, point) for point in [(80, 80), (140, 140), (220, 220)]))
        page.wait_until(lambda: read_regions()[0].geometry.area < 70_000)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_regions_survive_a_killed_server(chromium, directory, read_regions):
    failures = "ERR_CONNECTION|ERR_EMPTY_RESPONSE|status of 403"
    with (
        start_view_process(directory) as (process, url),
        visit_page(chromium, url + "a.html", failures) as page,
    ):
        draw_region(page, DENSE_CORNERS, "sparse")
        page.wait_until(lambda: [region.label for region in read_regions()] == ["sparse"])
        process.kill()
        process.wait()
        draw_region(page, SPARSE_CORNERS, "dense")
        port = urllib.parse.urlsplit(url).port
        page.wait_for_text("#correction-error", f"1 region NOT saved.* --port {port} ")
        with serve_directory(directory, port) as server:
            update_map(page.open_tab(server.url + "a.html"))
            page.wait_for_text("#correction-error", "All regions are saved")
        assert [region.label for region in read_regions()] == ["sparse", "dense"]


def test_saved_page_has_no_drawing_code(chromium, directory):
    assert "geoman" not in (directory / "a.html").read_text().lower()
    with visit_page(chromium, directory / "a.html") as page:
        assert page.is_visible("#map") and not page.is_visible("#corrections")
