"""Classification tasks and results that need no run."""

from bach_jax.config.settings import Settings
from bach_jax.tasks import create_task
from bach_jax.tasks.results import SampleResult


def create_classification(classes, settings=None):
    return create_task(Settings.from_flat(settings or {}), classes)


def create_results(labels, probabilities, patients):
    rows = enumerate(zip(labels, probabilities, patients, strict=True))
    return [
        SampleResult(i, f"{i}.png", int(label), f"P{patient}", f"P{patient}", row[None], row)
        for i, (label, row, patient) in rows
    ]


def compute_metrics(results, classes, columns=None):
    return create_classification(classes).compute_metrics(results, columns=columns)
