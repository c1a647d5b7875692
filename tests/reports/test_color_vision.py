"""The overlay colors under the color vision deficiencies that Chromium simulates."""

import itertools

import pytest
from skimage.color import deltaE_ciede2000, rgb2lab
from support.browser_session import visit_page

from bach_jax.io import bach
from bach_jax.reports.colors import EVIDENCE_COLOR, get_class_colors


@pytest.mark.parametrize("vision", ["none", "protanopia", "deuteranopia", "tritanopia"])
def test_class_colors_are_distinct(chromium, vision, tmp_path):
    """A CIEDE2000 difference of 2 is just noticeable."""
    colors = [*get_class_colors(bach.CLASSES), EVIDENCE_COLOR]
    fills = [*(f"rgb({r} {g} {b} / .5)" for r, g, b in colors), "none"]
    cells = "".join(f'<div style="height: 10px; background: {fill}"></div>' for fill in fills)
    blocks = (
        f'<div style="background: {tissue}">{cells}</div>' for tissue in ("#e8aacd", "#a56eaf")
    )
    (path := tmp_path / "colors.html").write_text(f'<body style="margin: 0">{"".join(blocks)}')
    with visit_page(chromium, path) as page:
        original = page.capture_screen()[5:120:10, 5]
        page.driver.execute_cdp_cmd("Emulation.setEmulatedVisionDeficiency", {"type": vision})
        pixels = page.capture_screen()[5:120:10, 5]
    assert (pixels == original).all() == (vision == "none")
    for *classes, evidence, background in rgb2lab(pixels.reshape(2, 6, 3)):
        assert min(deltaE_ciede2000(a, b) for a, b in itertools.combinations(classes, 2)) > 12
        assert min(deltaE_ciede2000(item, background) for item in classes) > 5
        assert deltaE_ciede2000(evidence, background) > 12
