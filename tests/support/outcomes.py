"""Samples and results of regression and survival that need no run."""

from typing import NamedTuple

import numpy as np

from bach_jax.config.settings import Settings
from bach_jax.tasks import create_task
from bach_jax.tasks.results import SampleResult


class LabeledSample(NamedTuple):
    label: str
    event: bool | None = None


def create_outcome_task(name, classes=(), settings=None):
    return create_task(Settings.from_flat({"task": name, **(settings or {})}), classes)


def create_samples(labels, events=None):
    events = [None] * len(labels) if events is None else map(bool, events)
    return [LabeledSample(str(label), event) for label, event in zip(labels, events, strict=True)]


def create_scalar_results(observed, values, events=None, patients=None, folds=None):
    uniform, indices = np.full(2, 0.5), range(len(values))
    patients = [f"P{patient}" for patient in (indices if patients is None else patients)]
    return [
        SampleResult(
            *(i, f"{i}.h5", 0, patients[i], patients[i], uniform[None], uniform),
            fold=None if folds is None else int(folds[i]),
            value=float(values[i]),
            observed=float(observed[i]),
            event=None if events is None else bool(events[i]),
        )
        for i in indices
    ]


def compute_difference(task, results, baseline):
    groups = [result.group for result in results]
    return task.compute_difference([[x] for x in results], [[x] for x in baseline], groups)
