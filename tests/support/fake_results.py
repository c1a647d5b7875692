"""Evaluation results with random scores, for testing reports without running a model."""

import dataclasses
from pathlib import Path

import numpy as np
from scipy.special import softmax

from bach_jax.cohorts import synthetic
from bach_jax.cohorts.cohort import Cohort
from bach_jax.cohorts.samples import Sample
from bach_jax.images.crops import CropGeometry
from bach_jax.images.image import Roi
from bach_jax.images.prepared_image import PreparedImage
from bach_jax.images.scale import Scale
from bach_jax.io.image_files import ImageFile
from bach_jax.reports.evaluation_results import EvaluationResults
from bach_jax.tasks.class_map import ClassMap
from bach_jax.tasks.results import SampleResult


def create_fake_evaluation(run, classes, image_count, columns=None):
    """Returns the results, with three images per patient, and a function that reads an image."""
    rng, scale = np.random.default_rng(0), Scale(0.5, "given")
    image = Roi(synthetic.draw("nests_smooth", rng)[:256, :256].copy())
    centers = CropGeometry.from_settings(run.settings).compute_window_centers(image.image_size, 1)
    samples, results = [], []
    for index in range(image_count):
        file, patient = f"scans/tile_{index}.png", f"P{index // 3}"
        label = index // 3 % len(classes)
        logits = np.eye(len(classes))[[label]] + rng.normal(size=(len(centers), len(classes)))
        windows, source = softmax(logits, axis=1), ImageFile(Path(file))
        samples.append(Sample(file, source, classes[label], file, patient, "a column", scale=scale))
        results.append(SampleResult(index, file, label, patient, patient, windows, windows.mean(0)))

    settings = run.settings.replace({"stain.method": "none"})
    folds = [dataclasses.replace(fold, reference=None) for fold in run.folds]
    run = dataclasses.replace(run, settings=settings, folds=folds)
    cohort = Cohort(Path("fake"), samples, tuple(classes), "other")
    class_map = ClassMap.parse(None, classes)
    evaluation = EvaluationResults(run, cohort, results, class_map, columns or {}, True)
    return evaluation, lambda _: PreparedImage(image, None, centers, scale=scale)
