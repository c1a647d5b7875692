"""Detects the samples of a cohort that overlap a run's training set."""

import collections
import itertools
import re
from collections.abc import Sequence

from bach_jax.cohorts import case_directories, directory_names
from bach_jax.cohorts.cohort import Cohort
from bach_jax.cohorts.feature_files import get_slide_key
from bach_jax.cohorts.labels import normalize_label
from bach_jax.cohorts.patients import (
    get_global_patient_key,
    is_public_patient,
    normalize_patient,
    parse_public_patient,
)
from bach_jax.cohorts.samples import Sample
from bach_jax.core.errors import InputError, format_names
from bach_jax.features.bag_dataset import open_slide_files
from bach_jax.features.bag_files import BagFile, check_bag, summarize_bag
from bach_jax.features.types import FeatureInput, ModelInput
from bach_jax.images import hashing, quality
from bach_jax.images.hashing import Fingerprint
from bach_jax.images.tissue_mask import detect_tissue
from bach_jax.io import bach
from bach_jax.io.image_files import read_image
from bach_jax.runs.run import Run, SampleRecord

# Ids such as 7, P07 or B, which different cohorts assign independently.
_SERIAL_ID = re.compile(r"\D*\d{1,4}|\w{1,2}")


class TrainingOverlap:
    """The samples and patients on which any fold of a run was trained or calibrated."""

    def __init__(self, run: Run, cohort: Cohort, same_patients: bool | None) -> None:
        """`same_patients` states whether equal patient ids and slide names denote the same."""
        indices = {index for fold in run.folds for index in fold.train}
        for fold in run.folds:
            indices.update(fold.validation if run.has_record(fold, "pooling") else ())
        trained = [run.samples[index] for index in indices] + run.refit_samples
        self._refit_samples = run.refit_samples
        # A refit does not know its slides' patients, so `find_overlap` takes them from `cohort`.
        self.refit_patients: set[str] = set()
        self._patients = {key for record in trained for key in _get_patient_keys(record)}
        # A run may have recorded whole directory names, such as P10_20210304.
        cases = directory_names.map_to_cases({record.patient_id for record in trained} - {""})
        self._patients |= set(map(normalize_patient, cases.values()))
        # A renamed copy of a held-out image still belongs to the patient that the run recorded.
        records = [
            record
            for index, record in enumerate(run.samples)
            if index in indices or _get_patient_keys(record) & self._patients
        ] + run.refit_samples
        self._records, self._records_by_digest = records, {r.digest: r for r in records}
        self._hash_index = hashing.PerceptualHashIndex()
        for index, record in enumerate(records):
            if record.perceptual_hash:
                self._hash_index.add(index, record.perceptual_hash)
        are_both_bach = run.cohort_kind == cohort.kind == "bach"
        self._bach_stems = {bach.get_stem(record.file) for record in records if are_both_bach}

        self._reads_features = run.settings.reads_features
        # The record of a feature file has its tile count in `height`.
        self._tile_counts = {record.height for record in records}
        self._records_by_name = collections.defaultdict(list)
        for record in records if same_patients is not False else ():
            self._records_by_name[get_slide_key(record.file)].append(record)

        if same_patients is None:
            self._check_ids_are_unambiguous(cohort.samples)
        elif not same_patients:
            self._patients = set(filter(is_public_patient, self._patients))

    def find_overlap(self, sample: Sample, model_input: ModelInput) -> str:
        """Return what `sample` shares with the training set: "image", "patient", "name" or ""."""
        if isinstance(model_input, FeatureInput):
            file = open_slide_files(sample.feature_paths)[0]
            duplicates = self._find_feature_duplicates(file, model_input.key)
        else:
            file, is_blank = None, model_input.quality and model_input.quality.is_blank
            pixels = model_input.image.pixels
            duplicates = [] if is_blank else self._find_duplicates(Fingerprint.from_pixels(pixels))
        if sample.core:  # a refit records the whole microarray
            duplicates += [x for x in self._refit_samples if x.file == sample.source.path.name]
        if sample.patient and any(record in self._refit_samples for record in duplicates):
            self.refit_patients.add(sample.patient)
        if duplicates or bach.get_stem(sample.file) in self._bach_stems:
            return "image"
        if self._find_shared_ids(sample):
            return "patient"
        return "name" if file and self._has_training_name(file) else ""

    def _find_duplicates(self, fingerprint: Fingerprint) -> list[SampleRecord]:
        if record := self._records_by_digest.get(fingerprint.digest):
            return [record]
        neighbors = self._hash_index.find_neighbors(fingerprint.perceptual_hashes)
        return [self._records[index] for index, _ in neighbors]

    def _find_feature_duplicates(self, file: BagFile, digest: str) -> list[SampleRecord]:
        """Match the features themselves, or else the image from which `embed` computed them."""
        if record := self._records_by_digest.get(digest):
            return [record]
        if fingerprint := Fingerprint.from_metadata(file.attributes):
            is_blank = hashing.is_blank_detail(fingerprint.detail_hash)
            return [] if is_blank else self._find_duplicates(fingerprint)
        if self._reads_features and file.tile_count in self._tile_counts:  # it rereads the file
            return self._find_duplicates(Fingerprint(digest, [summarize_bag(file).rounded_hash]))
        return []

    def _has_training_name(self, file: BagFile) -> bool:
        """Compare the slide's name if the contents of `file` cannot prove that it is new."""
        records = self._records_by_name.get(get_slide_key(file.path.name), [])
        if self._reads_features:  # a second extraction may round the same tiles differently
            return any(record.height == file.tile_count for record in records)
        return bool(records) and not Fingerprint.from_metadata(file.attributes)

    def _find_shared_ids(self, sample: Sample) -> set[str]:
        """Return the ids of `sample` that are also ids of training patients."""
        directories, keys = sample.path.split("/")[:-1], set()
        if sample.patient:
            keys.add(get_global_patient_key(sample.file, sample.patient))
            keys.add(normalize_patient(parse_public_patient(sample.path)))
        parse_ids = directory_names.parse_case_ids
        if sample.patient_source == case_directories.SOURCE:
            # The id in a directory's name depends on the sibling directories, which may differ.
            directories = [name for name in directories if sample.patient in parse_ids(name)]
        elif sample.patient:
            directories = []
        # Also match the directories that were too few to be detected as case directories.
        for name in directories:
            is_class = normalize_label(name) == normalize_label(sample.label)
            if not is_class and not directory_names.are_acquisitions([name]):
                keys |= set(map(normalize_patient, (name, *parse_ids(name))))
        return keys & self._patients

    def _check_ids_are_unambiguous(self, samples: Sequence[Sample]) -> None:
        shared = [(sample, keys) for sample in samples if (keys := self._find_shared_ids(sample))]
        serial_ids = {key for _, keys in shared for key in keys if _SERIAL_ID.fullmatch(key)}
        serial_ids = {key for key in serial_ids if not is_public_patient(key)}
        # One training image under its training id proves that both cohorts use the same ids.
        if serial_ids and not any(itertools.starmap(self._is_training_sample, shared)):
            raise InputError(
                f"{len(serial_ids)} patient ids here are also ids of training patients: "
                f"{format_names(serial_ids)}. If they are the same people, add --same-patients "
                "yes, and they are scored separately. If this cohort has its own numbering, add "
                "--same-patients no."
            )

    def _is_training_sample(self, sample: Sample, patient_keys: set[str]) -> bool:
        """Return whether `sample` duplicates a training sample of one of `patient_keys`."""
        path = sample.source.path
        try:
            if sample.header.is_features:
                file = open_slide_files(sample.feature_paths)[0]
                duplicates = self._find_feature_duplicates(file, check_bag(file))
            else:
                is_slide, mpp = sample.slide_labels is not None, sample.mpp or 1
                core = sample.annotations if sample.core else None
                pixels = (
                    detect_tissue(path, mpp, mpp, core=core).slide.pixels
                    if is_slide
                    else read_image(sample.source)
                )
                duplicates = self._find_duplicates(Fingerprint.from_pixels(pixels))
                if duplicates and quality.measure_quality(pixels).is_blank:
                    return False
        except InputError:  # prediction reads the file again, and reports it as a failure
            return False
        return any(_get_patient_keys(record) & patient_keys for record in duplicates)


def _get_patient_keys(record: SampleRecord) -> set[str]:
    public_key = normalize_patient(parse_public_patient(record.file))
    return {get_global_patient_key(record.file, record.patient_id), public_key} - {""}
