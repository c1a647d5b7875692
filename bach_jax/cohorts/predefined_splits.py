"""Reads a split from a column of folds or of train, validation and test, or from split files."""

import collections
import logging
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bach_jax.cohorts.cohort import Cohort
from bach_jax.cohorts.labels import normalize_label
from bach_jax.cohorts.sites import assign_site_groups
from bach_jax.cohorts.split_files import (
    SUBSET_PATTERNS,
    list_split_files,
    parse_subset,
    read_split_file,
)
from bach_jax.cohorts.splits import Split, check_targets, find_missing_targets
from bach_jax.core.errors import InputError, format_list, format_names
from bach_jax.io.directories import make_absolute
from bach_jax.io.image_files import get_natural_sort_key
from bach_jax.io.table_cells import BOOLEANS
from bach_jax.io.table_columns import find_column, get_column_key

_log = logging.getLogger(__name__)

IGNORE = "ignore"  # the value of split.predefined that makes a new split despite such a column

_COLUMN_NAME = re.compile(
    r"(cv|k|kfold|outer|test|val|data|crossval(idation)?|traintest)?(fold|split|partition)s?"
    r"(id|idx|index|no|nr|num|number|name|\d+)?|cv"
)
_MAX_SUBSET_SPELLINGS = 10
_MAX_LISTED_LEAKS = 200


class PredefinedSplit(NamedTuple):
    setting: str  # the column's name, or the path of the split files
    scheme: str  # folds or holdout, as in split.scheme
    # Each sample's fold or subset, or "" for none, by the column or file that states them.
    sources: dict[str, list[str]]
    splits: list[Split]

    @property
    def assignments(self) -> list[str]:
        """One value for each sample, which changes if any of its subsets does."""
        return list(map(",".join, zip(*self.sources.values(), strict=True)))


def check_no_split_column(cohort: Cohort) -> None:
    """Raise if a column seems to define a split. For runs without `split.predefined`."""
    for name in cohort.extra_columns:
        values = {sample.columns[name] for sample in cohort.samples} - {""}
        has_split_name = len(values) > 1 and _COLUMN_NAME.fullmatch(get_column_key(name))
        is_categorical = len(values) <= _MAX_SUBSET_SPELLINGS
        assignments = _parse_assignments(name, list(values)) if is_categorical else []
        subsets = set(assignments) & set(SUBSET_PATTERNS)
        if has_split_name or ("train" in subsets and len(subsets) > 1):
            raise InputError(
                f"The column {name} of {cohort.root} looks like a split: {format_names(values)}. "
                f"To use it, add --config.split.predefined={shlex.quote(name)}. To make a new "
                f"split, add --config.split.predefined={IGNORE}."
            )


def read_predefined_split(cohort: Cohort, setting: str) -> PredefinedSplit:
    """`setting` is the value of `split.predefined`."""
    check_targets(cohort)
    path, is_column = make_absolute(setting), find_column(setting, cohort.extra_columns)
    if not is_column and (path.exists() or "/" in setting or path.suffix.lower() == ".csv"):
        predefined = _read_files(cohort, setting, path)
    else:
        predefined = _read_column(cohort, cohort.require_column("split.predefined", setting))
    for index, split in enumerate(predefined.splits):
        if missing := find_missing_targets(cohort, split.train):
            raise InputError(
                f"split.predefined={setting} leaves no {format_names(missing)} to train on"
                f"{f' in fold {index}' * (predefined.scheme == 'folds')}. Correct it, or set "
                f"split.predefined={IGNORE}."
            )
    return predefined


def _read_files(cohort: Cohort, setting: str, path: Path) -> PredefinedSplit:
    if not path.exists():
        raise InputError(f"split.predefined={setting} does not exist. Check the path.")
    sources = {str(file): read_split_file(file, cohort.samples) for file in list_split_files(path)}
    splits = [_make_holdout(source, subsets) for source, subsets in sources.items()]
    test_counts = collections.Counter(index for split in splits for index in split.test)
    if repeated_count := sum(count > 1 for count in test_counts.values()):
        _log.warning(
            "%d slides are tested in several folds of %s. The pooled figures count each of their "
            "predictions, and the intervals count each patient once.",
            repeated_count,
            path,
        )
    return PredefinedSplit(setting, "folds" if len(splits) > 1 else "holdout", sources, splits)


def _read_column(cohort: Cohort, name: str) -> PredefinedSplit:
    cells = [sample.columns[name] for sample in cohort.samples]
    if files := [s.file for s, cell in zip(cohort.samples, cells, strict=True) if not cell]:
        raise InputError(
            f"The column {name} of {cohort.root} is empty for these files. Fill it in, or remove "
            f"their rows:{format_list(dict.fromkeys(files), 20)}"
        )

    assignments = _parse_assignments(name, cells)
    values = set(assignments)
    has_subsets = not values.isdisjoint(SUBSET_PATTERNS)
    is_holdout = "train" in values and values <= set(SUBSET_PATTERNS)
    # Some tools mark the test rows with fold -1, and others the rows that are never tested.
    if len(values) < 2 or "-1" in values or (has_subsets and not is_holdout):
        raise InputError(
            f"The column {name} of {cohort.root} has the values {format_names(set(cells), 12)}. "
            "split.predefined needs two or more folds from 0 or 1 on, or else train with "
            "validation or test. To cross-validate beside a test set, move the test rows to "
            "another table for `bach-jax evaluate`."
        )
    source = f"the column {name} of {cohort.root}"
    splits = [_make_holdout(source, assignments)] if is_holdout else _make_folds(name, assignments)
    return PredefinedSplit(
        name, "holdout" if is_holdout else "folds", {source: assignments}, splits
    )


def check_no_leaks(
    cohort: Cohort, predefined: PredefinedSplit, groups: Sequence[str], by: str
) -> None:
    """Raise if one of `groups`, which has a name for each sample, is in two folds or subsets.

    `by` is `split.by`. If it is "image", the patients on both sides are named in a warning.
    """
    if by == "site":
        groups = assign_site_groups(cohort, groups)
    unit = {"site": "sites", "patient": "patients", "image": "images"}[by]
    if leaks := _describe_leaks(cohort, predefined, groups):
        remedy = ", or set split.by=image to reproduce a published figure" * (by == "patient")
        raise InputError(
            f"split.predefined={predefined.setting} puts these {unit} on both sides of a split, "
            f"which would overstate the accuracy. Correct it, or set split.predefined={IGNORE} to "
            f"make a new split{remedy}:{leaks}"
        )
    patients = [f"patient {s.patient}" if s.patient else s.file for s in cohort.samples]
    if leaks := _describe_leaks(cohort, predefined, patients):
        _log.warning(
            "split.predefined=%s puts these patients on both sides of a split, so the figures "
            "overstate the accuracy:%s",
            predefined.setting,
            leaks,
        )


def _describe_leaks(cohort: Cohort, predefined: PredefinedSplit, groups: Sequence[str]) -> str:
    lines: dict[str, str] = {}  # by group
    for index, assignments in enumerate(predefined.sources.values()):
        files: dict[str, dict[str, str]] = collections.defaultdict(dict)  # by group and assignment
        for sample, group, value in zip(cohort.samples, groups, assignments, strict=True):
            if value:
                files[group].setdefault(value, sample.file)
        fold = f" in fold {index}" * (len(predefined.sources) > 1)
        for group, examples in files.items():
            if len(examples) > 1:
                names = ", ".join(f"{file} ({value})" for value, file in examples.items())
                lines.setdefault(group, f"{group}{fold}: {names}")
    return format_list(lines.values(), _MAX_LISTED_LEAKS)


def _parse_assignments(column_name: str, cells: Sequence[str]) -> list[str]:
    """Return each cell's subset or fold. A boolean column such as `is_test` gives subsets."""
    keys = list(map(normalize_label, cells))
    subset = parse_subset(get_column_key(column_name).removeprefix("is"))
    if subset and set(keys) <= set(BOOLEANS):
        other_subset = "test" if subset == "train" else "train"
        return [subset if BOOLEANS[key] else other_subset for key in keys]
    return [parse_subset(key) or key for key in keys]


def _make_holdout(source: str, subsets: Sequence[str]) -> Split:
    train, validation, test = (
        [index for index, subset in enumerate(subsets) if subset == name]
        for name in SUBSET_PATTERNS
    )
    if not (test or validation):
        raise InputError(f"{source} has no test or validation slide of this cohort. Correct it.")
    if not test:
        _log.info("There are no test rows in %s, so its validation rows are tested.", source)
        validation, test = [], validation
    split = Split(train, validation, test)
    _log.info("Split from %s: %d train, %d validation, %d test.", source, *map(len, split))
    return split


def _make_folds(column_name: str, assignments: Sequence[str]) -> list[Split]:
    values = sorted(set(assignments), key=get_natural_sort_key)
    numbering = ", ".join(f"fold {index} tests '{value}'" for index, value in enumerate(values))
    _log.info("Split from the column %s: %s.", column_name, numbering)
    return [Split.from_partitions(assignments, test=value) for value in values]
