"""Selects the regions and the windows (hotspots) that a slide page lists for review."""

import dataclasses
import itertools
from typing import NamedTuple

import cv2
import numpy as np

from bach_jax.images.tissue_mask import TissueMask
from bach_jax.inference.slide_regions import Region
from bach_jax.inference.slides import SlideMap
from bach_jax.reports.colors import is_normal_class
from bach_jax.reports.viewer import resize_to_fit
from bach_jax.stain.tissue import estimate_glass_color, sample_pixels
from bach_jax.tasks.class_order import find_cancer_classes, rank_by_severity

FIELD_OF_VIEW = 512  # of a hotspot's image, in pixels at the run's mpp
MIN_CANCER_PROBABILITY, _MIN_EVIDENCE = 0.2, 0.05
_MAX_HOTSPOTS, _MAX_HOTSPOTS_PER_REGION = 9, 4
_MAX_REGIONS, _MAX_REGIONS_PER_CLASS = 8, 3
_MIN_TISSUE_FRACTION, _MAX_INK_FRACTION = 0.6, 0.01  # of the field of view
_MIN_RELATIVE_HEMATOXYLIN = 0.25  # relative to the slide's 95th percentile
_MASK_SIZE = 1024


class Hotspot(NamedTuple):
    window: int
    score_name: str
    score: float


def select_hotspots(slide_map: SlideMap) -> tuple[str, list[Hotspot]]:
    """Returns the criterion (`evidence`, `cancer`, `class` or "") and the hotspots."""
    classes, probabilities = slide_map.prediction.classes, slide_map.windows
    if slide_map.evidence is not None:  # unfiltered: a reviewer must see if ink was the evidence
        scores = [("Evidence", slide_map.evidence)]
        return "evidence", _select_top_windows(slide_map, scores, _MIN_EVIDENCE)

    if not slide_map.prediction.task.has_classes:  # its two classes' scores are no probabilities
        return "", []

    tissue, ink, hematoxylin = _measure_contents(slide_map.tissue, slide_map.centers).T
    is_clean = (tissue >= min(_MIN_TISSUE_FRACTION, np.median(tissue))) & (ink <= _MAX_INK_FRACTION)
    if cancer_classes := find_cancer_classes(classes):
        is_clean &= hematoxylin >= _MIN_RELATIVE_HEMATOXYLIN * np.percentile(hematoxylin, 95)
        name = classes[cancer_classes[0]] if len(cancer_classes) == 1 else "Cancer"
        scores = [(name, probabilities[:, cancer_classes].sum(axis=1) * is_clean)]
        return "cancer", _select_top_windows(slide_map, scores, MIN_CANCER_PROBABILITY)

    labels = probabilities.argmax(axis=1)
    scores = [
        (classes[label], probabilities[:, label] * is_clean * (labels == label))
        for label in np.argsort(-slide_map.compute_class_areas())[:_MAX_HOTSPOTS]
        if label in labels
    ]
    return "class", _select_top_windows(slide_map, scores, 1 / len(classes))


def _select_top_windows(
    slide_map: SlideMap, scores: list[tuple[str, np.ndarray]], min_score: float
) -> list[Hotspot]:
    """Takes the best window by each of `scores` [windows] in turn, without overlaps.

    The limit per region prevents one large lesion from hiding a second focus.
    """
    centers, hotspots = slide_map.centers, []
    is_available, region_ids = np.ones(len(centers), bool), np.arange(len(centers))
    if slide_map.evidence is None:
        grid = dataclasses.replace(slide_map.slide_grid, max_gap_microns=0)  # a nest is a focus
        for region in itertools.chain(*grid.regions):
            region_ids[region.windows] = region.windows[0]
    for name, score in scores * (_MAX_HOTSPOTS // len(scores)):
        best = int(np.where(is_available, score, -1).argmax())
        if is_available[best] and score[best] >= min_score:
            hotspots.append(Hotspot(best, name, float(score[best])))
            distances = np.abs(centers - centers[best]).max(axis=1)
            is_available &= distances >= FIELD_OF_VIEW * slide_map.tissue.slide.downsample_factor
            is_in_region = region_ids == region_ids[best]
            if sum(is_in_region[h.window] for h in hotspots) == _MAX_HOTSPOTS_PER_REGION:
                is_available &= ~is_in_region
    return hotspots


def _measure_contents(mask: TissueMask, centers: np.ndarray) -> np.ndarray:
    """Returns [windows, 3]: the tissue fraction, ink fraction and hematoxylin around `centers`."""
    tissue = resize_to_fit(mask.tissue.view(np.uint8) * 255, _MASK_SIZE) / 255
    ink = resize_to_fit(mask.pen.view(np.uint8) * 255, _MASK_SIZE) / 255
    glass_color = estimate_glass_color(sample_pixels(mask.stain_sample))
    density = np.log(glass_color / np.maximum(resize_to_fit(mask.overview, _MASK_SIZE), 1))
    # Hematoxylin absorbs more red than blue, whereas eosin and blood absorb more blue.
    hematoxylin = np.maximum(density[..., 0] - 0.6 * density[..., 2], 0) * tissue

    scale = tissue.shape[1] / mask.slide.image_size[0]
    kernel_size = 2 * round(FIELD_OF_VIEW * mask.slide.downsample_factor * scale / 2) + 1
    columns, rows = np.clip(centers * scale, 0, np.array(tissue.shape[::-1]) - 1).astype(int).T
    return cv2.blur(np.dstack([tissue, ink, hematoxylin]), (kernel_size,) * 2)[rows, columns]


def select_regions(slide_map: SlideMap) -> list[Region]:
    """Returns the deciding region, and then the largest of each class by descending severity."""
    classes, deciding_region = slide_map.prediction.classes, slide_map.deciding_region
    severity = rank_by_severity(classes) or [0] * len(classes)

    def get_sort_key(region: Region) -> tuple[bool, int, int]:
        return region is not deciding_region, -severity[region.label], -len(region.windows)

    by_class = [
        regions[:_MAX_REGIONS_PER_CLASS]
        for name, regions in zip(classes, slide_map.slide_grid.regions, strict=True)
        if regions and not is_normal_class(name)
    ]
    by_class.sort(key=lambda regions: get_sort_key(regions[0]))
    interleaved = list(filter(None, itertools.chain(*itertools.zip_longest(*by_class))))
    return sorted(interleaved[:_MAX_REGIONS], key=get_sort_key)
