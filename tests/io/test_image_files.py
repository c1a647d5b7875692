import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from bach_jax.cohorts import synthetic
from bach_jax.core.errors import InputError
from bach_jax.images import hashing
from bach_jax.io import image_files

PIXELS = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
PIXELS_UINT16 = PIXELS.astype(np.uint16)


def read_pixels(path):
    return image_files.read_image(image_files.ImageFile(path))


def write_with_thumbnail_first(path):
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(PIXELS[::4, ::4], subfiletype=1, metadata=None)
        tiff.write(PIXELS, metadata=None)


def write_rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(path, exif=exif)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("16-bit.tif", lambda p: tifffile.imwrite(p, PIXELS_UINT16 * 257, photometric="rgb")),
        (
            "big-endian.TIF",
            lambda p: tifffile.imwrite(p, PIXELS_UINT16 * 257, photometric="rgb", byteorder=">"),
        ),
        (
            "deflated.tif",
            lambda p: tifffile.imwrite(
                p, PIXELS_UINT16 * 257, photometric="rgb", compression="zlib", predictor=True
            ),
        ),
        ("12-bit.tif", lambda p: tifffile.imwrite(p, PIXELS_UINT16 * 16, photometric="rgb")),
        ("tiled.tif", lambda p: tifffile.imwrite(p, PIXELS, tile=(16, 16))),
        ("16-bit.png", lambda p: cv2.imwrite(str(p), PIXELS_UINT16[..., ::-1] * 257)),
        ("lzw é.tiff", lambda p: Image.fromarray(PIXELS).save(p, compression="tiff_lzw")),
        ("opaque.png", lambda p: Image.fromarray(PIXELS).convert("RGBA").save(p)),
        ("planar.tif", lambda p: tifffile.imwrite(p, np.moveaxis(PIXELS, 2, 0), photometric="rgb")),
        (
            "planar-16.tif",
            lambda p: tifffile.imwrite(
                p, np.moveaxis(PIXELS_UINT16 * 257, 2, 0), photometric="rgb", compression="lzw"
            ),
        ),
        ("float.tif", lambda p: tifffile.imwrite(p, np.float32(PIXELS / 255), photometric="rgb")),
        (
            "packed-12.tif",
            lambda p: tifffile.imwrite(p, PIXELS_UINT16 * 16, photometric="rgb", bitspersample=12),
        ),
        ("zstd.tif", lambda p: tifffile.imwrite(p, PIXELS, compression="zstd")),
        ("jpeg2000.tif", lambda p: tifffile.imwrite(p, PIXELS, compression="jpeg2000")),
        ("big.tif", lambda p: tifffile.imwrite(p, PIXELS, bigtiff=True)),
        (
            "imagej.tif",
            lambda p: tifffile.imwrite(
                p, np.moveaxis(PIXELS, 2, 0), imagej=True, metadata={"axes": "CYX"}
            ),
        ),
        (
            "channels.ome.tif",
            lambda p: tifffile.imwrite(
                p, np.moveaxis(PIXELS, 2, 0), photometric="minisblack", metadata={"axes": "CYX"}
            ),
        ),
        ("thumbnail-first.tif", write_with_thumbnail_first),
        ("cmyk.tif", lambda p: Image.fromarray(PIXELS).convert("CMYK").save(p)),
        (
            "extra-channel.tif",
            lambda p: tifffile.imwrite(
                p, np.pad(PIXELS, ((0, 0), (0, 0), (0, 1))), extrasamples=["unspecified"]
            ),
        ),
        (
            "rotated-12.tif",
            lambda p: tifffile.imwrite(
                p, np.rot90(PIXELS_UINT16 * 16), photometric="rgb", extratags=[(274, "H", 1, 6)]
            ),
        ),
        ("really-png.jpg", lambda p: Image.fromarray(PIXELS).save(p, "PNG")),
        ("rotated.png", write_rotated),
        ("rotated.tif", write_rotated),
    ],
)
def test_every_format_gives_the_same_pixels(tmp_path, name, write):
    write(tmp_path / name)
    np.testing.assert_array_equal(read_pixels(tmp_path / name), PIXELS, strict=True)


def test_transparent_is_white(tmp_path):
    rgba = np.pad(np.dstack([PIXELS, np.full((30, 40), 255, np.uint8)]), ((2, 2), (2, 2), (0, 0)))
    Image.fromarray(rgba).save(tmp_path / "a.png")
    np.testing.assert_array_equal(
        read_pixels(tmp_path / "a.png"),
        np.pad(PIXELS, ((2, 2), (2, 2), (0, 0)), constant_values=255),
    )


def test_sixteen_bit_gray_is_scaled_and_not_clipped(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS_UINT16[..., 0] * 257)
    np.testing.assert_array_equal(read_pixels(tmp_path / "a.tif")[..., 1], PIXELS[..., 0])


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.6])
def test_truncated_image_is_reported_as_damaged(tmp_path, suffix, fraction):
    path = tmp_path / f"cut.{suffix}"
    Image.fromarray(PIXELS).save(path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=f"cut.{suffix} is damaged"):
        read_pixels(path)


def test_slide_is_not_read_as_an_roi(tmp_path):
    tifffile.imwrite(tmp_path / "a.svs", PIXELS)
    with pytest.raises(InputError, match="whole slide"):
        read_pixels(tmp_path / "a.svs")


def test_too_many_pixels_are_refused(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "big.png")
    with pytest.raises(InputError, match="over 80,000,000 pixels"):
        read_pixels(tmp_path / "big.png")


@pytest.mark.parametrize(
    "array",
    [
        PIXELS / 255,
        PIXELS.astype(np.float32),
        PIXELS.astype(int),
        PIXELS_UINT16 * 257,
        PIXELS_UINT16,
    ],
)
def test_arrays_of_any_usual_type_are_accepted(array):
    np.testing.assert_array_equal(image_files.convert_to_rgb(array), PIXELS, strict=True)


@pytest.mark.parametrize(
    "array", [PIXELS.transpose(2, 0, 1), PIXELS[None], PIXELS - 128.0, PIXELS * np.nan]
)
def test_arrays_that_are_not_images_are_refused(array):
    with pytest.raises(InputError, match="image"):
        image_files.convert_to_rgb(array)


def test_resized_and_compressed_copy_is_recognized():
    rng = np.random.default_rng(0)
    original, *others = (synthetic.draw("nests_smooth", rng) for _ in range(4))
    copy = cv2.imdecode(
        cv2.imencode(".jpg", cv2.resize(original, (300, 225), interpolation=cv2.INTER_AREA))[1], 1
    )
    assert hashing.compute_digest(copy) != hashing.compute_digest(original)
    index = hashing.PerceptualHashIndex()
    for image_index, image in enumerate([*others, original]):
        index.add(image_index, hashing.compute_perceptual_hashes(image)[0])
    assert index.find_neighbors(hashing.compute_perceptual_hashes(copy)) == [(3, 0)]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_orientation_matches_pillow(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for name in ("a.png", "a.tif"):
        Image.fromarray(PIXELS).save(tmp_path / name, exif=exif)
    np.testing.assert_array_equal(read_pixels(tmp_path / "a.tif"), read_pixels(tmp_path / "a.png"))


def test_stack_of_planes_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([PIXELS[..., 0]] * 5))
    with pytest.raises(InputError, match="a stack of 5 planes"):
        read_pixels(tmp_path / "a.tif")


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("name", ["a.tif", "a.png"])
@pytest.mark.parametrize(
    ("index", "value"), [((0, 0), 65535), ((8, 8), 40000), (np.s_[:4, :30], 65535)]
)
def test_hot_pixels_and_scale_bars_do_not_decide_the_bit_depth(tmp_path, bits, name, index, value):
    values, is_other = PIXELS_UINT16 << (bits - 8), np.ones(PIXELS.shape, bool)
    values[index], is_other[index] = value, False
    cv2.imwrite(str(tmp_path / name), values[..., ::-1])
    actual = read_pixels(tmp_path / name)
    np.testing.assert_array_equal(actual[is_other], PIXELS[is_other])
    assert (actual[index] == min(value >> (bits - 8), 255)).all()


@pytest.mark.parametrize("background", [0, 65535])
def test_bit_depth_of_a_mostly_empty_image_comes_from_its_tissue(background):
    padded = np.pad(PIXELS_UINT16 * 257, ((0, 500), (0, 500), (0, 0)), constant_values=background)
    np.testing.assert_array_equal(image_files.convert_to_rgb(padded)[:30, :40], PIXELS)


def test_one_float_above_one_does_not_decide_the_range():
    values, expected = PIXELS / 255, PIXELS.copy()
    values[0, 0], expected[0, 0] = 16, 255
    np.testing.assert_array_equal(image_files.convert_to_rgb(values), expected)
