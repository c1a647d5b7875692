"""The input of a report: a run, the cohort that it was evaluated on, and the results."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from bach_jax.cohorts.cohort import Cohort
from bach_jax.cohorts.patients import APPROXIMATE_SOURCES, list_patient_sources
from bach_jax.cohorts.sites import find_site_column
from bach_jax.evaluation import baselines
from bach_jax.images.scale import describe_scales
from bach_jax.runs.run import Run
from bach_jax.tasks import create_task
from bach_jax.tasks.class_map import ClassMap
from bach_jax.tasks.results import Columns, Failure, SampleResult, filter_by_part
from bach_jax.tasks.task import Task


@dataclasses.dataclass(frozen=True)
class EvaluationResults:
    run: Run
    cohort: Cohort
    results: list[SampleResult]  # of every part: test, validation and seen
    class_map: ClassMap
    columns: Columns
    is_evaluation: bool = False  # whether `cohort` was given to `evaluate`, not to `train`
    failures: Sequence[Failure] = ()
    columns_are_requested: bool = False  # with --by
    same_patients: bool | None = None  # the value of --same-patients
    target: str | None = None  # the value of --target
    # `Prediction.embedding` by sample index, which `evaluate` collects for the baselines.
    embeddings: Mapping[int, np.ndarray] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def task(self) -> Task:
        return create_task(self.run.settings, self.run.classes, self.class_map)

    @property
    def classes(self) -> list[str]:
        return self.class_map.classes

    @functools.cached_property
    def site_column(self) -> str | None:
        return find_site_column(self.cohort, self.run.settings.data.site)

    @functools.cached_property
    def test(self) -> list[SampleResult]:
        return filter_by_part("test", self.results)

    @functools.cached_property
    def baseline_results(self) -> baselines.BaselineResults:
        run, task, test = self.run, self.task, self.test
        if not (test and baselines.has_baselines(run)):
            return {}
        if self.is_evaluation:
            return baselines.predict_baseline_results(run, task, test, self.cohort, self.embeddings)
        return baselines.load_baseline_results(run, task, test)

    @property
    def has_several_test_folds(self) -> bool:
        return not self.is_evaluation and len(self.run.folds) > 1

    @property
    def target_name(self) -> str:
        """The column of the labels, or "" if it is not known."""
        return self.target or self.run.settings.data.target or ""

    @property
    def has_covariates(self) -> bool:
        return bool(self.run.settings.get("data.covariates"))

    @functools.cached_property
    def unit(self) -> str:
        """The plural noun for the cohort's samples."""
        samples = self.cohort.samples
        if all(sample.slide_labels and sample.slide_labels.core for sample in samples):
            return "cores"
        if not self.has_pixels or all(sample.is_whole_slide for sample in samples):
            return "slides"
        are_regions = all(sample.slide_labels and not sample.is_whole_slide for sample in samples)
        return "regions" if are_regions else "images"

    @property
    def is_synthetic(self) -> bool:
        return "synthetic" in (self.run.cohort_kind, self.cohort.kind)

    @property
    def has_pixels(self) -> bool:
        return self.cohort.kind != "features"

    @property
    def has_patient_bags(self) -> bool:
        return self.run.settings.get("data.bag") == "patient"

    @property
    def patient_sources(self) -> Sequence[str]:
        return list_patient_sources(self.cohort.samples)

    @property
    def patient_caveats(self) -> list[str]:
        """The reasons why the patient IDs are only approximate."""
        return list(filter(None, map(APPROXIMATE_SOURCES.get, self.patient_sources)))

    @property
    def scale_description(self) -> str:
        return describe_scales(self.cohort.list_scales())
