"""Predicts slides with a small dense model, serves them, and operates the correction controls."""

import contextlib
import re
import shutil
import subprocess
import sys

import numpy as np

from bach_jax.workflows.predict import predict
from support import released_inputs
from support.parity import REFERENCES

RUN = REFERENCES / "release_0_4_0/dense_probe"  # its classes are dense, normal and sparse
# Opposite corners inside the two pieces of tissue of each slide.
DENSE_CORNERS, SPARSE_CORNERS = [(70, 70), (440, 380)], [(580, 390), (950, 700)]


def predict_slides(directory, names=("a",), run=RUN):
    """Writes `directory`/slides, and returns the output directory of a copy of `run`."""
    (directory / "slides").mkdir()
    for index, name in enumerate(names):
        released_inputs.write_slide(directory / f"slides/{name}.svs", seed=900 + 50 * index)
    predict(shutil.copytree(run, directory / "run"), [directory / "slides"], directory / "out")
    return directory / "out"


@contextlib.contextmanager
def start_view_process(directory, *options):
    """Yields the process and its URL."""
    command = [sys.executable, "-m", "bach_jax", "view", directory, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            (url,) = re.findall(r"http://\S+", process.stdout.readline())
            yield process, url
        finally:
            process.kill()


def to_viewport(page, point):
    """Converts pixels of the slide."""
    page.wait_for_paint()
    offset = page.evaluate(f"viewer.map.latLngToContainerPoint([{-point[1]}, {point[0]}])")
    return tuple(np.add(page.get_box("#map")[:2], (offset["x"] + 1, offset["y"] + 1)).tolist())


def draw_region(page, points, label=None, uses_touch=False):
    """Draws a rectangle through two `points`, or a polygon through more, and picks its class."""
    press = page.tap if uses_touch else page.click
    press("#draw-rectangle" if len(points) == 2 else "#draw-polygon")
    for point in points if len(points) == 2 else [*points, points[0]]:
        press(to_viewport(page, point))
    if label:
        press("#region-classes button", label)


def update_map(page, uses_touch=False):
    page.wait_for_text("#correction-status", "Press Update map")
    (page.tap if uses_touch else page.click)("#update-map")
    page.wait_for_text("#correction-status", "The map includes all regions")
