"""Joins a table of patients, `data.clinical`, to a table of slides."""

import collections
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from bach_jax.cohorts.covariates import normalize_covariates
from bach_jax.cohorts.feature_files import get_slide_key
from bach_jax.cohorts.labels import normalize_label
from bach_jax.cohorts.options import ReadOptions, match_pattern
from bach_jax.cohorts.patients import normalize_patient, parse_public_patient
from bach_jax.core.errors import InputError, format_list, format_names
from bach_jax.io.directories import make_absolute
from bach_jax.io.patient_table import PatientTable, read_patient_table
from bach_jax.io.table import Row, Table, create_table
from bach_jax.io.table_cells import parse_labels, parse_patient
from bach_jax.io.table_columns import find_column, find_label_column, get_column_key

_log = logging.getLogger(__name__)

type _Cells = Mapping[str, str]


def join_patient_table(table: Table, patient_table: PatientTable, options: ReadOptions) -> Table:
    """Add the patients' columns to the slides' rows. The label may be one of these columns."""
    paths = [row.path for row in table.rows if row.path]
    patients = dict(zip(paths, options.match_paths("patient", paths, table), strict=False))
    rows = [row._replace(patient=patients.get(row.path, row.patient)) for row in table.rows]
    table = _join_rows(table._replace(rows=rows), patient_table, options.list_column_names())

    label_column = table.column_names.get("label")
    selected = find_column(options.target, table.extra_columns)
    if not (selected or label_column or options.target):
        selected = find_label_column(table.extra_columns)
    return _select_label_column(table, selected) if selected else table


def read_covariates(
    path: str | Path | None,
    files: Sequence[str],
    names: Sequence[str],
    patient: str | None = None,
    known_patients: Sequence[str] = (),
) -> list[dict[str, str]]:
    """Return the covariates `names` of each of `files`, from the table of patients at `path`.

    `patient` is a pattern that finds the patient in a file's name. `known_patients` has each
    file's patient, if another table gave them.
    """
    if not path:
        raise InputError(
            f"This run also reads the clinical columns {', '.join(names)}. Give a table of "
            "patients that has them, with --clinical."
        )
    patient_table = read_patient_table(make_absolute(path), patient)
    table = create_table(patient_table.path, files)
    if patient and not find_column(patient, patient_table.column_names):
        known_patients = match_pattern("patient", patient, files)
    pairs = zip(table.rows, known_patients or [""] * len(files), strict=True)
    table = table._replace(rows=[row._replace(patient=name) for row, name in pairs])
    table = _join_rows(table, patient_table, names)
    cells = [row.extra_cells for row in table.rows]
    return normalize_covariates(cells, names, table.extra_columns, str(patient_table.path))


def _join_rows(table: Table, patient_table: PatientTable, required: Sequence[str]) -> Table:
    """A column with two values for one slide is dropped, or raises if it is one of `required`."""
    id_column, matches = _match_rows(table, patient_table)
    person_column = _find_coarser_column(patient_table, id_column)
    label_column = table.column_names.get("label", "")
    slide_columns = [*filter(None, table.column_names.values()), *table.extra_columns]
    # Each added column takes the spelling of the slide table's column of that name.
    joined_names = {
        name: find_column(name, slide_columns) or name
        for name in patient_table.column_names
        if name not in (id_column, person_column)
    }
    conflicts: dict[str, dict[str, None]] = collections.defaultdict(dict)
    rows = []
    for row, records in zip(table.rows, matches, strict=True):
        cells = {**row.extra_cells, label_column: row.label}
        for record in records:
            for name, joined_name in joined_names.items():
                old, new = cells.get(joined_name), record[name]
                if not old:
                    cells[joined_name] = new
                elif new and old != new and normalize_label(old) != normalize_label(new):
                    conflicts[joined_name][f"{record[id_column]}: '{old}' and '{new}'"] = None
        patient = _get_patient(row, records, id_column, person_column)
        rows.append(row._replace(label=cells[label_column], patient=patient, extra_cells=cells))

    for name in filter(None, (find_column(x, conflicts) for x in (*required, label_column))):
        raise InputError(
            f"These patients have two values of {name}, in two rows of {patient_table.path} or in "
            f"it and the slides' table. Keep one for each:{format_list(conflicts[name], 20)}"
        )
    added = [name for name in joined_names.values() if name not in slide_columns]
    names = [name for name in [*table.extra_columns, *added] if name not in conflicts]
    return table._replace(
        rows=[r._replace(extra_cells={x: r.extra_cells.get(x, "") for x in names}) for r in rows],
        column_names={"patient": person_column or id_column} | table.column_names,
        extra_columns=names,
        patient_table_path=patient_table.path,
    )


def _match_rows(table: Table, patient_table: PatientTable) -> tuple[str, list[list[_Cells]]]:
    """Return the first column of ids that matches a slide, and the records of each slide.

    The column with the most matches is not preferred, since row numbers match any numeric ids.
    """
    stems = collections.Counter(get_slide_key(row.path) for row in table.rows)

    def list_ids(row: Row) -> list[str]:
        if ids := list(filter(None, [row.patient, parse_public_patient(row.path)])):
            return ids
        return [stem] if stems[stem := get_slide_key(row.path)] == 1 else []

    slide_ids = list(map(list_ids, table.rows))
    slide_keys = [list(map(_get_join_key, ids)) for ids in slide_ids]
    slide_column = get_column_key(table.column_names.get("patient", ""))

    def rank_column(name: str) -> tuple[bool, bool]:
        key = get_column_key(name)
        return key != slide_column, key.startswith("case") != slide_column.startswith("case")

    for id_column in sorted(patient_table.id_columns, key=rank_column):
        records: dict[str, list[_Cells]] = collections.defaultdict(list)
        for record in patient_table.rows:
            if patient := parse_patient(record[id_column]):
                records[_get_join_key(patient)].append(record)
        matches = [next((records[k] for k in keys if k in records), []) for keys in slide_keys]
        if any(matches):
            _log_matches(table, patient_table.path, id_column, matches)
            return id_column, matches

    id_column = patient_table.id_columns[0]
    actual = {ids[0] if ids else row.path for row, ids in zip(table.rows, slide_ids, strict=True)}
    expected = {record[id_column] for record in patient_table.rows} - {""}
    raise InputError(
        f"No slide has a patient of {patient_table.path}. The slides have {format_names(actual, 3)}"
        f", and its column {id_column} has {format_names(expected, 3) or 'no values'}. Give the "
        "slides a patient column with those ids, or set data.patient (--patient for evaluate and "
        r"predict) to a pattern that finds them in the paths, such as '(P\d+)_'."
    )


def _get_join_key(patient: str) -> str:
    """The barcode of a TCGA sample or slide starts with that of its patient."""
    return normalize_patient(parse_public_patient(patient) or patient)


def _log_matches(table: Table, path: Path, id_column: str, matches: Iterable[list[_Cells]]) -> None:
    _log.info("Joined %s by its column %s.", path, id_column)
    if names := [row.path for row, x in zip(table.rows, matches, strict=True) if not x]:
        _log.warning(
            "%d of the %d slides have no row in %s, so their clinical values are missing:%s",
            len(names),
            len(table.rows),
            path,
            format_list(names, 10),
        )


def _find_coarser_column(patient_table: PatientTable, id_column: str) -> str | None:
    """Return the column of persons, if one person has several values of `id_column`."""
    if not (name := patient_table.person_column):
        return None
    pairs = {(record[name], record[id_column]) for record in patient_table.rows if record[name]}
    return name if len(dict(pairs)) < len(pairs) else None


def _get_patient(
    row: Row, records: Sequence[_Cells], id_column: str, person_column: str | None
) -> str:
    if records and person_column and (person := parse_patient(records[0][person_column])):
        return person
    if row.patient or parse_public_patient(row.path):  # `attach_patients` reads the latter
        return row.patient
    return records[0][id_column] if records else ""


def _select_label_column(table: Table, name: str) -> Table:
    """Exchange the label with the extra column `name`."""
    previous = table.column_names.get("label")
    labels = parse_labels([row.extra_cells[name] for row in table.rows])
    rows = []
    for row, label in zip(table.rows, labels, strict=True):
        cells = {**row.extra_cells, **({previous: row.label} if previous else {})}
        del cells[name]
        rows.append(row._replace(label=label, extra_cells=cells))
    return table._replace(
        rows=rows,
        column_names=table.column_names | {"label": name},
        extra_columns=list(rows[0].extra_cells),
        missing_label_markers=set(),
    )
