import numpy as np
import pytest
from support import generated_images, slides
from support.browser import DISTANT_LESION, LESION, create_stained_image, predict_with_detector


@pytest.fixture(scope="session")
def predicted_directory(run, tmp_path_factory):
    """The pages of three slides and two images. Tests must not change it."""
    directory = tmp_path_factory.mktemp("review")
    pixels = create_stained_image(LESION, DISTANT_LESION, size=(1920, 1024))
    slides.write_svs(directory / "in/deep/lesion.svs", pixels)
    slides.write_svs(directory / "in/small.svs", create_stained_image((128, 128, 384, 384)))
    slides.write_svs(directory / "in/Invasive/index.svs", create_stained_image())
    noise = np.random.default_rng(0).integers(0, 20, (24, 32, 1), np.uint8)
    noise = noise.repeat(16, axis=0).repeat(16, axis=1)
    for name, box in (("dark.tif", (0, 0, 512, 384)), ("half.png", (0, 0, 160, 384))):
        pixels = create_stained_image(box, size=(512, 384)) - noise
        generated_images.save_image(directory / "in" / name, pixels)
    return predict_with_detector(run, [directory / "in"], directory / "out")
