"""Labeled samples with their predictions: the input of every metric and figure."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from bach_jax.images.scale import Scale
from bach_jax.io.image_files import get_natural_sort_key

Columns = Mapping[str, Sequence[str]]  # column name -> one value per sample of the cohort


@dataclasses.dataclass(frozen=True)
class SampleResult:
    index: int  # of the sample in its cohort
    file: str
    label: int  # the class index; 0 for regression and survival
    patient: str
    group: str  # the independent unit of the confidence intervals
    windows: np.ndarray  # [windows, classes]
    probabilities: np.ndarray  # [classes]
    review_flags: tuple[str, ...] = ()  # in order of priority
    on_slide: bool = False
    fold: int | None = None
    part: str = "test"  # or "validation", or "seen" for a sample that overlaps the training set
    center: np.ndarray | None = None  # [classes]: the probabilities of the center window
    scale: Scale = dataclasses.field(default_factory=Scale)
    is_bag: bool = False  # `label` applies to the whole sample, and not to each window
    evidence: np.ndarray | None = None  # [windows]: the attributions of the prediction
    seed: int = 0  # of the run. With `fold`, it identifies the model among an experiment's.
    # Only regression and survival have the remaining fields.
    value: float | None = None  # the predicted value or risk
    observed: float | None = None  # the true value, or the time of the event or the censoring
    event: bool | None = None

    @property
    def review(self) -> str:
        """The first review flag, or "" if there is none."""
        return self.review_flags[0] if self.review_flags else ""

    @property
    def predicted(self) -> int:
        return int(self.probabilities.argmax())

    @property
    def is_correct(self) -> bool:
        return self.predicted == self.label

    @property
    def is_annotated(self) -> bool:
        """Whether the sample consists of one class's annotated regions on a slide."""
        return self.on_slide and not self.is_bag


@dataclasses.dataclass(frozen=True)
class Failure:
    """A labeled sample that has no prediction."""

    index: int  # of the sample in its cohort
    file: str
    label: int
    patient: str
    reason: str
    observed: float | None = None
    event: bool | None = None


def filter_by_part(part: str, results: Sequence[SampleResult]) -> list[SampleResult]:
    return [result for result in results if result.part == part]


def get_group_indices(results: Sequence[SampleResult]) -> np.ndarray:
    """Return each result's independent unit [n], numbered from 0."""
    return np.unique([result.group for result in results], return_inverse=True)[1]


def split_by_value(
    results: Sequence[SampleResult], failures: Sequence[Failure], values: Sequence[str]
) -> dict[str, tuple[list[SampleResult], list[Failure]]]:
    """Partition `results` and `failures` by a column's `values`, in natural sort order."""
    subgroups: dict[str, tuple[list, list]] = collections.defaultdict(lambda: ([], []))
    for result in results:
        subgroups[values[result.index]][0].append(result)
    for failure in failures:
        subgroups[values[failure.index]][1].append(failure)
    return {value: subgroups[value] for value in sorted(subgroups, key=get_natural_sort_key)}
