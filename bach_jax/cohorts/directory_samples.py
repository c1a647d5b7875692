"""Reads samples from a directory tree, a zip archive or BACH's TFDS dataset."""

import collections
import itertools
import logging
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from bach_jax.cohorts import case_directories
from bach_jax.cohorts.class_directories import attach_directory_labels
from bach_jax.cohorts.feature_files import MIL_HINT, check_all_images_have_features
from bach_jax.cohorts.options import ReadOptions
from bach_jax.cohorts.patients import attach_patients
from bach_jax.cohorts.samples import Sample, attach_annotations, attach_headers
from bach_jax.cohorts.slide_samples import resolve_target_conflicts
from bach_jax.core.errors import InputError
from bach_jax.io import bach, listing
from bach_jax.io.annotation_files import check_unused_files, find_annotations
from bach_jax.io.derived_images import log_excluded_images
from bach_jax.io.image_files import ImageFile
from bach_jax.io.mask_files import exclude_masks
from bach_jax.io.table import Table, create_table

_log = logging.getLogger(__name__)

ROOT_REMEDY = "Give a directory of class directories, a zip archive or a table."
_COMPARED_BYTES = 2**16  # all of a patch, and the start of a slide


def read_directory_samples(root: Path, options: ReadOptions) -> list[Sample]:
    sources, other_names = _list_sources(root, options)
    names = _remove_nested_copies(root, sources)
    if options.feature_finder:
        paths = options.feature_finder.find_all(names)
        sources = dict(zip(names, map(ImageFile, paths), strict=True))
    patients = options.match_paths("patient", names)
    labels = options.match_paths("target", names)
    samples = attach_headers(
        Sample(name, sources[name], label, name, patient, patient and "data.patient")
        for name, label, patient in itertools.zip_longest(names, labels, patients, fillvalue="")
    )

    slides = [sample.source.path for sample in samples if sample.header.is_slide]
    candidates = [root / name for name in other_names] if root.is_dir() else []
    files, unused_files = find_annotations(slides, candidates, {}, options.masks)
    recognized = {*files.values(), *unused_files}
    listing.log_skipped(root, [name for name in other_names if root / name not in recognized])
    check_unused_files(unused_files, [slide for slide in slides if slide not in files])
    samples = attach_annotations(samples, [files.get(sample.source.path) for sample in samples])
    if labels:
        return resolve_target_conflicts(samples, options)
    return attach_directory_labels(root, samples, options.label_mapping) if samples else []


def list_directory_as_table(root: Path, options: ReadOptions, reads_classes: bool) -> Table:
    """Return a table of the files in `root`. With `reads_classes`, directories give labels."""
    if root.is_file():
        raise InputError(
            f"{root} is an archive, and data.clinical and task={options.clinical.task} need a "
            "directory or a table. Extract it."
        )
    if not (reads_classes and options.has_classes):
        return create_table(root, _remove_nested_copies(root, _list_sources(root, options)[0]))
    samples = attach_patients(read_directory_samples(root, options), root)
    table = create_table(root, [sample.path for sample in samples])
    rows = [
        row._replace(
            label=x.label, patient=x.patient * (x.patient_source == case_directories.SOURCE)
        )
        for row, x in zip(table.rows, samples, strict=True)
    ]
    return table._replace(rows=rows, column_names={"label": "label"})


def _list_sources(root: Path, options: ReadOptions) -> tuple[dict[str, ImageFile], list[str]]:
    """Return the images or feature files by relative path, and the paths of the other files."""
    if any(root.glob("bach-*.array_record-*")):
        from bach_jax.cohorts.bach_dataset import list_dataset_images  # TFDS imports slowly

        return list_dataset_images(root), []
    if not root.exists():
        raise InputError(f"{root} does not exist. {ROOT_REMEDY}")
    if not root.is_dir() and root.suffix.lower() != ".zip":
        raise InputError(f"{root} has an unsupported file type. {ROOT_REMEDY}")

    names, other_names = listing.list_directory(root) if root.is_dir() else listing.list_zip(root)
    if options.masks and root.is_dir():
        kept = set(exclude_masks([root / name for name in names], options.masks))
        names = [name for name in names if root / name in kept]
    feature_names = listing.select_feature_files(other_names)
    if feature_names and root.is_dir() and not options.feature_finder:
        if options.uses_bags:
            check_all_images_have_features(root, names, feature_names)
            names, other_names = feature_names, []
        elif not names:
            raise InputError(f"{root} contains no images. {MIL_HINT}")
    elif feature_names and root.is_dir() and not names:  # they only name the slides
        names, other_names = feature_names, []
    # BACH's release also contains slides and thumbnails, whose directories are not classes.
    if release_names := list(filter(bach.is_release_path, names)):
        if skipped_count := len(names) + len(other_names) - len(release_names):
            _log.info("Skipped %d files outside the Photos of BACH's release.", skipped_count)
        names, other_names = release_names, []
    return listing.get_image_files(root, names), other_names


def _remove_nested_copies(root: Path, sources: Mapping[str, ImageFile]) -> list[str]:
    """Return the names outside directories that only repeat their siblings, as in Kaggle's IDC."""
    file_counts: collections.Counter[str] = collections.Counter()
    originals: dict[str, dict[str, str]] = collections.defaultdict(dict)  # by directory and copy
    for name in sources:
        parts = name.split("/")
        for depth in range(len(parts) - 1):
            file_counts[directory := "/".join(parts[: depth + 1])] += 1
            original = "/".join(parts[:depth] + parts[depth + 1 :])
            if depth < len(parts) - 2 and original in sources:
                originals[directory][name] = original

    copies: set[str] = set()
    for directory, pairs in originals.items():
        is_complete = len(pairs) == file_counts[directory] and not copies.issuperset(pairs)
        if is_complete and all(_has_equal_start(sources[a], sources[b]) for a, b in pairs.items()):
            copies.update(pairs)
            _log.warning(
                "Left out %s, whose %d images are a second copy of its sibling directories.",
                root / directory,
                len(pairs),
            )
    return [name for name in sources if name not in copies]


def _has_equal_start(first_source: ImageFile, second_source: ImageFile) -> bool:
    try:
        with first_source.open() as first, second_source.open() as second:
            return first.read(_COMPARED_BYTES) == second.read(_COMPARED_BYTES)
    except OSError, zipfile.BadZipFile:  # decoding the image reports the error by name
        return False


def remove_repeated_links(root: Path, samples: Sequence[Sample]) -> list[Sample]:
    """Keep one of the samples that link to one file and have the same label and patient.

    If those differ, duplicate detection merges the patients or reports the labels.
    """
    is_link = [not s.source.member and s.source.path.is_symlink() for s in samples]
    if not (root.is_dir() and any(is_link)):
        return list(samples)
    first_indices: dict[tuple[Path, str, str, Path | None], int] = {}
    for index in sorted(range(len(samples)), key=is_link.__getitem__):
        sample = samples[index]
        annotation_file = sample.annotations.path.resolve() if sample.annotations else None
        key = (sample.source.path.resolve(), sample.label, sample.patient, annotation_file)
        first_indices.setdefault(key, index)
    indices = set(first_indices.values())
    link_names = {sample.file for i, sample in enumerate(samples) if i not in indices}
    log_excluded_images(root, link_names, "they are links to files that are used by another name")
    return [samples[index] for index in sorted(indices)]
