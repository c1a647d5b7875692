"""Pools the class probabilities of each patient's samples, independently of their labels."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from bach_jax.tasks.class_order import Ranks
from bach_jax.tasks.results import Failure, SampleResult


@dataclasses.dataclass(frozen=True)
class PatientResult:
    name: str
    images: Sequence[SampleResult]
    probabilities: np.ndarray  # [classes]
    labels: frozenset[int]  # of all the patient's samples, including those that failed
    label: int | None  # the most severe of `labels`; None if there are several and no order
    failure_count: int

    @property
    def predicted(self) -> int:
        return int(self.probabilities.argmax())

    @property
    def is_incorrect(self) -> bool:
        return self.label not in (None, self.predicted)

    @property
    def error_count(self) -> int:
        return sum(not image.is_correct for image in self.images)

    @property
    def flagged_count(self) -> int:
        return sum(bool(image.review) for image in self.images)

    def to_result(self) -> SampleResult:
        """Represent the patient as a single sample, for the metrics."""
        assert self.label is not None
        return dataclasses.replace(
            self.images[0], label=self.label, probabilities=self.probabilities
        )


def pool_probabilities(probabilities: np.ndarray, ranks: Ranks) -> np.ndarray:
    """Reduce [images, classes] to the most severe prediction [classes], or the mean if unranked.

    A mean cannot be scored against the most severe label: with nine normal images and one
    carcinoma, even a classifier with no errors would predict normal.
    """
    if ranks is None:
        return probabilities.mean(axis=0)
    severity = np.array(ranks)
    # Among the images with the most severe prediction, take the highest expected severity.
    order = np.lexsort((probabilities @ severity, severity[probabilities.argmax(axis=1)]))
    return probabilities[order[-1]]


def pool_patients(
    results: Sequence[SampleResult], ranks: Ranks, failures: Sequence[Failure] = ()
) -> list[PatientResult]:
    """Return the known patients, sorted by their fraction of incorrect images, descending."""
    images, failed_labels = collections.defaultdict(list), collections.defaultdict(list)
    for result in results:
        if result.patient:
            images[result.patient].append(result)
    for failure in failures:
        failed_labels[failure.patient].append(failure.label)

    patients = []
    for name, members in images.items():
        labels = frozenset([*(image.label for image in members), *failed_labels[name]])
        label: int | None
        if ranks is not None:
            label = max(labels, key=ranks.__getitem__)
        else:
            label = members[0].label if len(labels) == 1 else None
        pooled = pool_probabilities(np.stack([image.probabilities for image in members]), ranks)
        patients.append(
            PatientResult(name, members, pooled, labels, label, len(failed_labels[name]))
        )
    return sorted(patients, key=_get_sort_key)


def _get_sort_key(patient: PatientResult) -> tuple[float, bool, float]:
    label_probability = np.mean([image.probabilities[image.label] for image in patient.images])
    return -patient.error_count / len(patient.images), not patient.is_incorrect, label_probability
