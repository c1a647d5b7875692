"""The command-line overrides and the BACH splits that several experiments use."""

import argparse

import numpy as np
from sklearn.cluster import KMeans
from sklearn.preprocessing import scale

from bach_jax.cohorts.cohort import Cohort
from bach_jax.config.nuclei import NucleiThresholds
from bach_jax.datasets.roi_cache import RoiCache


def parse_arguments(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, dict[str, str]]:
    """Also return the settings that `--config.NAME=VALUE` flags override."""
    arguments, flags = parser.parse_known_args()
    if unknown := [flag for flag in flags if not (flag.startswith("--config.") and "=" in flag)]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return arguments, dict(flag.removeprefix("--config.").split("=", 1) for flag in flags)


def measure_colors(cohort: Cohort) -> np.ndarray:
    """Return [images, 9]: the color of the glass, and the mean and deviation of the tissue's."""
    sources = [sample.source for sample in cohort.samples]
    rois = RoiCache(sources, cohort.root, NucleiThresholds()).rois
    return np.array([np.concatenate(roi.stains["reinhard"]) for roi in rois], float)


def assign_stain_clusters(cohort: Cohort) -> np.ndarray:
    """Return each image's fold [images]: one of five k-means clusters of the mean colors."""
    return KMeans(5, n_init=10, random_state=0).fit_predict(scale(measure_colors(cohort)[:, :6]))


def assign_halves(cohort: Cohort) -> np.ndarray:
    """Return each image's fold [images]: the half of its class, in the order of the file names.

    BACH numbers the images of one patient consecutively.
    """
    labels = np.array([sample.label for sample in cohort.samples])
    folds = np.zeros(len(labels), int)
    for label in cohort.classes:
        indices = np.flatnonzero(labels == label)
        folds[indices[len(indices) // 2 :]] = 1
    return folds
