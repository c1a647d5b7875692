"""Finds and reads the user's own tissue masks: polygons or images, named as their slides."""

import collections
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import tifffile

from bach_jax.core.errors import InputError
from bach_jax.io.annotations import CONTOUR_DIRECTORY, LabeledPolygon, read_mask_polygons
from bach_jax.io.listing import list_files
from bach_jax.io.resize import Shape, downsample_image
from bach_jax.io.slide_files import check_single_scene, is_slide, open_slide

_IMAGE_SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".gif", ".jpg", ".jpeg")
_POLYGON_SUFFIXES = (".geojson", ".json", ".xml", ".annotations")
_MASK_WORDS = re.compile(r"([-_. ](tissue|masks?|use|contours?))+$")  # HistoQC writes _mask_use
_MAX_PIXELS = 2**30
_MAX_VALUE_COUNT = 32  # classes of a label image


class MaskFiles:
    """The masks that `data.masks` names: a directory, TRIDENT's job directory, or one file."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise InputError(f"data.masks (--masks) is {path}, which does not exist.")
        # TRIDENT's other directories hold thumbnails with the slides' names.
        self.path = path / CONTOUR_DIRECTORY if (path / CONTOUR_DIRECTORY).is_dir() else path
        self._files_by_name = collections.defaultdict(list)
        for name in list_files(self.path) if self.path.is_dir() else ():
            file = Path(name.casefold().removesuffix(".gz"))
            if file.suffix in _IMAGE_SUFFIXES + _POLYGON_SUFFIXES:
                stem = file.stem.removesuffix(".ome")
                for key in {stem, _MASK_WORDS.sub("", stem)}:
                    self._files_by_name[key].append(self.path / name)

    def find_mask(self, slide: Path) -> Path:
        if self.path.is_file():
            return self.path
        if not (files := self._list_masks(slide)):
            raise InputError(
                f"{self.path} (data.masks) has no mask for {slide}. Add {slide.stem}.geojson or "
                f"{slide.stem}.png, or leave out the slide."
            )
        # Slides of one name in different directories have masks in directories of those names.
        similarities = [len({*file.parent.parts} & {*slide.parent.parts}) for file in files]
        best = [file for file, n in zip(files, similarities, strict=True) if n == max(similarities)]
        if len(best) > 1:
            raise InputError(f"{slide} has two masks, {best[0]} and {best[1]}. Remove one.")
        return best[0]

    def check_slides(self, slides: Iterable[Path]) -> None:
        """Raise InputError if two of `slides` would get the same mask."""
        owners: dict[Path, Path] = {}
        for slide in slides:
            if self.path.is_file() or self._list_masks(slide):
                mask = self.find_mask(slide)
                if not owners.setdefault(mask, slide).resolve() == slide.resolve():
                    raise InputError(
                        f"{mask} would be the mask of both {owners[mask]} and {slide}. Set "
                        "data.masks (--masks) to a directory with one mask for each slide."
                    )

    def list_paths(self, slides: Iterable[Path]) -> set[Path]:
        """Return the resolved paths of the masks of `slides`."""
        if self.path.is_file():
            return {self.path.resolve()}
        return {file.resolve() for slide in slides for file in self._list_masks(slide)}

    def _list_masks(self, slide: Path) -> list[Path]:
        names = {name.casefold() for name in (slide.name, slide.stem.removesuffix(".ome"))}
        files = {file for name in names for file in self._files_by_name.get(name, ())}
        return sorted(file for file in files if file.resolve() != slide.resolve())


def exclude_masks(paths: Sequence[Path], masks: str | Path | MaskFiles | None) -> list[Path]:
    """Return `paths` without the masks of the slides among them, which are not samples."""
    if not masks:
        return list(paths)
    files = masks if isinstance(masks, MaskFiles) else MaskFiles(Path(masks).expanduser())
    mask_paths = files.list_paths(filter(is_slide, paths))
    return [path for path in paths if path.resolve() not in mask_paths]


def read_mask(
    path: Path, slide: Path, corner: Sequence[int], size: Shape, shape: Shape
) -> np.ndarray:
    """Return a box of the mask at `path`, as bool [shape[1], shape[0]].

    The box has `size` level-0 pixels, from `corner` of the scanned area of `slide`.
    """
    check_single_scene(slide)
    file, scale = open_slide(slide), np.divide(shape, size)
    if not path.name.lower().endswith(_IMAGE_SUFFIXES):
        annotations = read_mask_polygons(path)
        offset = np.add(corner, 0 if annotations.is_relative_to_bounds else file.origin)
        return rasterize_polygons(annotations.polygons, offset, scale, shape)

    mask = _read_mask_image(path, file.image_size[0] * scale[0])
    mask_size = np.array(mask.shape[::-1])
    mask_scale = mask_size / file.image_size
    if abs(mask_scale[0] * file.image_size[1] - mask_size[1]) > 2 + 0.02 * mask_size[1]:
        raise InputError(
            f"{path} has {mask_size[0]}×{mask_size[1]} pixels, which is not the shape of {slide} "
            f"({file.image_size[0]}×{file.image_size[1]}). It must cover the whole scanned area."
        )
    low = np.floor(corner * mask_scale).astype(int)
    high = np.ceil(np.add(corner, size) * mask_scale).astype(int)
    return downsample_image(mask[low[1] : high[1], low[0] : high[0]], shape) > 127


def _read_mask_image(path: Path, min_width: float) -> np.ndarray:
    """Return uint8 [h, w], which is 255 where the image is not zero."""
    try:
        if path.suffix.lower() in (".tif", ".tiff"):
            values = _read_tiff_level(path, min_width)
        else:
            with PIL.Image.open(path) as image:
                values = np.asarray(image)
                if image.format == "JPEG":  # compression leaves small values beside each edge
                    values = np.where((values < 48) | (values > 207), values > 127, values)
    except (OSError, ValueError, RuntimeError, PIL.Image.DecompressionBombError) as error:
        raise InputError(
            f"{path} cannot be read as a mask ({error}). Save it as a PNG about 4,000 pixels wide."
        ) from error
    if values.ndim == 3:
        has_alpha = values.shape[2] in (2, 4)
        is_shaped_by_alpha = has_alpha and values[..., -1].min() == 0
        values = (
            values[..., -1]
            if is_shaped_by_alpha
            else values[..., : -1 if has_alpha else None].max(axis=2)
        )
    step = max(1, math.isqrt(values.size // 2**16))
    counts = np.sort(np.unique_counts(values[::step, ::step]).counts)
    if counts[-_MAX_VALUE_COUNT:].sum() < 0.9 * counts.sum():
        raise InputError(f"{path} is not a mask. Give an image that is zero outside the tissue.")
    # Fractions are probabilities, or come from resizing.
    return (values > (0.5 if values.dtype.kind == "f" else 0)).view(np.uint8) * np.uint8(255)


def _read_tiff_level(path: Path, min_width: float) -> np.ndarray:
    """Return the smallest level of at least `min_width`, as [h, w] or [h, w, channels]."""
    with tifffile.TiffFile(path) as tiff:
        first, *others = (level.keyframe for level in tiff.series[0].levels)
        page = [first, *(page for page in others if page.imagewidth >= min_width)][-1]
        if page.imagewidth * page.imagelength > _MAX_PIXELS:
            raise ValueError(f"it has over {_MAX_PIXELS:,} pixels")
        return np.moveaxis(page.asarray(), 0, 2) if page.axes == "SYX" else page.asarray()


def rasterize_polygons(
    polygons: Iterable[LabeledPolygon], offset: np.ndarray, scale: np.ndarray | float, shape: Shape
) -> np.ndarray:
    """Return the union of `polygons`, at `(vertex - offset) * scale`, as a mask of `shape`."""
    mask = np.zeros(shape[::-1], bool)
    for _, exterior, holes in polygons:
        box, is_inside = _fill_ring((exterior - offset) * scale, shape)
        # A layer's polygons share its holes, and an island may lie within a larger one.
        area, corner = _compute_area(exterior), (box[1].start, box[0].start)
        for hole in holes if is_inside.size else ():
            if 0 < _compute_area(hole) < area:
                hole_box, is_hole = _fill_ring(
                    (hole - offset) * scale - corner, is_inside.shape[::-1]
                )
                is_inside[hole_box] &= ~is_hole
        mask[box] |= is_inside
    return mask


def _compute_area(ring: np.ndarray) -> float:
    return cv2.contourArea(ring.astype(np.float32)) if len(ring) > 2 else 0


def _fill_ring(ring: np.ndarray, shape: Sequence[int]) -> tuple[tuple[slice, slice], np.ndarray]:
    """Return the slices around `ring` in a mask of `shape`, and which pixel centers are inside.

    OpenCV's polygons include their borders, which would add a pixel of the neighboring core.
    """
    (left, top), (right, bottom) = (
        np.ceil([ring.min(axis=0) - 0.5, ring.max(axis=0) - 0.5]).clip(0, shape).astype(int)
    )
    starts, stops = ring, np.roll(ring, -1, axis=0)
    first, last = (
        np.ceil(np.sort([starts[:, 1], stops[:, 1]], axis=0) - 0.5).clip(top, bottom).astype(int)
    )
    edges = np.repeat(np.arange(len(ring)), last - first)  # one for each row that an edge crosses
    rows = first[edges] + np.arange(len(edges)) - np.searchsorted(edges, edges)
    (x0, y0), (x1, y1) = starts[edges].T, stops[edges].T
    columns = (
        np.ceil(x0 + (rows + 0.5 - y0) * (x1 - x0) / (y1 - y0) - 0.5).clip(left, right).astype(int)
    )
    crossings = np.zeros((bottom - top, right - left + 1), bool)
    np.logical_xor.at(crossings, (rows - top, columns - left), True)
    return np.s_[top:bottom, left:right], np.logical_xor.accumulate(crossings, axis=1)[:, :-1]
