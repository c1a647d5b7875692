"""The index of `predict`, through user interactions in a real browser."""

from support import generated_images, slides
from support.browser import LESION, create_stained_image, predict_with_detector
from support.browser_session import visit_page
from support.common import read_csv
from support.pages import check_layout, select_filter

from bach_jax.workflows.view import serve_directory

NAMES = ["dark.tif", "deep/lesion.svs", "half.png", "small.svs", "Invasive/index.svs"]


def list_file_names(page):
    return page.get_texts("#results a")


def test_index_links_every_page_in_priority_order(browser, predicted_directory):
    with visit_page(browser, predicted_directory / "index.html") as page:
        assert list_file_names(page) == NAMES
        page.wait_until("[...document.images].every(image => image.naturalWidth == 128)")
        page.click("#results a")
        for name in NAMES:
            page.wait_for_text("h1, #name", name.rpartition("/")[2])
            assert page.is_visible("#prediction")
            if name != NAMES[-1]:
                page.click("#next")
        assert not page.is_visible("#next")
        page.click("#index")
        page.wait_until(lambda: list_file_names(page) == NAMES)


def test_search_filters_and_order_apply_and_are_restored(browser, predicted_directory):
    rows = read_csv(predicted_directory / "predictions.csv")

    def select_names(condition):
        files = tuple(row["file"] for row in rows if condition(row))
        return [name for name in sorted_names if any(file.endswith(name) for file in files)]

    with visit_page(browser, predicted_directory / "index.html") as page:
        page.click("th button", "File")
        sorted_names = list_file_names(page)
        assert sorted_names == sorted(NAMES, key=str.lower)
        invasive_names = select_names(lambda row: row["prediction"] == "Invasive")
        assert "Invasive/index.svs" not in invasive_names
        for query, expected in {
            "mixed": ["small.svs"],
            "flagged": select_names(lambda row: row["review"]),
            "invasive": invasive_names,
            "Invasive/": ["Invasive/index.svs"],
        }.items():
            page.fill("[type=search]", query)
            assert list_file_names(page) == expected

        page.fill("[type=search]", ".svs")
        select_filter(page, "Prediction", "Invasive")
        assert list_file_names(page) == ["deep/lesion.svs"]
        for go_to_index in (page.driver.back, lambda: page.click("#index")):
            page.click("#results a")
            page.wait_for_text("h1", "lesion.svs")
            go_to_index()
            page.wait_until(lambda: list_file_names(page) == ["deep/lesion.svs"])
            assert page.find("[type=search]").get_property("value") == ".svs"
            assert page.get_text("th[aria-sort]") == "File"

        page.fill("[type=search]", "")
        select_filter(page, "Prediction", "all")
        page.click("th button", "Review flag")
        assert page.is_visible("#results tbody tr:first-child mark")
        flags = [flag for row in rows for flag in row["review_flags"].split("; ") if flag]
        assert sorted(page.get_texts("#results mark")) == sorted(flags)
        select_filter(page, "Type", "image")
        assert sorted(list_file_names(page)) == ["dark.tif", "half.png"]


def test_names_keep_a_readable_width_on_a_tablet(browser, predicted_directory):
    with visit_page(browser, predicted_directory / "index.html") as page:
        for width in (720, 770, 1000):
            page.set_viewport(width, 800)
            line_counts = page.evaluate(
                "[...document.querySelectorAll('#results a')].map(link => {"
                " const range = new Range(); range.selectNode(link.lastChild);"
                " return range.getClientRects().length; })"
            )
            assert line_counts == [1] * len(NAMES), width


def test_names_are_escaped_and_pages_fit_a_phone_and_a4(chromium, run, tmp_path):
    name = "<img src=x onerror=console.error(1)>&amp;'\"#?%41 癌" + "w" * 60
    classes = [f"</script>{name}", *(f"{letter}' {{{{ 1 }}}}" for letter in "bcd")]
    slide_name, image_name = f"{name}.svs", f"javascript:{name}.png"
    slides.write_svs(tmp_path / "in" / slide_name, create_stained_image(LESION))
    generated_images.save_image(tmp_path / "in" / image_name, create_stained_image(size=(512, 384)))
    output_directory = predict_with_detector(run, [tmp_path / "in"], tmp_path / "out", classes)

    with serve_directory(output_directory) as server:
        for url in (output_directory / "index.html", server.url):
            with visit_page(chromium, url) as page:
                assert sorted(list_file_names(page)) == [slide_name, image_name]
                for title in (image_name, slide_name):
                    page.click("#results a", title)
                    page.wait_until(lambda: page.get_texts("#layers button")[1:] == classes)
                    assert page.get_texts("h1, #name")[-1] == title
                    check_layout(page)
                    page.press("ESCAPE")
