import numpy as np
import openslide
import pydicom
import pytest
import tifffile
from PIL import Image, ImageCms
from support import slides

from bach_jax.core.errors import InputError
from bach_jax.images.image import CropLocation, Roi
from bach_jax.images.scale import get_name_and_header, resolve_scale
from bach_jax.images.tissue_mask import detect_tissue
from bach_jax.io import slide_files
from bach_jax.io.listing import list_directory
from bach_jax.io.slide_files import Box, is_slide, open_slide
from bach_jax.io.tiff_slides import open_tiff_scenes

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB", 5000)).tobytes()
FORMATS = {
    "a.svs": slides.write_svs,
    "comma.SVS": lambda path, pixels: slides.write_svs(path, pixels, "0,500000"),
    "profile.svs": lambda path, pixels: slides.write_svs(path, pixels, iccprofile=PROFILE),
    "raw.svs": lambda path, pixels: slides.write_svs(
        path, pixels, "0,5", compression=None, compressionargs=None
    ),
    "generic é.tiff": slides.write_generic_tiff,
    "a.ome.tif": lambda path, pixels: slides.write_ome(path, pixels, compression="zlib"),
    "planar.ome.tiff": lambda path, pixels: slides.write_ome(path, pixels, True, 500, "nm"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_pixels_and_the_scale(tmp_path, name):
    pixels, rng = slides.draw_section(), np.random.default_rng(0)
    path = FORMATS[name](tmp_path / name, pixels)
    file = open_slide(path)
    assert is_slide(path)
    assert (file.image_size, file.stored_downsamples, file.mpp) == ((1536, 1024), [1, 4], 0.5)
    for _ in range(20):
        (left, right), (top, bottom) = (
            sorted(rng.choice(n + 1, 2, False).tolist()) for n in file.image_size
        )
        actual = slide_files.read_region(path, 0, Box(left, top, right - left, bottom - top))
        np.testing.assert_array_equal(actual, pixels[top:bottom, left:right])
    small = slide_files.read_region(path, 2, Box(32, 32, 128, 96))
    np.testing.assert_array_equal(small, Roi(slides.draw_tissue("cords_smooth")).get_level(4))


def test_a_scale_is_never_guessed(tmp_path):
    assert open_slide(slides.write_svs(tmp_path / "a.svs", slides.draw_section(), None)).mpp is None
    for dpi in (72, 96, 300, 1200):
        path = slides.write_generic_tiff(tmp_path / f"{dpi}.tif", slides.draw_section(), dpi / 2.54)
        assert is_slide(path)
        assert open_slide(path).mpp is None


def test_rois_are_not_slides_and_fluorescence_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "tiled.tif", slides.draw_section(), tile=(256, 256))
    Image.fromarray(slides.draw_section()).save(tmp_path / "plain.tif")
    assert not any(is_slide(tmp_path / name) for name in ("tiled.tif", "plain.tif", "absent.tif"))
    tifffile.imwrite(tmp_path / "f.ome.tif", np.zeros((5, 64, 64), np.uint16), tile=(16, 16))
    with pytest.raises(InputError, match="fluorescence"):
        open_slide(tmp_path / "f.ome.tif")


@pytest.mark.parametrize("name", ["a.svs", "a.ome.tif"])
@pytest.mark.parametrize("fraction", [0, 0.001, 0.5, 0.99])
def test_truncated_slide_is_reported_as_damaged(tmp_path, name, fraction):
    path = FORMATS[name](tmp_path / name, slides.draw_section())
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match="is damaged"):
        detect_tissue(path, 0.5, 0.5)


@pytest.mark.parametrize("seed", range(4))
def test_blob_appears_at_its_expected_position_in_every_level(tmp_path, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    location, offset = (
        CropLocation(*rng.uniform(400, 600, 2), rng.uniform(0, 360)),
        rng.uniform(-5, 5, 2),
    )
    y, x = np.indices((1000, 1100)) + 0.5
    blob = np.exp(-((x - location.x - offset[0]) ** 2 + (y - location.y - offset[1]) ** 2) / 100)
    pixels = np.rint(255 - blob[..., None] * (100, 200, 60)).astype(np.uint8)
    downsample_factor, fields_of_view = rng.uniform(0.7, 1.5), (96, 200, 400)
    slide = detect_tissue(
        slides.write_svs(tmp_path / "a.svs", pixels), 0.5, 0.5 * downsample_factor
    ).slide

    levels, read_region = [], slide_files.read_region
    monkeypatch.setattr(
        slide_files, "read_region", lambda *a: levels.append(a[1]) or read_region(*a)
    )
    rotated = complex(*offset) * np.exp(-1j * np.radians(location.angle))
    for field_of_view, crop in zip(
        fields_of_view,
        255 - slide.read_concentric_crops(location, fields_of_view, 64)[..., 1],
        strict=True,
    ):
        actual = [np.average(axis, weights=crop) for axis in (np.indices(crop.shape) - 31.5)[::-1]]
        expected = np.array([rotated.real, rotated.imag]) * 64 / (field_of_view * downsample_factor)
        np.testing.assert_allclose(actual, expected, atol=0.06)
    factors = [open_slide(slide.path).downsamples[level] for level in levels]
    assert factors == [
        2 ** int(np.log2(1.015 * fov * downsample_factor / 64)) for fov in fields_of_view
    ]


def test_real_slides_have_the_expected_scale_and_tissue_mask(real_data):
    directory = real_data / "slides"
    mpp_by_name = {path.stem: open_slide(path).mpp for path in directory.glob("*.svs")}
    assert mpp_by_name["A03_region0"] == pytest.approx(0.466667)
    assert (mpp_by_name["cmu-1-small-region"], mpp_by_name["tcga-cr-7395-01a-01-ts1"]) == (
        0.499,
        None,
    )

    path = directory / "cmu-1-small-region.svs"
    mask = detect_tissue(path, 0.499, 0.42)
    gray = np.asarray(
        openslide.OpenSlide(path)
        .get_thumbnail((555, 742))
        .convert("L")
        .resize(mask.tissue.shape[::-1])
    )
    assert mask.tissue[gray < 190].mean() > 0.9
    assert mask.tissue[gray > 238].mean() < 0.02


@pytest.mark.parametrize(
    ("codec", "name"),
    [("jpeg", "a.tif"), ("jpeg2000", "a.qptiff"), ("webp", "a"), ("jpegxl", "a.tif")],
)
def test_a_pyramid_is_one_slide_under_any_codec_and_suffix(tmp_path, codec, name):
    pixels = slides.draw_section()[:512, :768]
    slides.write_generic_tiff(tmp_path / name, pixels, 40_000, codec)
    assert list_directory(tmp_path) == ([name], [])
    file = open_slide(tmp_path / name)
    assert is_slide(tmp_path / name)
    assert (file.image_size, file.stored_downsamples, file.mpp) == ((768, 512), [1, 4], 0.25)
    actual = slide_files.read_region(tmp_path / name, 0, Box(0, 0, 768, 512))
    assert np.abs(actual.astype(int) - pixels).mean() < 4


@pytest.mark.parametrize("name", ["A03_region8", "cmu-1-small-region", "tcga-cr-7395-01a-01-ts1"])
def test_real_slide_has_the_pixels_that_openslide_reads(real_data, name):
    """They have YCbCr JPEG, RGB JPEG with shared tables, and JPEG 2000."""
    path = real_data / f"slides/{name}.svs"
    with openslide.OpenSlide(path) as slide:
        assert open_slide(path).image_size == slide.dimensions
        assert open_slide(path).stored_downsamples == [round(x) for x in slide.level_downsamples]
        expected = slide.read_region((904, 1000), 0, (520, 400)).convert("RGB")
        corner = slide.read_region((0, 0), slide.level_count - 1, (300, 300)).convert("RGB")
    actual = slide_files.read_region(path, 0, Box(904, 1000, 520, 400))
    np.testing.assert_array_equal(actual, expected)
    level = open_slide(path).downsamples.index(open_slide(path).stored_downsamples[-1])
    np.testing.assert_array_equal(slide_files.read_region(path, level, Box(0, 0, 300, 300)), corner)
    base = open_tiff_scenes(path)[0]["page 1"].stored_levels[0]
    for reduction in (2, 4, 8):
        actual, _ = base.read(Box(*(n // reduction for n in (904, 1000, 520, 400))), reduction)
        assert np.abs(actual - np.asarray(expected.reduce(reduction), float)).mean() < 0.8


def test_dicom_files_with_no_suffix_are_one_slide(tmp_path):
    pixels = slides.draw_section()[:512, :768]
    slides.write_dicom(tmp_path, pixels)
    (name,), others = list_directory(tmp_path)
    assert (others, open_slide(tmp_path / name).mpp) == ([], 0.5)
    np.testing.assert_array_equal(
        slide_files.read_region(tmp_path / name, 0, Box(0, 0, 768, 512)), pixels
    )


def test_uncompressed_ventana_file_is_read_by_openslide(tmp_path):
    xml = b'<iScan Magnification="20" ScanRes="0.465"/>'
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        label = {"description": "Label Image", "extratags": [(700, "B", len(xml), xml)]}
        tiff.write(slides.draw_tissue("nests_smooth"), metadata=None, **label)
        tiff.write(
            slides.draw_section(), tile=(256, 256), description="level=0 mag=20", metadata=None
        )
    assert is_slide(tmp_path / "a.tif")
    assert open_slide(tmp_path / "a.tif").mpp == 0.465


def test_companion_files_are_listed_neither_as_images_nor_as_skipped(tmp_path):
    keys = {"ImageFile": "a.jpg", "ImageFile(1,0)": "a(1,0).jpg", "MapFile": "a_map.jpg"}
    keys |= {"MacroImage": "a_macro.jpg", "OptimisationFile": "a.opt"}
    lines = ["[Virtual Microscope Specimen]", *(f"{key}={name}" for key, name in keys.items())]
    (tmp_path / "a.vms").write_bytes("\r\n".join([*lines, "PhysicalWidth=1.5"]).encode())
    (tmp_path / "b").mkdir()
    for name in (*keys.values(), "b.mrxs", "b/Data0000.dat", "roi.jpg"):
        (tmp_path / name).touch()
    assert list_directory(tmp_path) == (["a.vms", "b.mrxs", "roi.jpg"], [])
    (tmp_path / "a_map.jpg").unlink()
    with pytest.raises(InputError, match=r"a_map\.jpg, which is missing"):
        open_slide(tmp_path / "a.vms")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.mrxs", "in a, which is missing"),
        ("a.czi", "Convert it to a tiled OME-TIFF"),
        ("a.isyntax", "Convert it to a tiled OME-TIFF"),
        ("a.svs", "stored in strips"),
    ],
)
def test_unsupported_slide_is_not_reported_as_damaged(tmp_path, name, message):
    Image.fromarray(slides.draw_tissue("nests_smooth")).save(
        tmp_path / name, "TIFF" if name == "a.svs" else "JPEG"
    )
    assert list_directory(tmp_path).images == [name]
    with pytest.raises(InputError, match=message):
        open_slide(tmp_path / name)


@pytest.mark.parametrize("vendor", ["Motic V1.0.0 512x384", "Deidentified\n512x384"])
def test_aperio_style_scale_is_read_under_any_vendor_name(tmp_path, vendor):
    options = {"description": f"{vendor}|AppMag = 40|MPP = 0.2573", "metadata": None}
    tifffile.imwrite(
        tmp_path / "a.svs", slides.draw_tissue("nests_smooth"), tile=(256, 256), **options
    )
    assert open_slide(tmp_path / "a.svs").mpp == 0.2573


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path, pixels: slides.write_svs(path, pixels, "29.0"), "29 µm/px.* too coarse"),
        (lambda path, pixels: slides.write_svs(path, pixels, "0.0005"), "0.0005 µm/px.* too fine"),
        (lambda path, pixels: slides.write_ome(path, pixels, size=29), "29 µm/px.* too coarse"),
        (
            lambda path, pixels: slides.write_generic_tiff(path, pixels, 625),
            "16 µm/px.* too coarse",
        ),
        (lambda path, pixels: slides.write_generic_tiff(path, pixels, 72 / 2.54), "does not state"),
    ],
)
def test_implausible_scale_is_quoted_and_can_be_corrected(tmp_path, write, message):
    name, header = get_name_and_header(
        write(tmp_path / "a.tif", slides.draw_tissue("nests_smooth"))
    )
    with pytest.raises(InputError, match=message):
        resolve_scale(name, header)
    assert resolve_scale(name, header, user_mpp=0.5) == (0.5, "given")


@pytest.mark.parametrize("flavor", ["LABEL", "OVERVIEW"])
def test_dicom_label_image_is_not_reported_as_damaged(tmp_path, flavor):
    slides.write_dicom(tmp_path, slides.draw_section()[:256, :256])
    label = pydicom.dcmread(tmp_path / "IM0001")
    label.ImageType = ["ORIGINAL", "PRIMARY", flavor, "NONE"]
    (tmp_path / "alone").mkdir()
    label.save_as(tmp_path / "alone/label.dcm")
    with pytest.raises(InputError, match="is a DICOM label, overview or thumbnail image"):
        open_slide(tmp_path / "alone/label.dcm")
