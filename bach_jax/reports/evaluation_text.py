"""Caveats on the metrics, shared by the terminal summary, the page and the methods paragraph.

They name no patient and no file, because the methods paragraph is meant to be published.
"""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from bach_jax.cohorts.patients import parse_public_patient
from bach_jax.reports.evaluation_results import EvaluationResults
from bach_jax.reports.formatting import format_count, format_percent, join_words


class Overlap(NamedTuple):
    is_possible: bool  # whether the model may have been trained on the evaluated patients
    statement: str


def assess_overlap(evaluation: EvaluationResults) -> Overlap:
    """Determines whether the test patients can overlap the training patients, with the reason."""
    run, unit, test = evaluation.run, evaluation.unit, evaluation.test
    possible = "The model may have been trained on some of these patients, because"
    if run.is_packed:
        return Overlap(True, f"{possible} a packed model keeps no record of its training data.")
    no_match = f"None of the {unit} matches a training image."
    excluded = "The model was not trained on these patients, because"
    unknown_count = len({sample.digest for sample in run.refit_samples if not sample.patient})
    is_public = run.cohort_kind == "bach" and not unknown_count
    if is_public and all(parse_public_patient(result.file) for result in test):
        return Overlap(False, f"{excluded} they are from another public dataset. {no_match}")
    if evaluation.same_patients is False:
        return Overlap(False, f"{excluded} the two cohorts are declared disjoint. {no_match}")
    reasons = []
    if count := sum(not result.patient for result in test):
        reasons.append(f"the patient is unknown for {count:,} of the evaluated {unit}")
    if count := sum(not sample.patient_id for sample in run.samples):
        reasons.append(f"the patient is unknown for {count:,} of its training images")
    if unknown_count:
        reasons.append(f"the patient is unknown for {unknown_count:,} of the slides of its refit")
    if "BRACS's names" in {*evaluation.patient_sources} & {*run.patient_sources}:
        reasons.append("BRACS's file names identify slides and not patients")
    if reasons:
        return Overlap(True, f"{possible} {join_words(reasons)}. {no_match}")
    return Overlap(False, f"{excluded} none has the ID of a training patient. {no_match}")


def describe_failures(evaluation: EvaluationResults) -> Iterator[str]:
    failures, test, classes = evaluation.failures, evaluation.test, evaluation.classes
    if not failures:
        return
    by_class, has_classes = "", evaluation.task.has_classes
    if has_classes:
        counts = collections.Counter(failure.label for failure in failures)
        by_class = f" ({join_words(f'{counts[i]:,} {classes[i]}' for i in sorted(counts))})"
    total = format_count(len(evaluation.results) + len(failures), evaluation.unit)
    yield (
        f"Of the cohort's {total}, {len(failures):,} failed to give a prediction{by_class}. "
        "The metrics exclude failures."
    )
    if test and has_classes:
        accuracy = sum(result.is_correct for result in test) / (len(test) + len(failures))
        yield f"With failures counted as errors, the accuracy is {format_percent(accuracy)}%."
