import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from skimage.color import rgb2lab

import bach_jax
from bach_jax.stain import normalize, planes, reinhard

H = np.array([0.60, 0.74, 0.30]) / np.linalg.norm([0.60, 0.74, 0.30])
E = np.array([0.18, 0.94, 0.29]) / np.linalg.norm([0.18, 0.94, 0.29])
SEPARATION_METHODS = ["vahadane", "macenko"]


def sample_concentrations(seed=0, size=128):
    """Concentrations [side, side, 2]: a third each of pure H, pure E and mixtures."""
    rng = np.random.default_rng(seed)
    kind = rng.integers(3, size=(size, size, 1))
    return rng.uniform(0.2, 1.2, (size, size, 2)) * (kind != [0, 1])


def mix_stains(concentrations, vectors=(H, E), white=255):
    return np.rint(white * np.exp(-concentrations @ np.array(vectors))).astype(np.uint8)


REFERENCE = mix_stains(
    sample_concentrations(9) * [1.2, 0.7], ([0.65, 0.70, 0.29], [0.10, 0.98, 0.17])
)
WHITE = np.full((128, 128, 3), 255, np.uint8)


def normalize_stain(method, image, reference=REFERENCE):
    color_map = normalize.compute_color_map(
        normalize.fit_stain(method, image), normalize.fit_stain(method, reference)
    )
    return normalize.apply_color_map(method, image, color_map)


def measure_angle(a, b):
    return np.degrees(np.arccos(np.clip(a @ b, -1, 1)))


@pytest.mark.parametrize("method", SEPARATION_METHODS)
@pytest.mark.parametrize("vectors", [(H, E), (E, H)])
@pytest.mark.parametrize("white", [255, 232])
def test_known_vectors_are_recovered_hematoxylin_first(method, vectors, white):
    image = mix_stains(
        np.pad(sample_concentrations(), ((30, 30), (30, 30), (0, 0))), vectors, white
    )
    actual = normalize.fit_stain(method, image).vectors
    assert measure_angle(actual[0], H) < 2
    assert measure_angle(actual[1], E) < 2


@pytest.mark.parametrize("method", SEPARATION_METHODS)
def test_vectors_are_recovered_when_few_pixels_are_pure(method):
    image = mix_stains(np.random.default_rng(0).uniform(0, 1.2, (128, 128, 2)))
    actual = normalize.fit_stain(method, image).vectors
    assert measure_angle(actual[0], H) < 5
    assert measure_angle(actual[1], E) < 5


@pytest.mark.parametrize("method", normalize.METHODS)
@pytest.mark.parametrize("white", [255, 232])
def test_a_white_margin_gets_no_tint(method, white):
    image = mix_stains(np.pad(sample_concentrations(), ((30, 30), (30, 30), (0, 0))), white=white)
    np.testing.assert_allclose(normalize_stain(method, image)[:30], 255, atol=0.5)


@pytest.mark.parametrize("method", normalize.METHODS)
@pytest.mark.parametrize("tissue_pixels", [0, 1, 9])
def test_blank_tiles_are_unchanged(method, tissue_pixels):
    image = WHITE.copy()
    image[5, :tissue_pixels] = (120, 60, 160)
    np.testing.assert_allclose(normalize_stain(method, image), image, atol=0.01)


@pytest.mark.parametrize("method", normalize.METHODS)
@pytest.mark.parametrize("color", [(0, 0, 0), (128, 128, 128), (200, 120, 180), (0, 255, 0)])
def test_flat_tiles_give_finite_output(method, color):
    result = normalize_stain(method, np.full((16, 16, 3), color, np.uint8))
    assert ((result >= 0) & (result <= 255.001)).all()


@pytest.mark.parametrize("method", normalize.METHODS)
def test_a_near_blank_tile_does_not_affect_its_batch(method):
    noisy_glass = WHITE - np.random.default_rng(0).integers(0, 6, WHITE.shape, np.uint8)
    tiles = np.stack([mix_stains(sample_concentrations()), noisy_glass])
    target = normalize.fit_stain(method, REFERENCE)
    color_maps = np.stack(
        [normalize.compute_color_map(normalize.fit_stain(method, t), target) for t in tiles]
    )
    batch = jax.vmap(lambda t, c: normalize.apply_color_map(method, t, c))(
        jnp.array(tiles), color_maps
    )
    np.testing.assert_allclose(batch[0], normalize_stain(method, tiles[0]), atol=0.01)
    np.testing.assert_allclose(batch[1], noisy_glass, atol=0.01)


@pytest.mark.parametrize("method", SEPARATION_METHODS)
@pytest.mark.parametrize(("present", "other_fraction"), [(0, 0), (1, 0), (1, 0.005)])
@pytest.mark.parametrize("noise", [0, 2])
def test_absent_stain_stays_absent(method, present, other_fraction, noise):
    rng = np.random.default_rng(0)
    is_other = rng.random((128, 128)) < other_fraction
    concentrations = rng.uniform(0.2, 1, (128, 128, 1)) * np.eye(2)[present ^ is_other]
    image = np.clip(
        mix_stains(concentrations) + rng.normal(0, noise, (128, 128, 3)), 0, 255
    ).astype(np.uint8)

    assert normalize.fit_stain(method, image).strengths[1 - present] == 0
    density = -np.log(normalize_stain(method, image)[~is_other] / 255)
    target = normalize.fit_stain(method, REFERENCE).vectors
    actual = np.abs(np.linalg.lstsq(target.T, density.T)[0]).mean(axis=1)
    assert actual[1 - present] < 0.05 * actual[present]


@pytest.mark.parametrize("method", SEPARATION_METHODS)
def test_half_the_concentration_gives_the_same_image(method):
    full, half = (
        normalize_stain(method, mix_stains(sample_concentrations() * k)) for k in (1, 0.5)
    )
    assert np.abs(full - half).mean() < 1  # rounding the inputs to bytes accounts for this much


@pytest.mark.parametrize("method", normalize.METHODS)
def test_reference_image_is_unchanged(method):
    assert np.abs(normalize_stain(method, REFERENCE) - REFERENCE).mean() < 1.5


def test_lab_agrees_with_scikit_image():
    rgb = np.random.default_rng(0).random((500, 3), np.float32)
    np.testing.assert_allclose(reinhard.to_lab(rgb.T), rgb2lab(rgb).T, atol=0.01)
    np.testing.assert_allclose(reinhard.from_lab(reinhard.to_lab(rgb.T)), rgb.T, atol=1e-4)


def test_reinhard_gives_the_mean_and_spread_of_the_reference():
    actual = rgb2lab(
        normalize_stain("reinhard", mix_stains(sample_concentrations())) / 255
    ).reshape(-1, 3)
    expected = rgb2lab(REFERENCE).reshape(-1, 3)
    np.testing.assert_allclose(actual.mean(axis=0), expected.mean(axis=0), atol=1)
    np.testing.assert_allclose(actual.std(axis=0), expected.std(axis=0), atol=1)


def test_fits_are_identical_across_processes(tmp_path):
    np.save(tmp_path / "image.npy", REFERENCE)
    script = (
        "import sys, numpy; from bach_jax.stain.normalize import *;"
        "print([to_json(fit_stain(m, numpy.load(sys.argv[1]))) for m in METHODS])"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path / "image.npy"], text=True
    )
    assert output.strip() == str(
        [normalize.to_json(normalize.fit_stain(m, REFERENCE)) for m in normalize.METHODS]
    )


@pytest.mark.parametrize("method", normalize.METHODS)
def test_the_typical_fit_is_neither_an_extreme_nor_blank(method):
    images = [
        WHITE,
        *(mix_stains(sample_concentrations() * k) for k in (0.4, 0.9, 1.0, 1.1, 1.6, 2.2)),
    ]
    assert normalize.find_most_typical(
        [normalize.fit_stain(method, image) for image in images]
    ) in (2, 3, 4)


@pytest.mark.parametrize("method", normalize.METHODS)
def test_api_normalizer_matches_the_per_pixel_function_at_any_size(method):
    normalizer = bach_jax.stain_normaliser(REFERENCE, method)
    for image in (
        mix_stains(sample_concentrations())[:3, :5],
        np.tile(mix_stains(sample_concentrations()), (9, 8, 1))[1:],
    ):
        np.testing.assert_allclose(normalizer(image), normalize_stain(method, image), atol=0.51)


@pytest.mark.parametrize(("exponent", "low"), [(2.4, 0.09), (1 / 3, 0.0088), (1 / 2.4, 0.003)])
def test_approximate_power_matches_the_exact_power(exponent, low):
    values = np.geomspace(low, 1, 5000, dtype=np.float32)
    exact = values.astype(float) ** exponent
    np.testing.assert_allclose(
        planes.approximate_power(values, exponent, low), exact, rtol=0, atol=1e-6
    )
