"""Operates the page of `bach-jax explore` with a mouse and by touch."""

import contextlib
import csv
import io
import re
import zipfile

import numpy as np
import pytest
from support.browser_session import PHONE, visit_page
from support.explorer_cohort import TILE_SIZE, get_colors, write_cohort

from bach_jax.workflows.explore import create_routes
from bach_jax.workflows.explorer import Explorer
from bach_jax.workflows.local_server import serve_routes


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    inputs = write_cohort(tmp_path_factory.mktemp("explore"))
    (inputs["features"] / "damaged.h5").write_bytes(b"truncated")
    return inputs


@pytest.fixture(scope="module")
def url(inputs):
    with serve_routes(create_routes(Explorer(**inputs))) as server:
        yield server.url


def get_points(page, condition="true"):
    """Return the viewport positions [points, 2] of the map's items that satisfy `condition`."""
    page.wait_for_paint()
    points = page.evaluate(f"scatter.items.filter(item => {condition}).map(({{x, y}}) => [x, y])")
    return np.add(points, page.get_box("#map canvas")[:2])


def get_lasso(points):
    """It ends on a point, which must not count as clicked."""
    (left, top), (right, bottom) = points.min(axis=0) - 8, points.max(axis=0) + 8
    return (left, top), (right, top), (right, bottom), (left, bottom), (left, top), points[0]


def wait_for_color(page, point, color):
    def has_color():
        x, y = np.multiply(point, page.evaluate("devicePixelRatio")).astype(int)
        return np.abs(page.capture_screen()[y, x] - color.astype(int)).max() < 8

    page.wait_until(has_color)


def get_tile_color(title):
    slide, row = re.fullmatch(r"s(\d+), tile (\d+)", title).groups()
    return get_colors(int(slide))[int(row)]


def get_center(page, selector):
    return np.reshape(page.get_box(selector), (2, 2)).mean(axis=0)


def test_a_neighbor_opens_in_its_slide(chromium, url):
    with visit_page(chromium, url) as page:
        page.wait_for_text("#sentence", r"more by hospital \(1.00\) than by label")
        page.wait_for_text("#caption", "t-SNE of all 144 tiles")
        page.click("#errors summary")
        assert "damaged.h5 is damaged" in page.get_text("#errors")
        page.click("#errors summary")

        slide, row = page.evaluate("[scatter.items[0].slide, scatter.items[0].row]")
        point = tuple(get_points(page)[0])
        wait_for_color(page, point, get_colors(slide)[row])  # the first item has a thumbnail
        page.click(point)
        page.wait_for_text("#export", "Export 24 tiles")
        assert page.get_text("#panel-title") == f"s{slide}, tile {row}"
        page.select_option("#scope", "other patients")
        page.wait_for_text("#export", "Export 24 tiles")
        others = {int(name[1:]) // 2 for name in page.get_texts(".item span:first-of-type")}
        assert slide // 2 not in others and {x % 2 for x in others} == {slide // 2 % 2}

        page.click(".item .link")
        title, center = page.get_text("#slide-title"), get_center(page, "#slide-map")
        wait_for_color(page, center, get_tile_color(title))
        left, _, right, _ = page.get_box("#slide-map path:last-child")
        assert TILE_SIZE <= right - left < 1.25 * TILE_SIZE  # marked, and at full resolution
        row = int(title[-1])
        page.click((center[0], center[1] + (TILE_SIZE if row < 3 else -TILE_SIZE)))
        page.click("#slide-neighbors")
        page.wait_for_text("#panel-title", f"{title[:-1]}{(row + 3) % 6}")


def test_coloring_selecting_and_exporting(browser, url, tmp_path):
    browser.browser.set_download_behavior(allowed=True, destination_folder=tmp_path)
    with visit_page(browser, url) as page:
        page.wait_for_text("#legend", r"normal \(72\)")
        page.select_option("#column", "age")
        page.wait_for_text("#legend", r"(?s)≤ 31.*≥ 41.*missing \(12\)")
        page.click("#legend button", "missing")
        page.wait_for_text("#panel-title", "12 tiles selected")
        page.select_option("#column", "hospital")
        page.wait_for_text("#legend", r"<b>B \(72\)")

        page.click("#lasso")
        page.drag(*get_lasso(get_points(page, "item.slide % 4 < 2")))
        page.wait_for_text("#panel-title", "72 tiles selected")
        page.click("#export")
        page.wait_until(lambda: zipfile.is_zipfile(tmp_path / "selection.zip"))
        with zipfile.ZipFile(tmp_path / "selection.zip") as archive:
            rows = list(csv.DictReader(io.StringIO(archive.read("selection.csv").decode())))
            assert {row["image"] for row in rows} == set(archive.namelist()) - {"selection.csv"}
        assert [row["hospital"] for row in rows] == ["A"] * 72

        page.click("#show-slides")
        page.wait_for_text("#caption", "24 slides")
        page.click(tuple(get_points(page)[0]))
        page.wait_for_text("#export", "Export 6 tiles")


def test_touch(browser, url):
    with visit_page(browser, url, screen=PHONE) as page:
        page.wait_for_text("#caption", "144 tiles")
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE.width
        page.evaluate("document.querySelector('.toolbar').scrollIntoView()")
        page.tap("#lasso")
        page.swipe(*get_lasso(get_points(page, "item.slide % 4 > 1")))
        page.wait_for_text("#panel-title", "72 tiles selected")

        width = np.ptp(get_points(page), axis=0).max()
        page.pinch(get_center(page, "#map"), 60, 150)
        page.wait_until(lambda: np.ptp(get_points(page), axis=0).max() > 2 * width)
        page.tap("#reset-view")
        page.tap(tuple(get_points(page)[0]))
        page.wait_for_text("#export", "Export 24 tiles")
        page.tap(".item .link")
        title = page.get_text("#slide-title")
        wait_for_color(page, get_center(page, "#slide-map"), get_tile_color(title))


def test_without_slides_or_a_table_and_after_the_server_stops(chromium, inputs):
    routes = create_routes(Explorer(inputs["features"], sample=20, seed=3))
    server_stack = contextlib.ExitStack()
    url = server_stack.enter_context(serve_routes(routes)).url
    with server_stack, visit_page(chromium, url, "net::ERR_CONNECTION") as page:
        page.wait_for_text("#caption", "20 of 144 tiles, .* seed 3")
        page.click(tuple(get_points(page)[0]))
        page.wait_for_text("#export", "Export 24 tiles")
        assert not page.is_visible("#thumbnails, #panel img, .item .link, #message")
        server_stack.close()
        page.click(".item button")
        page.wait_for_text("#message", "The server has stopped")
