"""Opens a report in a browser, and reads its tables."""

import contextlib
import shutil

from support.browser_session import LAPTOP, visit_page

A4_WIDTH = 680  # px, inside the margins
HTML_PAYLOAD = "</script><img src=x onerror=console.error(1)>"


@contextlib.contextmanager
def visit_report(browser, path, tmp_path=None, **options):
    """Like `visit_page`, and asserts that the images load and the layout fits.

    With `tmp_path`, the page is copied there first, so it must be self-contained.
    """
    path = shutil.copy(path, tmp_path / "alone.html") if tmp_path else path
    with visit_page(browser, path, **options) as page:
        page.wait_until("[...document.images].every(image => image.naturalWidth > 60)")
        check_layout(page)
        yield page


def check_layout(page):
    """Asserts that nothing overflows horizontally on a phone, a laptop or, in Chromium, A4."""
    size = page.evaluate("[innerWidth, innerHeight]")
    for media, width in (("print", A4_WIDTH), ("screen", 390), ("screen", LAPTOP.width)):
        if page.is_chromium:
            page.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": media})
        elif media == "print":
            continue
        page.set_viewport(width, size[1])
        page.wait_for_paint()
        elements = "[...document.querySelectorAll('html, dialog, .scroll')]"
        assert page.evaluate(f"{elements}.every(e => e.scrollWidth <= e.clientWidth)"), width
    if page.is_chromium:
        page.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": ""})
    page.set_viewport(*size)


def read_column(page, table, index):
    return page.get_texts(f"#{table} tbody tr td:nth-child({index})")


def select_filter(page, column_name, value):
    page.select_option(f"select[aria-label='{column_name}']", f"{column_name}: {value}")
