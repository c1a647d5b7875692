"""Renders an image of the report's review list, with a heat map of its window scores."""

import io
from typing import NamedTuple

import cv2
import matplotlib
import numpy as np
from matplotlib.colors import ListedColormap
from PIL import Image
from scipy.special import expit, logit

from bach_jax.images.crops import CropGeometry
from bach_jax.images.image import CropLocation
from bach_jax.images.prepared_image import PreparedImage
from bach_jax.reports.viewer import resize_to_fit
from bach_jax.tasks.results import SampleResult

# YlOrRd without its darkest reds, which would hide the tissue.
COLOR_MAP = ListedColormap(matplotlib.colormaps["YlOrRd"](np.linspace(0, 0.75, 256)))
_MIN_LOGIT_RANGE = 2.0  # prevents negligible differences from spanning the color map
_VIEW_SIZE = 1024
_MAX_DOWNSAMPLE_FACTOR = 2.5  # above it nuclei are not visible, so a detail view is added
_ROI_CELLS, _SLIDE_CELLS = 64, 256  # along the longer side of a heat map


class View(NamedTuple):
    image: np.ndarray  # uint8 [h, w, 3]
    heat_map: bytes  # PNG, transparent where no window was scored
    caption: str


def normalize_scores(result: SampleResult) -> tuple[np.ndarray, list[str]]:
    """Returns scores [windows] from 0 to 1, and the legend labels of 0 and 1.

    Probabilities are scaled to the image's range of log-odds, because all windows of a confident
    prediction are near 1.
    """
    if result.evidence is not None:
        return result.evidence / max(float(result.evidence.max()), 1e-30), ["none", "maximum"]
    output = result.predicted if result.value is None else 1  # the sigmoid of the score
    log_odds = logit(result.windows[:, output].astype(float).clip(1e-4, 1 - 1e-4))
    high = log_odds.max()
    low = min(log_odds.min(), high - _MIN_LOGIT_RANGE)
    limits = expit([low, high])
    precision = 2 if limits[0] > 0.01 and limits[1] < 0.99 else 4
    labels = [f"{limit:.{precision}f}" for limit in limits]
    return (log_odds - low) / (high - low), labels if result.value is None else ["lower", "higher"]


def get_legend_title(result: SampleResult) -> str:
    if result.evidence is not None:
        return "Evidence for the prediction"
    return "Probability of the predicted class" if result.value is None else "Window score"


def render_views(source: PreparedImage, result: SampleResult, crops: CropGeometry) -> list[View]:
    """Renders the whole image and, if it is large, the area around its highest-scoring window."""
    image, (scores, _) = source.image, normalize_scores(result)
    image_size = np.array(image.image_size, float)
    roi_window = crops.window if crops.is_dense else max(crops.fields_of_view[0], crops.stride)
    window_size = (crops.slide_stride if result.on_slide else roi_window) * image.downsample_factor

    def create_view(pixels: np.ndarray, origin: np.ndarray, size: np.ndarray, caption: str) -> View:
        cell_count = _SLIDE_CELLS if size.max() > 16 * window_size else _ROI_CELLS
        heat_map = rasterize_windows(source.centers - origin, scores, window_size, size, cell_count)
        Image.fromarray(COLOR_MAP(heat_map, bytes=True)).save(png := io.BytesIO(), "PNG")
        if width := size[0] * (source.scale.mpp or 0):
            length = f"{width / 1000:.1f} mm" if width >= 1000 else f"{width:.0f} µm"
            caption += f", {length} wide"
        return View(pixels, png.getvalue(), caption)

    overview, detail_views = resize_to_fit(image.pixels, _VIEW_SIZE), []
    if image_size.max() / image.downsample_factor > _MAX_DOWNSAMPLE_FACTOR * _VIEW_SIZE:
        size = np.full(2, _VIEW_SIZE * image.downsample_factor)
        margin = np.minimum(size, image_size) / 2
        center = np.clip(source.centers[scores.argmax()], margin, image_size - margin)
        location, origin = CropLocation(*center.tolist()), center - size / 2
        (crop,) = image.read_concentric_crops(location, [_VIEW_SIZE], _VIEW_SIZE)
        detail_views.append(create_view(crop, origin, size, "The marked, highest-scoring area"))
        box = np.rint([origin, origin + size] / image_size * overview.shape[1::-1]).astype(int)
        cv2.rectangle(overview, box[0].tolist(), box[1].tolist(), (0, 0, 0), 2)
    return [create_view(overview, np.zeros(2), image_size, "The whole image"), *detail_views]


def rasterize_windows(
    centers: np.ndarray,
    values: np.ndarray,
    window_size: float,
    image_size: np.ndarray,
    cell_count: int,
) -> np.ndarray:
    """Returns, for each cell [h, w], the mean of `values` over the windows that cover it, or NaN.

    `centers` [windows, 2] and `window_size` have the units of `image_size` (width and height).
    """
    shape = np.maximum(np.round(cell_count * image_size / image_size.max()), 1).astype(int)
    low = np.round((centers - window_size / 2) * shape / image_size).astype(int)
    high = np.round((centers + window_size / 2) * shape / image_size).astype(int).clip(low + 1)
    (left, top), (right, bottom) = low.clip(0, shape).T, high.clip(0, shape).T
    # In a difference array each window updates only its four corners.
    differences = np.zeros((shape[1] + 1, shape[0] + 1, 2))
    increments = np.stack([values, np.ones(len(values))], axis=1)
    for y, x, sign in ((top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1)):
        np.add.at(differences, (y, x), sign * increments)
    total, count = np.moveaxis(differences.cumsum(axis=0).cumsum(axis=1)[:-1, :-1], -1, 0)
    return np.where(count > 0, total / np.maximum(count, 1), np.nan)
