"""Reads a table of patients, as GDC, cBioPortal, STAMP or a spreadsheet writes it."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bach_jax.core.errors import InputError
from bach_jax.io.patient_column import choose_patient_column, find_id_columns
from bach_jax.io.table import MAX_HEADER_ROWS, TABLE_SUFFIXES, pad_record
from bach_jax.io.table_cells import parse_cell
from bach_jax.io.table_columns import clean_names, find_column, matches_column_name
from bach_jax.io.table_files import Record, check_quotes, read_records

_SETTING = "data.clinical (--clinical for evaluate and predict)"


class PatientTable(NamedTuple):
    path: Path
    rows: list[dict[str, str]]  # by column name. A missing value is empty.
    column_names: list[str]
    id_columns: list[str]  # those that may identify a row's patient, the likeliest first
    person_column: str | None  # the one that identifies the person, who may have several cases


def read_patient_table(path: Path, patient: str | None, target: str | None = None) -> PatientTable:
    """`patient` and `target` are the `data` settings. `target` selects among several sheets."""
    if not path.is_file() or path.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(
            f"{path} is not a table. Set {_SETTING} to a CSV, TSV or .xlsx file of patients."
        )
    names, records = _find_table(path, patient, target)
    check_quotes(path, records)
    cells = [pad_record(path, record, len(names)).cells for record in records]
    # A repeated name is numbered, so that a setting never selects one of two columns silently.
    names = [f"{x} ({i + 1})" if x and names.count(x) > 1 else x for i, x in enumerate(names)]
    rows = [{x: parse_cell(c) for x, c in zip(names, row, strict=False) if x} for row in cells]
    if person_column := find_column(patient, names):
        id_columns = [person_column, *find_id_columns(names)]
    else:
        index, id_columns = choose_patient_column(path, names, cells), find_id_columns(names)
        person_column = None if index is None else names[index]
    rows = _remove_other_diagnoses(rows, names, id_columns[0])
    return PatientTable(path, rows, list(filter(None, names)), id_columns, person_column)


def _remove_other_diagnoses(
    rows: list[dict[str, str]], names: list[str], id_column: str
) -> list[dict[str, str]]:
    """GDC also lists a patient's other cancers, whose stage and age are not those of the slide."""
    if not (flag := next((x for x in names if x.endswith("diagnosis_is_primary_disease")), None)):
        return rows
    with_primary = {row[id_column] for row in rows if row[flag].casefold() == "true"}
    return [r for r in rows if r[flag].casefold() == "true" or r[id_column] not in with_primary]


def _find_table(
    path: Path, patient: str | None, target: str | None
) -> tuple[list[str], list[Record]]:
    """Return the column names and data records of the sheet or separator that has patient ids."""
    tables: list[tuple[list[str], Iterator[Record]]] = []
    first_rows: list[list[str]] = []
    for records in read_records(path):
        non_empty = (record for record in records if any(cell.strip() for cell in record.cells))
        top = list(itertools.islice(non_empty, MAX_HEADER_ROWS))
        rows = [clean_names(record.cells) for record in top]
        first_rows += [row for row in rows if not row[0].startswith("#")][:1]
        indices = [index for index, names in enumerate(rows) if _is_header(names, patient)]
        # cBioPortal describes the columns in rows that start with #.
        indices = [index for index in indices if not re.match(r"#\s*\w", rows[index][0])] or indices
        if indices:
            check_quotes(path, top[: indices[0] + 1])
            tables.append((rows[indices[0]], itertools.chain(top[indices[0] + 1 :], non_empty)))
    if not tables:
        names = [name for name in max([[], *first_rows], key=len) if name]
        raise InputError(
            f"{path} has no column of patients beside other columns. Its columns are "
            f"{', '.join(names[:20]) or 'missing'}. Rename the one that identifies the person to "
            "patient, or set data.patient (--patient for evaluate) to it."
        )
    tables = [table for table in tables if find_column(target, table[0])] or tables
    if len(tables) > 1 and path.suffix.lower() == ".xlsx":
        raise InputError(f"{path} has {len(tables)} sheets that list patients. Keep one of them.")
    names, body = max(tables, key=lambda table: len(table[0]))
    return names, [record for record in body if clean_names(record.cells) != names]


def _is_header(names: list[str], patient: str | None) -> bool:
    has_ids = find_id_columns(names) or any(matches_column_name(patient, x) for x in names)
    return bool(has_ids) and sum(map(bool, names)) > 1
