"""Finds the level of a directory tree that contains the patients, if it is unambiguous."""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bach_jax.cohorts.directory_names import (
    are_not_patients,
    find_magnifications,
    is_named_case,
    is_named_person,
    map_to_cases,
)
from bach_jax.cohorts.labels import normalize_label
from bach_jax.cohorts.samples import Sample
from bach_jax.core.errors import format_names
from bach_jax.io.image_files import get_natural_sort_key

SOURCE = "case directories"  # a value of `Sample.patient_source`
_MAX_FIRST_NUMBER = 99  # core and view numbers start lower than a hospital's case numbers


class CaseDirectories(NamedTuple):
    cases: Sequence[str] = ()  # one for each sample, or empty
    ambiguity: str = ""  # why directories that look like cases were not used


class _Directory(NamedTuple):
    """One sample's directory at some level."""

    ancestors: tuple[str, ...]  # without class directories
    label: str  # empty unless a class directory is an ancestor
    name: str

    @property
    def parent(self) -> tuple[str, ...]:
        """The ancestors other than magnifications, since each may contain every patient."""
        return tuple(name for name in self.ancestors if not find_magnifications([name]))


def find_case_directories(samples: Sequence[Sample]) -> CaseDirectories:
    """Prefer a level that names people. Otherwise use the first unambiguous level of cases."""
    candidates = []
    for level in _iterate_levels(samples):
        if case_ids := map_to_cases({directory.name for directory in level}):
            candidates.append((level, [case_ids[directory.name] for directory in level]))
    for level, cases in candidates:
        if _is_patient_level(level, cases):
            return CaseDirectories(cases)

    ambiguities = []
    for level, cases in candidates:
        if not (ambiguity := _describe_ambiguity(level, cases, samples)):
            return CaseDirectories(cases)
        ambiguities.append(ambiguity)
    return CaseDirectories(ambiguity=next(iter(ambiguities), ""))


def _iterate_levels(samples: Sequence[Sample]) -> Iterator[list[_Directory]]:
    """Yield the levels counted from the root, and then those counted from the files."""
    classes = {normalize_label(sample.label) for sample in samples}
    paths = []
    for sample in samples:
        path: list[_Directory] = []
        label = ""
        for name in sample.path.split("/")[:-1]:
            if normalize_label(name) in classes:
                label = name
            else:
                path.append(_Directory(tuple(ancestor.name for ancestor in path), label, name))
        paths.append(path)
    depths = range(min(map(len, paths)))
    for depth in (*depths, *(~depth for depth in depths)):
        yield [path[depth] for path in paths]


def _is_patient_level(level: Sequence[_Directory], cases: Sequence[str]) -> bool:
    """`patient3` is a person at any level, whereas `case3` may be one of a person's cases."""
    names = {directory.name for directory in level}
    if all(map(is_named_person, names)):
        return True
    if not all(map(is_named_case, names)):
        return False
    # If one case occurs under several parents, the parents are not people.
    pairs = {(directory.parent, case) for directory, case in zip(level, cases, strict=True)}
    return len(pairs) > len(set(cases)) and not _has_restarting_numbers(pairs)


def _describe_ambiguity(
    level: Sequence[_Directory], cases: Sequence[str], samples: Sequence[Sample]
) -> str:
    names = {directory.name for directory in level}
    if ancestors := _find_unexplained_level(level, samples):
        return (
            f"The patients could be the directories {format_names(names)}, or "
            f"{format_names(ancestors)} above them."
        )
    pairs = {((d.label, *d.parent), case) for d, case in zip(level, cases, strict=True)}
    if _has_restarting_numbers(pairs) and not all(map(is_named_case, names)):
        return (
            f"The directories {format_names(names)} recur under different parents, so they may "
            "number cores or views and not patients."
        )
    return ""


def _has_restarting_numbers(pairs: set[tuple[tuple[str, ...], str]]) -> bool:
    """Whether most parents number their cases from one low start. `pairs` are (parent, case)."""
    parent_counts = collections.Counter(parent for parent, _ in pairs)
    case_counts = collections.Counter(case for _, case in pairs)
    first_case = min(case_counts, key=get_natural_sort_key)
    numbers = re.findall(r"\d+", first_case)
    if numbers and int(numbers[-1]) > _MAX_FIRST_NUMBER:
        return False
    repeat_count = len(pairs) - len(case_counts)
    max_repeat_count = len(pairs) - max(parent_counts.values())
    return 2 * case_counts[first_case] > len(parent_counts) and 2 * repeat_count > max_repeat_count


def _find_unexplained_level(level: Sequence[_Directory], samples: Sequence[Sample]) -> set[str]:
    """Return the names at a higher level that could be people, or an empty set."""
    by_depth = collections.defaultdict(set)
    for directory, sample in zip(level, samples, strict=True):
        for depth, name in enumerate(directory.ancestors):
            by_depth[depth].add((sample.label, name))
    for pairs in by_depth.values():
        follows_class = len(pairs) == len({label for label, _ in pairs})
        names = {name for _, name in pairs}
        if not follows_class and not are_not_patients(names):
            return names
    return set()
