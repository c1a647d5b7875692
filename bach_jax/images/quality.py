"""Three metrics that distinguish an ordinary H&E image from a blank, blurred or non-H&E one."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from bach_jax.io.resize import compute_level_size, downsample_image
from bach_jax.stain.tissue import find_tissue, has_stain_hue, sample_pixels

_MIN_COARSE_DETAIL = 0.5  # in gray levels; an image with less is blank, whatever its color


class QualityMetrics(NamedTuple):
    tissue: float  # the fraction of the image that is not glass
    hue: float  # the fraction of its darker pixels that have the hue of H&E
    sharpness: float  # fine detail over coarse detail, which does not depend on contrast

    @property
    def is_blank(self) -> bool:
        return self.tissue == 0


QualityRange = dict[str, list[float]]  # each metric's low and high value in the training images


def is_rescaled(downsample_factor: float) -> bool:
    """Whether an image is far enough from the run's scale for its sharpness to differ."""
    return abs(downsample_factor - 1) > 0.1


def measure_quality(pixels: np.ndarray, downsample_factor: float = 1.0) -> QualityMetrics:
    """Measure uint8 [h, w, 3]. Detail at full resolution is mostly noise, and is ignored."""
    gray, details = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), []
    for factor in (2 * downsample_factor if is_rescaled(downsample_factor) else 2, 4):
        gray = downsample_image(gray, compute_level_size((gray.shape[1], gray.shape[0]), factor))
        details.append(cv2.norm(cv2.Laplacian(gray, cv2.CV_16S), cv2.NORM_L1) / gray.size)
    fine_detail, coarse_detail = details
    tissue = find_tissue(sample_pixels(pixels))
    if not tissue.has_tissue or coarse_detail < _MIN_COARSE_DETAIL:
        return QualityMetrics(0.0, 0.0, 0.0)
    # In adipose tissue, most pixels that are darker than glass are only uneven illumination.
    is_dark = tissue.mask & (np.linalg.norm(tissue.density, axis=1) > tissue.max_density / 2)
    red, green, blue = tissue.density[is_dark].T
    # The ratio is lower than a slide's, since vivid nuclei and salmon eosin are H&E too.
    hue = has_stain_hue(red, green, blue, min_ratio=1.05, noise_floor=0.01).mean()
    return QualityMetrics(float(tissue.mask.mean()), float(hue), fine_detail / coarse_detail)


def compute_quality_range(metrics: Sequence[QualityMetrics]) -> QualityRange | None:
    """Return the 2nd and 98th percentiles over the images that are not blank, if there are any."""
    metrics = [quality for quality in metrics if not quality.is_blank]
    if not metrics:
        return None
    percentiles = np.percentile(metrics, (2, 98), axis=0).T.tolist()
    return dict(zip(QualityMetrics._fields, percentiles, strict=True))
