"""Converts the rows of a table to samples."""

import dataclasses
import functools
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from bach_jax.cohorts.clinical import join_patient_table
from bach_jax.cohorts.cores import attach_cores, find_core_column, lists_cores
from bach_jax.cohorts.feature_files import FeatureFinder
from bach_jax.cohorts.labels import LabelMapping, canonicalize_label
from bach_jax.cohorts.options import ReadOptions
from bach_jax.cohorts.outcomes import attach_events, normalize_outcomes
from bach_jax.cohorts.patients import normalize_patient
from bach_jax.cohorts.samples import Sample, attach_annotations, attach_headers
from bach_jax.cohorts.slide_samples import resolve_target_conflicts
from bach_jax.cohorts.table_paths import FileFinder
from bach_jax.core.errors import InputError, format_list, format_names
from bach_jax.images.scale import Scale
from bach_jax.io.annotation_files import check_unused_files, find_annotations, list_candidate_files
from bach_jax.io.image_files import ImageFile, is_feature_file
from bach_jax.io.patient_table import PatientTable
from bach_jax.io.slide_files import is_slide
from bach_jax.io.table import Row, Table
from bach_jax.io.table_columns import has_file_suffix, matches_column_name

_log = logging.getLogger(__name__)


def read_table_samples(
    table: Table, options: ReadOptions, patient_table: PatientTable | None = None
) -> list[Sample]:
    """Exclude, with a warning, the rows that have neither a label nor labeled annotations."""
    if not options.patient:
        _warn_about_patient_columns(table)
    if patient_table:
        table = join_patient_table(table, patient_table, options)
    if options.clinical.task == "survival":
        table = attach_events(table, options)
    rows = table.rows
    if labels := options.match_paths("target", [row.path for row in rows], table):
        rows = [row._replace(label=label) for row, label in zip(rows, labels, strict=True)]
    has_target = labels or matches_column_name(options.target, table.column_names.get("label"))
    has_labels = has_target or "label" in table.column_names
    if not options.has_classes:
        rows = normalize_outcomes(table._replace(rows=rows), options)

    finder = FileFinder(table.directory)

    def is_candidate(row: Row) -> bool:
        """An unlabeled row's file need not exist, unless annotations could label it."""
        if row.label or row.annotations:
            return True
        return not options.feature_finder and (not has_labels or _is_existing_slide(finder, row))

    all_rows, rows = rows, list(filter(is_candidate, rows))
    candidate_lines = {row.line_number for row in rows}
    unlabeled_rows = [row for row in all_rows if row.line_number not in candidate_lines]
    samples = _create_samples(table, rows, finder, options)
    files = _find_listed_annotations(table, rows, samples, finder)

    indices = _find_unique_rows(table, samples, files)
    samples = attach_headers(samples[index] for index in indices)
    files = _add_nearby_annotations(table, samples, [files[i] for i in indices], options.masks)
    if lists_cores(table, samples, files):
        samples = attach_cores(samples, files)
    else:
        samples = attach_annotations([dataclasses.replace(s, core="") for s in samples], files)
    if has_target:
        samples = resolve_target_conflicts(samples, options)

    labeled_samples = []
    for index, sample in zip(indices, samples, strict=True):
        needs_label = has_labels and _needs_slide_label(sample, options.label_mapping)
        if sample.label or (sample.annotations and not needs_label):
            labeled_samples.append(sample)
        else:
            unlabeled_rows.append(rows[index])
    if unlabeled_rows:
        _report_unlabeled_rows(table, unlabeled_rows, bool(labeled_samples))
    return labeled_samples


def _warn_about_patient_columns(table: Table) -> None:
    """Warn if the patients are case ids, since one person may have several cases."""
    column_name = table.column_names.get("patient", "")
    others = [name for name in table.extra_columns if re.search("(?i)patient|subject|person", name)]
    if others and column_name.casefold().startswith("case"):
        _log.warning(
            "The patients are from the column %s. If one of %s identifies the person, set "
            "data.patient (--patient for evaluate) to it.",
            column_name,
            ", ".join(others),
        )


def _is_existing_slide(finder: FileFinder, row: Row) -> bool:
    try:
        return bool(row.path) and (path := finder.find(row.path)).is_file() and is_slide(path)
    except InputError:  # the name is ambiguous, and the row is reported as unlabeled
        return False


def _needs_slide_label(sample: Sample, mapping: LabelMapping) -> bool:
    """Whether every annotation that is not ignored takes the slide's label."""
    labels = set(sample.annotation_labels)
    inheriting = set(filter(mapping.uses_slide_label, labels))
    return bool(inheriting) and all(map(mapping.is_ignored, labels - inheriting))


def _create_samples(
    table: Table, rows: Sequence[Row], finder: FileFinder, options: ReadOptions
) -> list[Sample]:
    is_joined = bool(table.patient_table_path)  # the join has applied the pattern
    patients = [] if is_joined else options.match_paths("patient", [r.path for r in rows], table)
    source = "data.patient" if patients else f"the column {table.column_names.get('patient')}"
    patients = patients or [row.patient for row in rows]
    paths, core_column = _find_files(rows, finder, options), find_core_column(table.extra_columns)
    return [
        Sample(
            file=row.path,
            source=ImageFile(path),
            label=row.label,
            path=row.path,
            patient=patient,
            patient_source=source if patient else "",
            scale=Scale(row.mpp, "table"),
            columns=row.extra_cells,
            core=row.extra_cells[core_column] if core_column else "",
            event=row.event,
        )
        for row, patient, path in zip(rows, patients, paths, strict=True)
    ]


def _find_files(rows: Sequence[Row], finder: FileFinder, options: ReadOptions) -> list[Path]:
    """For bags, a feature file replaces a slide that is absent or is named without a suffix."""
    if options.feature_finder:
        return options.feature_finder.find_all([row.path for row in rows])

    @functools.cache
    def match_nearby_features() -> dict[str, Path | None]:
        """Match all names at once, so that two slides of one name never share a file."""
        names = [
            row.path
            for row in rows
            if not (is_feature_file(row.path) and (finder.directory / row.path).is_file())
        ]
        return dict(zip(names, FeatureFinder(finder.directory).match_all(names), strict=True))

    def find_file(row: Row) -> Path:
        prefers_features = options.uses_bags and not has_file_suffix(row.path)
        if prefers_features and (feature_file := match_nearby_features()[row.path]):
            return feature_file
        path = finder.find(row.path, row.label)
        if options.uses_bags and not path.is_file():
            return match_nearby_features()[row.path] or path
        return path

    return list(map(find_file, rows))


def _find_listed_annotations(
    table: Table, rows: Sequence[Row], samples: Sequence[Sample], finder: FileFinder
) -> list[Path | None]:
    """Return the file in each row's annotations cell. A feature file gets None."""
    pairs = [(row, is_feature_file(s.source.path)) for row, s in zip(rows, samples, strict=True)]
    feature_rows = [row for row, is_features in pairs if row.annotations and is_features]
    if names := [row.path for row in feature_rows if not row.label]:
        raise InputError(
            f"{table.path} has annotations and no label for {len(names)} feature files. "
            "Annotations apply only to slides. Give each row a label, or list the slides instead "
            f"of their features:{format_list(names, 10)}"
        )
    if feature_rows:
        _log.warning(
            "The column %s is not used for %d feature files, because annotations apply only to "
            "slides. Each feature file has its row's label.",
            table.column_names["annotations"],
            len(feature_rows),
        )
    return [
        finder.find(row.annotations) if row.annotations and not is_features else None
        for row, is_features in pairs
    ]


def _find_unique_rows(
    table: Table, samples: Sequence[Sample], annotation_files: Sequence[Path | None]
) -> list[int]:
    """Return the index of each file's or core's first sample. Raise if its others disagree."""
    first_indices: dict[tuple[str, str, Path | None], int] = {}
    errors = []
    for index, (sample, file) in enumerate(zip(samples, annotation_files, strict=True)):
        key = os.path.realpath(sample.source.path), sample.core, file
        first = samples[first_indices.setdefault(key, index)]
        if canonicalize_label(first.label) != canonicalize_label(sample.label):
            errors.append(f"{sample.file}: the labels '{first.label}' and '{sample.label}'")
        elif normalize_patient(first.patient) != normalize_patient(sample.patient):
            errors.append(f"{sample.file}: the patients '{first.patient}' and '{sample.patient}'")
        elif first.event != sample.event:
            errors.append(f"{sample.file}: an event, and none")
        elif first.mpp != sample.mpp:
            errors.append(f"{sample.file}: the µm/px {first.mpp} and {sample.mpp}")
    if errors:
        raise InputError(
            f"{table.path} lists some files in rows that contradict each other. Remove the wrong "
            f"rows:{format_list(dict.fromkeys(errors))}"
        )
    if count := len(samples) - len(first_indices):
        _log.warning("%d rows of %s repeat a file. Each file counts once.", count, table.path)
    return list(first_indices.values())


def _add_nearby_annotations(
    table: Table, samples: Sequence[Sample], files: Sequence[Path | None], masks: str | None
) -> list[Path | None]:
    """Complete `files` with the annotation files that have a slide's name."""
    paths = [sample.source.path for sample in samples]
    slides = [sample.source.path for sample in samples if sample.header.is_slide]
    pairs = {path: file for path, file in zip(paths, files, strict=True) if file}
    if slides:
        listed = {Path(os.path.normpath(p)) for p in (table.path, *filter(None, files), *paths)}
        candidates = sorted(list_candidate_files(table.directory, slides) - listed)
        pairs, unused_files = find_annotations(slides, candidates, pairs, masks)
        # In an annotations column, an empty cell states that the slide has none.
        unpaired = [s for s in slides if s not in pairs and "annotations" not in table.column_names]
        check_unused_files(unused_files, unpaired)
    return [file or pairs.get(path) for path, file in zip(paths, files, strict=True)]


def _report_unlabeled_rows(table: Table, rows: Sequence[Row], has_labeled_rows: bool) -> None:
    remedy = "Set data.target (--target for evaluate) to the column of the labels"
    remedy += f"{': ' if table.extra_columns else ''}{', '.join(table.extra_columns[:20])}."
    if "label" not in table.column_names:
        raise InputError(f"{table.description} has no column called label. {remedy}")
    markers = format_names(f'"{marker}"' for marker in table.missing_label_markers)
    note = markers and f" These values count as empty: {markers}. Rename any that is a class."
    if not has_labeled_rows:
        raise InputError(f"{table.description} has no label in any row.{note} {remedy}")
    lines = sorted((row.line_number, row.path) for row in rows)
    if any(row.event is not None for row in table.rows):
        note = f" Survival needs both a time and a status.{note}"
    _log.warning(
        "Left out %d of the %d rows of %s, which have no label.%s%s",
        len(rows),
        len(table.rows),
        table.path,
        note,
        format_list((f"line {n}: {x}" if table.path.is_file() else x for n, x in lines), 10),
    )
