"""Splits a cohort so that no patient is in two subsets."""

import collections
import warnings
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from bach_jax.cohorts.cohort import Cohort
from bach_jax.cohorts.patients import list_patient_sources
from bach_jax.cohorts.samples import Sample
from bach_jax.cohorts.sites import assign_site_groups
from bach_jax.core.errors import InputError, format_list, format_names
from bach_jax.io import bach

_INNER_FOLD_COUNT = 5
_MAX_BIN_COUNT = 5  # of the values, or of the times of one status
# A holdout split validates on one partition and tests on another: 60/20/20.
_PARTITION_COUNTS = {"holdout": 5, "eva": 1, "all": _INNER_FOLD_COUNT}


class Split(NamedTuple):
    """The disjoint subsets of one fold, as indices into `Cohort.samples`."""

    train: list[int]
    validation: list[int]
    test: list[int]

    @classmethod
    def from_partitions(
        cls, partitions: Sequence[Hashable], *, validation: Hashable = None, test: Hashable = None
    ) -> Split:
        """`partitions` has each sample's partition. All but `validation` and `test` train."""
        split = cls([], [], [])
        subsets = {validation: split.validation, test: split.test}
        for index, partition in enumerate(partitions):
            subsets.get(partition, split.train).append(index)
        return split


def get_partition_count(scheme: str, fold_count: int) -> int:
    return fold_count if scheme == "folds" else _PARTITION_COUNTS[scheme]


def make_splits(
    cohort: Cohort,
    groups: Sequence[str],
    scheme: str,
    fold_count: int,
    seed: int,
    by: str = "patient",
) -> list[Split]:
    """Return the folds of `split.scheme`. `by` is `split.by`.

    Samples with one name in `groups` stay together.
    """
    check_targets(cohort)
    if scheme == "eva":
        return [_make_eva_split(cohort)]
    if scheme == "all":
        return [Split(list(range(len(cohort.samples))), [], [])]

    partition_count = get_partition_count(scheme, fold_count)
    if by == "site":
        groups = assign_site_groups(cohort, groups)
        _check_site_counts(cohort, groups, partition_count)
    else:
        _check_patient_counts(cohort, groups, partition_count)
    indices = range(len(groups))
    partitions = _stratify_groups(cohort, indices, groups, partition_count, seed)
    if scheme == "holdout":
        splits = [Split.from_partitions(partitions, validation=1, test=0)]
    else:
        splits = [Split.from_partitions(partitions, test=fold) for fold in range(fold_count)]
    if any(not split.test or find_missing_targets(cohort, split.train) for split in splits):
        raise InputError(
            f"The {'sites' if by == 'site' else 'patients'} are too uneven for every fold to train "
            "on every class and have samples to test. Lower split.folds, or add patients."
            + _describe_patient_sources(cohort)
        )
    return splits


def make_inner_folds(
    cohort: Cohort, groups: Sequence[str], train: Sequence[int], seed: int, by: str = "patient"
) -> list[Split]:
    """Return cross-validation folds within `train`, or [] if a class has only one group.

    If `by` is "site", they keep sites apart, unless that gives fewer than two folds.
    """
    if by == "site":
        splits = _cross_validate(cohort, assign_site_groups(cohort, groups), train, seed, True)
        if len(splits) > 1:
            return splits
    return _cross_validate(cohort, groups, train, seed, False)


def _cross_validate(
    cohort: Cohort, groups: Sequence[str], train: Sequence[int], seed: int, are_sites: bool
) -> list[Split]:
    counts = list(map(len, _collect_target_groups(cohort, train, groups).values()))
    if min(counts, default=0) < 2:
        return []
    # A site need not have every class, so any site can be a fold.
    group_count = len({groups[index] for index in train}) if are_sites else min(counts)
    fold_count = min(_INNER_FOLD_COUNT, group_count)
    partitions = _stratify_groups(cohort, train, groups, fold_count, seed)
    folds = (Split.from_partitions(partitions, validation=fold) for fold in range(fold_count))
    splits = (Split(*([int(train[i]) for i in subset] for subset in fold)) for fold in folds)
    return [
        split
        for split in splits
        if split.validation
        and len(_collect_target_groups(cohort, split.train, groups)) == len(counts)
    ]


def check_targets(cohort: Cohort) -> None:
    """Raise if the cohort's labels leave nothing to learn."""
    labels = {sample.label for sample in cohort.samples}
    if len(labels) < 2:
        kind = "class" if cohort.has_classes else "value"
        raise InputError(f"{cohort.root} has only the {kind} {min(labels)}. Training needs two.")
    if cohort.task == "survival" and not any(sample.event for sample in cohort.samples):
        raise InputError(
            f"No patient of {cohort.root} had an event. Check data.event or data.censored."
        )


def find_missing_targets(cohort: Cohort, train: Iterable[int]) -> set[str]:
    """Return what `train` lacks and training needs: classes, `events` or `values`."""
    actual = {_get_required_target(cohort, index) for index in train}
    return {_get_required_target(cohort, i) for i in range(len(cohort.samples))} - actual - {""}


def _get_required_target(cohort: Cohort, index: int) -> str:
    sample = cohort.samples[index]
    if cohort.has_classes:
        return sample.label
    return {None: "values", True: "events", False: ""}[sample.event]


def _collect_target_groups(
    cohort: Cohort, indices: Iterable[int], groups: Sequence[str]
) -> dict[str, set[str]]:
    """Return the groups that have each class, or that have `events` or `values`."""
    target_groups = collections.defaultdict(set)
    for index in indices:
        if target := _get_required_target(cohort, index):
            target_groups[target].add(groups[index])
    return target_groups


def _check_patient_counts(cohort: Cohort, groups: Sequence[str], partition_count: int) -> None:
    for target, names in _collect_target_groups(cohort, range(len(groups)), groups).items():
        if len(names) < partition_count:
            subject = f"The class {target} has" if cohort.has_classes else f"The {target} are from"
            raise InputError(
                f"{subject} {len(names)} patients (or images, under split.by=image), "
                f"too few for {partition_count} partitions: {format_names(names)}. Add some, or "
                f"lower split.folds under split.scheme=folds.{_describe_patient_sources(cohort)}"
            )


def _check_site_counts(cohort: Cohort, sites: Sequence[str], partition_count: int) -> None:
    if len(names := set(sites)) < partition_count:
        is_merged = len(names) < len({sample.site for sample in cohort.samples})
        raise InputError(
            f"split.by=site needs a site for each of {partition_count} partitions, and "
            f"{cohort.root} has {format_names(names)}. "
            + "Sites that share a patient or an image count as one. " * is_merged
            + "Lower split.folds under split.scheme=folds, or set split.by=patient."
        )
    for target, names in _collect_target_groups(cohort, range(len(sites)), sites).items():
        if len(names) < 2:
            subject = f"The class {target} is" if cohort.has_classes else f"The {target} are"
            raise InputError(
                f"{subject} only at the {min(names)}, so the fold that tests this site has none "
                "to train on. Add patients from another site, or set split.by=patient."
            )


def check_duplicates_are_together(
    cohort: Cohort, splits: Sequence[Split], duplicate_pairs: Sequence[tuple[int, int]]
) -> None:
    """For fixed splits, such as eva's or a table's, in which duplicates cannot be regrouped."""
    for held_out in (set(subset) for split in splits for subset in (split.test, split.validation)):
        if pairs := [(a, b) for a, b in duplicate_pairs if (a in held_out) != (b in held_out)]:
            names = (f"{cohort.samples[a].file} and {cohort.samples[b].file}" for a, b in pairs)
            raise InputError(
                f"This split has copies of one image on both sides. Remove one:{format_list(names)}"
            )


def _describe_patient_sources(cohort: Cohort) -> str:
    sources = " and ".join(list_patient_sources(cohort.samples))
    return sources and (
        f" The patients are from {sources}. If they are wrong, set data.patient to the column or "
        "the pattern that gives them."
    )


def _stratify_groups(
    cohort: Cohort, indices: Sequence[int], groups: Sequence[str], partition_count: int, seed: int
) -> list[int]:
    """Return the partition of each of `indices`, with the strata as even as `groups` allow."""
    from sklearn.model_selection import StratifiedGroupKFold

    samples, groups = [cohort.samples[i] for i in indices], [groups[i] for i in indices]
    strata = [sample.label for sample in samples]
    if not cohort.has_classes:
        strata = _assign_quantile_strata(samples, groups, partition_count)
    if max(collections.Counter(strata).values()) < partition_count:  # scikit-learn refuses this
        strata = [""] * len(strata)
    partitions = np.zeros(len(samples), int)
    splitter = StratifiedGroupKFold(partition_count, shuffle=True, random_state=seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        for partition, (_, members) in enumerate(splitter.split(partitions, strata, groups)):
            partitions[members] = partition
    return partitions.tolist()


def _assign_quantile_strata(
    samples: Sequence[Sample], groups: Sequence[str], partition_count: int
) -> list[str]:
    """Bin the values, or the times of each status, so that a bin has a group for each partition."""
    values, strata = np.array([float(sample.label) for sample in samples]), [""] * len(samples)
    for event in {sample.event for sample in samples}:
        members = [index for index, sample in enumerate(samples) if sample.event is event]
        group_count = len({groups[index] for index in members})
        bin_count = min(max(group_count // partition_count, 1), _MAX_BIN_COUNT)
        order = np.array(members)[np.argsort(values[members], kind="stable")]
        for bin_index, indices in enumerate(np.array_split(order, bin_count)):
            for index in indices:
                strata[index] = f"{event} {bin_index}"
    return strata


def _make_eva_split(cohort: Cohort) -> Split:
    is_test = [bach.get_stem(sample.file) in bach.EVA_TEST for sample in cohort.samples]
    if cohort.kind != "bach" or sum(is_test) != len(bach.EVA_TEST) or all(is_test):
        raise InputError(
            f"split.scheme=eva needs BACH's training images and its {len(bach.EVA_TEST)} benchmark "
            f"test images, of which {cohort.root} has {sum(is_test)}. Give the full release."
        )
    return Split.from_partitions(is_test, test=True)
