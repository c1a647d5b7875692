"""The report's lists of patients and images, through user interactions in a real browser."""

import dataclasses

import numpy as np
import pytest
from support.browser_session import PHONE, visit_page
from support.fake_results import create_fake_evaluation
from support.pages import read_column, select_filter, visit_report

from bach_jax.reports.run_report import write_evaluation_report

CLASSES = ["fat", "stroma"]
SEARCH_BOX = "#thumbnails + .table-tools input"


@pytest.fixture(scope="module")
def report(run, tmp_path_factory):
    """A report on the patients 12 to 17, with two errors and two flagged images."""
    evaluation, read_source = create_fake_evaluation(run, CLASSES, 18)
    flags = {4: ("unfamiliar", "uncertain"), 9: ("uncertain",)}
    results = [
        dataclasses.replace(
            result,
            patient=str(12 + index // 3),
            probabilities=np.roll([0.6 + index / 50, 0.4 - index / 50], result.label + is_error),
            review_flags=flags.get(index, ()),
        )
        for index, result in enumerate(evaluation.results)
        for is_error in [index in (6, 16)]
    ]
    directory = tmp_path_factory.mktemp("report")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bach_jax.reports.run_report._plot_figures", lambda *_: {})
        evaluation = dataclasses.replace(evaluation, results=results)
        write_evaluation_report(directory, evaluation, read_source, read_source)
    return directory / "report.html"


def list_indices(page, selector="#images td:first-child"):
    return [int(text[len("scans/tile_") : -len(".png")]) for text in page.get_texts(selector)]


def test_search_filters_and_order_select_images_and_printing_says_so(browser, report):
    with visit_report(browser, report) as page:
        assert list_indices(page)[:4] == [16, 6, 4, 9] and len(list_indices(page)) == 18
        assert page.get_texts("#flag-descriptions dt") == ["unfamiliar", "uncertain"]
        text = page.read_printed_text()
        assert "The other 14 are printed only" in text and "tile_17.png" not in text
        for query, expected in {"14": [6, 7, 8], "flagged": [4, 9], "ERROR": [16, 6]}.items():
            page.fill(SEARCH_BOX, query)
            assert list_indices(page) == expected
        page.fill(SEARCH_BOX, "")

        # Two filters list one cell of the confusion matrix.
        select_filter(page, "Label", "fat")
        select_filter(page, "Prediction", "fat")
        assert sorted(list_indices(page)) == [0, 1, 2, 7, 8, 12, 13, 14]
        page.click("#patients tbody button", "17")
        assert list_indices(page) == list_indices(page, "#thumbnails .muted") == [16, 15, 17]
        assert page.find(SEARCH_BOX).get_property("value") == ""
        text = page.read_printed_text()
        assert "Filtered to 3 of 18 rows. Patient: 17." in text and "tile_17.png" in text

        select_filter(page, "Patient", "all")
        for expected in (list(range(18)), list(range(18))[::-1]):
            page.click("#images th button", "Confidence")
            assert list_indices(page) == expected
        page.click("#images th button", "Review flag")
        assert read_column(page, "images", 7)[:3] == ["uncertain", "unfamiliar uncertain", ""]
        page.click("#patients th button", "Flagged")
        assert read_column(page, "patients", 7)[:3] == ["1", "1", "0"]


def test_a_correct_image_opens_zooms_prints_and_closes_with_back(browser, report):
    with visit_page(browser, report) as page:
        page.click("#patients tbody button", "12")
        page.click("#images tbody button", "tile_0.png")
        page.wait_until("document.querySelector('#views .tissue').naturalWidth == 256")
        assert page.get_text("#prediction").startswith("fat, predicted as fat (0.60)")
        heat_map = page.find("#views .heat-map")
        assert not heat_map.is_displayed() and not page.find("#legend").is_displayed()
        page.press("SHIFT", "h")
        assert heat_map.is_displayed() and page.get_box(heat_map) == page.get_box("#views .tissue")
        assert len(page.get_text("#legend-min")) == len(page.get_text("#legend-max"))
        page.press("ARROW_RIGHT")
        assert page.get_text("#file-name") == "scans/tile_1.png"
        page.wait_until("document.querySelector('#views figure').style.length")
        text = page.read_printed_text()
        assert "tile_1.png" in text and "not for diagnosis" in text and "Methods" not in text
        assert page.capture_printed_page().mean() < 240

        left, _, right, _ = page.get_box("#views .tissue")
        page.click("#views div")
        zoomed_left, _, zoomed_right, _ = page.get_box("#views .tissue")
        assert zoomed_right - zoomed_left == pytest.approx(3 * (right - left))
        page.driver.back()
        page.wait_until(lambda: not page.is_visible("#viewer"))
        assert list_indices(page) == [0, 1, 2]


def test_touch_opens_zooms_and_pans_an_image(browser, report):
    with visit_page(browser, report, screen=PHONE) as page:
        page.tap("#thumbnails button")
        page.wait_until("document.querySelector('#views figure')?.style.length")
        page.tap("#views div")
        left, top, _, _ = page.get_box("#views .zoomed")
        start = page.get_box("#views .tissue")[0]
        page.swipe((left + 150, top + 100), (left + 100, top + 100), (left + 50, top + 100))
        assert page.get_box("#views .tissue")[0] > start + 100
        page.tap("#close")
        page.wait_until(lambda: not page.is_visible("#viewer"))
