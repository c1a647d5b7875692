"""`bach-jax predict`: predictions for images, slides, feature files and patients."""

import collections
import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from bach_jax.cohorts.clinical import read_covariates
from bach_jax.cohorts.covariates import Covariates
from bach_jax.cohorts.labels import normalize_label
from bach_jax.config import registry
from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_short_hash
from bach_jax.features.store import STAGE_VERSIONS
from bach_jax.io.mask_files import exclude_masks
from bach_jax.io.slide_files import is_slide
from bach_jax.reports.page_files import INDEX_FILE
from bach_jax.runs.run import Run
from bach_jax.workflows.inputs import InputFile, Inputs, PredictOptions, find_inputs, resolve_scales
from bach_jax.workflows.outputs import open_output_directory
from bach_jax.workflows.predict_cores import find_cores
from bach_jax.workflows.predict_files import FilePredictor
from bach_jax.workflows.predict_patients import create_patient_row, group_by_patient
from bach_jax.workflows.prediction_records import ModelRecord
from bach_jax.workflows.result_store import (
    CHALLENGE_CLASSES,
    TABLE_FILE,
    PatientResult,
    ResultStore,
)

_log = logging.getLogger(__name__)
_VERSION = 2  # increase it when a change to inference/ alters the result of a slide


def predict(
    run_path: Path,
    paths: Sequence[Path],
    output_directory: Path,
    mpp: float | None = None,
    embeddings: bool = False,
    challenge: bool = False,
    options: PredictOptions | None = None,
    patient: str | None = None,
    clinical: str | None = None,
) -> None:
    """Adds the predictions for `paths` to `output_directory`. Finished slides are reused.

    `paths` may be tables of the cores of tissue microarrays.
    `clinical` is a table of patients, with the columns in the run's `data.covariates`.
    """
    options = options or PredictOptions()
    run, predictor = options.load_predictor(run_path, mpp)
    inputs = Inputs(list(cores := find_cores(paths, options.masks)))
    if not cores:
        inputs = find_inputs(paths, output_directory, "predict", run.settings)
    not_masks = set(exclude_masks([x.path for x in inputs.items], predictor.tissue_options.masks))
    inputs.items = [file for file in inputs.items if file.path in not_masks]
    predictor.tissue_options.check_slides(list(filter(is_slide, not_masks)))
    known_patients = {file: sample.patient for file, sample in cores.items()}
    patients = group_by_patient(inputs.items, run.settings, patient, known_patients)
    table_scales = {file: sample.scale for file, sample in cores.items() if sample.mpp}
    inputs.items = [file for file in inputs.items if file not in table_scales]
    scales = resolve_scales(inputs, predictor, mpp) | table_scales
    inputs.items = list(scales)
    covariates = _read_covariates(inputs.items, run, clinical, patient, known_patients)
    if covariates:
        predictor.warn_about_covariates(list(covariates.values()))
    cases = _assign_challenge_cases(inputs.items, predictor.classes) if challenge else {}
    table_options = {
        "--run-mpp": run.mpp,
        "--vote": run.settings.model.vote,
        "--review-below": run.settings.model.review_below,
        "--windows": options.windows or run.settings.model.windows,
        "--precision": predictor.precision,
    }
    fingerprint = run.compute_fingerprint()
    with open_output_directory(output_directory, "predict", fingerprint) as outputs:
        store = ResultStore(outputs, table_options, [file.source for file in inputs.items])
        store.request_tables(embeddings, cases, patients)
        model_key = _compute_model_key(run, table_options)
        file_predictor = FilePredictor(
            predictor, store, scales, covariates, cores, model_key, bool(patients)
        )
        if any(is_slide(file.path) for file in inputs.items):
            fields = dataclasses.asdict(options) | {"precision": predictor.precision}
            del fields["masks"], fields["exclude_tiles"]  # each slide has its own
            record = ModelRecord(str(run.path.resolve()), fingerprint, predictor.classes, fields)
            record.write(output_directory)
        file_predictor.predict_all(inputs)
        rows = {file: store.results[file.source].entry.row for file in inputs.succeeded}
        for name, files in patients.items():
            if not all(file in rows for file in files):
                _log.warning("Patient %s has no prediction, because a file failed.", name)
                continue
            with inputs.errors:
                (bag,) = predictor.predict_bags([list(map(file_predictor.load_features, files))])
                row = create_patient_row(name, {file: rows[file] for file in files}, bag)
                store.patients[name] = PatientResult(row, [str(file.source) for file in files])
        if rows and patients:
            store.write_tables(predictor.classes)
    if flags := collections.Counter(row["review"] for row in rows.values() if row["review"]):
        _log.info("To review: %s.", ", ".join(f"{count} {flag}" for flag, count in flags.items()))
    if rows:
        _log.info("Wrote %s and %s", output_directory / TABLE_FILE, output_directory / INDEX_FILE)
    inputs.raise_errors()


def _read_covariates(
    files: Sequence[InputFile],
    run: Run,
    clinical: str | None,
    patient: str | None,
    known_patients: Mapping[InputFile, str],
) -> dict[InputFile, Covariates]:
    names = run.settings.data.covariates
    if clinical and not names:
        raise InputError(f"{run.path} was trained without data.covariates. Omit --clinical.")
    if not (names and files):
        return {}
    paths = [file.name.as_posix() for file in files]
    patients = [known_patients.get(file, "") for file in files]
    rows = read_covariates(clinical, paths, names, patient, patients)
    return dict(zip(files, rows, strict=True))


def _compute_model_key(run: Run, options: Mapping[str, object]) -> str:
    """Hashes everything that a slide's result depends on, other than the slide itself."""
    # A run that is still training has other folds and steps, whose files change.
    fold_paths = (x for fold in run.folds for x in run.get_fold_directory(fold).glob("[!.]*.*"))
    paths = sorted([*run.path.glob("*.safetensors"), *fold_paths])
    stamps = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, paths)]
    code = _VERSION, STAGE_VERSIONS, registry.get_code_hashes(run.settings)
    return compute_short_hash((run.compute_fingerprint(), options, code, stamps))


def _assign_challenge_cases(files: Sequence[InputFile], classes: Sequence[str]) -> dict[Path, str]:
    """The challenge's `test12.tif` is case 12. The case of any other file is its stem."""
    if unknown := [name for name in classes if normalize_label(name) not in CHALLENGE_CLASSES]:
        raise InputError(
            f"--challenge needs BACH's classes, but this run has {unknown[0]}. Omit the option."
        )
    return {file.source: re.sub(r"^test(?=\d+$)", "", file.path.stem) for file in files}
