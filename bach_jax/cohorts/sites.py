"""Groups a cohort's samples by hospital, and warns when the hospital predicts the label."""

import logging
from collections.abc import Sequence

import numpy as np

from bach_jax.cohorts.cohort import Cohort
from bach_jax.cohorts.patients import merge_groups, parse_public_patient
from bach_jax.cohorts.site_column import choose_site_column, has_barcode_codes, is_site_column_name
from bach_jax.core.errors import InputError, format_list

_log = logging.getLogger(__name__)

_BARCODE_REMEDY = (
    "The code in a TCGA barcode, such as A2 in TCGA-A2-A0T2, names a hospital and a study, so one "
    "hospital has several codes, and a code gives away the cancer type. Add a column with the "
    "Source Site of each code, from GDC's table of Tissue Source Site Codes."
)
_PERMUTATION_COUNT = 1000
_SIGNIFICANCE_LEVEL = 0.05
_MIN_ASSOCIATION = 0.2  # the fraction of the way from chance to a perfect prediction


def get_column_values(cohort: Cohort, column_name: str) -> list[str]:
    """Return each sample's value in one of `cohort.extra_columns`."""
    return [sample.columns.get(column_name, "") for sample in cohort.samples]


def find_site_column(cohort: Cohort, requested: str | None) -> str | None:
    """Return the column that `requested` (data.site) names, or else a column of hospitals."""
    return choose_site_column(cohort.samples, requested)


def check_sites_are_known(cohort: Cohort) -> None:
    """Raise unless every sample has a hospital, as `split.by=site` needs."""
    if not cohort.site_column:
        is_tcga = parse_public_patient(cohort.samples[0].path).startswith("TCGA")
        raise InputError(
            f"split.by=site needs each patient's hospital, and {cohort.root} has no column of two "
            f"or more hospitals. Set data.site to that column. {_BARCODE_REMEDY * is_tcga}".strip()
        )
    if files := [sample.file for sample in cohort.samples if not sample.site]:
        raise InputError(
            f"split.by=site needs each patient's hospital, and the column {cohort.site_column} is "
            f"empty for these. Fill it in, or remove them:{format_list(dict.fromkeys(files), 20)}"
        )
    if has_barcode_codes(cohort.samples, cohort.site_column):
        raise InputError(
            f"data.site={cohort.site_column} cannot keep hospitals apart. {_BARCODE_REMEDY}"
        )


def assign_site_groups(cohort: Cohort, patient_groups: Sequence[str]) -> list[str]:
    """Return each sample's site. Sites that share one of `patient_groups` are one group."""
    first_indices: dict[str, int] = {}
    pairs = [(first_indices.setdefault(group, i), i) for i, group in enumerate(patient_groups)]
    return merge_groups([f"site {sample.site}" for sample in cohort.samples], pairs)


def check_sites(cohort: Cohort, requested: str | None) -> None:
    """Validate `requested`, the value of data.site, and warn about confounding by site."""
    if requested:
        cohort.require_column("data.site", requested)
    column_name = find_site_column(cohort, requested)
    for name in filter(is_site_column_name, [] if column_name else cohort.extra_columns):
        if has_barcode_codes(cohort.samples, name):
            _log.warning("The column %s is not used as the hospital. %s", name, _BARCODE_REMEDY)
    if column_name and has_barcode_codes(cohort.samples, column_name):
        _log.warning("data.site=%s does not name hospitals. %s", requested, _BARCODE_REMEDY)
    warn_if_site_predicts_label(cohort, column_name, [sample.label for sample in cohort.samples])


def warn_if_site_predicts_label(
    cohort: Cohort, column_name: str | None, labels: Sequence[str]
) -> None:
    """`labels` has each sample's class. A patient counts once for each class and site."""
    if column_name is None or not cohort.has_classes:
        return
    rows = zip(cohort.samples, get_column_values(cohort, column_name), labels, strict=True)
    units = {(site, label, sample.patient or sample.file) for sample, site, label in rows if site}
    if not units:
        return
    site_cells, label_cells, _ = zip(*sorted(units), strict=True)
    sites = np.unique(site_cells, return_inverse=True)[1]
    _, classes, class_sizes = np.unique(label_cells, return_inverse=True, return_counts=True)

    def score_site_alone(classes: np.ndarray) -> float:
        """Return the balanced accuracy of the best prediction from the site."""
        counts = np.zeros((sites.max() + 1, len(class_sizes)))
        np.add.at(counts, (sites, classes), 1)
        return round((counts / class_sizes).max(axis=1).sum() / len(class_sizes), 9)

    # Many small sites fit any labels, so chance is measured on permuted ones.
    rng, observed = np.random.default_rng(0), score_site_alone(classes)
    null = np.array([score_site_alone(rng.permutation(classes)) for _ in range(_PERMUTATION_COUNT)])
    is_strong = observed - null.mean() >= _MIN_ASSOCIATION * (1 - null.mean())
    if is_strong and np.mean(null >= observed) < _SIGNIFICANCE_LEVEL:
        _log.warning(
            "The site predicts the label: the column %s alone gives a balanced accuracy of %.0f%%. "
            "A model can score that by recognizing a site's stain or scanner, so judge it by the "
            "figures within sites.",
            column_name,
            100 * observed,
        )
