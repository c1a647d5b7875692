"""Opens whole-slide files. All pixels pass `read_region`.

TIFF, OME-TIFF and Aperio's files are decoded tile by tile. OpenSlide reads the other formats.
"""

import functools
import logging
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import openslide

from bach_jax.core.errors import InputError, format_list
from bach_jax.io import dicom_files, image_files, pixel_spacing
from bach_jax.io.openslide_files import open_pyramid
from bach_jax.io.pyramid import Pyramid
from bach_jax.io.stored_levels import UNSCANNED_VALUE, crop_to_box
from bach_jax.io.stored_levels import Box as Box
from bach_jax.io.tiff_files import open_tiff
from bach_jax.io.tiff_slides import open_tiff_scenes

_log = logging.getLogger(__name__)

MAX_SIDE_LENGTH = 1_000_000
_TIFF_SUFFIXES = (".tif", ".tiff", *image_files.TIFF_SLIDE_SUFFIXES)
_TIFFFILE_VENDORS = (None, "generic-tiff", "aperio")
_SCENE_ALIGNMENT = 32  # so that a scene starts at a whole pixel of the usual levels
_MAX_DAMAGED_FRACTION = 0.25  # of the tiles of level 0


class SlideFile:
    """A slide's scanned area. As in QuPath, coordinates are relative to that area's corner.

    The scenes of a file are laid out side by side, in rows.
    """

    def __init__(
        self,
        pyramids: Mapping[str, Pyramid],
        spacing: pixel_spacing.PixelSpacing | None,
        origin: tuple[int, int] = (0, 0),
    ) -> None:
        """`spacing` is as stated, even if implausible. `origin` is in the file's level-0 pixels."""
        self.spacing, self.origin = spacing, origin
        self._pyramids = list(pyramids.values())
        self._boxes = boxes = _arrange_scenes(self._pyramids)
        self.scenes = dict(zip(pyramids, boxes, strict=True)) if len(boxes) > 1 else {}
        self.image_size = (
            max(box.left + box.width for box in boxes),
            max(box.top + box.height for box in boxes),
        )
        # A level is an index into these. They include the reductions of the stored levels.
        self.downsamples = sorted(set.intersection(*(set(x.downsamples) for x in self._pyramids)))
        stored = self._pyramids[0].stored_downsamples
        self.stored_downsamples = [factor for factor in stored if factor in self.downsamples]
        bases = [pyramid.stored_levels[0] for pyramid in self._pyramids]
        self.tile_count = sum(base.row_count * base.column_count for base in bases)

    @property
    def mpp(self) -> float | None:
        return pixel_spacing.get_plausible_mpp(self.spacing)

    @property
    def damaged_count(self) -> int:
        return sum(len(pyramid.damaged_boxes) for pyramid in self._pyramids)

    @property
    def damaged_boxes(self) -> list[Box]:
        """The tiles of level 0 that have been requested so far, and could not be decoded."""
        return [
            box._replace(left=box.left + scene.left, top=box.top + scene.top)
            for pyramid, scene in zip(self._pyramids, self._boxes, strict=True)
            for box in sorted(pyramid.damaged_boxes.copy())
        ]

    def read(self, level: int, box: Box) -> np.ndarray:
        factor = self.downsamples[level]
        if not self.scenes:
            return self._pyramids[0].read(factor, box)
        pixels = np.full((box.height, box.width, 3), UNSCANNED_VALUE, np.uint8)
        for pyramid, level0_box in zip(self._pyramids, self._boxes, strict=True):
            scene = Box(*(int(value / factor) for value in level0_box))
            view, part = crop_to_box(pixels, box, scene)
            if view.size:
                part = part._replace(left=part.left - scene.left, top=part.top - scene.top)
                view[:] = pyramid.read(factor, part)
        return pixels


def _arrange_scenes(pyramids: list[Pyramid]) -> list[Box]:
    boxes: list[Box] = []
    column_count, top = math.ceil(math.sqrt(len(pyramids))), 0
    for index, pyramid in enumerate(pyramids):
        left = boxes[-1].left + boxes[-1].width if index % column_count else 0
        if not left:
            top = max((box.top + box.height for box in boxes), default=0)
        left, top = (value + -value % _SCENE_ALIGNMENT for value in (left, top))
        boxes.append(Box(left, top, *pyramid.image_size))
    return boxes


def is_slide(path: Path) -> bool:
    """Whether `path` is a slide, judged by its suffix or else by its contents.

    A plain TIFF is a slide if it is tiled, and has a pyramid, a µm/px or over MAX_PIXELS.
    """
    suffix = path.suffix.lower()
    if suffix in image_files.SUFFIXES and suffix not in (".tif", ".tiff"):
        return suffix in image_files.SLIDE_SUFFIXES
    try:
        if header := dicom_files.read_header(path):
            return header.is_slide
        if _detect_vendor(path) not in (None, "generic-tiff"):
            return True
        with open_tiff(path) as tiff:
            pages = [page.aspage() for page in tiff.pages]
            page = max(pages, key=lambda page: page.imagewidth * page.imagelength)
            return page.is_tiled and bool(
                tiff.is_ome
                or page.subifds
                or page.imagewidth * page.imagelength > image_files.MAX_PIXELS
                or len({other.imagewidth for other in pages if other.is_tiled}) > 1
                or pixel_spacing.get_plausible_mpp(pixel_spacing.read_page_spacing(tiff, page))
            )
    except Exception:  # `read_image` will report the error
        return False


def list_companion_paths(path: Path) -> list[Path]:
    """Return the other files, or the directory, that contain the slide's pixels."""
    if path.suffix.lower() == ".mrxs":
        return [path.with_suffix("")]
    if path.suffix.lower() in (".vms", ".vmu"):
        names = re.findall(
            r"(?m)^\w*(?:File|Image)[^=\n]*=(.+\.\w+)\s*$", path.read_text("latin-1")
        )
        return [path.parent / name.strip() for name in names]
    return []


def list_slide_files(path: Path) -> list[Path]:
    """Return `path` and all files of its companion paths."""
    paths = [path]
    for companion in list_companion_paths(path):
        paths += sorted(companion.iterdir()) if companion.is_dir() else [companion]
    return [path for path in paths if path.is_file()]


def get_modification_time(path: Path) -> int:
    """Return the latest modification time of the slide's files, in nanoseconds."""
    return max(file.stat().st_mtime_ns for file in list_slide_files(path))


def _detect_vendor(path: Path) -> str | None:
    return openslide.OpenSlide.detect_format(path) if path.is_file() else None


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist. Check the path.") from error
    except PermissionError as error:
        raise InputError(f"{path} may not be read. Check its permissions.") from error
    except Exception as error:  # each decoder has its own exception types
        raise InputError(_describe_error(path, error)) from error


def _describe_error(path: Path, error: Exception) -> str:
    if missing := [
        companion.name for companion in list_companion_paths(path) if not companion.exists()
    ]:
        return f"{path} keeps its pixels in {missing[0]}, which is missing. Copy that beside it."
    if "No such file" in str(error):
        return f"{path} lacks one of its files ({error}). Copy all of them."
    suffix = path.suffix.lower()
    is_unsupported = suffix in image_files.UNSUPPORTED_SLIDE_SUFFIXES
    if isinstance(error, openslide.OpenSlideUnsupportedFormatError):
        # CZI and DICOM hold many kinds of image, of which OpenSlide knows few.
        is_unsupported |= suffix in (".czi", ".dcm") and path.stat().st_size > 0
    elif isinstance(error, openslide.OpenSlideError | ValueError):
        is_unsupported |= bool(re.search(r"(?i)unsupported|not supported|n't support", str(error)))
    if is_unsupported:
        return (
            f"{path} is in a format that cannot be read ({error}). Convert it to a tiled "
            "OME-TIFF, with QuPath or with bioformats2raw and raw2ometiff."
        )
    return f"{path} is damaged ({error}). Copy it again, or remove it."


def open_slide(path: Path) -> SlideFile:
    with _translate_errors(path):
        stat = path.stat()
        return _open_cached(path, (stat.st_size, stat.st_mtime_ns))


def check_single_scene(path: Path) -> None:
    """Raise InputError if coordinates that another program saved for `path` are ambiguous."""
    if scenes := open_slide(path).scenes:
        raise InputError(
            f"{path} has {len(scenes)} scenes ({', '.join(scenes)}), and its annotations or mask "
            "could belong to any of them. Export each scene to its own file, as with QuPath or "
            "`bfconvert -series`."
        )


def read_region(path: Path, level: int, box: Box) -> np.ndarray:
    """Return uint8 [height, width, 3], whose rows may not be contiguous. `box` is in the level.

    Color profiles are ignored, as they are for ROIs. A damaged tile of level 0 is white.
    """
    with _translate_errors(path):
        file = open_slide(path)
        earlier_count = file.damaged_count
        pixels = file.read(level, box)
        if (count := file.damaged_count) > max(_MAX_DAMAGED_FRACTION * file.tile_count, 1):
            raise ValueError(f"at least {count:,} of its {file.tile_count:,} tiles are corrupt")
    if count and not earlier_count:
        message = "%s has damaged tiles, which are read as glass. Copy it again if you can."
        _log.warning(message, path)
    return pixels


@functools.lru_cache(64)
def _open_cached(path: Path, version: tuple[int, int]) -> SlideFile:
    suffix = path.suffix.lower()
    may_be_tiff = suffix in _TIFF_SUFFIXES or suffix not in image_files.SUFFIXES
    if may_be_tiff and not dicom_files.is_dicom(path) and _detect_vendor(path) in _TIFFFILE_VENDORS:
        file = SlideFile(*open_tiff_scenes(path))
    else:
        pyramid, spacing, origin = open_pyramid(path)
        file = SlideFile({"": pyramid}, spacing, origin)
    if max(file.image_size) > MAX_SIDE_LENGTH:
        raise InputError(f"{path} is over {MAX_SIDE_LENGTH:,} pixels across, which no slide is.")
    if file.scenes:
        _log.warning(
            "%s has %d scenes, which are read as one slide. In its coordinates they start at:%s",
            path,
            len(file.scenes),
            format_list((f"{name}: {x.left}, {x.top}" for name, x in file.scenes.items()), 10),
        )
    return file
