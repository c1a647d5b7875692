"""Refits a loaded model to annotated windows, in memory."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from bach_jax.cohorts.labels import AddedClass, canonicalize_label
from bach_jax.core.errors import InputError, format_names
from bach_jax.features.batching import replicate_variables
from bach_jax.inference.fold_model import FoldModel
from bach_jax.inference.predictor import Predictor
from bach_jax.methods.correction_fit import UNLABELED, FoldWindows, fit_corrections
from bach_jax.methods.refit_windows import WindowSample
from bach_jax.models.correction import PARAMETER_NAME, Correction
from bach_jax.models.variables import Variables, merge_variables
from bach_jax.stain.nuclei import compute_cellularity_logit

# Outside the corrected tissue, a new class's logit is this far below the mean of the others.
_NEW_CLASS_OFFSET = 6.0
_MIN_COEFFICIENT = 0.05  # in logits. A unit with less is dropped, since it only costs time.


class SampledFeatures(NamedTuple):
    sample: WindowSample
    values: list[np.ndarray]  # for each fold: float16 [windows, width]. Folds may share an array.
    nuclei: list[np.ndarray | None]  # for each fold: [windows], of a dense map's cells


def list_new_classes(predictor: Predictor, slides: Sequence[SampledFeatures]) -> list[str]:
    """Return the labels that are no class yet, sorted, and each in one spelling."""
    labels = {label for slide in slides for label in slide.sample.labels} - {"", *predictor.classes}
    spellings = {canonicalize_label(label): label for label in sorted(labels, reverse=True)}
    return [AddedClass(spellings[key]) for key in sorted(spellings)]


def refit_heads(
    predictor: Predictor, slides: Sequence[SampledFeatures]
) -> tuple[Predictor, list[Variables]]:
    """Return the refitted predictor, and each fold's head variables."""
    new_classes, settings = list_new_classes(predictor, slides), predictor.settings
    if new_classes and settings.task == "ordinal":
        raise InputError(
            f"The run's grades are {', '.join(predictor.classes)}, and {format_names(new_classes)} "
            "has no position among them. Rename or ignore it with --labels."
        )
    classes = [*predictor.classes, *new_classes]
    indices = {"": UNLABELED} | {canonicalize_label(name): i for i, name in enumerate(classes)}
    get_index = functools.cache(lambda label: indices[canonicalize_label(label)])
    labels = [np.array(list(map(get_index, slide.sample.labels))) for slide in slides]
    heads = [_extend_head(fold, len(new_classes)) for fold in predictor.folds]
    windows = [
        [
            _score_windows(predictor, index, head, slide, slide_labels)
            for slide, slide_labels in zip(slides, labels, strict=True)
        ]
        for index, head in enumerate(heads)
    ]
    corrections = fit_corrections(windows, [x.window_rule.background for x in predictor.folds])
    coefficients = np.hstack([np.column_stack([x.logits, x.cellularity]) for x in corrections])
    is_kept = np.abs(coefficients).max(axis=1) >= _MIN_COEFFICIENT
    heads = [_append_units(h, c, is_kept) for h, c in zip(heads, corrections, strict=True)]

    folds = [_replace_head(f, h, len(classes)) for f, h in zip(predictor.folds, heads, strict=True)]
    changes: dict[str, str | None] = {"data.positive": None} if new_classes else {}
    if settings.model.windows == "shared":  # a shared window's features are only approximate
        changes["model.windows"] = "separate"
    refitted = Predictor(
        settings.replace(changes), folds, classes, predictor.mpp, predictor.precision
    )
    refitted.tissue_options = predictor.tissue_options
    return refitted, heads


def _extend_head(fold: FoldModel, new_class_count: int) -> Variables:
    """Append classes whose logits follow the mean, so that the vote's centering is unchanged."""

    def extend(array: np.ndarray, offset: float = 0) -> np.ndarray:
        means = array.mean(axis=-1, keepdims=True) - np.float32(offset)
        return np.concatenate([array, means.repeat(new_class_count, axis=-1)], axis=-1)

    old = jax.device_get(fold.weights.variables["params"]["head"])
    kernel, bias = old["logits"]["kernel"], old["logits"]["bias"]
    head = {"logits": {"kernel": extend(kernel), "bias": extend(bias, _NEW_CLASS_OFFSET)}}
    if correction := old.get(PARAMETER_NAME):
        head[PARAMETER_NAME] = {**correction, "logits": extend(correction["logits"])}
    return {"params": {"head": head}}


def _score_windows(
    predictor: Predictor,
    fold_index: int,
    head: Variables,
    slide: SampledFeatures,
    labels: np.ndarray,
) -> FoldWindows:
    values, nuclei = slide.values[fold_index], slide.nuclei[fold_index]
    features, layer = values.astype(np.float32), head["params"]["head"]["logits"]
    logits, cellularity_logits = features @ layer["kernel"] + layer["bias"][None], None
    offsets = np.zeros(1), np.zeros(1)
    if correction := Correction.from_variables(head):  # of earlier refits
        offsets = jax.device_get(correction.compute_offsets(features))
    if nuclei is not None:
        cellularity_logits = compute_cellularity_logit(nuclei, predictor.settings.nuclei)
        cellularity_logits = cellularity_logits + offsets[1]
    sample = slide.sample
    return FoldWindows(
        values,
        logits + offsets[0],
        cellularity_logits,
        labels,
        sample.weights,
        sample.adjacent_indices,
    )


def _append_units(head: Variables, correction: Correction, is_kept: np.ndarray) -> Variables:
    if not is_kept.any():
        return head
    correction = Correction(*(array[is_kept] for array in correction))
    if earlier := Correction.from_variables(head):
        correction = Correction(*map(np.concatenate, zip(earlier, correction, strict=True)))
    return merge_variables(head, {"params": {"head": {PARAMETER_NAME: correction._asdict()}}})


def _replace_head(fold: FoldModel, head: Variables, class_count: int) -> FoldModel:
    variables = merge_variables(fold.weights.variables, replicate_variables(head))
    vote, sharpness = fold.vote, list(fold.vote.sharpness)
    if sharpness:
        vote = dataclasses.replace(vote, sharpness=(sharpness + [0.0] * class_count)[:class_count])
    return fold._replace(weights=fold.weights._replace(variables=variables), vote=vote)
