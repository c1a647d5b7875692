"""Finds the column of a cohort's hospitals, and gives each sample its site."""

import dataclasses
import re
from collections.abc import Sequence

from bach_jax.cohorts.labels import normalize_label
from bach_jax.cohorts.patients import normalize_patient, parse_public_patient
from bach_jax.cohorts.samples import Sample
from bach_jax.io.table_columns import find_column, get_column_key

# Matches a column name without case and punctuation. `tumor_site` and `biopsy_site` are anatomy.
_SITE_COLUMN = re.compile(
    "(source|tissuesource|study|clinical|medical|submitting|contributing|collection)?"
    "(site|hospital|cent(er|re)|institut(e|ion)|lab(oratory)?|clinic|tss)s?(id|name|code)?"
)


def choose_site_column(samples: Sequence[Sample], requested: str | None) -> str | None:
    """Return the column that `requested` (data.site) names, or else a column of hospitals."""
    names = list(samples[0].columns)
    if name := find_column(requested, names):
        return name
    # A `hospital_id` with a value for nearly every patient is a record number.
    max_count = max(2, len({sample.patient or sample.file for sample in samples}) / 2)
    for name in filter(is_site_column_name, names):
        sites = {sample.columns[name] for sample in samples} - {""}
        if 2 <= len(sites) <= max_count and not has_barcode_codes(samples, name):
            return name
    return None


def is_site_column_name(name: str) -> bool:
    return bool(_SITE_COLUMN.fullmatch(get_column_key(name)))


def has_barcode_codes(samples: Sequence[Sample], column_name: str) -> bool:
    """Whether the column repeats the code in TCGA's barcodes, such as A2 in TCGA-A2-A0T2."""
    return any(sample.columns[column_name] for sample in samples) and all(
        normalize_patient(parse_public_patient(f"{sample.patient}/{sample.path}")).startswith(
            normalize_patient(f"TCGA-{code}") + "-"
        )
        for sample in samples
        if (code := sample.columns[column_name])
    )


def attach_sites(samples: Sequence[Sample], column_name: str | None) -> list[Sample]:
    """Give each site one spelling, since `Mayo` and `MAYO` must be on one side of a split."""
    spellings: dict[str, str] = {}
    cells = (sample.columns[column_name] if column_name else "" for sample in samples)
    sites = (
        spellings.setdefault(get_column_key(normalize_label(x)), x) if x else "" for x in cells
    )
    return [dataclasses.replace(s, site=site) for s, site in zip(samples, sites, strict=True)]
