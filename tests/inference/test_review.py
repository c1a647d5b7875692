import cv2
import numpy as np
import pytest
from skimage import data
from support import slides

import bach_jax
from bach_jax.images.quality import compute_quality_range, measure_quality
from bach_jax.inference.review import compute_quality_flags
from bach_jax.io.image_files import load_pixels

RNG = np.random.default_rng(0)


def create_outlier_images(image):
    return [
        ("blank", np.full_like(image, 255)),
        ("blank", np.zeros_like(image)),
        ("blank", RNG.integers(236, 243, image.shape, np.uint8)),
        ("blurred", cv2.GaussianBlur(image, (0, 0), 4)),
        ("not H&E", cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None].repeat(3, axis=2)),
        ("not H&E", image[..., [1, 0, 2]].copy()),
        ("not H&E", data.immunohistochemistry()),
        ("not H&E", data.astronaut()),
        ("not H&E", RNG.integers(0, 256, image.shape, np.uint8)),
    ]


def test_outlier_images_are_flagged_and_ordinary_ones_only_when_uncertain(run):
    predictor, image = bach_jax.load(run.path), slides.draw_tissue("nests_smooth")
    reasons, outliers = zip(*create_outlier_images(image), strict=True)
    assert tuple(item.review for item in predictor.predict(outliers)) == reasons
    ordinary = predictor.predict(image).probabilities.max()
    for below, expected in ((ordinary - 0.01, ""), (ordinary + 0.01, "uncertain")):
        assert bach_jax.load(run.path, review_below=float(below)).predict(image).review == expected


@pytest.mark.parametrize("half", [0, 1])
def test_on_real_images(real_data, half):
    images = [load_pixels(path) for path in sorted(real_data.glob("bach/*/*.jpg"))[::6]]
    quality_range = compute_quality_range([measure_quality(image) for image in images[half::2]])

    def get_first_flag(pixels):
        flags = compute_quality_flags(measure_quality(pixels), quality_range)
        return next((name for name, applies in flags.items() if applies), "")

    assert not any(map(get_first_flag, images[1 - half :: 2]))
    for expected, image in create_outlier_images(images[1 - half]):
        assert get_first_flag(image) == expected


def test_vivid_and_salmon_stains_are_h_and_e(real_data):
    quality_range = compute_quality_range(
        [measure_quality(load_pixels(p)) for p in sorted(real_data.glob("bach/*/*"))[::12]]
    )
    unusual_paths = [
        real_data / "bach/Invasive/iv074.jpg",
        *real_data.glob("breakhis/*/*-14-29960CD-*"),
    ]
    assert len(unusual_paths) > 2
    for path in unusual_paths:
        assert not compute_quality_flags(measure_quality(load_pixels(path)), quality_range)[
            "not H&E"
        ]


def test_deep_blue_nuclei_are_h_and_e(run):
    pixels = slides.draw_tissue("nests_smooth").copy()
    pixels[pixels[..., 0] < 130] = (25, 10, 170)
    assert bach_jax.load(run.path).predict(pixels).review != "not H&E"
