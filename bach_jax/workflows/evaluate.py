"""`bach-jax evaluate`: scores a run on labeled images, slides or feature files."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bach_jax.cohorts import patients
from bach_jax.cohorts.bags import get_bag_names, group_into_bags
from bach_jax.cohorts.cohort import Cohort
from bach_jax.cohorts.sites import find_site_column, warn_if_site_predicts_label
from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_short_hash
from bach_jax.core.warning_log import collect_warnings
from bach_jax.evaluation.breakdown import select_breakdown_columns
from bach_jax.evaluation.merging import merge_classes
from bach_jax.features.types import ModelInput
from bach_jax.inference.prediction import Prediction
from bach_jax.inference.predictor import Predictor
from bach_jax.reports import run_report
from bach_jax.reports.evaluation_results import EvaluationResults
from bach_jax.runs.run import Run
from bach_jax.tasks import create_evaluation_task
from bach_jax.tasks.results import Failure, SampleResult
from bach_jax.tasks.task import Metrics, Task
from bach_jax.workflows.evaluation_cohort import (
    SampleReader,
    read_evaluation_cohort,
    resolve_cohort_scales,
)
from bach_jax.workflows.inputs import Inputs, PredictOptions, log_scales
from bach_jax.workflows.outputs import open_output_directory
from bach_jax.workflows.training_overlap import TrainingOverlap

_log = logging.getLogger(__name__)


@collect_warnings()
def evaluate(
    run_path: Path,
    data: str | Path,
    out: Path,
    mpp: float | None = None,
    labels: str | None = None,
    unmarked: str | None = None,
    options: PredictOptions | None = None,
    patient: str | None = None,
    target: str | None = None,
    same_patients: bool | None = None,
    by: Sequence[str] = (),
    features: str | None = None,
    clinical: str | None = None,
    event: str | None = None,
    censored: str | None = None,
) -> Metrics:
    """An argument with the name of a `data` setting replaces it, and defaults to the run's.

    `features` and `clinical` have no default. `labels` may also merge the run's classes, as in
    `benign=Normal+Benign`. `same_patients` states whether a training patient's id denotes the same
    person in `data`. `by` names the columns that define subgroups.
    """
    options = options or PredictOptions()
    run, predictor = options.load_predictor(run_path, mpp)
    task = create_evaluation_task(run.settings, run.classes, labels)
    class_map = task.class_map
    overrides = {"unmarked": unmarked, "patient": patient, "target": target, "masks": options.masks}
    overrides |= {"clinical": clinical, "event": event, "censored": censored}
    cohort, label_fields = _read_labeled_cohort(run, task, data, mpp, features, overrides)
    columns = select_breakdown_columns(cohort, run.settings, by, target or run.settings.data.target)
    cohort = resolve_cohort_scales(cohort, run, predictor)
    reader, overlap = SampleReader(cohort, predictor), TrainingOverlap(run, cohort, same_patients)
    groups = patients.assign_patient_groups(cohort.samples, partition_count=1)
    bag_names = get_bag_names(cohort.samples, run.settings.get("data.bag"))
    bags = group_into_bags(bag_names, range(len(bag_names)))
    overlaps: dict[int, str] = {}
    embeddings: dict[int, np.ndarray] = {}

    def read_input(index: int) -> ModelInput:
        model_input = reader.read_input(index)._replace(covariates=cohort.samples[index].covariates)
        overlaps[index] = overlap.find_overlap(cohort.samples[index], model_input)
        return model_input

    def create_result(index: int, prediction: Prediction) -> SampleResult:
        sample = cohort.samples[index]
        prediction.check_finite(sample.source)
        embeddings[index] = prediction.embedding
        prediction = merge_classes(prediction, class_map, predictor)
        return SampleResult(
            index=index,
            file=sample.file,
            **label_fields[index],
            patient=sample.patient,
            group=groups[index],
            windows=prediction.windows,
            probabilities=prediction.probabilities,
            review_flags=prediction.review_flags,
            on_slide=bool(sample.slide_labels),
            part="seen" if overlaps[index] else "test",
            scale=sample.scale,
            is_bag=sample.is_whole_slide or prediction.evidence is not None,
            evidence=prediction.evidence,
            value=prediction.output,
        )

    job = compute_short_hash((run.compute_fingerprint(), str(cohort.root)))
    with open_output_directory(out, "evaluate", job) as outputs:
        names = (
            *run_report.UNJOURNALED_FILES,
            *run_report.JOURNALED_FILES,
            run_report.FAILURES_FILE,
        )
        outputs.check_writable(out / name for name in names)
        _log_patients(cohort, groups)
        log_scales(cohort.list_scales(), predictor)
        if class_map.has_merged_classes:
            _log.info("Classes: %s.", class_map)
        site_column = find_site_column(cohort, run.settings.data.site)
        warn_if_site_predicts_label(cohort, site_column, [str(x["label"]) for x in label_fields])

        predictor.warn_about_covariates([sample.covariates for sample in cohort.samples])

        inputs = Inputs([index for bag in bags for index in bag])
        results, errors = _predict_bags(predictor, bags, inputs, read_input, create_result)
        if not results:
            inputs.raise_errors()
        for position, result in enumerate(results):
            if result.patient in overlap.refit_patients and result.part != "seen":
                results[position] = dataclasses.replace(result, part="seen")
                overlaps[result.index] = "patient"
        _log_overlaps([overlaps[result.index] for result in results])
        failures = [
            Failure(i, sample.file, patient=sample.patient, reason=errors[i], **label_fields[i])
            for i, sample in enumerate(cohort.samples)
            if i in errors
        ]
        evaluation = EvaluationResults(
            run,
            cohort,
            results,
            class_map,
            columns,
            is_evaluation=True,
            failures=failures,
            columns_are_requested=bool(by),
            same_patients=same_patients,
            target=target,
            embeddings=embeddings,
        )
        with outputs.stage_files() as staging_directory:
            metrics = run_report.write_evaluation_report(
                staging_directory, evaluation, reader.read_input, reader.read_pixels
            )
    _log.info("Report: %s", out / "report.html")
    inputs.raise_errors()
    return metrics


def _read_labeled_cohort(
    run: Run,
    task: Task,
    data: str | Path,
    mpp: float | None,
    features: str | None,
    overrides: Mapping[str, str | None],
) -> tuple[Cohort, list[dict[str, Any]]]:
    """Also return each sample's `Task.get_label_fields`, after `--labels` has renamed it."""
    class_map = task.class_map if task.has_classes else None
    cohort, indices = read_evaluation_cohort(run, data, class_map, mpp, features, overrides)
    if class_map:
        return cohort, [{"label": index} for index in indices]
    return cohort, list(map(task.get_label_fields, cohort.samples))


def _predict_bags(
    predictor: Predictor,
    bags: Sequence[Sequence[int]],
    inputs: Inputs[int],
    read_input: Callable[[int], ModelInput],
    create_result: Callable[[int, Prediction], SampleResult],
) -> tuple[list[SampleResult], dict[int, str]]:
    """Return the results in index order, and an error message for every other sample.

    If one sample fails, its whole bag has no result.
    """
    bags_by_sample = {index: bag for bag in bags for index in bag}
    errors = dict.fromkeys(bags_by_sample, "Another slide in this patient's bag failed.")
    queued_bags = collections.deque[Sequence[int]]()
    results: list[SampleResult] = []

    def read_or_record_error(index: int) -> tuple[int, ModelInput]:
        try:
            return index, read_input(index)
        except InputError as error:
            errors[index] = str(error)
            raise

    def iterate_complete_bags() -> Iterator[list[ModelInput]]:
        pairs = inputs.read("Evaluating", read_or_record_error)
        for bag, group in itertools.groupby(pairs, lambda pair: bags_by_sample[pair[0]]):
            if len(model_inputs := [model_input for _, model_input in group]) == len(bag):
                queued_bags.append(bag)
                yield model_inputs

    for predictions in predictor.predict_bags(iterate_complete_bags()):
        bag, bag_results = queued_bags.popleft(), []
        for index, prediction in zip(bag, predictions, strict=True):
            try:
                bag_results.append(create_result(index, prediction))
            except InputError as error:
                errors[index] = str(error)
                inputs.errors.append(str(error))
        if len(bag_results) == len(bag):
            results += bag_results
    inputs.succeeded = [result.index for result in results]
    for index in inputs.succeeded:
        del errors[index]
    return sorted(results, key=lambda result: result.index), errors


def _log_patients(cohort: Cohort, groups: list[str]) -> None:
    if unknown := {sample.source for sample in cohort.samples if not sample.patient_source}:
        _log.warning(
            "The patient of %d images is unknown, so the intervals treat them as independent. "
            "--patient takes a column or a pattern.",
            len(unknown),
        )
    else:
        _log.info("%s", patients.describe_patients(cohort.samples, groups))


def _log_overlaps(overlaps: Sequence[str]) -> None:
    counts = collections.Counter(filter(None, overlaps))
    if name_count := counts.pop("name", 0):
        _log.warning(
            "%d feature files have the names of training slides, and are excluded from the main "
            "metrics. If they are of other slides, add --same-patients no.",
            name_count,
        )
    if counts:
        _log.info(
            "%d of the %d images are excluded from the main metrics: %d are training images or "
            "their copies, and %d more have the id of a training patient.",
            counts.total(),
            len(overlaps),
            counts["image"],
            counts["patient"],
        )
