"""Reads a cohort from a directory, a zip archive, a table or BACH's TFDS dataset."""

import dataclasses
import logging
import re
import statistics
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

from bach_jax.cohorts import synthetic
from bach_jax.cohorts.covariates import normalize_covariates
from bach_jax.cohorts.directory_names import find_magnifications
from bach_jax.cohorts.directory_samples import (
    ROOT_REMEDY,
    list_directory_as_table,
    read_directory_samples,
    remove_repeated_links,
)
from bach_jax.cohorts.feature_files import (
    attach_context_files,
    check_single_input_type,
    create_feature_finders,
)
from bach_jax.cohorts.labels import LabelMapping, normalize_label
from bach_jax.cohorts.options import NUMERIC_TASKS, ClinicalOptions, ReadOptions
from bach_jax.cohorts.outcomes import check_outcomes
from bach_jax.cohorts.patients import attach_patients
from bach_jax.cohorts.samples import Sample, map_samples
from bach_jax.cohorts.site_column import attach_sites, choose_site_column
from bach_jax.cohorts.slide_samples import split_slides_by_class
from bach_jax.cohorts.table_samples import read_table_samples
from bach_jax.core.errors import InputError
from bach_jax.images.scale import Scale, check_user_mpp_is_used, resolve_scale
from bach_jax.io import bach
from bach_jax.io.directories import make_absolute
from bach_jax.io.image_files import get_natural_sort_key
from bach_jax.io.patient_table import read_patient_table
from bach_jax.io.table import TABLE_SUFFIXES, read_table
from bach_jax.io.table_columns import find_column, find_label_column, require_column
from bach_jax.io.table_numbers import parse_number

_log = logging.getLogger(__name__)

_SCALE_COLUMN = re.compile(r"(?i)magnif|\bmag\b|objective|zoom|mpp|resolution|spacing|pixel.?size")

type CohortKind = Literal["bach", "synthetic", "features", "other"]


@dataclasses.dataclass(frozen=True)
class Cohort:
    """All samples of one directory, archive or table, in natural order of `Sample.file`."""

    root: Path
    samples: Sequence[Sample]
    classes: tuple[str, ...]
    kind: CohortKind
    extra_columns: Sequence[str] = ()  # a table's columns that give no other field of `Sample`
    task: str = "classification"
    site_column: str | None = None  # the entry of `extra_columns` that gives `Sample.site`

    @property
    def has_classes(self) -> bool:
        """If not, `classes` is empty, and each sample's label is a number."""
        return self.task not in NUMERIC_TASKS

    def compute_median_mpp(self) -> float | None:
        """Return the µm/px of a run on this cohort, or None if no sample has a scale."""
        values = [sample.mpp for sample in self.samples if sample.mpp]
        for sample in self.samples if values else ():
            # An image without a size is missing or damaged, which decoding it reports.
            if sample.header.image_size and not sample.mpp:
                raise self.create_missing_scale_error(sample)
        return statistics.median_low(values) if values else None

    def create_missing_scale_error(self, sample: Sample) -> InputError:
        return InputError(
            f"{self.root} gives µm/px for some images but not for {sample.file}. Set data.mpp."
        )

    def require_column(self, setting: str, requested: str) -> str:
        """Return the entry of `extra_columns` that `requested`, the value of `setting`, names."""
        return require_column(setting, requested, self.extra_columns, str(self.root))

    def list_scales(self) -> list[Scale]:
        """Return one scale for each file or core."""
        return list({(s.source, s.core): s.scale for s in self.samples}.values())


def read_cohort(
    root: str | Path | None,
    mpp: float | None = None,
    label_mapping: LabelMapping | None = None,
    patient: str | None = None,
    target: str | None = None,
    uses_bags: bool = False,
    features: str | Path | None = None,
    inherited: Collection[str] = (),
    clinical: ClinicalOptions | None = None,
    masks: str | None = None,
) -> Cohort:
    """List the samples without decoding any image. The arguments are the `data` settings.

    `patient` and `target` are column names, or else patterns over the path. `inherited` names
    those of the two that come from a trained run: a table's own column replaces such a pattern.
    Feature files can replace the images only if `uses_bags` is true.
    """
    path = _resolve_root(root)
    label_mapping, clinical = label_mapping or LabelMapping(), clinical or ClinicalOptions()
    finders = create_feature_finders(features)
    finder = finders[0] if finders else None
    options = ReadOptions(
        label_mapping, patient, target, uses_bags, finder, inherited, clinical, masks
    )
    samples = _read_samples(path, options)
    if not samples:
        raise InputError(f"{path} contains no images. {ROOT_REMEDY}")

    check_single_input_type(path, samples, uses_bags)
    samples = _attach_scales(attach_context_files(samples, finders[1:]), mpp)
    _warn_about_mixed_scales(samples)
    samples = split_slides_by_class(samples, label_mapping)
    samples.sort(key=lambda sample: get_natural_sort_key(sample.file))
    classes: tuple[str, ...] = ()
    if options.has_classes:
        samples, classes = _unify_labels(samples, is_ordinal=clinical.task == "ordinal")
    samples = remove_repeated_links(path, attach_patients(samples, path))
    description = " or ".join(str(source) for source in (path, clinical.table) if source)
    if not options.has_classes:
        check_outcomes(samples, clinical.task, description)
    site_column = choose_site_column(samples, clinical.site)
    samples = _attach_covariates(attach_sites(samples, site_column), options, description)
    column_names = list(samples[0].columns)
    kind = _detect_kind(samples)
    return Cohort(path, samples, classes, kind, column_names, clinical.task, site_column)


def list_cores(table_path: Path, masks: str | None = None) -> list[Sample]:
    """Return the cores that a table lists, with their patients. Its labels are not read."""
    table = read_table(make_absolute(table_path))
    table = table._replace(rows=[row._replace(label="core") for row in table.rows])
    options = ReadOptions(LabelMapping(), None, None, False, None, (), ClinicalOptions(), masks)
    samples = read_table_samples(table, options)
    if not (samples and all(sample.core for sample in samples)):
        raise InputError(
            f"{table_path} lists no cores of a tissue microarray. Give it the columns path, core "
            "and patient, or pass the images or slides themselves."
        )
    return attach_patients(samples, table_path)


def _read_samples(root: Path, options: ReadOptions) -> list[Sample]:
    patient, target, clinical = options.patient, options.target, options.clinical
    patient_table, may_detect_patient = None, "patient" in options.inherited
    if clinical.table:
        patient_table = read_patient_table(make_absolute(clinical.table), patient, target)
        if find_column(patient, patient_table.column_names):  # so it is no pattern over paths
            options, may_detect_patient = dataclasses.replace(options, patient=None), True
    if root.is_file() and root.suffix.lower() in TABLE_SUFFIXES:
        table = read_table(root, patient, target, may_detect_patient)
    elif patient_table or not options.has_classes:
        has_labels = target or not patient_table or find_label_column(patient_table.column_names)
        table = list_directory_as_table(root, options, reads_classes=not has_labels)
    else:
        return read_directory_samples(root, options)
    return read_table_samples(table, options, patient_table) if table.rows else []


def _attach_covariates(
    samples: Sequence[Sample], options: ReadOptions, description: str
) -> list[Sample]:
    clinical, column_names = options.clinical, list(samples[0].columns)
    outcomes = [*(options.target or "label").split(","), clinical.event, clinical.censored]
    for name in clinical.covariates:
        if find_column(name, filter(None, outcomes)) and not find_column(name, column_names):
            raise InputError(
                f"data.covariates has {name}, which is the outcome to predict. Remove it."
            )
    cells = [sample.columns for sample in samples]
    rows = normalize_covariates(cells, clinical.covariates, column_names, description)
    return [dataclasses.replace(s, covariates=row) for s, row in zip(samples, rows, strict=True)]


def _resolve_root(root: str | Path | None) -> Path:
    if not root:
        from bach_jax.cohorts.bach_dataset import prepare_cached_dataset  # TFDS imports slowly

        return prepare_cached_dataset()
    return synthetic.cached_cohort() if root == synthetic.NAME else make_absolute(root)


def _attach_scales(samples: Sequence[Sample], mpp: float | None) -> list[Sample]:
    def attach_scale(sample: Sample) -> Sample:
        name = str(sample.source.member or sample.source.path)
        scale = resolve_scale(name, sample.header, table_mpp=sample.mpp, user_mpp=mpp)
        return dataclasses.replace(sample, scale=scale)

    samples = map_samples(attach_scale, samples, error_summary="of the slides have no scale")
    check_user_mpp_is_used(mpp, [sample.scale for sample in samples])
    return samples


def _warn_about_mixed_scales(samples: Sequence[Sample]) -> None:
    """Warn if a column or the paths suggest that the images without a µm/px differ in scale."""
    paths = [sample.path for sample in samples if sample.scale.source in ("given", "unknown")]
    evidence = [
        f"The column {name} varies"
        for name in filter(_SCALE_COLUMN.search, samples[0].columns)
        if len({sample.columns[name].casefold() for sample in samples} - {""}) > 1
    ][:1]
    if len(magnifications := find_magnifications(paths)) > 1:
        names = ", ".join(f"{magnification:g}X" for magnification in magnifications)
        evidence.append(f"The paths name several magnifications ({names})")
    for description in evidence if paths else ():
        _log.warning(
            "%s, but %d images are read at the same scale. To resample them to a common scale, "
            "list them in a table with an mpp column.",
            description,
            len(paths),
        )


def _unify_labels(
    samples: Sequence[Sample], is_ordinal: bool
) -> tuple[list[Sample], tuple[str, ...]]:
    """Give each class one spelling, and return the classes in order. BACH's keep its order."""
    bach_spellings = {normalize_label(name): name for name in bach.CLASSES}
    has_bach_classes = all(
        normalize_label(sample.label) in bach_spellings and (sample.slide_labels or sample.is_bach)
        for sample in samples
    )
    spellings = bach_spellings if has_bach_classes else {}
    labels = [spellings.setdefault(normalize_label(s.label), s.label) for s in samples]
    sort_key = bach.CLASSES.index if has_bach_classes else get_natural_sort_key
    samples = [dataclasses.replace(s, label=x) for s, x in zip(samples, labels, strict=True)]
    classes = sorted(set(labels), key=sort_key)
    if is_ordinal and None not in map(parse_number, classes):
        classes.sort(key=float)  # the natural order is wrong for negative numbers and fractions
    return samples, tuple(classes)


def _detect_kind(samples: Sequence[Sample]) -> CohortKind:
    if samples[0].header.is_features:
        return "features"
    if all(sample.is_bach for sample in samples):
        return "bach"
    is_synthetic = all(synthetic.is_generated(sample.file, sample.label) for sample in samples)
    return "synthetic" if is_synthetic else "other"
