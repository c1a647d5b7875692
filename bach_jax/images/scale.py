"""Resolves an image's µm/px, for every format and every command."""

import collections
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from bach_jax.core.errors import InputError
from bach_jax.io import bach, pixel_spacing, slide_files, tiff_files
from bach_jax.io.image_files import ImageFile, ImageLike, is_feature_file
from bach_jax.io.resize import Shape

_log = logging.getLogger(__name__)

_SOURCE_DESCRIPTIONS = {
    "table": "from the table",
    "file": "as stated in the file",
    "given": "as given",
    "BACH": "known from BACH's names and size",
    "run": "as recorded in the run",
    "assumed": "assumed to be as in training",
}
_RELATIVE_TOLERANCE = 0.05  # scales that differ by less differ only by rounding


class Scale(NamedTuple):
    mpp: float | None = None
    source: str = "unknown"  # or a key of _SOURCE_DESCRIPTIONS, or `features` for a feature file


class ImageHeader(NamedTuple):
    """The metadata that can be read without decoding the image."""

    image_size: Shape | None = None
    mpp: float | None = None
    is_slide: bool = False
    is_features: bool = False
    scale_error: str = ""  # why the µm/px that a slide states is not used


def read_header(source: ImageFile) -> ImageHeader:
    if is_feature_file(source.path):
        return ImageHeader(is_features=True)
    if not source.member and slide_files.is_slide(source.path):
        slide = slide_files.open_slide(source.path)
        spacing = slide.spacing
        is_stated = spacing and not (spacing.is_from_dpi and spacing.is_printer_dpi)
        scale_error = spacing.describe_error() if spacing and is_stated else ""
        return ImageHeader(slide.image_size, slide.mpp, is_slide=True, scale_error=scale_error)
    if source.member and bach.is_release_path(source.member):
        return ImageHeader(bach.IMAGE_SIZE)  # reading each header would decompress all 7 GB
    try:
        with source.open() as file:
            is_tiff = file.read(4) in tiff_files.SIGNATURES
            file.seek(0)
            if is_tiff:
                with tiff_files.open_tiff(file) as tiff:
                    page = max(tiff.series, key=lambda series: series.size).keyframe
                    image_size = page.imagewidth, page.imagelength
                    return ImageHeader(image_size, pixel_spacing.read_tiff_mpp(tiff))
            with Image.open(file) as image:
                dpi = map(float, image.info.get("dpi", (0, 0)))
                return ImageHeader(image.size, pixel_spacing.convert_dpi_to_mpp(*dpi))
    except Exception:  # decoding the image reports the error
        return ImageHeader()


def get_name_and_header(image: ImageLike) -> tuple[str, ImageHeader]:
    """Return the name and header of an image's file. An array has neither."""
    if isinstance(image, str | os.PathLike):
        image = ImageFile(Path(image).expanduser())
    if isinstance(image, ImageFile):
        return str(image.member or image.path), read_header(image)
    if isinstance(image, Image.Image) and (name := getattr(image, "filename", "")):
        header = read_header(ImageFile(Path(os.fsdecode(name))))
        if header.image_size == image.size:  # otherwise it was resized after loading
            return os.fsdecode(name), header
    return "The image", ImageHeader()


def resolve_scale(
    name: str,
    header: ImageHeader,
    table_mpp: float | None = None,
    user_mpp: float | None = None,
    overrides_header: bool = False,
    default_mpp: float | None = None,
) -> Scale:
    """Use the first of `table_mpp`, `header.mpp`, `user_mpp`, BACH's scale and `default_mpp`.

    With `overrides_header`, `user_mpp` is for this one file and replaces `header.mpp`.
    `default_mpp` never applies to a slide.
    """
    if header.is_features:
        return Scale(source="features")
    if table_mpp:
        return Scale(table_mpp, "table")
    if user_mpp and overrides_header:
        if header.mpp and not _is_same_scale(header.mpp, user_mpp):
            message = "%s states %g µm/px. It is read at %g, as given."
            _log.warning(message, name, header.mpp, user_mpp)
        return Scale(user_mpp, "given")
    if header.mpp:
        return Scale(header.mpp, "file")
    if user_mpp:
        if header.scale_error:
            _log.warning("%s states %s. It is read at %g.", name, header.scale_error, user_mpp)
        return Scale(user_mpp, "given")
    if header.is_slide:
        options = "--mpp (data.mpp for train), or in an mpp column"
        if header.scale_error:
            raise InputError(
                f"{name} states {header.scale_error}. Check that it is the full scan, and not a "
                f"preview. If it is, give its true µm/px with {options}."
            )
        raise InputError(
            f"{name} does not state its µm/px. Give it with {options}: about 0.5 for a 20× scan, "
            "0.25 for 40×."
        )
    if bach.parse_class(name) and header.image_size == bach.IMAGE_SIZE:
        return Scale(bach.MPP, "BACH")
    return Scale(default_mpp, "assumed") if default_mpp else Scale()


def check_mpp(mpp: float) -> None:
    if not 0.01 <= mpp <= 100:
        raise InputError(f"The µm/px must be a number above zero, from 0.01 to 100, not {mpp}.")


def check_user_mpp_is_used(user_mpp: float | None, scales: Sequence[Scale]) -> None:
    """Raise if `user_mpp` applies to no image and contradicts the images' own scales."""
    if not user_mpp or any(scale.source == "given" for scale in scales):
        return
    if others := [s for s in scales if s.mpp and not _is_same_scale(s.mpp, user_mpp)]:
        raise InputError(
            f"The µm/px of {user_mpp:g} (data.mpp or --mpp) is for images that state none, and all "
            f"of these have one: {describe_scales(others)}. Leave it out. To correct a file, "
            "give it an mpp column in a table, or pass the file itself to `predict` or `embed`."
        )


def describe_scales(scales: Sequence[Scale]) -> str:
    """Return text such as `0.25 to 0.5 µm/px for 8 images, as stated in the file`."""
    by_source = collections.defaultdict(list)
    for scale in scales:
        is_known = scale.mpp or scale.source == "features"
        by_source[scale.source if is_known else "unknown"].append(scale.mpp or 0)
    parts = []
    for source, values in by_source.items():
        images = "1 image" if len(values) == 1 else f"{len(values)} images"
        value_range = " to ".join(dict.fromkeys([f"{min(values):.3g}", f"{max(values):.3g}"]))
        if source in _SOURCE_DESCRIPTIONS:
            parts.append(f"{value_range} µm/px for {images}, {_SOURCE_DESCRIPTIONS[source]}")
        elif source == "features":
            parts.append("that of the feature files")
        else:
            parts.append(f"unknown for {images}, so pixels are taken as they are")
    return "; ".join(parts)


def _is_same_scale(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_RELATIVE_TOLERANCE)
