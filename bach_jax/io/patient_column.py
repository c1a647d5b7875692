"""Chooses a table's column of patients, when `data.patient` names none."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bach_jax.core.errors import InputError, format_names
from bach_jax.io.table_cells import normalize_id, parse_patient
from bach_jax.io.table_columns import get_column_key

_NUMBER = "(id|ids|no|nr|num|number)"
_ID = f"(s|name|code|barcode|{_NUMBER})?"
_PERSON = "(patient|subject|participant|person|donor|mrn)"
_ANONYMIZED = "(anon|anonymi[sz]ed|pseudo|pseudonymi[sz]ed|deid|hashed|study|unique)"
_TOKEN = "(pseudonym|hash|uu?id|identifier|key|ref)"
# The patterns match `get_column_key` of a name. The earlier of two equivalent columns is used.
_PERSON_PATTERNS = (
    f"{_PERSON}{_ID}|(pat|pt){_NUMBER}|pid",
    f"{_ANONYMIZED}?{_PERSON}{_ANONYMIZED}?{_TOKEN}?{_ID}|{_ANONYMIZED}?(pat|pt)({_NUMBER}|{_TOKEN})"
    f"|(nhs|chi){_NUMBER}|(medicalrecord|pseudonym){_ID}",
)
_CASE_PATTERN = f"case{_ID}"
# What else a table of patients may be keyed by. GDC and TCGA have the barcode in the first two.
_JOIN_PATTERNS = (
    "(cases?)?submitterid",
    "(bcr)?(patient|sample)?barcode",
    f"(sample|specimen|accession|slide){_ID}|id|file(name)?|path",
)
# Also a tumor stage, a gene, a statistic or a site's number, so never chosen without data.patient.
_AMBIGUOUS_PATTERN = f"(pat|pt|nhs|chi)(s|name|code|barcode)?|hospital{_NUMBER}"

_CATEGORY = re.compile(
    r"[01](\.0+)?|yes|no|y|n|true|false|m|f|male|female|case|control|living|deceased",
    re.IGNORECASE,
)
_MEASUREMENT = re.compile(r"-?\d{1,3}([.,]\d+)?([eE]-?\d+)?")
_STAGE_OR_COPY_NUMBER = re.compile(r"[ycp]*t?(is|x|a|-?[0-4](mi|[a-d]|\.0)?)", re.IGNORECASE)
_MIN_AMBIGUOUS_COUNT = 5  # fewer distinct values are more likely categories than patients
_REMEDY = "Set data.patient (--patient for evaluate) to the column that identifies the person."


class _Column(NamedTuple):
    position: int
    name: str
    values: list[str]  # one for each row, empty if missing

    @property
    def distinct_values(self) -> set[str]:
        return set(self.values) - {""}


def choose_patient_column(
    path: Path, names: Sequence[str], rows: Sequence[Sequence[str]]
) -> int | None:
    """Return the column's index. Raise if another candidate joins rows that it separates."""
    keys = list(map(get_column_key, names))

    def find_columns(*patterns: str) -> list[_Column]:
        matches = (i for p in patterns for i, key in enumerate(keys) if re.fullmatch(p, key))
        columns = (
            _Column(i, names[i], [normalize_id(parse_patient(row[i])) for row in rows])
            for i in dict.fromkeys(matches)
        )
        return [column for column in columns if column.distinct_values]

    person_columns, case_columns = find_columns(*_PERSON_PATTERNS), find_columns(_CASE_PATTERN)
    if not (candidates := person_columns + case_columns):
        return None
    selected = candidates[0]
    if not _are_ids(selected):
        raise InputError(
            f"The column {selected.name} of {path} has the values "
            f"{format_names(selected.distinct_values)}, which do not look like patient ids. "
            f"{_REMEDY}"
        )

    ambiguous_columns = filter(_are_many_ids, find_columns(_AMBIGUOUS_PATTERN))
    for other in filter(_are_ids, [*candidates[1:], *ambiguous_columns]):
        _check_refines(path, other, selected)
        # A patient may have several cases, but not several values of another id of the person.
        if other in person_columns or (other in case_columns and not person_columns):
            _check_refines(path, selected, other)
    return selected.position


def find_id_columns(names: Sequence[str]) -> list[str]:
    """Return the columns by which a table of patients may be joined, the likeliest first."""
    patterns = (*_PERSON_PATTERNS, _CASE_PATTERN, f"cases{_CASE_PATTERN}", *_JOIN_PATTERNS)
    matches = (name for p in patterns for name in names if re.fullmatch(p, get_column_key(name)))
    return list(dict.fromkeys(matches))


def _are_ids(column: _Column) -> bool:
    values = column.distinct_values
    if all(map(_CATEGORY.fullmatch, values)):
        # Patient 1 alone, or patients 0 and 1 with one row each, may be a very small cohort.
        is_tiny = len(values) == 1 or len(column.values) == 2
        return is_tiny and all(map(_MEASUREMENT.fullmatch, values))
    has_fraction = any(re.search(r"[.,]\d*[1-9]", value) for value in values)
    return not (has_fraction and all(map(_MEASUREMENT.fullmatch, values)))


def _are_many_ids(column: _Column) -> bool:
    values = column.distinct_values
    return len(values) >= _MIN_AMBIGUOUS_COUNT and not all(
        map(_STAGE_OR_COPY_NUMBER.fullmatch, values)
    )


def _check_refines(path: Path, fine: _Column, coarse: _Column) -> None:
    """Raise unless rows with one value of `fine` have one value of `coarse`."""
    first_values: dict[str, str] = {}
    for key, value in zip(fine.values, coarse.values, strict=True):
        if key and value and (first_value := first_values.setdefault(key, value)) != value:
            raise InputError(
                f"The columns {fine.name} and {coarse.name} of {path} disagree on the patients: "
                f"{fine.name} '{key}' has {coarse.name} '{first_value}' and '{value}'. {_REMEDY}"
            )
