"""The settings that control how a cohort is read, and the patterns that match its paths."""

import contextlib
import dataclasses
import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

from bach_jax.cohorts.feature_files import FeatureFinder
from bach_jax.cohorts.labels import LabelMapping
from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.io.table import Table
from bach_jax.io.table_columns import format_similar_columns, matches_column_name

_log = logging.getLogger(__name__)

_REGEX_SYNTAX = re.compile(r"[\\(\[|.*+?^$]")
NUMERIC_TASKS = ("regression", "survival")  # their labels are numbers, and not classes


@dataclasses.dataclass(frozen=True)
class ClinicalOptions:
    """The task, and the `data` settings that name a table's clinical columns."""

    task: str = "classification"
    table: str | Path | None = None  # `data.clinical`
    event: str | None = None
    censored: str | None = None
    site: str | None = None
    covariates: Sequence[str] = ()
    split: str | None = None  # `split.predefined`

    @classmethod
    def from_settings(cls, settings: Settings) -> ClinicalOptions:
        data = settings.data
        columns = data.event, data.censored, data.site, data.covariates, settings.split.predefined
        return cls(settings.task, data.clinical, *columns)


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The arguments of `read_cohort` that the directory reader and the table reader share."""

    label_mapping: LabelMapping
    patient: str | None
    target: str | None
    uses_bags: bool
    feature_finder: FeatureFinder | None
    inherited: Collection[str]
    clinical: ClinicalOptions
    masks: str | None = None  # `data.masks`, whose files are neither samples nor annotations

    @property
    def has_classes(self) -> bool:
        return self.clinical.task not in NUMERIC_TASKS

    def list_column_names(self) -> list[str]:
        """Return the values of all settings that may name a clinical column."""
        clinical, targets = self.clinical, [self.target, *(self.target or "label").split(",")]
        names = clinical.event, clinical.censored, clinical.site, clinical.split
        return list(filter(None, [*targets, *names, *clinical.covariates]))

    def match_paths(
        self,
        setting: Literal["patient", "target"],
        paths: Sequence[str],
        table: Table | None = None,
    ) -> list[str]:
        """Return one value for each path, or [] if `data.<setting>` is no applicable pattern."""
        pattern, field = getattr(self, setting), "label" if setting == "target" else "patient"
        if not pattern or (table and matches_column_name(pattern, table.column_names.get(field))):
            return []
        column_names = table.extra_columns if table else []
        # Another column of numbers is no substitute for the run's target.
        if setting not in self.inherited or (setting == "target" and not self.has_classes):
            return match_pattern(setting, pattern, paths, column_names)

        # A column name from the run's table, such as `case`, may occur in paths by chance.
        if _REGEX_SYNTAX.search(pattern):
            if table and any(getattr(row, field) for row in table.rows):
                _log.info("The table's %s column replaces the run's data.%s.", field, setting)
                return []
            with contextlib.suppress(InputError):
                return match_pattern(setting, pattern, paths, column_names)
        _log.warning(
            "The run's data.%s, '%s', does not fit this cohort, and is not used.", setting, pattern
        )
        return []


def match_pattern(
    setting: str, pattern: str, paths: Sequence[str], column_names: Sequence[str] = ()
) -> list[str]:
    """Return the groups, or else the whole match, of `pattern` in each path."""
    prefix = f"data.{setting} (--{setting} for evaluate) is '{pattern}', which is not a column"
    try:
        matches = [re.search(pattern, path) for path in paths]
    except re.error as error:
        raise InputError(f"{prefix} or a valid pattern ({error}).") from error
    values = ["-".join(filter(None, m.groups() or [m[0]])) if m else "" for m in matches]
    if unmatched := [path for path, value in zip(paths, values, strict=True) if not value]:
        choices = format_similar_columns(pattern, column_names)
        choices = choices and f" The unused columns are {choices}."
        raise InputError(
            f"{prefix}, and as a pattern finds nothing in {len(unmatched)} of the paths, such as "
            f"{unmatched[0]}. Correct it.{choices}"
        )
    return values
