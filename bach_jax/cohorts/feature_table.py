"""Matches the user's tables to a directory's feature files. No label or row is required."""

import collections
import dataclasses
import functools
import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from bach_jax.cohorts.clinical import join_patient_table
from bach_jax.cohorts.feature_files import FeatureFinder
from bach_jax.cohorts.labels import LabelMapping, canonicalize_label, normalize_label
from bach_jax.cohorts.options import ClinicalOptions, ReadOptions
from bach_jax.cohorts.patients import attach_patients, normalize_patient
from bach_jax.cohorts.samples import Sample
from bach_jax.cohorts.site_column import is_site_column_name
from bach_jax.core.errors import InputError, format_list, format_names
from bach_jax.images.scale import ImageHeader, Scale
from bach_jax.io.image_files import ImageFile, get_natural_sort_key
from bach_jax.io.patient_table import read_patient_table
from bach_jax.io.table import TABLE_SUFFIXES, Row, Table, create_table, read_table
from bach_jax.io.table_cells import parse_labels
from bach_jax.io.table_columns import find_column, format_similar_columns, get_column_key
from bach_jax.io.table_numbers import normalize_numbers, parse_number

_log = logging.getLogger(__name__)

_BATCH_COLUMN = re.compile(
    r".*(scanner|batch|hospital)(s|id|name|code|model|type|no|number)?"
    r"|(cohort|dataset|source|dataprovider|provider|device|vendor)s?(id|name)?"
)
_MAX_CODE_COUNT = 10  # more distinct numbers are measurements, and not codes such as grades
_MIN_NUMBER_FRACTION = 0.9  # a numeric column may have a few cells such as ">89"


class ColumnValues(NamedTuple):
    numbers: np.ndarray  # [slides]: the value, or the index of the category; NaN if missing
    categories: list[str] | None  # None for a numeric column


@dataclasses.dataclass(frozen=True)
class Column:
    name: str
    cells: Sequence[str]  # one for each feature file; empty if missing
    is_id: bool = False

    @property
    def is_batch(self) -> bool:
        """Whether its name denotes a hospital, a scanner or another source of batch effects."""
        key = get_column_key(self.name)
        return is_site_column_name(self.name) or bool(_BATCH_COLUMN.fullmatch(key))

    def get_value(self, index: int) -> float | str | None:
        numbers, categories = self.values
        if np.isnan(number := numbers[index]):
            return self.cells[index] or None
        return float(number) if categories is None else categories[int(number)]

    @functools.cached_property
    def values(self) -> ColumnValues:
        cells = self.cells if self.is_id else parse_labels(self.cells)
        if not (self.is_id or self.is_batch):
            try:
                texts = normalize_numbers(cells, f"The column {self.name}")
            except InputError as error:
                _log.warning("%s Until then, its values are categories.", error)
                texts = []
            numbers = np.array(list(map(parse_number, texts)), float)
            present = numbers[~np.isnan(numbers)]
            is_mostly_numbers = len(present) >= _MIN_NUMBER_FRACTION * sum(map(bool, cells))
            if is_mostly_numbers and len(set(present)) > _MAX_CODE_COUNT:
                return ColumnValues(numbers, None)
        keys = cells if self.is_id else list(map(normalize_label, cells))
        spellings: dict[str, str] = {}
        for key, cell in zip(keys, cells, strict=True):
            spellings.setdefault(key, cell)
        spellings.pop("", None)
        indices = {key: i for i, key in enumerate(sorted(spellings, key=get_natural_sort_key))}
        codes = np.array([indices.get(key, math.nan) for key in keys], float)
        return ColumnValues(codes, [spellings[key] for key in indices])


class FeatureTable(NamedTuple):
    samples: list[Sample]  # one for each feature file
    columns: list[Column]
    label_name: str | None
    directory: Path  # to which each `Sample.path` is relative


def read_feature_table(
    directory: Path,
    names: Sequence[str],
    table_path: Path | None = None,
    clinical_path: Path | None = None,
    patient: str | None = None,
    target: str | None = None,
) -> FeatureTable:
    """`names` are the files in `directory`. `table_path` may list slides or patients."""
    table = create_table(directory, names)
    options = ReadOptions(LabelMapping(), patient, target, True, None, (), ClinicalOptions())
    if table_path:
        if not table_path.is_file() or table_path.suffix.lower() not in TABLE_SUFFIXES:
            raise InputError(f"--table {table_path} is not a CSV, TSV or .xlsx file.")
        try:
            table = _match_rows(read_table(table_path, patient, target), table)
        except InputError as error:
            if clinical_path:
                raise
            try:
                patient_table = read_patient_table(table_path, patient, target)
                table = join_patient_table(table, patient_table, options)
            except InputError:
                raise error from None
    if clinical_path:
        patient_table = read_patient_table(clinical_path, patient, target)
        table = join_patient_table(table, patient_table, options)
    patients = [row.patient for row in table.rows]
    if not table.patient_table_path:  # the join has applied the pattern
        patients = options.match_paths("patient", [r.path for r in table.rows], table) or patients
    samples = [
        Sample(
            file=name,
            source=ImageFile(directory / name),
            label=row.label,
            path=row.path,
            patient=patient_id,
            patient_source="the table" if patient_id else "",
            header=ImageHeader(is_features=True),
            scale=Scale(row.mpp, "table"),
        )
        for name, row, patient_id in zip(names, table.rows, patients, strict=True)
    ]
    samples = attach_patients(samples, table.path)

    label_name = table.column_names.get("label")
    label_name = label_name if label_name is None else label_name or "label"  # it has no header
    cells = {label_name: [row.label for row in table.rows]} if label_name else {}
    cells |= {x: [row.extra_cells.get(x, "") for row in table.rows] for x in table.extra_columns}
    cells.setdefault("mpp", [f"{row.mpp:g}" if row.mpp else "" for row in table.rows])
    parents = [PurePosixPath(name).parent.as_posix() for name in names]
    cells.setdefault("directory", parents if len(set(parents)) > 1 else [])
    if target and not (label_name := find_column(target, cells)):
        choices = format_similar_columns(target, [name for name in cells if any(cells[name])])
        raise InputError(f"--target {target} is not a column. Pass one of: {choices or 'none'}.")
    columns = [Column(name, values) for name, values in cells.items() if any(values)]
    return FeatureTable(samples, columns, label_name, table.directory)


def _match_rows(table: Table, files: Table) -> Table:
    """Return `table` with one row for each row of `files`."""
    rows = [row for row in table.rows if row.path]
    finder = FeatureFinder(files.path, [row.path for row in files.rows])
    matches: dict[Path | None, list[Row]] = collections.defaultdict(list)
    for row, path in zip(rows, finder.match_all([row.path for row in rows]), strict=True):
        matches[path].append(row)
    unmatched = [row.path for row in matches.pop(None, [])]
    if not matches:
        raise InputError(
            f"No row of {table.path} has a feature file in {files.path}. It names "
            f"{format_names(unmatched, 3) or 'no slide'}, and the files are "
            f"{format_names((row.path for row in files.rows), 3)}. Name the slides as their files."
        )
    if unmatched:
        message = "%d rows of %s have no usable feature file:%s"
        _log.warning(message, len(unmatched), table.path, format_list(unmatched, 5))
    if missing := [row.path for row in files.rows if files.path / row.path not in matches]:
        message = "%d feature files have no row in %s, so their values are missing:%s"
        _log.warning(message, len(missing), table.path, format_list(missing, 5))
    groups = (matches.get(files.path / row.path, [row]) for row in files.rows)
    return table._replace(rows=[_merge_rows(table, group) for group in groups])


def _merge_rows(table: Table, rows: Sequence[Row]) -> Row:
    """Merge the rows of one file. An extra column in which they disagree becomes missing."""
    first = rows[0]
    if len({(canonicalize_label(r.label), normalize_patient(r.patient)) for r in rows}) > 1:
        raise InputError(
            f"{table.path} gives {first.path} different labels or patients, in lines "
            f"{', '.join(str(row.line_number) for row in rows)}. Remove the wrong rows."
        )
    cells = first.extra_cells.items()
    cells_in_common = {k: x for k, x in cells if all(row.extra_cells[k] == x for row in rows)}
    return first._replace(extra_cells=cells_in_common)
