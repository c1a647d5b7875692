"""Finds the slides or ROIs of feature files, and reads their tiles' pixels."""

import contextlib
import functools
import glob
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bach_jax.cohorts.feature_files import FeatureFinder
from bach_jax.cohorts.feature_table import FeatureTable
from bach_jax.cohorts.table_paths import FileFinder
from bach_jax.core.errors import InputError, format_list
from bach_jax.features.bag_files import BagFile
from bach_jax.images.slide import compute_level_box, select_level
from bach_jax.io import slide_files
from bach_jax.io.image_files import SUFFIXES, load_pixels
from bach_jax.io.listing import list_directory
from bach_jax.io.stored_levels import Box, crop_to_box
from bach_jax.reports.viewer import resize_to_fit
from bach_jax.workflows.feature_directory import hash_source_content

_log = logging.getLogger(__name__)

_MAX_READ_SIZE = 8192  # pixels along a side; only a slide without coarse levels exceeds it
_PROBE_COUNT = 5  # the files whose images are searched for, to identify their directory
_DEFAULT_TILE_SIZE = 256  # CLAM's, for a file that states none and whose tiles have no neighbors


def find_images(
    directory: Path, files: Sequence[BagFile], table: FeatureTable, slide_directory: Path | None
) -> list[Path | None]:
    """Return each file's image: in `slide_directory`, else in the table, else near `directory`."""
    names, paths = [sample.file for sample in table.samples], []
    if slide_directory:
        if not slide_directory.is_dir():
            raise InputError(f"--slides {slide_directory} is not a directory. Check the path.")
        root, images = slide_directory, list_directory(slide_directory).images
    elif any(paths := _find_listed_images(table)):
        root, images = table.directory, []
    else:
        root, images = _find_embedded_images(directory, files)
    if images or slide_directory:
        matches = FeatureFinder(directory, names).match_all(images)
        # A slide is preferred to a thumbnail or another ROI of the same name.
        pairs = [(match, root / x) for x, match in zip(images, matches, strict=True) if match]
        by_file = dict(sorted(pairs, key=lambda pair: slide_files.is_slide(pair[1])))
        paths = [by_file.get(file.path) for file in files]
    missing = [name for name, path in zip(names, paths, strict=True) if not path]
    if missing and (slide_directory or any(paths)):
        message = "%d of the %d feature files have no slide in %s, and so no thumbnails:%s"
        _log.warning(message, len(missing), len(files), root, format_list(missing, 5))
    return paths


def _find_listed_images(table: FeatureTable) -> list[Path | None]:
    finder = FileFinder(table.directory)

    def find_image(cell: str) -> Path | None:
        with contextlib.suppress(InputError):  # the name is ambiguous
            if cell.lower().endswith(SUFFIXES) and (path := finder.find(cell)).is_file():
                return path
        return None

    return [find_image(sample.path) for sample in table.samples]


def _find_embedded_images(directory: Path, files: Sequence[BagFile]) -> tuple[Path, list[str]]:
    """Return the input directory of `embed` and its images, if it is near `directory`.

    The files record no path, which could name a patient, but do record a hash of their image.
    """

    def list_images(root: Path, parent: Path, stem: str = "*") -> list[Path]:
        paths = (root / parent).glob(f"{stem}.*")
        return [path for path in paths if path.suffix.lower() in SUFFIXES and path.is_file()]

    parents = [directory, directory.parent, Path.cwd()]
    roots = dict.fromkeys([*parents, *(path for parent in parents for path in parent.glob("*/"))])
    names = {file: file.path.relative_to(directory) for file in files}
    probes = [file for file in files if "source_content" in file.attributes][:_PROBE_COUNT]
    for file, root in itertools.product(probes, roots):
        for path in list_images(root, names[file].parent, glob.escape(names[file].stem)):
            with contextlib.suppress(InputError):  # it is unreadable
                if _is_source(file, path):
                    subdirectories = {name.parent for name in names.values()}
                    images = (x for parent in subdirectories for x in list_images(root, parent))
                    return root, sorted(x.relative_to(root).as_posix() for x in images)
    return directory, []


def _is_source(file: BagFile, path: Path) -> bool:
    return file.attributes["source_content"] == hash_source_content(
        path, slide_files.is_slide(path)
    )


class TileImages(NamedTuple):
    """One slide or ROI, and where its tiles are."""

    path: Path
    is_slide: bool
    image_size: tuple[int, int]
    corners: np.ndarray  # [tiles, 2], in level-0 pixels of the scanned area; empty without coords
    tile_size: int

    def read_tile(self, row: int, max_size: int) -> np.ndarray:
        """Return uint8 [size, size, 3], white outside the image."""
        if not len(self.corners):
            raise InputError(f"The feature file of {self.path} has no coords.")
        return self._read_box(Box(*self.corners[row].tolist(), *[self.tile_size] * 2), max_size)

    def read_overview(self, max_size: int) -> np.ndarray:
        return self._read_box(Box(0, 0, *self.image_size), max_size)

    def _read_box(self, box: Box, max_size: int) -> np.ndarray:
        if self.is_slide:
            file = slide_files.open_slide(self.path)
            level = select_level(file, max(box.width, box.height) / max_size)
            factor = file.downsamples[level]
            box = Box(*(round(value / factor) for value in box))
            stored = compute_level_box(file, level, np.zeros(2), np.array(self.image_size))
        else:
            stored = Box(0, 0, *self.image_size)
        if max(box.width, box.height) > _MAX_READ_SIZE:
            raise InputError(f"{self.path} has no pyramid level that is coarse enough.")
        pixels = np.full((max(box.height, 1), max(box.width, 1), 3), 255, np.uint8)
        view, part = crop_to_box(pixels, box, stored)
        if view.size and self.is_slide:
            view[:] = slide_files.read_region(self.path, level, part)
        elif view.size:
            view[:] = crop_to_box(_load_roi(self.path, self.path.stat().st_mtime_ns), stored, part)[
                0
            ]
        return resize_to_fit(pixels, max_size)


_load_roi = functools.lru_cache(4)(lambda path, version: load_pixels(path))


@functools.lru_cache(256)
def open_tile_images(
    file: BagFile, path: Path, version: int, table_mpp: float | None
) -> TileImages:
    """Raise InputError if `file` shows that it is not from the image at `path`."""
    is_slide, remedy = slide_files.is_slide(path), "Pass the right directory as --slides."
    if "source_content" in file.attributes and not _is_source(file, path):
        raise InputError(f"{path} is not the image that {file.path} was computed from. {remedy}")
    if is_slide:
        slide = slide_files.open_slide(path)
        image_size, origin, mpp = slide.image_size, slide.origin, table_mpp or slide.mpp
    else:
        height, width = _load_roi(path, version).shape[:2]
        image_size, origin, mpp = (width, height), (0, 0), table_mpp
    if (coords := file.coords()) is None:
        return TileImages(path, is_slide, image_size, np.empty((0, 2), int), 0)
    if not (unit := mpp if file.coords_in_microns else 1):
        raise InputError(
            f"{file.path} has coords in µm, and {path} states no µm/px. Add mpp to --table."
        )
    corners = np.rint(coords / unit - origin).astype(np.int32)
    tile_size = max(round((file.tile_size or file.tile_pixels or _DEFAULT_TILE_SIZE) / unit), 1)
    # Other tools tile a padded image, so their last row and column may start just outside it.
    if (corners > np.add(image_size, tile_size)).any():
        raise InputError(
            f"{file.path} has tiles outside {path}, which is {image_size[0]} × {image_size[1]} px. "
            + remedy
        )
    return TileImages(path, is_slide, image_size, corners, tile_size)
