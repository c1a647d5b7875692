"""Review flags: the reasons why a person should check a prediction."""

from collections.abc import Sequence

import numpy as np

from bach_jax.images.quality import QualityMetrics, QualityRange

# In order of priority. The `review` column has the first that applies.
REVIEW_FLAGS = (
    *("blank", "too small", "not H&E", "blurred", "damaged", "unusual texture"),
    *("unfamiliar", "uncertain", "thin", "mixed"),
)
# For a run without training ROIs. It detects only obvious cases.
_DEFAULT_QUALITY_RANGE: QualityRange = {
    "tissue": [0.1, 1],
    "hue": [0.9, 1],
    "sharpness": [0, np.inf],
}


def merge_quality_ranges(fold_ranges: Sequence[QualityRange | None]) -> QualityRange:
    ranges = [fold_range for fold_range in fold_ranges if fold_range] or [_DEFAULT_QUALITY_RANGE]
    return {
        name: [min(r[name][0] for r in ranges), max(r[name][1] for r in ranges)]
        for name in QualityMetrics._fields
    }


def compute_quality_flags(quality: QualityMetrics, training_range: QualityRange) -> dict[str, bool]:
    """Compare an ROI with the range of the training ROIs."""
    if quality.is_blank or quality.tissue < min(training_range["tissue"][0] / 4, 0.05):
        return {"blank": True}  # the other metrics are undefined without tissue
    min_sharpness, max_sharpness = training_range["sharpness"]
    return {
        "not H&E": quality.hue < 0.7 * training_range["hue"][0],
        "blurred": quality.sharpness < 0.7 * min_sharpness,
        "unusual texture": quality.sharpness > 2 * max_sharpness,
    }
