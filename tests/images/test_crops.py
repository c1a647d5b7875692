import numpy as np
import pytest
from PIL import Image
from support import slides

from bach_jax.images.crops import ORIENTATIONS, CropGeometry
from bach_jax.images.image import WHITE_THRESHOLD, CropLocation, Roi, warp_crop
from bach_jax.images.tissue_mask import detect_tissue
from bach_jax.io.image_files import ImageFile, read_image

MULTISCALE = CropGeometry((256, 512, 1024), 224, "random", 256, 1024, 0.3)
PATCHES = CropGeometry((512,), 512, "grid", 256, 512, 0.3)
NOISE = np.random.default_rng(0).integers(0, 200, (96, 128, 3), np.uint8)


@pytest.mark.parametrize("seed", range(20))
def test_blob_appears_at_its_expected_position_at_every_scale(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(500, 600, 2)
    downsample_factor, mirrored = rng.uniform(0.7, 1.3), bool(seed % 2)
    location = CropLocation(*rng.uniform(230, 270, 2), rng.uniform(0, 360), mirrored)
    offset = rng.uniform(-8, 8, 2)
    y, x = np.indices((height, width)) + 0.5
    blob = 255 * np.exp(
        -((x - location.x - offset[0]) ** 2 + (y - location.y - offset[1]) ** 2) / 50
    )
    roi = Roi(np.dstack([blob] * 3).round().astype(np.uint8), downsample_factor)

    rotated = complex(*offset) * np.exp(-1j * np.radians(location.angle))
    fields_of_view = (80, 150, 256)
    for field_of_view, crop in zip(
        fields_of_view, roi.read_concentric_crops(location, fields_of_view, 64)[..., 0], strict=True
    ):
        rows, columns = np.indices(crop.shape) - 31.5
        actual = [np.average(axis, weights=crop) for axis in (columns, rows)]
        expected = (
            np.array([-rotated.real if mirrored else rotated.real, rotated.imag])
            * 64
            / (field_of_view * downsample_factor)
        )
        np.testing.assert_allclose(actual, expected, atol=0.06)


def test_six_orientations_are_exact_flips_and_rotations():
    patch = NOISE[16:48, 32:64]
    references = [patch, patch[:, ::-1], patch[::-1], *(np.rot90(patch, k) for k in (1, 2, 3))]
    for orientation, expected in zip(ORIENTATIONS, references, strict=True):
        np.testing.assert_array_equal(
            Roi(NOISE).read_concentric_crops(CropLocation(48, 32, *orientation), [32], 32)[0],
            expected,
        )


def test_image_is_padded_by_reflection():
    mirrored = np.pad(NOISE, ((16, 0), (16, 0), (0, 0)), "symmetric")
    np.testing.assert_array_equal(
        Roi(NOISE).read_concentric_crops(CropLocation(0, 0), [32], 32)[0], mirrored[:32, :32]
    )


@pytest.mark.parametrize("field_of_view", [512, 700, 1024])
def test_fine_stripes_do_not_alias(field_of_view):
    stripes = np.tile(np.array([0, 255], np.uint8)[None, :, None], (1536, 1024, 3))
    crop = Roi(stripes).read_concentric_crops(CropLocation(1024, 768, 17), [field_of_view], 224)
    assert crop.std() < 40  # sampling without a pyramid gives 74


def test_real_crops_match_pillows_antialiased_resize(real_data):
    pixels = read_image(ImageFile(real_data / "bach/Benign/b027.jpg"))
    for field_of_view, actual in zip(
        MULTISCALE.fields_of_view,
        Roi(pixels).read_concentric_crops(CropLocation(900, 700), MULTISCALE.fields_of_view, 224),
        strict=True,
    ):
        box = (
            900 - field_of_view // 2,
            700 - field_of_view // 2,
            900 + field_of_view // 2,
            700 + field_of_view // 2,
        )
        reference = Image.fromarray(pixels).resize((224, 224), Image.Resampling.BILINEAR, box)
        assert np.abs(actual.astype(int) - reference).mean() < 2


def test_window_grids_match_the_papers():
    locations = MULTISCALE.compute_window_centers((2048, 1536), 1)
    assert locations.tolist() == [[x, y] for y in (512, 768, 1024) for x in range(512, 1537, 256)]
    assert len(PATCHES.compute_window_centers((2048, 1536), 1)) == 35
    assert MULTISCALE.compute_window_centers((300, 200), 1).tolist() == [[150, 100]]


@pytest.mark.parametrize("downsample_factor", [0.21, 0.5, 0.84, 0.9, 1.68, 2.3])
def test_resized_image_keeps_its_window_count(downsample_factor):
    assert (
        len(
            MULTISCALE.compute_window_centers(
                (int(2048 * downsample_factor), int(1536 * downsample_factor)), downsample_factor
            )
        )
        == 15
    )


def measure_exact_white_fraction(pixels, location, field_of_view):
    is_white = np.asarray(Image.fromarray(pixels).convert("L")) > WHITE_THRESHOLD
    image_size, shape = pixels.shape[1::-1], (field_of_view, field_of_view)
    return warp_crop(255 * np.uint8(is_white), image_size, location, 1, shape, 255).mean() / 255


def sample_location(roi, rng):
    return MULTISCALE.select_location(roi, MULTISCALE.sample_candidates(roi.image_size, rng))


def test_no_crop_is_over_30_percent_white():
    pixels = np.full((1536, 2048, 3), 150, np.uint8)
    pixels[:, 1400:] = pixels[600:800, 500:700] = 240
    roi, rng = Roi(pixels), np.random.default_rng(0)
    locations = [sample_location(roi, rng) for _ in range(25)]
    max_fraction = max(
        measure_exact_white_fraction(pixels, location, field_of_view)
        for location in locations
        for field_of_view in MULTISCALE.fields_of_view
    )
    assert 0.2 < max_fraction <= 0.3
    assert np.ptp([location.angle for location in locations]) > 270


def test_mostly_white_image_yields_the_least_white_candidate():
    pixels = np.full((1536, 2048, 3), 240, np.uint8)
    pixels[200:800, 200:800] = 150
    for seed in range(5):
        location = sample_location(Roi(pixels), np.random.default_rng(seed))
        assert np.hypot(location.x - 500, location.y - 500) < 350


@pytest.mark.parametrize("path_name", ["a.svs", None])
def test_crops_within_fixed_bounds_do_not_depend_on_the_other_locations(tmp_path, path_name):
    image = Roi(slides.draw_section(), 1.3)
    if path_name:
        image = detect_tissue(slides.write_svs(tmp_path / path_name, image.pixels), 0.5, 0.65).slide
    bounds = CropLocation(200, 200), CropLocation(1100, 700)
    locations = [CropLocation(300.3, 250), CropLocation(1000, 650.7)]
    crops = image.read_crops(locations, (64, 200), 32, bounds=bounds)
    assert crops.shape == (2, 2, 32, 32, 3)
    for location, expected in zip(locations, crops, strict=True):
        (actual,) = image.read_crops([location], (64, 200), 32, bounds=bounds)
        np.testing.assert_array_equal(actual, expected)
