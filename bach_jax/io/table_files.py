"""Parses CSV files and workbooks into records of text cells."""

import csv
import io
import itertools
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bach_jax.core.errors import InputError

_MAX_BYTES, _MAX_ROWS, _MAX_CELLS = 100 * 2**20, 1_000_000, 100_000_000


class Record(NamedTuple):
    line_number: int  # of its first line
    cells: list[str]
    # Not raised here, because the wrong separator also makes valid quoting look invalid.
    has_stray_quote: bool = False


def read_records(path: Path) -> list[Iterable[Record]]:
    """Return the records of each sheet of a workbook, or of a CSV file under each separator."""
    _check_size(path, path.stat().st_size)
    if path.suffix.lower() == ".xlsx":
        return _read_workbook(path)
    try:
        lines = io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not a UTF-8 table ({error}). Save it as 'CSV UTF-8' or as .xlsx."
        ) from error
    if len(lines) > _MAX_ROWS:
        raise InputError(f"{path} has over {_MAX_ROWS:,} rows. Give a smaller cohort.")
    return [_parse_csv(lines, separator) for separator in ",;\t"]


def check_quotes(path: Path, records: Iterable[Record]) -> None:
    for record in records:
        if record.has_stray_quote:
            raise InputError(
                f'{path}, line {record.line_number} has a quote (") that is not closed on that '
                "line, so the following rows would be read as one cell. Close or remove the quote."
            )


def _check_size(path: Path, byte_count: int) -> None:
    if byte_count > _MAX_BYTES:
        raise InputError(f"{path} is over 100 MB. Remove the columns and sheets that are not used.")


def _parse_csv(lines: Sequence[str], separator: str) -> Iterator[Record]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    # Prose has a space after a comma. Rows do not, unless the first line has too.
    is_spaced = any(f"{separator} " in line for line in lines[:1])
    boundary = re.compile(separator if is_spaced else f"{separator}(?! )")
    start = max_column_count = 0
    try:
        for cells in reader:
            record_lines = lines[start : reader.line_num]
            # Stray quotes may widen a record, so prefer the width of the rows above, if not titles.
            column_count = min(len(cells), max_column_count) if max_column_count > 2 else len(cells)
            has_stray_quote = len(record_lines) > 1 and (
                not _is_valid_csv(record_lines, separator)
                or _count_full_rows(record_lines, boundary, column_count) > 1
            )
            yield Record(start + 1, cells, has_stray_quote)
            start, max_column_count = reader.line_num, max(max_column_count, len(cells))
    except csv.Error:  # the cell exceeds csv.field_size_limit()
        yield Record(start + 1, [lines[start]], has_stray_quote=True)


def _is_valid_csv(lines: Sequence[str], separator: str) -> bool:
    try:
        list(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True


def _count_full_rows(lines: Sequence[str], boundary: re.Pattern[str], column_count: int) -> int:
    """Count the lines with a full row's separators. Two stray quotes join several such lines."""
    return sum(len(boundary.findall(line)) >= max(1, column_count - 1) for line in lines)


def _read_workbook(path: Path) -> list[Iterable[Record]]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
        return [_read_sheet(path, sheet) for sheet in book.worksheets]
    except InputError, OSError:
        raise
    except Exception as error:  # a damaged workbook can raise nearly anything
        raise InputError(f"{path} is damaged ({error}). Save it again, or as CSV.") from error


def _read_sheet(path: Path, sheet: Any) -> list[Record]:
    sheet.reset_dimensions()  # some programs state them wrongly
    records, cell_count = [], 0
    for line_number, row in enumerate(itertools.islice(sheet.iter_rows(), 2**20), start=1):
        cell_count += len(row)  # a small sparse file can expand to any number
        if cell_count > _MAX_CELLS:
            raise InputError(f"{path} has over {_MAX_CELLS:,} cells. Delete the unused columns.")
        if row:
            records.append(Record(line_number, list(map(_format_cell, row))))
    return records


def _format_cell(cell: Any) -> str:
    if isinstance(cell.value, int) and re.fullmatch("0+", cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))  # patient 007
    return "" if cell.value is None else str(cell.value)
