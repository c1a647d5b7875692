"""Assigns the windows and training locations of a slide to its annotated classes."""

import logging
from typing import NamedTuple

import numpy as np

from bach_jax.cohorts.labels import normalize_label
from bach_jax.cohorts.slide_labels import SlideLabels, get_point_labels
from bach_jax.core.errors import InputError, format_list
from bach_jax.images.crops import CropGeometry
from bach_jax.images.prepared_image import find_central_point
from bach_jax.images.tissue_mask import TissueMask, detect_tissue
from bach_jax.images.tissue_options import DEFAULT_TISSUE_OPTIONS, TissueOptions
from bach_jax.io.resize import Shape
from bach_jax.io.slide_files import check_single_scene, open_slide

_CANDIDATE_COUNT = 20_000  # random points for each class, before filtering


class Region(NamedTuple):
    """The tissue of one class on one slide."""

    centers: np.ndarray  # [windows, 2]: its test windows
    candidate_locations: np.ndarray  # [points, 2]: where training crops may be centered
    blurred_fraction: float  # including the windows that are left out


def locate_regions(
    slide_labels: SlideLabels,
    mpp: float,
    run_mpp: float,
    crops: CropGeometry,
    options: TissueOptions = DEFAULT_TISSUE_OPTIONS,
) -> tuple[TissueMask, dict[str, Region]]:
    """Return the slide's tissue mask, and each class's region by its normalized label."""
    path, annotations = slide_labels.path, slide_labels.annotations
    if annotations.polygons:
        check_single_scene(path)
    name = f"{path} (core {slide_labels.core})" if slide_labels.core else str(path)
    mask = detect_tissue(path, mpp, run_mpp, options, annotations if slide_labels.core else None)
    slide, grid = mask.slide, mask.score_grid(crops)
    offset = np.subtract(
        slide.origin, open_slide(path).origin if annotations.is_relative_to_bounds else 0
    )

    rng, labels = np.random.default_rng(0), slide_labels.list_classes()
    points = np.vstack(
        [_sample_points(slide_labels, label, slide.image_size, offset, rng) for label in labels]
    )
    points = points[((points >= 0) & (points < slide.image_size)).all(axis=1)]
    sampled = mask.score_tiles(points, crops)
    points = sampled.centers[sampled.is_kept]
    all_labels = get_point_labels(np.vstack([grid.centers, points]) + offset, slide_labels)
    grid_labels, point_labels = np.split(all_labels, [len(grid.centers)])

    regions = {}
    for label in labels:
        tiles, candidates = grid.select(grid_labels == label), points[point_labels == label]
        tiles.check_any_kept(f"The class {label} on {name}" if len(labels) > 1 else name)
        centers = tiles.centers[tiles.is_kept]
        if len(candidates) < len(centers):
            candidates = np.vstack([candidates, centers])
        if not len(candidates):
            raise InputError(
                f"{name} has no tissue where its annotations put {label}. "
                "Check that they were drawn on this slide, at full resolution."
            )
        if not len(centers):  # a region that contains no grid point still gets one window
            centers = find_central_point(candidates)
        blurred_fraction = tiles.scores.compute_blurred_fraction()
        regions[normalize_label(label)] = Region(
            centers, candidates.astype(np.float32), blurred_fraction
        )
    grid.select(grid_labels != "").log_artifacts(name)
    _warn_about_empty_annotations(slide_labels, mask, offset)
    return mask, regions


def _warn_about_empty_annotations(
    slide_labels: SlideLabels, mask: TissueMask, offset: np.ndarray
) -> None:
    scale = np.array(mask.tissue.shape[::-1]) / mask.slide.image_size
    descriptions = []
    for label, ring, _ in slide_labels.annotations.polygons:
        left, top = np.floor((ring.min(axis=0) - offset) * scale).clip(0).astype(int)
        right, bottom = np.ceil((ring.max(axis=0) - offset) * scale).clip(0).astype(int)
        if label and not mask.tissue[top:bottom, left:right].any():
            descriptions.append(f"{label}, from x {ring[0, 0]:.0f} and y {ring[0, 1]:.0f}")
    if descriptions:
        logging.getLogger(__name__).warning(
            "These annotations of %s contain no tissue and are ignored:%s",
            slide_labels.path,
            format_list(descriptions),
        )


def _sample_points(
    slide_labels: SlideLabels,
    label: str,
    image_size: Shape,
    offset: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return random points [points, 2] in the bounding boxes of the polygons with `label`."""
    rings = [p.exterior - offset for p in slide_labels.annotations.polygons if p.label == label]
    boxes = [(ring.min(axis=0), ring.max(axis=0)) for ring in rings]
    if label == slide_labels.unmarked:
        boxes.append((np.zeros(2), np.array(image_size)))
    low, high = np.clip(boxes, 0, image_size).swapaxes(0, 1)
    areas = (high - low).prod(axis=1) + 1e-9
    box_indices = rng.choice(len(areas), _CANDIDATE_COUNT, p=areas / areas.sum())
    return low[box_indices] + rng.random((_CANDIDATE_COUNT, 2)) * (high - low)[box_indices]
