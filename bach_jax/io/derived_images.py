"""Detects images that are derived from other images: masks, previews and normalized copies."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from bach_jax.core.errors import InputError, format_names
from bach_jax.io import slide_files
from bach_jax.io.image_files import UNSUPPORTED_SLIDE_SUFFIXES

_log = logging.getLogger(__name__)

_CONVERTED_SUFFIXES = (*UNSUPPORTED_SLIDE_SUFFIXES, ".czi")  # OpenSlide reads only some CZI files
_KIND = (
    r"(?:mask|label|seg|segmentation|gt|anno|annotation|overlay|heatmap|gradcam"
    r"|thumb|thumbnail|preview|macro|overview)s?"
)
_AFFIX = re.compile(rf"(?:[-_. ](?:tissue|tumou?r|binary))?[-_. ]{_KIND}$|^{_KIND}[-_. ]")
# A class may be called `GT` or `macro`, so only some of those words identify a directory.
_DERIVED_DIRECTORY = re.compile(
    r"(?:.*[-_ ])?(?:mask|annotation|overlay|heatmap|thumbnail|preview)s?|labels"
)
# Converters keep the stem. QuPath also keeps the suffix, and adds the name of the scene.
_CONVERSION = re.compile(
    rf"(?i)(?P<stem>.+?)(({'|'.join(map(re.escape, _CONVERTED_SUFFIXES))})[^/]*?)?"
    r"(\.ome)?\.(tiff?|btf|svs)"
)


def remove_derived_images(
    root: Path, images: Sequence[str], normalized_sources: Mapping[str, str]
) -> list[str]:
    """Exclude, with a warning, each derived image whose original is also in `images`.

    `normalized_sources` has the source of each image that the `stain` command wrote.
    """
    copies = _find_normalized_copies(root, images, normalized_sources)
    log_excluded_images(root, copies, "`stain` made them from images that are also present")
    images = [name for name in images if name not in copies]
    converted = _find_converted_slides(root, images)
    log_excluded_images(root, converted, "they cannot be read, and their conversions are present")
    images = [name for name in images if name not in converted]
    previews = _find_masks_and_previews(root, images)
    log_excluded_images(root, previews, "they are named as masks or previews of other images")
    return [name for name in images if name not in previews]


def log_excluded_images(root: Path, names: set[str], reason: str) -> None:
    if names:
        message = "Left out %d of the images in %s, since %s: %s"
        _log.warning(message, len(names), root, reason, format_names(names, 3))


def _find_normalized_copies(
    root: Path, images: Sequence[str], sources: Mapping[str, str]
) -> set[str]:
    if not sources:
        return set()
    originals = {name for name in images if name not in sources}
    originals |= {(root / name).resolve().as_posix() for name in originals}

    def is_present(source: str) -> bool:
        """Match any suffix of the path, because the whole tree may have been moved."""
        parts = Path(source).as_posix().split("/")
        return any("/".join(parts[start:]) in originals for start in range(len(parts)))

    return {name for name in images if name in sources and is_present(sources[name])}


def _find_converted_slides(root: Path, images: Sequence[str]) -> set[str]:
    """Return the unreadable slides, such as a.vsi, that have a TIFF slide such as a.ome.tif."""
    if not (originals := [name for name in images if name.lower().endswith(_CONVERTED_SUFFIXES)]):
        return set()
    conversions = {
        match["stem"].casefold(): name for name in images if (match := _CONVERSION.fullmatch(name))
    }

    def is_converted(name: str) -> bool:
        conversion = conversions.get(name.rpartition(".")[0].casefold())
        if not (conversion and slide_files.is_slide(root / conversion)):
            return False
        try:
            slide_files.open_slide(root / name)
        except InputError:
            return True
        return False

    return set(filter(is_converted, originals))


def _find_masks_and_previews(root: Path, images: Sequence[str]) -> set[str]:
    paths = {name: PurePosixPath(name.casefold()) for name in images}
    stems = {name: path.stem.removesuffix(".ome") for name, path in paths.items()}
    candidates = {x for x in images if any(map(_DERIVED_DIRECTORY.fullmatch, paths[x].parts[:-1]))}
    all_stems = set(stems.values())
    original_stems = {stem for name, stem in stems.items() if name not in candidates}

    derived = {name for name in candidates if stems[name] in original_stems}
    names_by_stem: dict[PurePosixPath, list[str]] = {}
    for name, stem in stems.items():
        original = _AFFIX.sub("", stem)
        if original != stem and original in all_stems:
            derived.add(name)
        names_by_stem.setdefault(paths[name].parent / stem, []).append(name)

    for names in names_by_stem.values():  # a.png beside a.svs
        if len(names) > 1:
            previews = [name for name in names if not slide_files.is_slide(root / name)]
            derived.update(previews if len(previews) < len(names) else ())
    return derived
