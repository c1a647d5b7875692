"""Reads CLAM's split files, which list the slides or the patients of each subset."""

import collections
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from bach_jax.cohorts.feature_files import get_slide_key
from bach_jax.cohorts.labels import normalize_label
from bach_jax.cohorts.patients import normalize_patient
from bach_jax.cohorts.samples import Sample
from bach_jax.core.errors import InputError, format_list, format_names
from bach_jax.io.image_files import get_natural_sort_key
from bach_jax.io.table import pad_record
from bach_jax.io.table_cells import BOOLEANS, parse_cell
from bach_jax.io.table_columns import get_column_key
from bach_jax.io.table_files import check_quotes, read_records

_log = logging.getLogger(__name__)

SUBSET_PATTERNS = {  # for `get_column_key` of a cell
    "train": "train(ing)?(set)?",
    "validation": "(val|valid|validation|dev|tune|tuning)(set)?",
    "test": "(test(ing)?|holdout|heldout)(set)?",
}


def parse_subset(cell: str) -> str | None:
    key = get_column_key(cell)
    return next((name for name, p in SUBSET_PATTERNS.items() if re.fullmatch(p, key)), None)


def list_split_files(path: Path) -> list[Path]:
    """Return one file for each fold. CLAM writes each fold twice, and a third file of counts."""
    if not path.is_dir():
        return [path]
    files: dict[int, Path] = {}
    for file in sorted(path.iterdir(), key=lambda file: get_natural_sort_key(file.stem)):
        if match := re.fullmatch(r"splits?_(\d+)(_bool)?\.csv", file.name, re.IGNORECASE):
            files.setdefault(int(match[1]), file)
    if not files:
        raise InputError(
            f"split.predefined={path} has no files such as splits_0.csv. Give the directory that "
            "CLAM wrote for one task, or one of its files."
        )
    return [files[index] for index in sorted(files)]


def read_split_file(path: Path, samples: Sequence[Sample]) -> list[str]:
    """Return each sample's subset, or "" if the file lists neither it nor its patient."""
    entries = _read_entries(path)
    by_slide, by_patient = collections.defaultdict(list), collections.defaultdict(list)
    for index, sample in enumerate(samples):
        by_slide[get_slide_key(sample.file)].append(index)
        by_patient[normalize_patient(sample.patient)].append(index)
    matches = max(
        [by_slide.get(get_slide_key(name.replace("\\", "/")), []) for name, _ in entries],
        [by_patient.get(normalize_patient(name), []) for name, _ in entries],
        key=lambda matches: sum(map(bool, matches)),
    )
    if not any(matches):
        raise InputError(
            f"{path} lists {format_names({name for name, _ in entries}, 3) or 'nothing'}, and none "
            f"is a slide or a patient of the cohort, such as {samples[0].file}. Correct "
            "split.predefined."
        )

    subsets = [""] * len(samples)
    repeated: dict[str, None] = {}
    for (name, subset), indices in zip(entries, matches, strict=True):
        for index in indices:
            if subsets[index] not in ("", subset):
                repeated[f"{name}: {subsets[index]} and {subset}"] = None
            subsets[index] = subset
    if repeated:
        raise InputError(f"{path} lists these in two subsets. Keep one:{format_list(repeated, 20)}")
    absent = [name for (name, _), indices in zip(entries, matches, strict=True) if not indices]
    unlisted = [sample.file for sample, subset in zip(samples, subsets, strict=True) if not subset]
    if absent:
        _log.warning(
            "%d entries of %s are not in the cohort: %s.",
            len(absent),
            path,
            format_names(absent, 3),
        )
    if unlisted:
        _log.warning(
            "%d slides are not in %s, so its fold does not use them: %s.",
            len(unlisted),
            path,
            format_names(unlisted, 3),
        )
    return subsets


def _read_entries(path: Path) -> list[tuple[str, str]]:
    """Return (name, subset) pairs. A subset's column has names, or booleans beside the names."""
    for reading in read_records(path):
        records = [record for record in reading if any(cell.strip() for cell in record.cells)]
        index = next((i for i, x in enumerate(records) if _find_subset_columns(x.cells)), None)
        if index is not None:
            records = records[index:]  # without titles
            break
    else:
        raise InputError(
            f"{path} has no columns called train, val and test, as CLAM's split files have. For a "
            "column of folds or subsets, put it in the cohort's table, and set split.predefined "
            "to its name."
        )
    check_quotes(path, records)
    columns, column_count = _find_subset_columns(records[0].cells), len(records[0].cells)
    rows = [list(map(parse_cell, pad_record(path, x, column_count).cells)) for x in records[1:]]
    cells = [(row, row[i], subset) for row in rows for i, subset in columns.items() if row[i]]
    if 0 not in columns and all(normalize_label(cell) in BOOLEANS for _, cell, _ in cells):
        return [(row[0], s) for row, cell, s in cells if row[0] and BOOLEANS[normalize_label(cell)]]
    return [(cell, subset) for _, cell, subset in cells]


def _find_subset_columns(cells: Sequence[str]) -> dict[int, str]:
    """Return the subset of each column, or {} unless `cells` are a split file's header."""
    columns = {index: subset for index, cell in enumerate(cells) if (subset := parse_subset(cell))}
    return columns if "train" in columns.values() and len(columns) > 1 else {}
