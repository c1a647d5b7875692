"""Encodes the data that templates/viewer.js displays: images and grids of probabilities."""

import base64
import os
import urllib.parse
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from bach_jax.io.resize import downsample_image
from bach_jax.reports.colors import EVIDENCE_COLOR, SCORE_COLORS, get_class_colors, is_normal_class
from bach_jax.reports.page_files import ASSET_DIRECTORY

THUMBNAIL_SIZE, PREVIEW_SIZE = 128, 1024


class WindowGrid(NamedTuple):
    window_indices: np.ndarray  # [rows, columns]: the window of each cell, or -1
    origin: list[float]  # x and y of the first cell's corner
    cell_size: list[float]  # width and height

    def encode(self, probabilities: np.ndarray, evidence: np.ndarray | None) -> dict[str, Any]:
        """Encodes `probabilities` [windows, classes] and `evidence` [windows] for heat_map.js."""
        is_scored = self.window_indices >= 0
        order = self.window_indices[is_scored]
        labels = np.zeros(is_scored.shape, np.uint8)
        labels[is_scored] = probabilities[order].argmax(axis=1) + 1
        values = probabilities if evidence is None else np.column_stack([probabilities, evidence])
        percentages = np.rint(100 * values[order]).astype(np.uint8)
        return {
            "origin": self.origin,
            "cellSize": self.cell_size,
            "shape": is_scored.shape,
            "hasEvidence": evidence is not None,
            "labels": base64.b64encode(labels.tobytes()).decode(),
            "percentages": base64.b64encode(percentages.tobytes()).decode(),
        }


def resize_to_fit(pixels: np.ndarray, max_size: int) -> np.ndarray:
    """Returns a copy of `pixels` [h, w, ...] whose height and width are at most `max_size`."""
    factor = max(1, max(pixels.shape[:2]) / max_size)
    height, width = (max(1, round(length / factor)) for length in pixels.shape[:2])
    return downsample_image(pixels, (width, height))


def encode_thumbnail(pixels: np.ndarray) -> bytes:
    """Averages about 16 samples per output pixel, which is much faster than averaging all."""
    step = max(1, min(max(pixels.shape[:2]) // (4 * THUMBNAIL_SIZE), *pixels.shape[:2]))
    size = pixels.shape[1] // step, pixels.shape[0] // step
    samples = cv2.resize(pixels, size, interpolation=cv2.INTER_NEAREST)
    return encode_jpeg(resize_to_fit(samples, THUMBNAIL_SIZE))


def encode_jpeg(pixels: np.ndarray) -> bytes:
    bgr = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 75])[1].tobytes()


def create_relative_url(path: Path | str) -> str:
    """Percent-encodes `path`, so that no file name is parsed as a scheme, query or fragment."""
    return urllib.parse.quote(os.fsencode(Path(path).as_posix()))


def get_class_config(classes: Sequence[str], has_classes: bool) -> dict[str, Any]:
    """Without `has_classes`, the second probability is the sigmoid of a score."""
    return {
        "classes": classes,
        "hasClasses": has_classes,
        "colors": get_class_colors(classes) if has_classes else SCORE_COLORS,
        "isNormal": [is_normal_class(name) for name in classes],
    }


def get_viewer_context(
    classes: Sequence[str], page: Path, has_classes: bool = True
) -> dict[str, Any]:
    """Returns the variables of viewer.html. `page` is relative to the output directory."""
    leaflet = resources.files(__package__) / "leaflet"
    root = "../" * len(page.parent.parts)
    return {
        "leaflet_js": (leaflet / "leaflet.js").read_text("utf-8"),
        "leaflet_css": (leaflet / "leaflet.css").read_text("utf-8"),
        "config": {
            "rootUrl": root,
            "assetUrl": f"{root}{ASSET_DIRECTORY}/",
            "thumbnailSize": THUMBNAIL_SIZE,
            "previewSize": PREVIEW_SIZE,
            "evidenceColor": EVIDENCE_COLOR,
            **get_class_config(classes, has_classes),
        },
    }
