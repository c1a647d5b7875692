"""Pools all the files of each patient into one prediction."""

import collections
import logging
from collections.abc import Mapping, Sequence

import numpy as np

from bach_jax.cohorts.options import match_pattern
from bach_jax.cohorts.patients import parse_public_patient
from bach_jax.config.settings import Settings
from bach_jax.inference.prediction import Prediction
from bach_jax.io.image_files import is_feature_file
from bach_jax.io.slide_files import is_slide
from bach_jax.reports.tables import Row, create_prediction_row
from bach_jax.workflows.inputs import InputFile

_BAG_FLAGS = ("unfamiliar", "uncertain", "thin")  # pooling computes these again


def group_by_patient(
    files: Sequence[InputFile],
    settings: Settings,
    pattern: str | None,
    known_patients: Mapping[InputFile, str],
) -> dict[str, list[InputFile]]:
    """Groups by `pattern`. With data.bag=patient, the default is `known_patients` or public ids."""
    names = [file.name.as_posix() for file in files]
    if pattern:
        settings.require("patient_bags")
        patients = match_pattern("patient", pattern, names)
    elif settings.get("data.bag") != "patient":
        return {}
    elif not all(
        patients := [
            known_patients.get(x) or parse_public_patient(x.name.as_posix()) for x in files
        ]
    ):
        logging.getLogger(__name__).warning(
            "This run was trained with data.bag=patient, but each slide is classified alone here. "
            "To pool them too, pass --patient with a pattern that matches the patient id."
        )
        return {}
    groups = collections.defaultdict(list)
    for patient, file in zip(patients, files, strict=True):
        groups[patient].append(file)
    return groups


def create_patient_row(
    patient: str, file_rows: Mapping[InputFile, Row], predictions: Sequence[Prediction]
) -> Row:
    """`predictions` are those of the patient's bag, one for each file in `file_rows`."""
    evidence = [np.sum([fold.evidence for fold in p.fold_scores]) for p in predictions]
    index = int(np.argmax(evidence))
    file, prediction = list(file_rows)[index], predictions[index]
    prediction.check_finite(f"Patient {patient}")
    # The patient inherits the flag of any file: a blurred slide may hide the lesion.
    flags = [row["review"] for row in file_rows.values() if row["review"] not in ("", *_BAG_FLAGS)]
    is_roi = not (is_feature_file(file.path) or is_slide(file.path))
    flags += [flag for flag in prediction.review_flags if not (is_roi and flag == "thin")]
    row = create_prediction_row(str(file.display_path), prediction)
    return {"patient": patient, "slides": len(file_rows), **row, "review": next(iter(flags), "")}
