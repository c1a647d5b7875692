"""Reads ROIs from microscopes' TIFF files, many of which Pillow cannot read correctly."""

import re
from pathlib import Path
from typing import IO

import numpy as np
import tifffile
from PIL import Image

from bach_jax.io import ome

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GRAY, _RGB = 1, 2
_PREMULTIPLIED, _ALPHA = 1, 2
# A name, or the line of an Aperio or PerkinElmer description that gives the type of the image.
_ASSOCIATED_IMAGE = re.compile(
    r"(?im)(^|<ImageType>|[-#] ?|slide ?)(label|macro|thumbnail|overview|preview)"
    r"( mask)?( ?image)?( \d+x\d+.*|</ImageType>.*)?\s*$"
)


class StackError(Exception):
    """The file has several planes, or channels that are not RGB."""


class SceneError(Exception):
    """The file has a second image, which is neither a level nor a preview of the first."""


def is_associated_image(name: str) -> bool:
    """Whether `name`, or a page's description, is that of a label or a preview of a slide."""
    return bool(_ASSOCIATED_IMAGE.search(name))


def is_reduced_size(page: tifffile.TiffPage, main: tifffile.TiffPage) -> bool:
    """Whether `page` has the aspect ratio of `main`, and at most half its width."""
    scale = page.imagewidth / main.imagewidth
    return scale < 0.51 and abs(page.imagelength - scale * main.imagelength) < 2


def open_tiff(file: Path | IO[bytes]) -> tifffile.TiffFile:
    """The series of the result contain only this file's pages."""
    tiff = tifffile.TiffFile(file, offset=0)
    if tiff.pages and (xml := tiff.ome_metadata):
        page = tiff.pages.first
        size = (page.imagewidth, page.imagelength)
        if (own_xml := ome.remove_other_files(xml, tiff.filename, size)) != xml:
            tiff.close()
            tiff = tifffile.TiffFile(file, offset=0, omexml=own_xml)
    if tiff.pages and tiff.is_svs:  # tifffile fails on the decimal comma of `MPP = 0,5`
        page = tiff.pages.first
        page.description = page.description.replace(",", ".")
    return tiff


def read_tiff(file: IO[bytes], max_pixels: int) -> np.ndarray | None:
    """Return the largest image as gray, RGB or RGBA, or None if its color mode needs Pillow."""
    with open_tiff(file) as tiff:
        series = max(tiff.series, key=lambda series: series.size)
        page = series.keyframe
        pixel_count = page.imagewidth * page.imagelength
        if pixel_count > max_pixels:
            raise Image.DecompressionBombError
        for number, other in enumerate(tiff.series, start=1):
            if other is not series and _is_scene(other, page):
                raise SceneError(repr(other.name) if other.name else f"image {number}")
        is_supported = page.photometric in (_GRAY, _RGB) and page.bitspersample >= 8
        if not is_supported or _PREMULTIPLIED in page.extrasamples or page.samplesperpixel == 2:
            return None
        sizes = {axis: n for axis, n in zip(series.axes, series.shape, strict=True) if n > 1}
        extra_axes = {axis: n for axis, n in sizes.items() if axis not in "YX"}
        if extra_axes not in ({}, {"S": 3}, {"S": 4}, {"C": 3}):
            raise StackError(series.size // pixel_count)
        array = np.moveaxis(series.asarray(), [series.axes.index(axis) for axis in "YX"], (0, 1))
        array = array.reshape(*array.shape[:2], -1)[..., : 4 if _ALPHA in page.extrasamples else 3]
        orientation = page.tags.valueof("Orientation", 1)
        return _apply_orientation(array if extra_axes else array[..., 0], orientation)


def _is_scene(series: tifffile.TiffPageSeries, main: tifffile.TiffPage) -> bool:
    """A small image of the same shape as `main` is a preview, and so is any tiny one."""
    page = series.keyframe
    if page.is_reduced or page.is_mask or page.samplesperpixel != main.samplesperpixel:
        return False
    if is_associated_image(series.name) or is_associated_image(page.description):
        return False
    return not is_reduced_size(page, main) and page.size > main.size / 16


def _apply_orientation(array: np.ndarray, orientation: int) -> np.ndarray:
    array = array.swapaxes(0, 1) if 5 <= orientation <= 8 else array
    array = array[::-1] if orientation in (3, 4, 7, 8) else array
    return array[:, ::-1] if orientation in (2, 3, 6, 7) else array
