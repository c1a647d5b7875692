import jax
import numpy as np
import pytest
from support import slides
from support.detector import create_darkness_detector, create_predictor, create_settings

from bach_jax.core.errors import InputError
from bach_jax.features.pipeline import Pipeline
from bach_jax.images.crops import CropGeometry
from bach_jax.inference.export import export_predictor
from bach_jax.inference.shared_windows import MIN_IMAGE_MARGIN, compute_margin
from bach_jax.models.build import create_classifier
from bach_jax.models.initialization import initialize_variables


@pytest.mark.parametrize("seed", range(20))
def test_blocks_hold_each_window_once_at_its_own_cell(seed):
    rng = np.random.default_rng(seed)
    image_size, downsample_factor, stride = (
        tuple(rng.integers(100, 6000, 2)),
        rng.uniform(0.5, 2),
        int(rng.integers(100, 700)),
    )
    crops = CropGeometry((512,), 512, "grid", stride, 512, 0.3)
    centers = rng.permutation(crops.compute_window_centers(image_size, downsample_factor))[
        : rng.integers(1, 400)
    ]
    blocks = crops.split_into_blocks(centers, image_size, downsample_factor)
    assert sorted(np.concatenate([block.window_indices for block in blocks])) == list(
        range(len(centers))
    )
    for block in blocks:
        cells = np.column_stack(np.divmod(block.positions, block.shape[0])[::-1])
        np.testing.assert_allclose(
            block.corners[0][:2] + cells * stride * downsample_factor, centers[block.window_indices]
        )


def create_unpadded_predictor(windows):
    """Kernels whose first row and column are zero never see the padding, so sharing is exact."""
    settings = create_settings("tiny", "none", 64, crops__stride=32, model__windows=windows)
    model = create_classifier(settings, 4)
    variables = jax.tree.map(np.array, initialize_variables(model, 1, 64, jax.random.key(0), {}))
    for name in ("conv1", "conv2", "conv3", "conv4"):
        kernel = variables["params"]["encoder"][name]["kernel"]
        kernel *= 2
        kernel[0] = kernel[:, 0] = 0
    return create_predictor(settings, variables)


def test_shared_windows_differ_from_separate_ones_by_padding_alone(monkeypatch):
    monkeypatch.setattr("bach_jax.inference.shared_windows.MIN_IMAGE_MARGIN", 0)
    pixels = slides.draw_tissue("nests_smooth")[
        :290, :333
    ]  # whole blocks, and some too empty to share
    shared, separate = (
        create_unpadded_predictor(way).predict(pixels) for way in ("shared", "separate")
    )
    assert np.ptp(separate.windows, axis=0).max() > 0.01
    np.testing.assert_allclose(shared.windows, separate.windows, atol=1e-5)


def test_a_low_margin_image_is_scored_again_here_and_in_the_export(monkeypatch):
    monkeypatch.setattr("bach_jax.inference.shared_windows.MIN_WINDOW_MARGIN", 1.1)  # all windows
    shared, separate = create_darkness_detector(windows="shared"), create_darkness_detector()
    exported = jax.export.deserialize(export_predictor(shared, (640, 256), 1))
    is_low_margin = []
    for edge in (30, 210):
        pixels = np.full((256, 640, 3), 230, np.uint8)
        pixels[:, :edge] = 60
        actual, reference = shared.predict(pixels), separate.predict(pixels)
        is_low_margin.append(bool(compute_margin(actual.probabilities) < MIN_IMAGE_MARGIN))
        assert np.array_equal(actual.windows, reference.windows) == is_low_margin[-1]
        np.testing.assert_allclose(exported.call(pixels[None])[0], actual.probabilities, atol=1e-3)
    assert is_low_margin == [False, True]

    monkeypatch.undo()  # every window now has a large enough margin
    assert not np.array_equal(shared.predict(pixels).windows, reference.windows)


@pytest.mark.parametrize(
    "settings",
    [
        create_settings("alexnet", "none", 224),
        create_settings("tiny", "z_mean", 64),
        create_settings("resnet18", "none", 64, crops__stride=48),
    ],
)
def test_models_that_cannot_share_say_so(settings):
    with pytest.raises(InputError, match="separate windows"):
        Pipeline.from_settings(settings.replace({"model.windows": "shared"}), 4)
