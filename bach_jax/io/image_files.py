"""Reads ROI files, and lists the suffixes of all input files."""

import dataclasses
import functools
import io
import os
import re
import threading
import zipfile
from pathlib import Path
from typing import IO

import cv2
import numpy as np
from jax import Array
from PIL import Image, ImageOps

from bach_jax.core.errors import InputError
from bach_jax.io import tiff_files

ROI_SUFFIXES = (".tif", ".tiff", ".png", ".jpg", ".jpeg", ".bmp", ".webp")
# OpenSlide cannot read these. They are listed as slides so that they are reported, not skipped.
UNSUPPORTED_SLIDE_SUFFIXES = (
    ".isyntax",
    ".i2syntax",
    ".vsi",
    ".nd2",
    ".lif",
    ".kfb",
    ".sdpc",
    ".tmap",
)
TIFF_SLIDE_SUFFIXES = (".svs", ".scn", ".bif", ".btf", ".qptiff")
_OTHER_SLIDE_SUFFIXES = (".ndpi", ".mrxs", ".vms", ".vmu", ".svslide", ".dcm", ".czi")
SLIDE_SUFFIXES = TIFF_SLIDE_SUFFIXES + _OTHER_SLIDE_SUFFIXES + UNSUPPORTED_SLIDE_SUFFIXES
SUFFIXES = ROI_SUFFIXES + SLIDE_SUFFIXES
FEATURE_SUFFIXES = (".h5", ".hdf5", ".pt")
TILED_TIFF_COMMAND = "vips tiffsave IN OUT.tif --tile --pyramid --compression jpeg --Q 90"
MAX_PIXELS = 80_000_000
_MAX_OUTLIER_FRACTION = 0.01  # of the values, such as hot pixels, that may exceed an image's range


def is_feature_file(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(FEATURE_SUFFIXES)


def create_fluorescence_error(path: Path) -> InputError:
    return InputError(
        f"{path} has gray channels, as a fluorescence scan or a mask does. Only bright-field scans "
        "in color are read. Remove it from the inputs."
    )


@dataclasses.dataclass(frozen=True)
class ImageFile:
    """A file, or one member of a zip file."""

    path: Path
    member: str = ""

    def __str__(self) -> str:
        return f"{self.member} in {self.path}" if self.member else str(self.path)

    def open(self) -> IO[bytes]:
        if not self.member:
            return self.path.open("rb")
        stat = self.path.stat()
        with _ARCHIVE_LOCK:
            member = _open_archive(self.path, stat.st_size, stat.st_mtime_ns).open(self.member)
        return io.BytesIO(member.read())


_ARCHIVE_LOCK = threading.Lock()


@functools.lru_cache(1)
def _open_archive(path: Path, size: int, mtime_ns: int) -> zipfile.ZipFile:
    """The archive stays open, since opening it reads its whole index."""
    return zipfile.ZipFile(path)


ImageLike = str | os.PathLike[str] | ImageFile | Image.Image | np.ndarray | Array


def get_natural_sort_key(name: str) -> tuple[list[int | str], str]:
    """Return a key that sorts `img2` before `img10`."""
    parts = re.split(r"(\d+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def load_pixels(image: ImageLike) -> np.ndarray:
    """Convert a path, a Pillow image or an array to uint8 RGB [h, w, 3]."""
    if isinstance(image, str | os.PathLike):
        image = ImageFile(Path(image).expanduser())
    if isinstance(image, ImageFile):
        return read_image(image)
    if isinstance(image, Image.Image):
        return convert_pillow_image(image.copy())
    return convert_to_rgb(np.asarray(image))


def read_image(source: ImageFile) -> np.ndarray:
    """Return uint8 RGB [h, w, 3], with its orientation tag applied and color profile ignored."""
    # Pillow would open some of these as an ROI, at the wrong scale.
    if str(source.member or source.path).lower().endswith(SLIDE_SUFFIXES):
        remedy = "Unpack the zip" if source.member else "Export ROIs from it"
        raise InputError(f"{source} is a whole slide. {remedy}.")
    try:
        with source.open() as file:
            return _decode_image(file)
    except tiff_files.StackError as error:
        raise InputError(
            f"{source} is a stack of {error} planes. Save one image as RGB."
        ) from error
    except tiff_files.SceneError as error:
        raise InputError(
            f"{source} has several images, and {error} would not be read. Save each image to its "
            "own file."
        ) from error
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{source} has over {MAX_PIXELS:,} pixels, too many for an ROI, and is not stored in "
            f"tiles as a slide is. Convert it to a tiled TIFF, as with `{TILED_TIFF_COMMAND}`."
        ) from error
    except FileNotFoundError as error:
        raise InputError(f"{source} does not exist. Check the path.") from error
    except PermissionError as error:
        raise InputError(f"{source} may not be read. Check its permissions.") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(
            f"{source} is damaged, or is not an image. Replace or remove it."
        ) from error
    except Exception as error:  # each decoder has its own exception types
        raise InputError(f"{source} is damaged ({error}). Replace or remove it.") from error


def _decode_image(file: IO[bytes]) -> np.ndarray:
    is_tiff = file.read(4) in tiff_files.SIGNATURES
    file.seek(0)
    if is_tiff and (array := tiff_files.read_tiff(file, MAX_PIXELS)) is not None:
        return convert_to_rgb(array)
    with Image.open(file) as image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        pixels = convert_pillow_image(image)
        if np.median(pixels[::8, ::8]) >= 64:
            return pixels
        # This may be 10- to 14-bit data in a 16-bit file, of which Pillow keeps the high byte.
        file.seek(0)
        flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH
        pixels_16_bit = cv2.imdecode(np.frombuffer(file.read(), np.uint8), flags)
    return (
        convert_to_rgb(pixels_16_bit)
        if pixels_16_bit is not None and pixels_16_bit.dtype == np.uint16
        else pixels
    )


def convert_pillow_image(image: Image.Image) -> np.ndarray:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I") or image.mode == "F":
        return convert_to_rgb(np.asarray(image))
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return convert_to_rgb(np.asarray(image if image.mode == mode else image.convert(mode)))


def convert_to_rgb(array: np.ndarray) -> np.ndarray:
    """Convert gray, RGB or RGBA (integers, or floats from 0 to 1) to uint8 RGB [h, w, 3]."""
    if array.ndim == 2:
        array = np.stack([array] * 3, axis=-1)
    if array.ndim != 3 or array.shape[2] not in (3, 4) or not array.size:
        raise InputError(
            f"An image must be [height, width, 3] in RGB order, not {list(array.shape)}."
        )
    if array.dtype.kind == "u" and array.itemsize == 2:
        shift = infer_bit_depth(array[..., :3]) - 8
        rgb = np.minimum(array[..., :3] >> shift, 255).astype(np.uint8)
        array = np.dstack([rgb, (array[..., 3:] >> 8).astype(np.uint8)])
    elif array.dtype != np.uint8:
        if not (array.min() >= 0 and array.max() <= 255):
            raise InputError("An image's values must lie from 0 to 255, or from 0 to 1 as floats.")
        outlier_limit = _MAX_OUTLIER_FRACTION * np.count_nonzero(array)
        max_value = (
            1 if array.dtype.kind == "f" and np.count_nonzero(array > 2) <= outlier_limit else 255
        )
        array = np.rint(np.minimum(array * (255 / max_value), 255)).astype(np.uint8)
    if array.shape[2] == 4:  # composite on white, so that transparent pixels are glass
        alpha, array = cv2.extractChannel(array, 3), cv2.cvtColor(array, cv2.COLOR_RGBA2RGB)
        if alpha.min() < 255:
            opacity = cv2.cvtColor(alpha, cv2.COLOR_GRAY2RGB)
            array = cv2.bitwise_not(cv2.multiply(cv2.bitwise_not(array), opacity, scale=1 / 255))
    return np.ascontiguousarray(array)


def infer_bit_depth(values: np.ndarray) -> int:
    """Return the smallest even bit depth that holds nearly all uint16 `values`.

    Bright-field images nearly fill their range. 0 and 65535 do not count, since padding, scale bars
    and saturated pixels have those values at any depth.
    """
    saturated_count = np.count_nonzero(values == 0xFFFF)
    outlier_limit = _MAX_OUTLIER_FRACTION * (np.count_nonzero(values) - saturated_count)
    for bits in (16, 14, 12, 10):
        if np.count_nonzero(values >= 1 << (bits - 2)) - saturated_count > outlier_limit:
            return bits
    return 8
