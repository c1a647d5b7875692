"""Helpers for the tests of `predict`'s pages and of their server."""

import dataclasses

import numpy as np

from bach_jax.io import bach
from bach_jax.runs.run import Run
from bach_jax.workflows.inputs import PredictOptions
from bach_jax.workflows.predict import predict
from bach_jax.workflows.view import serve_directory as serve_directory
from support.detector import create_darkness_detector

PINK, PURPLE = (235, 180, 215), (70, 40, 110)
LESION, SMALL_LESION = (128, 128, 768, 768), (1152, 576, 192, 192)  # left, top, width and height
DISTANT_LESION = (1600, 576, 192, 192)  # too far from LESION to join it; needs a wider image


def create_stained_image(*dark_boxes, size=(1536, 1024)):
    """Returns uniform eosin, with `dark_boxes` that the detector predicts as invasive."""
    pixels = np.full((*size[::-1], 3), PINK, np.uint8)
    for left, top, width, height in dark_boxes:
        pixels[top : top + height, left : left + width] = PURPLE
    return pixels


def predict_with_detector(
    run, inputs, output_directory, classes=bach.CLASSES, predictor=None, **keywords
):
    """Calls `predict` with a detector of known outputs instead of the run's model."""

    @dataclasses.dataclass(frozen=True)
    class Detector(PredictOptions):
        def load_predictor(self, path, mpp):
            return Run.open(path), predictor or create_darkness_detector(classes)

    predict(run.path, inputs, output_directory, options=Detector(), **keywords)
    return output_directory
