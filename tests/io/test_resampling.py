import cv2
import numpy as np
import pytest
from PIL import Image
from support import slides

from bach_jax.io.resampling import create_bicubic_filter, create_lanczos_filter, resample

PIXELS = slides.draw_tissue("nests_speckled")


@pytest.mark.parametrize("seed", range(10))
def test_bicubic_filter_is_that_of_pillow(seed):
    rng = np.random.default_rng(seed)
    (left, top), length, size = rng.random(2), rng.uniform(3, 200), int(rng.integers(1, 100))
    pixels = PIXELS[: int(np.ceil(top + length)), : int(np.ceil(left + length))]
    box = (left, top, left + length, top + length)
    expected = Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC, box)
    actual = resample(pixels, *(create_bicubic_filter(x, length, size) for x in (left, top)))
    assert np.abs(actual.astype(int) - expected).mean() < 0.01


@pytest.mark.parametrize("seed", range(10))
def test_lanczos_filter_is_that_of_opencv(seed):
    rng = np.random.default_rng(seed)
    pixels = PIXELS[: rng.integers(2, 120), : rng.integers(2, 120)]
    (left, top), step, shape = rng.uniform(-30, 30, 2), rng.uniform(0.5, 1.2), (70, 45)
    matrix, flags = np.array([[step, 0, left], [0, step, top]]), cv2.WARP_INVERSE_MAP
    expected = cv2.warpAffine(
        pixels, matrix, shape, flags=flags | cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REFLECT
    )
    x_filter = create_lanczos_filter(left, step, shape[0], pixels.shape[1])
    y_filter = create_lanczos_filter(top, step, shape[1], pixels.shape[0])
    errors = np.abs(resample(pixels, x_filter, y_filter).astype(int) - expected)
    assert errors.mean() < 0.3  # the first pass is rounded
    assert np.percentile(errors, 99) <= 1  # OpenCV rounds a few positions the other way
