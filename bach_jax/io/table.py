"""Reads a table of images: path, label, and optionally patient, µm/px and annotations."""

import itertools
import logging
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from bach_jax.core.errors import InputError
from bach_jax.io.patient_column import choose_patient_column
from bach_jax.io.table_cells import parse_cell, parse_labels, parse_patient
from bach_jax.io.table_columns import (
    TableHeader,
    describe_missing_header,
    find_header,
    has_file_suffix,
    matches_column_name,
)
from bach_jax.io.table_files import Record, check_quotes, read_records

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
_SUMMARY_TITLE = re.compile(
    r"(grand |sub-?)?(totals?|sum|summe|gesamt|count|mean|average)([ :(=][^/\\]*)?|n ?= ?\d+", re.I
)
MAX_HEADER_ROWS = 50  # titles included


class Row(NamedTuple):
    """One data row. A missing text value is empty."""

    path: str
    label: str
    patient: str
    mpp: float | None
    annotations: str
    extra_cells: dict[str, str]  # the values in `Table.extra_columns`
    line_number: int
    event: bool | None = None  # set for survival, from one of the extra columns


class Table(NamedTuple):
    path: Path
    rows: list[Row]
    column_names: dict[str, str]  # for each field of `Row` that has a column
    extra_columns: list[str]  # the other column names
    missing_label_markers: set[str]  # the non-empty label cells that were read as missing
    patient_table_path: Path | None = None  # if one was joined to it

    @property
    def directory(self) -> Path:
        """The directory to which the rows' paths are relative."""
        return self.path if self.path.is_dir() else self.path.parent

    @property
    def description(self) -> str:
        """The files that the columns are from, for messages."""
        return " or ".join(str(path) for path in (self.path, self.patient_table_path) if path)


def create_table(path: Path, files: Sequence[str]) -> Table:
    """Return a table that lists `files`, such as those of the directory `path`, and no more."""
    rows = [Row(file, "", "", None, "", {}, number) for number, file in enumerate(files, start=1)]
    return Table(path, rows, {}, [], set())


def read_table(
    path: Path,
    patient: str | None = None,
    target: str | None = None,
    is_patient_inherited: bool = False,
) -> Table:
    """`patient` and `target` are the `data` settings: column names, or else path patterns.

    The column of patients is detected if `patient` is unset, or is a trained run's and names none.
    """
    header, records = _find_table(path, target)
    check_quotes(path, records)
    records = [pad_record(path, record, len(header.names)) for record in records]
    records = _remove_summary_rows(path, records, header.indices["path"])

    index = next((i for i, x in enumerate(header.names) if matches_column_name(patient, x)), None)
    if index is None and (not patient or is_patient_inherited):
        index = choose_patient_column(path, header.names, [record.cells for record in records])
    indices = header.indices if index is None else header.indices | {"patient": index}
    return _parse_records(path, header.names, indices, records)


def _find_table(path: Path, label_column: str | None) -> tuple[TableHeader, list[Record]]:
    """Return the header and data records of the sheet or separator that gives a path column."""
    tables: list[tuple[TableHeader, Iterator[Record]]] = []
    first_records = []
    for records in read_records(path):
        non_empty = (record for record in records if any(cell.strip() for cell in record.cells))
        first_records.append(top := list(itertools.islice(non_empty, MAX_HEADER_ROWS)))
        if header := find_header([record.cells for record in top], path, label_column):
            check_quotes(path, top)
            tables.append((header, itertools.chain(top[header.row_count :], non_empty)))
    if not tables:
        check_quotes(path, (record for top in first_records for record in top[:1]))
        readings = [[record.cells for record in top] for top in first_records]
        raise InputError(describe_missing_header(path, readings))

    def rank_header(header: TableHeader) -> tuple[bool, bool]:
        return any(header.names), len(header.indices) > 1

    best_rank = max(rank_header(header) for header, _ in tables)
    tables = [table for table in tables if rank_header(table[0]) == best_rank]
    if len(tables) > 1 and path.suffix.lower() == ".xlsx":
        raise InputError(f"{path} has {len(tables)} sheets that list images. Keep one of them.")
    header, body = tables[0]
    return header, [r for r in body if [cell.strip() for cell in r.cells] != header.names]


def pad_record(path: Path, record: Record, column_count: int) -> Record:
    if any(cell.strip() for cell in record.cells[column_count:]):
        raise InputError(
            f"{path}, line {record.line_number} has more cells than the header. Give each column a "
            "name, such as path, label and patient, and quote cells that contain the separator."
        )
    return record._replace(cells=record.cells + [""] * (column_count - len(record.cells)))


def _remove_summary_rows(path: Path, records: Sequence[Record], path_index: int) -> list[Record]:
    """Remove rows such as `Total,24`, whose cell in the column of paths names no file."""

    def is_summary(record: Record) -> bool:
        path_cell = record.cells[path_index].strip()
        if has_file_suffix(path_cell):
            return False
        if _SUMMARY_TITLE.fullmatch(path_cell):
            return True
        index, title = next((i, c.strip()) for i, c in enumerate(record.cells) if c.strip())
        if not (_SUMMARY_TITLE.fullmatch(title) and re.fullmatch(r"[\d.,]*", path_cell)):
            return False
        # The label `total` beside a numeric slide id recurs in its column.
        return not path_cell or sum(r.cells[index].strip() == title for r in records) == 1

    line_numbers = [record.line_number for record in records if is_summary(record)]
    if line_numbers:
        logging.getLogger(__name__).warning(
            "Skipped the row of totals in %s, line %s.", path, ", ".join(map(str, line_numbers))
        )
    return [record for record in records if record.line_number not in line_numbers]


def _parse_records(
    path: Path, names: Sequence[str], indices: Mapping[str, int], records: Sequence[Record]
) -> Table:
    def get_cell(record: Record, field: str) -> str:
        return record.cells[indices[field]].strip() if field in indices else ""

    extra_indices = {name: i for i, name in enumerate(names) if name and i not in indices.values()}
    label_cells = [get_cell(record, "label") for record in records]
    labels = parse_labels(label_cells)
    rows = []
    for record, label in zip(records, labels, strict=True):
        location = f"{path}, line {record.line_number}"
        file = unicodedata.normalize("NFC", get_cell(record, "path")).replace("\\", "/")
        if not file and (label or "label" not in indices):
            raise InputError(f"{location} has no path. Fill it in, or remove the row.")
        patient = parse_patient(get_cell(record, "patient"))
        mpp = _parse_mpp(parse_cell(get_cell(record, "mpp")), location)
        annotations = parse_cell(get_cell(record, "annotations")).replace("\\", "/")
        extra_cells = {name: parse_cell(record.cells[i]) for name, i in extra_indices.items()}
        rows.append(Row(file, label, patient, mpp, annotations, extra_cells, record.line_number))

    column_names = {field: names[index] for field, index in indices.items()}
    markers = {cell for cell, label in zip(label_cells, labels, strict=True) if cell and not label}
    return Table(path, rows, column_names, list(extra_indices), markers)


def _parse_mpp(text: str, location: str) -> float | None:
    if not text:
        return None
    try:
        mpp = float(text.replace(",", "."))
    except ValueError:
        mpp = math.nan
    if not 0.01 <= mpp <= 100:
        raise InputError(f"{location}: '{text}' is not a µm/px. Give a number such as 0.5.")
    return mpp
