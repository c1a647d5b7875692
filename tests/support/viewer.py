"""Reads the zoomable viewer of `predict`'s pages. Points are in the image's pixels."""

import re


def to_screen_position(page, x, y):
    left, top, *_ = page.get_box("#map")
    point = page.evaluate(f"viewer.map.latLngToContainerPoint([{-y}, {x}])")
    return left + 1 + point["x"], top + 1 + point["y"]


def capture_pixels(page, x, y, size=1):
    """Returns the device pixels [size, size, 3] around a point, once the tiles have loaded."""
    page.wait_for_paint()
    page.wait_until(
        "(typeof slide == 'object' ? slide.tiles : []).every(tile => tile.image?.complete ?? true)"
        " && !document.querySelector('.leaflet-tile:not(.leaflet-tile-loaded)')"
    )
    ratio = page.evaluate("devicePixelRatio")
    left, top = (round(value * ratio) - size // 2 for value in to_screen_position(page, x, y))
    return page.capture_screen()[top : top + size, left : left + size].astype(int)


def read_readout(page):
    """Returns the point, which is empty if none is being read, and the text of each value."""
    position, *values = page.get_texts("#readout span")
    return [int(number) for number in re.findall(r"-?\d+", position)], values


def get_zoom(page):
    return page.evaluate("viewer.map.getZoom()")
