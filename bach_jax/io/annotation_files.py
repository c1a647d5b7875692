"""Pairs each slide with its annotation file, and reports the annotation files that are unused."""

import collections
import logging
import os
import re
import zipfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from bach_jax.core.errors import InputError, format_list
from bach_jax.io.annotations import (
    SUFFIXES,
    is_prediction_file,
    is_tissue_contour_file,
    read_annotations,
)
from bach_jax.io.image_files import SLIDE_SUFFIXES
from bach_jax.io.image_files import SUFFIXES as IMAGE_SUFFIXES
from bach_jax.io.listing import filter_visible_files, list_files
from bach_jax.io.mask_files import MaskFiles
from bach_jax.io.slide_files import is_slide, list_companion_paths

_SUPPORTED_SUFFIXES = tuple(
    suffix + compression for suffix in SUFFIXES for compression in ("", ".gz")
)
_UNSUPPORTED_SUFFIXES = (".qpdata", ".ndpa", ".roi", ".itn", ".cz", ".czann")
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_ANNOTATION_TAGS = re.compile(
    rb'[<"](asap_)?(annotations?|coordinates|vertices|polygons?|points)[ >"]'
)
_ANNOTATION_KEYWORDS = re.compile(r"annot|outline|label|lesion|roi|xml|json", re.IGNORECASE)
_ANNOTATION_DIRECTORY = re.compile(
    r"(.*[-_ ])?(annot(ation)?|outline|roi|xml|(geo)?json)s?", re.IGNORECASE
)
_MAX_PARENT_LEVELS = 2
_CORRECTIONS_SUFFIX = ".corrections.geojson"


def get_corrections_path(slide: Path) -> Path:
    """Return the file beside `slide` in which `view` saves the regions that the user draws."""
    return slide.with_name(slide.name + _CORRECTIONS_SUFFIX)


def is_corrections_file(path: Path) -> bool:
    return path.name.endswith(_CORRECTIONS_SUFFIX)


def list_candidate_files(table_directory: Path, slides: Sequence[Path]) -> set[Path]:
    """List the files that may be annotations of `slides`, which a table lists.

    A slide may be anywhere, so the search is recursive only near `table_directory`.
    """
    root, directories = table_directory, set()
    for directory in {slide.parent for slide in slides}:
        level_count = directory.parts[len(table_directory.parts) :].count("..")
        if 0 < level_count <= min(_MAX_PARENT_LEVELS, len(table_directory.parents)):
            root = min(root, table_directory.parents[level_count - 1])
        directories.add(_normalize_path(directory))

    directories = {directory for directory in directories if not directory.is_relative_to(root)}
    ancestors = directories.union(*(path.parents[:_MAX_PARENT_LEVELS] for path in directories))
    children = [path for ancestor in ancestors for path in _list_directory(ancestor)]
    files = {path for path in children if path.parent in directories and path.is_file()}
    for top in [root, *(path for path in children if _ANNOTATION_DIRECTORY.fullmatch(path.name))]:
        files |= {top / name for name in list_files(top, skip_unreadable=True)}
    return files


def _list_directory(directory: Path) -> list[Path]:
    try:
        names = filter_visible_files(path.name for path in directory.iterdir())
        return [directory / name for name in names]
    except OSError:  # a directory can be traversable but not readable
        return []


def _normalize_path(path: Path) -> Path:
    return Path(os.path.normpath(path))


def find_annotations(
    slides: Sequence[Path],
    files: Sequence[Path],
    explicit_pairs: Mapping[Path, Path],
    masks: str | Path | MaskFiles | None = None,
) -> tuple[dict[Path, Path], list[Path]]:
    """Return the annotation file of each slide that has one, and the unused annotation files.

    Apart from `explicit_pairs`, a file must have its slide's name. A file in the slide's directory
    takes precedence over the other `files`. `masks` and TRIDENT's contours are left out.
    """
    files = [file for file in files if not is_corrections_file(file)]  # only `refit` reads them
    mask_paths = _find_masks(slides, files, masks)
    files = [file for file in files if file.resolve() not in mask_paths]
    pairs, slides_by_name = dict(explicit_pairs), collections.defaultdict(list)
    for slide in dict.fromkeys(slides):
        if slide not in pairs and (sibling := _find_sibling_file(slide, mask_paths)):
            pairs[slide] = sibling
        for name in _get_slide_names(slide):
            slides_by_name[name].append(slide)
    claimed = {file.resolve() for file in pairs.values()}
    candidates = [file for file in files if file.resolve() not in claimed]
    candidates = _exclude_unlisted_images(candidates, slides, slides_by_name)
    annotation_files = list(filter(_has_annotations, candidates))

    paired_slides, unused = set(pairs), []
    for file in annotation_files:
        match = _find_nearest_slide(file, slides_by_name.get(_get_stem(file), []))
        if match is None or match in paired_slides:
            unused.append(file)
        elif pairs.setdefault(match, file) != file:
            raise _create_conflict_error(match, pairs[match], file)

    extracted_names = {file.name for file in [*pairs.values(), *annotation_files]}
    unused += [x for x in candidates if _is_unsupported_file(x, slides_by_name, extracted_names)]
    companions = [_normalize_path(path) for x in slides for path in list_companion_paths(x)]
    known_paths = {*annotation_files, *unused, *companions}
    unread = [file for file in candidates if file not in known_paths]
    _warn_about_unread_files(unread, slides_by_name)
    return pairs, unused


def _find_masks(
    slides: Sequence[Path], files: Sequence[Path], masks: str | Path | MaskFiles | None
) -> set[Path]:
    """Return the resolved paths of `masks`, and of TRIDENT's contours among `files`."""
    contours = list(filter(is_tissue_contour_file, files))
    paths = {file.resolve() for file in contours}
    if masks:
        mask_files = masks if isinstance(masks, MaskFiles) else MaskFiles(Path(masks).expanduser())
        mask_files.check_slides(slides)
        return paths | mask_files.list_paths(slides)
    if contours and slides:
        logging.getLogger(__name__).warning(
            "%s holds TRIDENT's tissue contours, which are masks and not labels. They are not "
            "used unless you set data.masks (--masks for evaluate) to that directory.",
            contours[0].parent,
        )
    return paths


def _exclude_unlisted_images(
    files: Sequence[Path], slides: Sequence[Path], slide_names: Collection[str]
) -> list[Path]:
    """Remove from `files` the images that are not in `slides`, and their annotation files."""
    unlisted_names, sibling_keys = set(), set()
    for image in filter(_is_image, files):
        is_listed_name = not _get_slide_names(image).isdisjoint(slide_names)
        if is_listed_name and not is_slide(image):  # only a preview of the listed slide
            continue
        sibling_keys |= {(image.parent, name) for name in _get_slide_names(image)}
        if not is_listed_name and image.name.lower().endswith(SLIDE_SUFFIXES):
            unlisted_names |= _get_slide_names(image)
    for slide in slides:
        sibling_keys -= {(_normalize_path(slide.parent), name) for name in _get_slide_names(slide)}
    files = [file for file in files if _get_stem(file) not in unlisted_names]
    return [file for file in files if (file.parent, _get_stem(file)) not in sibling_keys]


def _warn_about_unread_files(files: Sequence[Path], slide_names: Collection[str]) -> None:
    """A file with a slide's name may be annotations in a format that is not recognized."""
    matches = [file for file in files if _has_slide_name(file, slide_names)]
    if matches := [file for file in matches if not is_prediction_file(file)]:
        logging.getLogger(__name__).warning(
            "%d files have a slide's name, and are not read. If they are annotations, export "
            "them as GeoJSON or XML:%s",
            len(matches),
            format_list(map(str, matches), 10),
        )


def _has_slide_name(file: Path, slide_names: Collection[str]) -> bool:
    name = file.name.casefold()
    return any(name[: dot.start()] in slide_names for dot in re.finditer(r"\.", name))


def check_unused_files(unused: Sequence[Path], unannotated_slides: Sequence[Path]) -> None:
    """Raise InputError if an `unused` file may belong to one of `unannotated_slides`; else warn."""
    lines = format_list(f"{file}: {_explain_unused_file(file)}" for file in unused)
    if unused and unannotated_slides:
        raise InputError(
            f"{len(unused)} annotation files are not used, while {len(unannotated_slides)} slides "
            f"have none, such as {unannotated_slides[0].name}. All tissue on such a slide would "
            "get one label. Give each file its slide's name, or pair them in a table's annotations "
            f"column. Remove the files that belong to none of these slides:{lines}"
        )
    if unused:
        logging.getLogger(__name__).warning("These annotation files are not used:%s", lines)


def _explain_unused_file(file: Path) -> str:
    if file.name.lower().endswith(_SUPPORTED_SUFFIXES):
        return "it matches no unannotated slide"
    if file.name.lower().endswith(_ARCHIVE_SUFFIXES):
        return "unpack it"
    return "export it as GeoJSON or XML"


def _is_image(file: Path) -> bool:
    return file.name.lower().endswith(IMAGE_SUFFIXES)


def _get_slide_names(slide: Path) -> set[str]:
    """Return the stems that the annotation file of `slide` may have."""
    return {name.casefold() for name in (slide.name, slide.stem, slide.stem.removesuffix(".ome"))}


def _get_stem(file: Path) -> str:
    return Path(file.name.casefold().removesuffix(".gz")).stem


def _find_sibling_file(slide: Path, mask_paths: Collection[Path]) -> Path | None:
    stems = dict.fromkeys([slide.stem, slide.name, slide.stem.removesuffix(".ome")])
    names = [
        stem + variant
        for stem in stems
        for suffix in _SUPPORTED_SUFFIXES
        for variant in (suffix, suffix.upper())
    ]
    # On a case-insensitive file system, two of these names are the same file.
    existing = {
        path.stat().st_ino: path for name in names if (path := slide.parent / name).is_file()
    }
    matches = [
        path
        for path in existing.values()
        if path.resolve() not in mask_paths and not is_prediction_file(path)
    ]
    if len(matches) > 1:
        raise _create_conflict_error(slide, *matches[:2])
    return matches[0] if matches else None


def _create_conflict_error(slide: Path, first_file: Path, second_file: Path) -> InputError:
    return InputError(
        f"{slide} has both {first_file} and {second_file}. Merge them into one file, or remove "
        "the one that is out of date."
    )


def _has_annotations(file: Path) -> bool:
    """XML and JSON may be mere metadata. A damaged file counts if it has annotation tags."""
    if not file.name.lower().endswith(_SUPPORTED_SUFFIXES) or is_prediction_file(file):
        return False
    try:
        read_annotations(file)
    except InputError:
        with file.open("rb") as stream:
            header = stream.read(2**16).lower()
        return file.suffix.lower() not in (".xml", ".json") or bool(_ANNOTATION_TAGS.search(header))
    return True


def _find_nearest_slide(file: Path, slides: Sequence[Path]) -> Path | None:
    """Return the one of `slides` whose directories are most similar to those of `file`."""

    def measure_similarity(slide: Path) -> tuple[int, int]:
        slide = _normalize_path(slide)
        common_depth = len(Path(os.path.commonpath([slide, file])).parts)
        return len(
            set(slide.parts[common_depth:-1]) & set(file.parts[common_depth:-1])
        ) + common_depth, common_depth

    max_similarity = max(map(measure_similarity, slides), default=None)
    nearest = [slide for slide in slides if measure_similarity(slide) == max_similarity]
    if len(nearest) > 1:
        raise InputError(
            f"{file} could belong to {nearest[0]} or to {nearest[1]}. Move it beside its slide."
        )
    return nearest[0] if nearest else None


def _is_unsupported_file(
    file: Path, slide_names: Collection[str], extracted_names: Collection[str]
) -> bool:
    """Whether `file` may contain annotations in an unsupported format or in an archive."""
    name = file.name.lower()
    if name.endswith(_UNSUPPORTED_SUFFIXES):
        return True
    if name.endswith(_SUPPORTED_SUFFIXES) or _is_image(file):
        return False
    if not name.endswith(_ARCHIVE_SUFFIXES):  # such as Slideflow's rois/a.csv
        is_in_annotation_directory = bool(_ANNOTATION_DIRECTORY.fullmatch(file.parent.name))
        return is_in_annotation_directory and _has_slide_name(file, slide_names)
    if name.endswith(".zip") and zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            members = {Path(member).name for member in archive.namelist()} - set(extracted_names)
        suffixes = _SUPPORTED_SUFFIXES + _UNSUPPORTED_SUFFIXES
        return any(x.lower().endswith(suffixes) and not x.startswith(".") for x in members)
    return bool(_ANNOTATION_KEYWORDS.search(name)) or name.partition(".")[0] in slide_names
