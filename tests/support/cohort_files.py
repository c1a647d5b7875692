"""Writes small tables and feature files, and trains on them in about a second."""

import csv
from pathlib import Path

import h5py
import numpy as np

import bach_jax
from bach_jax.cohorts.cohort import Cohort, read_cohort
from bach_jax.cohorts.options import NUMERIC_TASKS, ClinicalOptions
from bach_jax.cohorts.samples import Sample
from bach_jax.io.image_files import ImageFile

CLASSES = ("normal", "tumor")


def write_table(path, rows, delimiter=","):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return path


def read_rows(directory, rows, target=None, **clinical):
    """Read a table whose files need not exist. Keywords are fields of `ClinicalOptions`."""
    table = write_table(directory / "slides.csv", rows)
    return read_cohort(table, target=target, clinical=ClinicalOptions(**clinical))


def create_cohort(labels, patients, task="classification", events=None, sites=None):
    labels = list(map(str, labels))
    events, sites = events or [None] * len(labels), sites or [""] * len(labels)
    samples = [
        Sample(f"{i}.png", ImageFile(Path()), label, patient=patient, event=event, site=site)
        for i, (label, patient, event, site) in enumerate(
            zip(labels, patients, events, sites, strict=True)
        )
    ]
    classes = () if task in NUMERIC_TASKS else tuple(sorted(set(labels)))
    return Cohort(Path(), samples, classes, "other", task=task)


def write_feature_file(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["features"] = np.random.default_rng(seed).standard_normal((12, 8), np.float32)
    return path


def train_mil(root, workdir, **overrides):
    """Keywords are settings, with `__` for the dot."""
    settings = {"model.aggregator": "mean", "train.members": 1, "train.epochs": 1}
    settings |= {key.replace("__", "."): value for key, value in overrides.items()}
    return bach_jax.train(bach_jax.load_config("mil", {"data.root": root, **settings}), workdir)
