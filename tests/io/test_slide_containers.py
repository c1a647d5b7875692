"""The same pixels and annotations give the same tiles and labels, however they are stored."""

import functools

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from support import slides

from bach_jax.cohorts.slide_labels import SlideLabels
from bach_jax.datasets.regions import locate_regions
from bach_jax.images.crops import CropGeometry
from bach_jax.images.tiles import compute_tile_corners, read_tiles
from bach_jax.io.annotations import read_annotations

CROPS = CropGeometry((32,), 32, "grid", 32, 32, 1, is_bag=True, has_exact_tiles=False)
BOXES = {"tumor": (256, 320, 256, 192), "stroma": (640, 384, 256, 256)}
IMAGE_SHAPE = (736, 992)
CONTAINERS = ("svs", "pages", "unflagged", "subifds", "ome", "ome_planar", "ome_channels", "dicom")
PYRAMIDS = ((1,), (1, 2), (1, 4), (1, 2, 4, 8), (1, 4, 16))


def encode_ycbcr_jpeg2000(tile, **options):
    ycbcr = np.ascontiguousarray(cv2.cvtColor(tile, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]])
    return imagecodecs.jpeg2k_encode(ycbcr, codecformat="j2k", mct=False, **options)


# The compression tag, the encoder of a tile, and the mean error of a tile in gray levels.
CODECS = {
    "raw": (1, np.ndarray.tobytes, 0),
    "lzw": (5, imagecodecs.lzw_encode, 0),
    "deflate": (8, imagecodecs.zlib_encode, 0),
    "zstd": (50000, imagecodecs.zstd_encode, 0),
    "jpeg2000": (33005, functools.partial(imagecodecs.jpeg2k_encode, codecformat="j2k"), 0),
    "ycbcr_jpeg2000": (33003, encode_ycbcr_jpeg2000, 0.6),
    "subsampled_jpeg2000": (
        33003,
        functools.partial(encode_ycbcr_jpeg2000, colorspace="SYCC", subsampling="422"),
        3,
    ),
    "jpeg": (7, functools.partial(imagecodecs.jpeg8_encode, level=98), 2),
    "lossless_jpeg": (7, functools.partial(imagecodecs.jpeg8_encode, lossless=True), 0),
    "rgb_jpeg": (
        7,
        functools.partial(
            imagecodecs.jpeg8_encode, level=98, colorspace="RGB", outcolorspace="RGB"
        ),
        1,
    ),
}


@functools.cache
def draw_pixels():
    pixels = np.full((*IMAGE_SHAPE, 3), slides.GLASS, np.uint8)
    for (x, y, width, height), label in zip(
        BOXES.values(), ("nests_smooth", "cords_smooth"), strict=True
    ):
        pixels[y : y + height, x : x + width] = slides.draw_tissue(label)[:height, :width]
    return pixels


def write_slide(directory, container, codec, tile_size, factors, is_padded, omits_glass):
    pixels = draw_pixels()
    if container == "dicom":
        return slides.write_dicom(directory / "a", pixels, tile_size, factors, 0.25, is_padded)
    compression, encode, _ = CODECS[codec]
    is_ome = container.startswith("ome")
    path = directory / ("a.svs" if container == "svs" else "a.ome.tif" if is_ome else "a.tif")
    with tifffile.TiffWriter(path, ome=is_ome) as tiff:
        for index, factor in enumerate(factors):
            level = np.asarray(Image.fromarray(pixels).reduce(factor))
            level = slides.pad_to_tiles(level, tile_size) if is_padded and index else level
            options = {"tile": (tile_size, tile_size), "photometric": "rgb", "metadata": None}
            if container == "svs":
                options["description"] = "Aperio Image Library\r\ngenerated|MPP = 0.25"
            elif is_ome and not index:
                options["metadata"] = {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25}
            else:
                options |= {"resolution": (4e4, 4e4), "resolutionunit": "CENTIMETER"}
            if container not in ("svs", "unflagged"):
                options["subfiletype"] = min(index, 1)
            if (is_ome or container == "subifds") and not index:
                options["subifds"] = len(factors) - 1

            if container in ("ome_planar", "ome_channels"):
                if container == "ome_channels":
                    options["photometric"] = "minisblack"
                    options["metadata"] = {"axes": "CYX", **(options["metadata"] or {})}
                tiff.write(np.moveaxis(level, 2, 0), compression="zlib", **options)
                continue
            tiles = (
                b"" if omits_glass and not index and (tile == slides.GLASS).all() else encode(tile)
                for tile in slides.split_into_tiles(level, tile_size)
            )
            tiff.write(tiles, shape=level.shape, dtype=np.uint8, compression=compression, **options)
    return path


@pytest.mark.parametrize("seed", range(24))
def test_storage_changes_neither_tiles_nor_labels(tmp_path, seed):
    rng = np.random.default_rng(seed)
    container, codec = CONTAINERS[seed % len(CONTAINERS)], list(CODECS)[seed * 7 % len(CODECS)]
    if container in ("dicom", "ome_planar", "ome_channels"):
        codec = "raw"
    tile_size, factors = int(rng.choice([64, 128, 240, 256])), PYRAMIDS[rng.integers(len(PYRAMIDS))]
    is_padded, omits_glass = rng.random() < 0.4, rng.random() < 0.4 and codec != "raw"
    path = write_slide(tmp_path, container, codec, tile_size, factors, is_padded, omits_glass)
    polygons = [(label, slides.get_corners(*box), []) for label, box in BOXES.items()]
    write_annotations = slides.ANNOTATION_WRITERS[seed % len(slides.ANNOTATION_WRITERS)]
    labels = SlideLabels(path, read_annotations(write_annotations(tmp_path / "a.x", polygons)), "")

    mask, regions = locate_regions(labels, 0.25, 0.5, CROPS)
    assert (mask.slide.image_size, mask.slide.origin) == (IMAGE_SHAPE[::-1], (0, 0))
    assert set(regions) == set(BOXES)
    grid = CROPS.compute_window_centers(IMAGE_SHAPE[::-1], 2, is_slide=True)
    for label, (x, y, width, height) in BOXES.items():
        centers = grid[((grid > (x, y)) & (grid < (x + width, y + height))).all(axis=1)]
        np.testing.assert_array_equal(regions[label].centers, centers)
        centers = centers[
            ((centers > (x + 32, y + 32)) & (centers < (x + width - 32, y + height - 32))).all(
                axis=1
            )
        ]
        corners, size = compute_tile_corners(centers, 64)
        crops = [draw_pixels()[top : top + size, left : left + size] for left, top in corners]
        expected = np.array([Image.fromarray(crop).reduce(2) for crop in crops], float)
        errors = np.abs(read_tiles(mask.slide, centers, 32, 32, is_exact=False) - expected)
        assert errors.mean(axis=(1, 2, 3)).max() <= CODECS[codec][2]
