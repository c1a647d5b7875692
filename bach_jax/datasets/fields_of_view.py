"""Fits a config's fields of view to a cohort's scale, and to the size of its images."""

import collections
import logging
from collections.abc import Collection

import numpy as np

from bach_jax.cohorts.cohort import Cohort
from bach_jax.cohorts.splits import Split
from bach_jax.config.setting_rules import MICRON_KEYS, convert_lengths_to_pixels
from bach_jax.config.settings import FlatSettings, Settings
from bach_jax.core.errors import InputError, format_list
from bach_jax.images.crops import is_mostly_padding
from bach_jax.io import bach

_log = logging.getLogger(__name__)

_MAX_EXCLUDED_FRACTION = 0.1  # of a class; if more is too small, the fields of view are reduced
_MIN_FIELD_OF_VIEW = 16  # px: one patch of a transformer
_MAX_ELONGATION = 1.5  # an aspect ratio above this multiple of the median marks an edge strip
_SMALL_INPUT_SIZE = 112  # a multiple of the common patch sizes of 8, 14 and 16 px


def fit_fields_of_view(
    settings: Settings, cohort: Cohort, explicit_keys: Collection[str]
) -> Settings:
    """Return `settings` with all lengths in run pixels. The user set `explicit_keys`."""
    settings = _convert_lengths_to_pixels(settings, cohort.compute_median_mpp(), explicit_keys)
    field_of_view = settings.crops.fields[-1]
    fitting_size = _find_fitting_field_of_view(cohort, field_of_view)
    if fitting_size and has_explicit_fields_of_view(explicit_keys):
        _log.warning(
            "A field of view of %d px is mostly padding on these images, so their results will "
            "be flagged for review. A field of %d px would fit.",
            field_of_view,
            fitting_size,
        )
    elif fitting_size:
        settings = _scale_fields_of_view(settings, fitting_size / field_of_view, explicit_keys)
        _log.warning(
            "The config's field of view of %d px would be mostly padding on these images, so "
            "crops.fields is narrowed to %s px.",
            field_of_view,
            ", ".join(map(str, settings.crops.fields)),
        )
    return settings


def has_explicit_fields_of_view(explicit_keys: Collection[str]) -> bool:
    return "crops.fields" in explicit_keys or "crops.fields_um" in explicit_keys


def exclude_small_images(splits: list[Split], cohort: Cohort, field_of_view: int) -> list[Split]:
    """Remove images that are too small from each training set. They are tested and flagged."""
    samples, sizes = cohort.samples, _get_sizes_in_run_pixels(cohort)
    excluded = {i for i, size in sizes.items() if is_mostly_padding(size, field_of_view)}
    if not excluded:
        return splits
    names = format_list((samples[i].file for i in sorted(excluded)), 10)
    filtered = [x._replace(train=[i for i in x.train if i not in excluded]) for x in splits]
    class_counts = [len({samples[i].label for i in split.train}) for split in filtered]
    if any(count < len(cohort.classes) for count in class_counts):
        raise InputError(
            "In some fold, the training images of a class are all too small for a field of "
            f"{field_of_view} px. Set narrower crops.fields, or remove these:{names}"
        )
    _log.warning("Too small for a field of %d px, and so not trained on:%s", field_of_view, names)
    return filtered


def _convert_lengths_to_pixels(
    settings: Settings, mpp: float | None, explicit_keys: Collection[str]
) -> Settings:
    micron_keys = [key for key in MICRON_KEYS.values() if settings.to_flat()[key]]
    if micron_keys and not mpp:
        if explicit_micron_keys := [key for key in micron_keys if key in explicit_keys]:
            raise InputError(f"{explicit_micron_keys[0]} needs the images' µm/px. Set data.mpp.")
        _log.warning(
            "The config's fields are in µm, and the images have no µm/px. They are assumed to be "
            "at BACH's %g µm/px. Set data.mpp if they are not.",
            bach.MPP,
        )
    return convert_lengths_to_pixels(settings, mpp or bach.MPP).replace(dict.fromkeys(micron_keys))


def _get_sizes_in_run_pixels(cohort: Cohort) -> dict[int, np.ndarray]:
    """Return the width and height of each sample whose header states them, by index."""
    run_mpp, sizes = cohort.compute_median_mpp(), {}
    for index, sample in enumerate(cohort.samples):
        if sample.header.image_size:
            downsample_factor = run_mpp / sample.mpp if run_mpp and sample.mpp else 1
            sizes[index] = np.array(sample.header.image_size) / downsample_factor
    return sizes


def _find_fitting_field_of_view(cohort: Cohort, field_of_view: int) -> int | None:
    """If `field_of_view` is too wide, return one that nearly all images of each class fill."""
    sizes_by_class = collections.defaultdict(list)
    for index, size in _get_sizes_in_run_pixels(cohort).items():
        sizes_by_class[cohort.samples[index].label if cohort.has_classes else ""].append(size)
    fitting_sizes = []
    for sizes in map(_remove_fragments, map(np.array, sizes_by_class.values())):
        if np.mean([is_mostly_padding(x, field_of_view) for x in sizes]) > _MAX_EXCLUDED_FRACTION:
            short_sides = sizes.min(axis=1)
            fitting_sizes.append(np.quantile(short_sides, _MAX_EXCLUDED_FRACTION, method="lower"))
    return max(1, int(min(fitting_sizes))) if fitting_sizes else None


def _remove_fragments(sizes: np.ndarray) -> np.ndarray:
    """Remove from one class's `sizes` [images, 2] the fragments that tiling leaves at an edge.

    These are strips, corners of a few pixels, and a single image far smaller than all others.
    """
    short_sides, aspect_ratios = sizes.min(axis=1), sizes.max(axis=1) / sizes.min(axis=1)
    median_side = np.quantile(short_sides, 0.5, method="higher")
    is_strip = aspect_ratios > _MAX_ELONGATION * np.quantile(aspect_ratios, 0.5, method="lower")
    sizes = sizes[(short_sides >= median_side) | ~(is_strip | (short_sides < _MIN_FIELD_OF_VIEW))]
    sizes = sizes[np.argsort(sizes.min(axis=1))]
    has_outlier = len(sizes) > 2 and is_mostly_padding(sizes[0], sizes[1].min())
    return sizes[1:] if has_outlier else sizes


def _scale_fields_of_view(
    settings: Settings, factor: float, explicit_keys: Collection[str]
) -> Settings:
    def scale_length(length: int) -> int:
        return max(1, round(length * factor))

    fields = list(map(scale_length, settings.crops.fields))
    changes: FlatSettings = {"crops.fields": fields}
    for key in ("crops.stride", "crops.window"):
        if key not in explicit_keys and MICRON_KEYS[key] not in explicit_keys:
            changes[key] = scale_length(settings.to_flat()[key])
    if settings.model.windows == "shared" and "model.windows" not in explicit_keys:
        changes["model.windows"] = "separate"  # sharing is validated only for the original fields
    # Upsampling small tiles further would quadruple a transformer's cost and add no detail.
    is_small = fields[-1] <= _SMALL_INPUT_SIZE < settings.crops.size
    if is_small and settings.model.backbone == "vit" and "crops.size" not in explicit_keys:
        changes["crops.size"] = _SMALL_INPUT_SIZE
    return settings.replace(changes)
