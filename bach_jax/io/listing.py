"""Lists the images in a directory or a zip archive, and logs the files that it skips."""

import collections
import contextlib
import logging
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from bach_jax.core.errors import InputError, format_list, format_names
from bach_jax.io import dicom_files, journal, slide_files
from bach_jax.io.derived_images import log_excluded_images, remove_derived_images
from bach_jax.io.directories import DirectoryWalker
from bach_jax.io.image_files import (
    ROI_SUFFIXES,
    SUFFIXES,
    ImageFile,
    get_natural_sort_key,
    is_feature_file,
)
from bach_jax.io.mask_thumbnails import is_mask_thumbnail

_log = logging.getLogger(__name__)

_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "dicomdir")
_RUN_SUFFIXES = (".json", ".csv", ".html", ".safetensors", ".log")
_MAX_LISTED_NAMES = 5


class Listing(NamedTuple):
    """Relative paths, in natural order."""

    images: list[str]  # one file for each slide
    other_files: list[str]


def filter_visible_files(names: Iterable[str]) -> list[str]:
    """Return `names` in natural order, without hidden files and file browsers' metadata."""

    def is_visible(name: str) -> bool:
        parts = name.split("/")
        is_hidden = any(part.startswith((".", "__MACOSX")) for part in parts)
        return not is_hidden and parts[-1].lower() not in ("", *_SYSTEM_FILES)

    return sorted(filter(is_visible, names), key=get_natural_sort_key)


class _Tree(NamedTuple):
    names: list[str]  # without `outputs`
    outputs: set[str]  # the files that bach-jax commands other than `stain` wrote
    normalized_sources: dict[str, str]  # the source of each file that `stain` wrote


def list_files(directory: Path, skip_unreadable: bool = False) -> list[str]:
    """List the files at any depth, except outputs of bach-jax. A linked directory counts once.

    An unreadable directory raises, or with `skip_unreadable` logs a warning. The latter suits a
    search for particular files, whose absence the caller reports.
    """
    walker = DirectoryWalker(directory)
    names = _list_tree(walker).names
    if walker.errors and skip_unreadable:
        _log.warning("These directories cannot be searched:%s", _format_errors(walker.errors))
    else:
        _check_readable(walker.errors)
    return names


def _check_readable(errors: Mapping[Path, str]) -> None:
    if errors:
        raise InputError(
            "These directories cannot be read, so their files would be missing. Correct their "
            f"permissions or links, or move them away:{_format_errors(errors)}"
        )


def _format_errors(errors: Mapping[Path, str]) -> str:
    return format_list(f"{path}: {reason}" for path, reason in sorted(errors.items()))


def _list_tree(walker: DirectoryWalker) -> _Tree:
    names = []
    outputs: set[str] = set()
    normalized_sources: dict[str, str] = {}
    for parent, directories, files in walker.walk():
        # A run or a report may have been written inside the data directory.
        if ".lock" in files and "run.json" in files:
            directories[:] = [x for x in directories if not x.startswith(("fold_", "tensorboard"))]
            files = [name for name in files if not name.endswith(_RUN_SUFFIXES)]
        if ".lock" in files and "figures" in directories:
            directories.remove("figures")
        names += [str(parent / name) for name in files]
        for command in journal.list_journal_commands(files):
            entries = _read_unmodified_outputs(walker.root / parent, command)
            sources = {str(parent / entry.file): entry.source for entry in entries}
            (normalized_sources if command == "stain" else outputs).update(sources)
    inputs = filter_visible_files(name for name in names if name not in outputs)
    return _Tree(inputs, outputs.intersection(names), normalized_sources)


def _read_unmodified_outputs(directory: Path, command: str) -> list[journal.JournalEntry]:
    """The user may have replaced a predicted GeoJSON with a reviewed one, which is an input."""
    with contextlib.suppress(InputError):  # a damaged journal affects only the next writer
        entries = journal.read_journal(directory, command)
        return [entry for entry in entries if (directory / entry.file).stat().st_size == entry.size]
    return []


def list_directory(directory: Path) -> Listing:
    walker = DirectoryWalker(directory)
    names, outputs, normalized_sources = _list_tree(walker)
    # A broken link with no suffix may be a class directory on a disk that is not mounted.
    links = [x for x in walker.broken_links if not x.suffix and filter_visible_files([x.name])]
    _check_readable(walker.errors | dict.fromkeys(links, "the link's target is not accessible"))
    if aliases := format_list((f"{alias} is {path}" for alias, path in walker.aliases.items()), 10):
        _log.warning("Some directories have two paths, and are read only by the second:%s", aliases)
    figures = {name for name in outputs if name.lower().endswith(SUFFIXES)}
    log_excluded_images(directory, figures, "they are results of bach-jax")
    companions = {x for name in names for x in slide_files.list_companion_paths(directory / name)}
    images: dict[object, str] = {}
    other_files, dicom_annotations = [], set()
    for name in names:
        path = directory / name
        if path in companions or path.parent in companions or is_mask_thumbnail(path):
            continue
        header = None if name.lower().endswith(ROI_SUFFIXES) else dicom_files.read_header(path)
        if header and header.is_annotation:
            dicom_annotations.add(name)
        elif header and header.is_slide:  # any one file of a DICOM slide opens it
            images.setdefault((path.parent, header.series), name)
        elif name.lower().endswith(SUFFIXES) or slide_files.is_slide(path):
            images[name] = name
        else:
            other_files.append(name)
    if dicom_annotations:
        _log.warning(
            "These files in %s are DICOM annotations, which are not read. To use them, export them "
            "as GeoJSON: %s",
            directory,
            format_names(dicom_annotations),
        )
    originals = remove_derived_images(directory, list(images.values()), normalized_sources)
    return Listing(originals, other_files)


def list_zip(path: Path) -> Listing:
    try:
        with zipfile.ZipFile(path) as archive:
            names = filter_visible_files(archive.namelist())
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is damaged or incomplete ({error}). Fetch it again.") from error
    images = [name for name in names if name.lower().endswith(SUFFIXES)]
    other_files = [name for name in names if not name.lower().endswith(SUFFIXES)]
    return Listing(remove_derived_images(path, images, {}), other_files)


def get_image_files(root: Path, names: Iterable[str]) -> dict[str, ImageFile]:
    """`root` is a directory or a zip archive."""
    is_directory = root.is_dir()
    return {x: ImageFile(root / x) if is_directory else ImageFile(root, x) for x in names}


def select_feature_files(names: Sequence[str]) -> list[str]:
    """CLAM writes each slide to h5_files and to pt_files. Prefer the first, which has coords."""

    def get_slide_key(name: str) -> tuple[str, ...]:
        parts = PurePosixPath(name).with_suffix("").parts
        return tuple(part for part in parts if part not in ("h5_files", "pt_files"))

    files = list(filter(is_feature_file, names))
    tensors = {name for name in files if name.lower().endswith(".pt")}
    hdf5_keys = {get_slide_key(name) for name in files if name not in tensors}
    return [name for name in files if name not in tensors or get_slide_key(name) not in hdf5_keys]


def log_skipped(root: Path, names: Sequence[str]) -> None:
    summary = ", ".join(names)
    if len(names) > _MAX_LISTED_NAMES:
        counts = collections.Counter(PurePosixPath(name).suffix.lower() for name in names)
        types = [f"{n} {suffix or 'with no suffix'}" for suffix, n in counts.most_common(10)]
        summary = f"{', '.join(types)}, such as {names[0]}"
    if names:
        message = "Skipped %d of the files in %s, which are not images or slides: %s"
        _log.warning(message, len(names), root, summary)
