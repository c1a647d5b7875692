"""Converts a prediction to merged classes, such as benign and malignant."""

import dataclasses

import numpy as np

from bach_jax.inference.ensemble import Ensemble
from bach_jax.inference.prediction import Prediction
from bach_jax.inference.review import REVIEW_FLAGS
from bach_jax.inference.scores import Scores
from bach_jax.inference.slide_regions import get_grid_indices
from bach_jax.tasks import create_task
from bach_jax.tasks.class_map import ClassMap


def merge_classes(prediction: Prediction, class_map: ClassMap, ensemble: Ensemble) -> Prediction:
    """Sum the probabilities, and drop the review flags that concern only merged classes."""
    if not class_map.has_merged_classes:
        return prediction
    merge = class_map.merge_probabilities
    probabilities = merge(prediction.probabilities)
    merged = dataclasses.replace(
        prediction,
        label=class_map.classes[probabilities.argmax()],
        probabilities=probabilities,
        classes=tuple(class_map.classes),
        task=create_task(ensemble.settings, ensemble.classes, class_map),
        fold_scores=[fold._replace(windows=merge(fold.windows)) for fold in prediction.fold_scores],
    )
    flags = dict.fromkeys(prediction.review_flags, True)
    flags["uncertain"] = probabilities.max() < ensemble.settings.model.review_below
    flags["mixed"] = "mixed" in flags and _is_mixed(merged, class_map, ensemble)
    review_flags = tuple(name for name in REVIEW_FLAGS if flags.get(name))
    return dataclasses.replace(merged, review_flags=review_flags)


def _is_mixed(merged: Prediction, class_map: ClassMap, ensemble: Ensemble) -> bool:
    # Each merged class is represented by one of its members, whose severity the rule knows.
    indices = [ensemble.classes.index(members[-1]) for members in class_map.members.values()]
    windows = np.zeros((len(merged.windows), len(ensemble.classes)))
    windows[:, indices] = merged.windows
    stride = ensemble.pipeline.crops.slide_stride * ensemble.get_downsample_factor(merged.scale.mpp)
    grid = ensemble.rule.create_grid([Scores(windows)], get_grid_indices(merged.centres, stride))
    return grid.is_mixed(indices[merged.probabilities.argmax()])
