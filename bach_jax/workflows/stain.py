"""`bach-jax stain`: normalizes image files to a reference."""

import logging
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_file_hash, compute_short_hash, replace_atomically
from bach_jax.images.scale import read_header
from bach_jax.images.stain_reference import fit_reference
from bach_jax.io.image_files import ImageFile, ImageLike, load_pixels
from bach_jax.reports.formatting import format_count
from bach_jax.stain import normalize
from bach_jax.stain.whole_image import normalize_image
from bach_jax.workflows.inputs import InputFile, assign_output_paths, find_inputs
from bach_jax.workflows.outputs import open_output_directory

_log = logging.getLogger(__name__)
_PNG_HEADER_BYTES = 33  # the signature and the IHDR chunk


class StainNormalizer:
    """Normalizes the stain of images to that of a reference image."""

    def __init__(self, reference: ImageLike, method: str) -> None:
        if method not in normalize.METHODS:
            raise InputError(f"method={method} is not one of {', '.join(normalize.METHODS)}.")
        self.method = method
        self._reference = fit_reference(method, reference)

    def __call__(self, image: ImageLike) -> np.ndarray:
        """Takes a path, a Pillow image or an RGB array, and returns uint8 [h, w, 3]."""
        return normalize_image(self.method, load_pixels(image), self._reference)


def stain(paths: Sequence[Path], method: str, reference: Path, output_directory: Path) -> None:
    """Writes a PNG file for each image, with the same µm/px and relative path."""
    normalizer = StainNormalizer(reference, method)
    inputs = find_inputs(paths, output_directory, "stain")
    output_paths = assign_output_paths(inputs.items, output_directory, ".png")
    if reference.resolve() in {path.resolve() for path in output_paths.values()}:
        raise InputError(f"An output would replace the reference {reference}. Change --out.")

    def write_image(file: InputFile) -> None:
        pixels, mpp = normalizer(file.path), read_header(ImageFile(file.path)).mpp
        with (
            outputs.stage_files(file.path) as directory,
            replace_atomically(directory / file.name.with_suffix(".png")) as temporary_path,
        ):
            temporary_path.write_bytes(_encode_png(pixels, mpp))
            if mpp and not read_header(ImageFile(temporary_path)).mpp:
                _log.warning(
                    "In a PNG file, the %g µm/px of %s reads as a printer's dpi. Pass it as --mpp.",
                    mpp,
                    file.path,
                )

    job = compute_short_hash((method, compute_file_hash(reference.expanduser(), "sha256")))
    with open_output_directory(output_directory, "stain", job) as outputs:
        for file, path in output_paths.items():
            outputs.check_writable([path], file.path)
        list(inputs.read("Normalizing", write_image))
    inputs.raise_errors()
    _log.info("Wrote %s to %s", format_count(len(inputs.succeeded), "images"), output_directory)


def _encode_png(image: np.ndarray, mpp: float | None) -> bytes:
    """OpenCV writes PNG faster than Pillow, but omits the pHYs (resolution) chunk."""
    data = cv2.imencode(".png", cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes()
    if not mpp:
        return data
    pixels_per_meter = round(1e6 / mpp)
    fields = struct.pack(">IIB", pixels_per_meter, pixels_per_meter, 1)
    body = b"pHYs" + fields
    chunk = struct.pack(">I", len(fields)) + body + struct.pack(">I", zlib.crc32(body))
    return data[:_PNG_HEADER_BYTES] + chunk + data[_PNG_HEADER_BYTES:]
