"""An image with all that a model needs to encode it: its windows, stain fit and measurements."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bach_jax.config.nuclei import NucleiThresholds
from bach_jax.images.crops import CropGeometry
from bach_jax.images.image import Image, Roi
from bach_jax.images.quality import QualityMetrics, measure_quality
from bach_jax.images.scale import Scale
from bach_jax.images.slide import Slide
from bach_jax.stain.normalize import StainFit
from bach_jax.stain.nuclei import fit_nuclei


class PreparedImage(NamedTuple):
    """An ROI, a whole slide, or one class's annotated regions on a slide."""

    image: Image
    stain: StainFit | None  # None if the run does not normalize stain
    centers: np.ndarray  # [windows, 2]: x and y of the test windows
    quality: QualityMetrics | None = None  # measured for ROIs only
    scale: Scale = Scale()
    is_whole_slide: bool = False  # `centers` cover all tissue, for a slide-level prediction
    nuclei: np.ndarray | None = None  # from `fit_nuclei`, for dense maps
    key: str = ""  # identifies the pixels in the feature store; "" disables storing
    covariates: Mapping[str, str] | None = None  # the cells of the columns in data.covariates
    blurred_fraction: float | None = None  # of a slide's tissue, including what `centers` omit

    @property
    def is_slide(self) -> bool:
        return isinstance(self.image, Slide)

    def select_center_window(self) -> PreparedImage:
        """Keep one window: at an ROI's center, or the one nearest to the regions' centroid."""
        center = self.centers.mean(axis=0, keepdims=True)
        if self.is_slide:
            center = find_central_point(self.centers)
        return self._replace(centers=center)


def prepare_roi(
    roi: Roi,
    crops: CropGeometry,
    stain: StainFit | None,
    thresholds: NucleiThresholds,
    scale: Scale,
) -> PreparedImage:
    """Compute the windows and measurements of `roi`. For a slide, see `TissueMask`."""
    centers = crops.compute_window_centers(roi.image_size, roi.downsample_factor)
    quality = measure_quality(roi.pixels, roi.downsample_factor)
    nuclei = fit_nuclei(roi.pixels, thresholds) if crops.is_dense else None
    return PreparedImage(roi, stain, centers, quality, scale, nuclei=nuclei)


def find_central_point(points: np.ndarray) -> np.ndarray:
    """Return the row [1, 2] of `points` [points, 2] that is nearest to their mean."""
    return points[[np.linalg.norm(points - points.mean(axis=0), axis=1).argmin()]]
