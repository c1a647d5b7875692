"""Reads the clinical columns of `data.covariates`, and encodes them as a vector."""

import collections
import dataclasses
import logging
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bach_jax.cohorts.labels import normalize_label
from bach_jax.core.errors import InputError, format_names
from bach_jax.io.table_cells import normalize_id, parse_cell
from bach_jax.io.table_columns import find_column, require_column
from bach_jax.io.table_numbers import normalize_numbers, parse_number

_log = logging.getLogger(__name__)

type Covariates = Mapping[str, str]  # one sample's cells, by the names in `data.covariates`

_MAX_CATEGORY_COUNT = 100
_MAX_CODE_COUNT = 10  # more distinct numbers are measurements, and not codes such as grades
_MIN_CATEGORY_SIZE = 3  # a rarer category cannot be learned, and its name could identify a patient
_MAX_Z_SCORE = 5.0  # bounds the effect of one extreme value
_SIGNIFICANT_DIGITS = 6


def normalize_covariates(
    rows: Sequence[Mapping[str, str]],
    names: Sequence[str],
    column_names: Sequence[str],
    description: str,
) -> list[dict[str, str]]:
    """Select the columns `names` of `rows`. `description` names their table in messages."""
    covariates: list[dict[str, str]] = [{} for _ in rows]
    for name in names:
        column_name = require_column("data.covariates", name, column_names, description)
        column = f"The covariate {column_name} of {description}"
        cells = normalize_numbers([row[column_name] for row in rows], column)
        for values, cell in zip(covariates, _resolve_column_type(cells, column), strict=True):
            values[name] = cell
    return covariates


def _resolve_column_type(cells: Sequence[str], column: str) -> Sequence[str]:
    """Raise unless the column is numeric or categorical. Among numbers, a dash is missing."""
    values = set(cells) - {""}
    texts = {value for value in values if parse_number(value) is None}
    if texts != values and all(normalize_id(text) == "-" for text in texts):
        return ["" if cell in texts else cell for cell in cells]
    if len(values - texts) > _MAX_CODE_COUNT:
        raise InputError(
            f"{column} has numbers, and also the values {format_names(texts)}. Replace those with "
            "numbers, or empty their cells."
        )
    if len(values) > _MAX_CATEGORY_COUNT:
        raise InputError(
            f"{column} has {len(values):,} categories, and the limit is {_MAX_CATEGORY_COUNT}. "
            "Group them, or remove it from data.covariates."
        )
    return cells


def format_covariates(values: Mapping[str, object] | None, names: Sequence[str]) -> dict[str, str]:
    """Convert a Python mapping, such as `{"age": 61, "stage": None}`, to one sample's cells."""
    cells = {str(k): "" if x is None else parse_cell(str(x)) for k, x in (values or {}).items()}
    if missing := [name for name in names if not find_column(name, cells)]:
        raise InputError(
            f"This run also reads clinical values, and `covariates` lacks {', '.join(missing)}. "
            "Give each of them, with None for a value that is unknown."
        )
    return normalize_covariates([cells], names, list(cells), "`covariates`")[0]


@dataclasses.dataclass(frozen=True)
class _Column:
    """A numeric column has `std`, and a categorical one has `frequencies`."""

    name: str
    missing_fraction: float
    mean: float = 0.0
    std: float | None = None
    frequencies: dict[str, float] = dataclasses.field(default_factory=dict)  # by category

    @classmethod
    def fit(cls, name: str, cells: Sequence[str]) -> _Column:
        present = list(filter(None, cells))
        missing_fraction = _round(1 - len(present) / len(cells))
        numbers = [value for value in map(parse_number, present) if value is not None]
        if present and len(numbers) == len(present):
            mean, std = _round(statistics.fmean(numbers)), _round(float(np.std(numbers)))
            return cls(name, missing_fraction, mean, std if len(set(numbers)) > 1 else 0.0)
        counts = collections.Counter(map(normalize_label, present))
        frequencies = {
            category: _round(count / len(present))
            for category, count in sorted(counts.items())
            if count >= _MIN_CATEGORY_SIZE
        }
        return cls(name, missing_fraction, frequencies=frequencies)

    @property
    def names(self) -> list[str]:
        names = [f"{self.name}={x}" for x in self.frequencies] if self.std is None else [self.name]
        return names + [f"{self.name} is missing"] * (0 < self.missing_fraction < 1)

    def encode(self, cell: str) -> list[float]:
        if self.std is None:
            key = normalize_label(cell)
            is_known = key in self.frequencies
            values = [is_known * ((key == x) - mean) for x, mean in self.frequencies.items()]
        else:
            values = [max(-_MAX_Z_SCORE, min(self._compute_z_score(cell), _MAX_Z_SCORE))]
        return values + [(not cell) - self.missing_fraction] * (0 < self.missing_fraction < 1)

    def is_unfamiliar(self, cell: str) -> bool:
        if self.std is None:
            return normalize_label(cell) not in self.frequencies
        return parse_number(cell) is None or abs(self._compute_z_score(cell)) > _MAX_Z_SCORE

    def _compute_z_score(self, cell: str) -> float:
        value = parse_number(cell)
        return (value - self.mean) / self.std if self.std and value is not None else 0.0


def _round(value: float) -> float:
    return float(f"{value:.{_SIGNIFICANT_DIGITS}g}")


@dataclasses.dataclass(frozen=True)
class CovariateEncoder:
    """Standardizes numbers and one-hot encodes categories, with the training samples' statistics.

    Every output is centered, so a missing value or an unseen category is the training mean, 0.
    A column that was missing in some training samples also has an output that indicates this.
    """

    columns: tuple[_Column, ...]

    @classmethod
    def fit(cls, rows: Sequence[Covariates]) -> CovariateEncoder:
        return cls(tuple(_Column.fit(name, [row[name] for row in rows]) for name in rows[0]))

    @classmethod
    def from_json(cls, columns: Sequence[Mapping[str, Any]]) -> CovariateEncoder:
        return cls(tuple(_Column(**column) for column in columns))

    def to_json(self) -> list[dict[str, Any]]:
        return list(map(dataclasses.asdict, self.columns))

    @property
    def names(self) -> list[str]:
        """The name of each output, such as `age`, `age is missing` or `stage=ii`."""
        return [name for column in self.columns for name in column.names]

    @property
    def width(self) -> int:
        return len(self.names)

    def encode(self, rows: Sequence[Covariates]) -> np.ndarray:
        """Return float32 [rows, width]."""
        values = [[x for c in self.columns for x in c.encode(row[c.name])] for row in rows]
        return np.array(values, np.float32).reshape(len(rows), self.width)

    def warn_about_unfamiliar(self, rows: Sequence[Covariates]) -> None:
        """Name the values of a new cohort that suggest another unit or another spelling."""
        for column in self.columns:
            cells = [row[column.name] for row in rows if row[column.name]]
            if unfamiliar := list(filter(column.is_unfamiliar, cells)):
                expected = f"the categories {format_names(column.frequencies)}"
                if column.std is not None:
                    expected = f"a mean of {column.mean:.3g} and an SD of {column.std:.3g}"
                _log.warning(
                    "%d of the %d values of the covariate %s are unlike the training data's, which "
                    "had %s: %s. Check their unit and spelling. Unknown categories count as "
                    "missing, and numbers are clipped.",
                    len(unfamiliar),
                    len(cells),
                    column.name,
                    expected,
                    format_names(set(unfamiliar)),
                )
