"""Figures that display images: grids of crops, and Grad-CAM explanations."""

from collections.abc import Mapping, Sequence

import cv2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from bach_jax.images.image import Image
from bach_jax.inference.gradcam import WindowExplanation
from bach_jax.reports.figures import apply_style
from bach_jax.reports.viewer import resize_to_fit

OVERVIEW_SIZE = 512
_MIN_CROP_SIZE = 224  # smaller crops are upsampled, so that their overlay is smooth


def overlay_evidence(image: np.ndarray, evidence: np.ndarray, max_evidence: float) -> np.ndarray:
    """Blends `evidence` [h, w] over a grayscale copy of `image` [H, W, 3]."""
    heat_map = cv2.resize(evidence / max(max_evidence, 1e-30), image.shape[1::-1])
    grayscale = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]
    colors = 255 * matplotlib.colormaps["YlOrRd"](heat_map)[..., :3]
    opacity = 0.65 * np.sqrt(heat_map)[..., None]
    return (grayscale * (1 - opacity) + colors * opacity).astype(np.uint8)


def _show_image(axes: Axes, image: np.ndarray, title: str = "", label: str = "") -> None:
    axes.imshow(image)
    axes.set(title=title, ylabel=label, xticks=[], yticks=[])
    axes.spines[:].set_visible(False)


def _show_evidence(axes: Axes, image: np.ndarray, evidence: np.ndarray, title: str) -> None:
    _show_image(axes, overlay_evidence(image, evidence, evidence.max()), title)


@apply_style
def plot_image_grid(columns: Mapping[str, Sequence[np.ndarray]], rows: Sequence[str]) -> Figure:
    """`columns` maps each column title to its images, and `rows` has the row labels."""
    height, width = next(iter(columns.values()))[0].shape[:2]
    figure = Figure((2.2 * len(columns) + 0.3, 2.2 * min(height / width, 2) * len(rows) + 0.3))
    grid = figure.subplots(len(rows), len(columns), squeeze=False)
    for column, (title, images) in enumerate(columns.items()):
        for row, image in enumerate(images):
            _show_image(grid[row, column], image, "" if row else title, "" if column else rows[row])
    return figure


@apply_style
def plot_explanation(
    image: Image,
    fields_of_view: Sequence[int],
    window: WindowExplanation,
    title: str,
    stitched_evidence: np.ndarray,
) -> Figure:
    """Plots, for each scale, the crop of `window`, its evidence and that of the whole image.

    `stitched_evidence` has the shape [scales, h, w].
    """
    scale_count = len(fields_of_view)
    figure = Figure((2.9 + 2.2 * scale_count, 7.2))
    figure.suptitle(title)
    grid = figure.subplots(3, scale_count + 1, width_ratios=[4, *[3] * scale_count])
    overview = resize_to_fit(image.pixels, OVERVIEW_SIZE)
    _show_image(grid[0, 0], overview, "Image")
    grid[0, 0].set_autoscale_on(False)
    grid[1, 0].set_axis_off()
    _show_evidence(grid[2, 0], overview, stitched_evidence.sum(axis=0), "All scales, whole image")
    ratio = overview.shape[1] / image.image_size[0]
    for scale, (field_of_view, crop) in enumerate(zip(fields_of_view, window.crops, strict=True)):
        size = field_of_view * image.downsample_factor * ratio
        corner = (window.location.x * ratio - size / 2, window.location.y * ratio - size / 2)
        grid[0, 0].add_patch(Rectangle(corner, size, size, fill=False, edgecolor="black"))
        if len(crop) < _MIN_CROP_SIZE:
            crop = cv2.resize(crop, (_MIN_CROP_SIZE,) * 2, interpolation=cv2.INTER_CUBIC)
        fraction = window.evidence[scale].sum() / max(window.evidence.sum(), 1e-30)
        name, column = f"{field_of_view} px", grid[:, scale + 1]
        caption = f"{name}, {fraction:.0%} of the evidence" if scale_count > 1 else name
        _show_image(column[0], crop, name)
        _show_evidence(column[1], crop, window.evidence[scale], caption)
        _show_evidence(column[2], overview, stitched_evidence[scale], f"{name}, whole image")
    return figure
