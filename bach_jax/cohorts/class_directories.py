"""Finds the level of a directory tree that contains the classes, and labels samples from it."""

import dataclasses
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from bach_jax.cohorts.directory_names import (
    are_not_classes,
    is_class_word,
    is_diagnosis,
    is_split,
    map_to_cases,
    parse_case_ids,
)
from bach_jax.cohorts.labels import LabelMapping, canonicalize_label
from bach_jax.cohorts.samples import Sample
from bach_jax.core.errors import InputError, format_names

_MIN_CASES_PER_OTHER = 4  # case directories for each other directory, in a level of cases
_SET_TARGET = "data.target (--target for evaluate)"

type Directories = Sequence[str]  # the directory names in an image's path, outermost first


def attach_directory_labels(
    root: Path, samples: list[Sample], mapping: LabelMapping
) -> list[Sample]:
    """An annotated slide needs no class directory, so its directory may mean anything else."""
    unannotated = [sample.path for sample in samples if not sample.annotations]
    class_keys = set(map(canonicalize_label, mapping.classes))
    try:
        depth = _find_class_depth(root, unannotated or [s.path for s in samples], class_keys)
    except InputError:
        if unannotated:
            raise
        return samples

    labels = ["".join(sample.path.split("/")[:-1][depth : depth + 1]) for sample in samples]
    names = set(labels) - {""}
    annotated = {x for s in samples for x in s.annotation_labels if not mapping.uses_slide_label(x)}
    are_classes = _has_class_name(names, class_keys | set(map(canonicalize_label, annotated)))
    are_classes |= len(names) > 1 and (mapping.has_slide_label_rule() or not annotated)
    parents = [Path(*path.split("/")[:depth]) for path in unannotated]
    prefix_length = len(Path(os.path.commonpath(parents)).parts) if parents else 0

    def attach_label(sample: Sample, label: str) -> Sample:
        if not sample.annotations:
            file = "/".join(sample.path.split("/")[prefix_length:])
            return dataclasses.replace(sample, file=file, label=label)
        is_class = are_classes and not are_not_classes([label])
        return dataclasses.replace(sample, label=label) if is_class else sample

    return list(map(attach_label, samples, labels, strict=True))


def _find_class_depth(root: Path, images: Sequence[str], class_keys: set[str]) -> int:
    """Return the depth of the class directories. `class_keys` has the expected classes."""
    if name := next((image for image in images if "/" not in image), None):
        raise InputError(
            f"{root / name} is in no class directory. Move it, or give the directory that contains "
            "one directory for each class, or a table of path and label. A slide may instead have "
            "an annotation file of the same name."
        )
    paths, depth = [image.split("/")[:-1] for image in images], 0
    while not _is_class_level(root, paths, depth, class_keys):
        depth += 1
    return depth


def _has_class_name(names: Collection[str], class_keys: set[str]) -> bool:
    return any(canonicalize_label(name) in class_keys or is_class_word(name) for name in names)


def _get_level(paths: Sequence[Directories], depth: int) -> set[str]:
    """Return the directory names at `depth`, or none if some path is shorter."""
    return {path[depth] for path in paths} if depth < min(map(len, paths)) else set()


def _could_be_classes(names: Collection[str]) -> bool:
    return not (are_not_classes(names) or map_to_cases(names) or any(map(is_split, names)))


def _is_class_level(
    root: Path, paths: Sequence[Directories], depth: int, class_keys: set[str]
) -> bool:
    names, children = _get_level(paths, depth), _get_level(paths, depth + 1)
    has_class_name = _has_class_name(names, class_keys)
    if len(names) == 1:  # one class, or a wrapper directory
        if not children or (has_class_name and map_to_cases(children)):
            return True
        return are_not_classes(children) and (has_class_name or not _get_level(paths, depth + 2))

    if any(map(is_split, names)):
        raise InputError(
            f"{root} is already split into {format_names(names)}, which are not classes. "
            "Train on the training directory, then run `bach-jax evaluate` on the other."
        )
    are_expected = class_keys.issuperset(map(canonicalize_label, names))
    if are_not_classes(names) and not are_expected:
        if children:
            return False
        raise InputError(
            f"The directories {format_names(names)} in {root} look like cases, magnifications or "
            "batches, and contain no class directories. Give a table of path and label, or set "
            f"{_SET_TARGET} to a pattern that finds the class in a path."
        )
    if 0 < len(children) < len(names) and _could_be_classes(children) and map_to_cases(names):
        return False
    if children and not has_class_name:
        _check_no_cases_beside_others(root, paths, depth)
    if not (are_expected or all(map(is_diagnosis, names))):
        _check_no_lower_class_level(root, paths, depth, class_keys)
    return True


def _check_no_cases_beside_others(root: Path, paths: Sequence[Directories], depth: int) -> None:
    """One unrelated directory must not turn a level of patients into classes."""
    names = _get_level(paths, depth)
    cases = set(filter(parse_case_ids, names))
    others = names - cases
    if not (0 < _MIN_CASES_PER_OTHER * len(others) <= len(cases) and map_to_cases(cases)):
        return
    children = {path[depth + 1] for path in paths if path[depth] in cases}
    if len(children) < len(cases):
        raise InputError(
            f"In {root}, {format_names(cases, 3)} look like cases, with the classes "
            f"{format_names(children)} below them, but {format_names(others)} does not. If that is "
            f"a second copy or other data, move it away. Otherwise set {_SET_TARGET} to a pattern "
            "that finds the class in a path, such as '([^/]+)/[^/]+$' for the file's directory."
        )


def _check_no_lower_class_level(
    root: Path, paths: Sequence[Directories], depth: int, class_keys: set[str]
) -> None:
    """Raise if a level below `depth` could contain the classes instead."""
    names = _get_level(paths, depth)
    for lower_depth in range(depth + 1, min(map(len, paths))):
        lower_names = _get_level(paths, lower_depth)
        if len(lower_names) < 2 or not _could_be_classes(lower_names):
            continue
        # A subtype occurs under one class, whereas classes recur under every site or year.
        recurs = len({(path[depth], path[lower_depth]) for path in paths}) > len(lower_names)
        has_class_name = _has_class_name(lower_names, class_keys)
        if lower_depth == depth + 1 and not _has_class_name(names, class_keys):
            is_ambiguous = recurs or has_class_name
        else:
            is_ambiguous = has_class_name and (recurs or all(map(is_diagnosis, lower_names)))
        if is_ambiguous:
            first, second = ("^" + "[^/]+/" * n + "([^/]+)/" for n in (depth, lower_depth))
            raise InputError(
                f"In {root}, the classes could be {format_names(names)}, or the directories below "
                f"them, {format_names(lower_names)}. Set {_SET_TARGET} to '{first}' for the first, "
                f"or to '{second}' for the second."
            )
