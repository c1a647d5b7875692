"""Reads tissue microarrays: each row of a table names one annotation on a slide, its core."""

import collections
import dataclasses
import functools
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import shapely

from bach_jax.cohorts.patients import normalize_patient
from bach_jax.cohorts.samples import Sample, map_samples
from bach_jax.core.errors import InputError, format_list, format_names
from bach_jax.io.annotations import Annotations, LabeledPolygon, read_named_polygons
from bach_jax.io.table import Table
from bach_jax.io.table_columns import get_column_key

_log = logging.getLogger(__name__)

_CORE_COLUMN = re.compile("(tma)?(core|spot)(id|name|position)?|annotationname")
_MAX_OVERLAP_FRACTION = 0.1  # of a core's area. The circles of neighbors may meet on glass.


def find_core_column(column_names: Sequence[str]) -> str | None:
    return next((x for x in column_names if _CORE_COLUMN.fullmatch(get_column_key(x))), None)


def lists_cores(table: Table, samples: Sequence[Sample], files: Sequence[Path | None]) -> bool:
    """Whether `Sample.core` names annotations. It may also number biopsies, each on a slide.

    `files` has each sample's annotation file.
    """
    if not (column_name := find_core_column(table.extra_columns)):
        return False
    has_repeats = len({s.source for s in samples}) < len({(s.source, s.core) for s in samples})
    if has_repeats or get_column_key(column_name) == "annotationname":
        return True
    pairs = zip(samples, files, strict=True)
    names = {s.core for s, x in pairs if s.core and x and _find_name(s.core, _read_cores(x)[1])}
    if names and all(map(str.isdigit, names)):  # ImageScope numbers all regions
        raise InputError(
            f"The column {column_name} of {table.path} could number biopsies, or name annotations "
            "on a tissue microarray. Rename it to biopsy or to annotation_name."
        )
    return bool(names)


def attach_cores(samples: Sequence[Sample], files: Sequence[Path | None]) -> list[Sample]:
    """Limit each sample to its core's polygons, which take the sample's label."""
    read_cores = functools.cache(_read_cores)
    _check_slides(samples, files)

    def attach_core(sample: Sample, file: Path) -> Sample:
        annotations, cores = read_cores(file)
        if not (name := _find_name(sample.core, cores)):
            raise InputError(
                f"{file} has no polygon called '{sample.core}'. Its names are "
                f"{format_names(cores) or 'missing'}. Correct the table, or remove the row."
            )
        polygons = [polygon._replace(label="") for polygon in cores[name]]
        annotations = annotations._replace(polygons=polygons, skipped_summary="")
        return dataclasses.replace(
            sample, file=f"{sample.file}#{name}", core=name, annotations=annotations
        )

    cores = map_samples(attach_core, samples, files, error_summary="of the cores cannot be found")
    by_slide = collections.defaultdict(list)
    for core in cores:
        by_slide[core.source].append(core)
    for slide_cores in by_slide.values():
        _check_no_overlap(slide_cores)
    named_count = sum(len(read_cores(file)[1]) for file in set(files) if file)
    _log.info(
        "Tissue microarrays: %d of the %d named cores on %d slides.",
        len(cores),
        named_count,
        len(by_slide),
    )
    return cores


def _read_cores(path: Path) -> tuple[Annotations, dict[str, list[LabeledPolygon]]]:
    """Return the file's named polygons, and the polygons of each name."""
    annotations, cores = read_named_polygons(path), collections.defaultdict(list)
    for polygon in annotations.polygons:
        cores[polygon.label].append(polygon)
    return annotations, dict(cores)


def _find_name(core: str, cores: Mapping[str, object]) -> str | None:
    """A table may have A1 or a01 for QuPath's A-1."""
    if core in cores:
        return core
    names = [name for name in cores if normalize_patient(name) == normalize_patient(core)]
    return names[0] if len(names) == 1 else None


def _check_slides(samples: Sequence[Sample], files: Sequence[Path | None]) -> None:
    if names := {sample.file for sample in samples if not sample.header.is_slide}:
        raise InputError(
            f"The table lists cores of {format_names(names)}, which are missing or are not slides. "
            "List the slides themselves, without data.features, or give one file for each core."
        )
    if names := {sample.file for sample in samples if not sample.core}:
        raise InputError(
            f"The table lists cores, and has rows without one for {format_names(names)}. Give each "
            "row its core's name, or remove it."
        )
    if names := {sample.file for sample, file in zip(samples, files, strict=True) if not file}:
        raise InputError(
            f"The table lists cores of {format_names(names)}, which have no annotation file. "
            "Export the named cores as GeoJSON or XML with each slide's name, or list those files "
            "in a column called annotations."
        )


def _check_no_overlap(cores: Sequence[Sample]) -> None:
    """Raise if two cores of one slide share tissue, which could be on both sides of a split."""
    indices = [index for index, core in enumerate(cores) for _ in core.annotation_labels]
    rings = [p.exterior for core in cores if core.annotations for p in core.annotations.polygons]
    shapes = shapely.make_valid([shapely.polygons(ring) for ring in rings])
    pairs = [
        f"{cores[indices[a]].file} and {cores[indices[b]].file}"
        for a, b in shapely.STRtree(shapes).query(shapes).T
        if indices[a] < indices[b]
        and shapes[a].intersection(shapes[b]).area
        > _MAX_OVERLAP_FRACTION * min(shapes[a].area, shapes[b].area)
    ]
    if pairs:
        raise InputError(
            "These cores overlap, or are one core in two rows. Correct their polygons, or keep one "
            f"row:{format_list(dict.fromkeys(pairs), 20)}"
        )
