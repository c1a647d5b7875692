"""Turns the split settings of `bach-jax train` into groups of samples and folds."""

from collections.abc import Collection

from bach_jax.cohorts import patients, predefined_splits
from bach_jax.cohorts.cohort import Cohort
from bach_jax.cohorts.predefined_splits import PredefinedSplit
from bach_jax.cohorts.sites import check_sites_are_known
from bach_jax.cohorts.splits import (
    Split,
    check_targets,
    get_partition_count,
    make_inner_folds,
    make_splits,
)
from bach_jax.config.setting_rules import check_combinations
from bach_jax.config.settings import FlatSettings, Settings
from bach_jax.core.errors import InputError
from bach_jax.inference.calibration import needs_calibration
from bach_jax.methods import get_method_class


def resolve_predefined_split(
    settings: Settings, cohort: Cohort, explicit_keys: Collection[str]
) -> tuple[Settings, PredefinedSplit | None]:
    """Return the settings that describe the split in the cohort's table, and that split."""
    setting = settings.split.predefined
    if settings.split.by == "site":
        if settings.data.site:
            cohort.require_column("data.site", settings.data.site)
        check_sites_are_known(cohort)
    if not setting and settings.split.scheme in ("folds", "holdout"):
        predefined_splits.check_no_split_column(cohort)
    if not setting or setting.casefold() == predefined_splits.IGNORE:
        settings = settings.replace({"split.predefined": None})
        if settings.split.by == "site" and "split.folds" not in explicit_keys:
            site_count = len({sample.site for sample in cohort.samples})
            fold_count = min(max(site_count, 2), settings.split.folds)
            settings = settings.replace({"split.folds": fold_count})
        check_combinations(settings)  # split.fold is checked only without split.predefined
        return settings, None

    predefined = predefined_splits.read_predefined_split(cohort, setting)
    changes: FlatSettings = {"split.scheme": predefined.scheme}
    if predefined.scheme == "folds":
        changes["split.folds"] = len(predefined.splits)
    for key in ("split.scheme", "split.folds"):
        if key in explicit_keys and (value := settings.to_flat()[key]) != changes.get(key):
            implied = " and ".join(f"{name}={item}" for name, item in changes.items())
            raise InputError(
                f"{key}={value} contradicts split.predefined={setting}, which implies "
                f"{implied}. Leave {key} out."
            )
    if settings.split.fold not in (None, *range(len(predefined.splits))):
        raise InputError(
            f"split.fold must be from 0 to {len(predefined.splits) - 1} for "
            f"split.predefined={setting}, not {settings.split.fold}."
        )
    return settings.replace(changes | {"split.predefined": predefined.setting}), predefined


def create_groups(settings: Settings, cohort: Cohort) -> list[str]:
    """Return each sample's group, which a split keeps together and an interval resamples."""
    if settings.split.by == "image":  # the regions of a slide have one file
        return [f"image {sample.file}" for sample in cohort.samples]
    check_targets(cohort)
    patients.check_patients_are_known(cohort.samples, cohort.root, cohort.extra_columns)
    partition_count = get_partition_count(settings.split.scheme, settings.split.folds)
    return patients.assign_patient_groups(cohort.samples, partition_count)


def create_splits(
    settings: Settings, cohort: Cohort, groups: list[str], predefined: PredefinedSplit | None
) -> list[Split]:
    seed, scheme, by = settings.seed, settings.split.scheme, settings.split.by
    if predefined:
        predefined_splits.check_no_leaks(cohort, predefined, groups, by)
        splits = predefined.splits
    else:
        splits = make_splits(cohort, groups, scheme, settings.split.folds, seed, by)
    needs_validation = get_method_class(settings).needs_validation_split
    if all(split.validation for split in splits) or not (
        needs_validation and needs_calibration(settings)
    ):
        return splits
    inner = [make_inner_folds(cohort, groups, split.train, seed, by) for split in splits]
    if not all(inner):
        raise InputError(
            "There are too few patients to hold some out for calibration. "
            "Set model.calibration=none and model.vote=mean, or add patients."
        )
    return [
        first._replace(test=split.test) for (first, *_), split in zip(inner, splits, strict=True)
    ]
