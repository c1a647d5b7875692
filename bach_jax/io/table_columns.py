"""Finds a table's header, and its columns of paths, labels, µm/px and annotations."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from bach_jax.core.errors import InputError
from bach_jax.io.image_files import FEATURE_SUFFIXES, SUFFIXES
from bach_jax.io.table_cells import remove_invisible_characters

_MAX_LISTED_COLUMNS = 20
_ID = "(s|id|ids|name|no|nr|num|number|code|barcode)?"
# Patterns for `get_column_key` of each column's name. The first that matches wins: beside a
# column of paths, `slide` only names the slide that an image was taken from.
_COLUMN_PATTERNS = {
    "path": (
        "(image|img|slide|wsi|tile|patch)?(path|file|filename|filepath)s?",
        f"(image|img|photo|tile|patch){_ID}",
        f"(slide|wsi){_ID}",
        "id|name",
    ),
    "label": ("labels?|class(es|name|label)?", "(slide|wsi|image)label"),
    "mpp": ("mpp|[uμ]m(per)?(px|pixel)|micronsperpixel", "(openslide)?mppx|xmpp"),
    "annotations": (
        "annotation(s|file|path)?",
        "(annotation|annot|outline|xml|geojson)s?(file|path|filename|filepath)|xml|geojson",
    ),
}


class TableHeader(NamedTuple):
    row_count: int  # of the rows before the data, titles included
    names: list[str]
    indices: dict[str, int]  # for each key of _COLUMN_PATTERNS that has a column


def get_column_key(name: str) -> str:
    """Return `name` without case and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def matches_column_name(setting: str | None, column_name: str | None) -> bool:
    return (
        bool(setting and column_name)
        and str(setting).strip().casefold() == str(column_name).casefold()
    )


def find_column(setting: str | None, column_names: Iterable[str]) -> str | None:
    return next((name for name in column_names if matches_column_name(setting, name)), None)


def find_label_column(column_names: Sequence[str]) -> str | None:
    indices = _match_keys(_COLUMN_PATTERNS["label"][0], list(map(get_column_key, column_names)))
    return column_names[indices[0]] if len(indices) == 1 else None


def require_column(setting: str, requested: str, column_names: Sequence[str], table: str) -> str:
    """Return the column that `requested`, the value of `setting`, names. `table` is its source."""
    if name := find_column(requested, column_names):
        return name
    choices = format_similar_columns(requested, column_names)
    remedy = f"Set it to one of {choices}, or add" if choices else "Add"
    remedy += " it to the cohort's table or to that of data.clinical (--clinical)."
    raise InputError(f"{setting}={requested} is not a column of {table}. {remedy}")


def format_similar_columns(requested: str, column_names: Sequence[str]) -> str:
    """List all columns, or of a wide table, such as GDC's, the most similar to `requested`."""
    if len(column_names) <= _MAX_LISTED_COLUMNS:
        return ", ".join(column_names)

    def compute_similarity(name: str) -> tuple[bool, float]:
        keys = get_column_key(requested), get_column_key(name)
        return keys[0] in keys[1], difflib.SequenceMatcher(None, *keys).ratio()

    names = sorted(column_names, key=compute_similarity, reverse=True)[:_MAX_LISTED_COLUMNS]
    return f"{', '.join(names)} and {len(column_names) - len(names)} more"


def has_file_suffix(cell: str) -> bool:
    return cell.strip().lower().endswith(SUFFIXES + FEATURE_SUFFIXES)


def find_header(
    rows: Sequence[list[str]], path: Path, label_column: str | None = None
) -> TableHeader | None:
    """Search a table's first non-empty `rows`. Return None if they have no column of paths."""
    partial_header = None  # a title, or a column of paths beside unknown columns
    for index, cells in enumerate(rows):
        header = TableHeader(
            index + 1, clean_names(cells), _find_columns(cells, path, label_column)
        )
        if len(header.indices) > 1:
            return header
        # Of several such rows, the header is the widest.
        min_count = _count_values(partial_header.names) if partial_header else 1
        if header.indices and _count_values(cells) > min_count:
            partial_header = header
        if len(cells) > 1 and has_file_suffix(cells[0]):
            if partial_header or any(_count_values(row) > 2 for row in rows[:index]):
                return partial_header
            return _make_implicit_header(index)  # as in BACH's own table
    if partial_header:
        return partial_header
    first_index = _find_first_row(rows)
    if first_index is not None and _count_values(rows[first_index]) == 2:
        return _make_implicit_header(first_index) if _is_data(rows[first_index:]) else None
    return None


def describe_missing_header(path: Path, readings: Sequence[Sequence[list[str]]]) -> str:
    """Return the error message for a table whose `readings` (sheets or separators) all failed."""
    tables = [rows[index:] for rows in readings if (index := _find_first_row(rows)) is not None]
    rows = max(tables, key=lambda table: len(table[0]), default=[])
    if len(rows) < 2 or _is_data(rows):
        return (
            f"{path} has no header row above two or more columns. Add one with the columns "
            "path and label, and optionally patient and mpp."
        )
    names = list(filter(None, clean_names(rows[0])))
    return (
        f"{path} has no column of slides or images. Its columns are {', '.join(names[:20])}. "
        "Rename the one that names the files to path or slide_id, or add such a column."
    )


def _make_implicit_header(row_count: int) -> TableHeader:
    return TableHeader(row_count, ["", ""], {"path": 0, "label": 1})


def clean_names(cells: Sequence[str]) -> list[str]:
    return [remove_invisible_characters(cell).strip() for cell in cells]


def _count_values(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_first_row(rows: Sequence[list[str]]) -> int | None:
    """Return the index of the first row that is not a title."""
    return next((index for index, cells in enumerate(rows) if _count_values(cells) > 1), None)


def _is_data(rows: Sequence[list[str]]) -> bool:
    """Whether the first row is data: a label recurs in its column, and a column's name does not."""
    first, *others = (dict(enumerate(clean_names(cells))) for cells in rows)
    values = [(index, value) for index, value in first.items() if index and value]
    return any(
        row.get(index) == value and row[0] != first[0] for row in others for index, value in values
    )


def _find_columns(cells: Sequence[str], path: Path, label_column: str | None) -> dict[str, int]:
    """Return the index of each known column, or {} if `cells` name no column of paths."""
    names = clean_names(cells)
    keys = list(map(get_column_key, names))
    matches: Mapping[str, list[int]] = {
        field: next(filter(None, (_match_keys(pattern, keys) for pattern in patterns)), [])
        for field, patterns in _COLUMN_PATTERNS.items()
    }
    if not matches["path"]:
        return {}
    if requested := [i for i, name in enumerate(names) if matches_column_name(label_column, name)]:
        matches = {**matches, "label": requested}
    for field, indices in matches.items():
        if len(indices) > 1:
            raise InputError(
                f"{path} has {len(indices)} columns that could be the {field}: "
                f"{', '.join(names[i] for i in indices)}. Rename all but one"
                + (", or set data.target to one." if field == "label" else ".")
            )
    return {field: indices[0] for field, indices in matches.items() if indices}


def _match_keys(pattern: str, keys: Sequence[str]) -> list[int]:
    return [index for index, key in enumerate(keys) if re.fullmatch(pattern, key)]
