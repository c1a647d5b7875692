"""Embeddings against timm's and transformers', which vit_parity.py stored."""

import math

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import unflatten_dict
from support import parity, vit_parity
from support.common import compute_relative_error
from support.detector import create_settings

from bach_jax.config.known_weights import IMAGENET_SCALING
from bach_jax.core.errors import InputError
from bach_jax.models.build import create_classifier
from bach_jax.models.layers import standardize
from bach_jax.models.pretrained.vit_checkpoints import adapt_vit_checkpoint
from bach_jax.workflows.train import load_model

STORED = np.load(vit_parity.DIRECTORY / "embeddings.npz")
DINO = vit_parity.DIRECTORY / "dinov2"


def compute_embedding(weights, size, **overrides):
    settings = create_settings(
        "vit", "none", size, model__weights=str(weights), model__frozen="all", **overrides
    )
    settings, pretrained = load_model(settings)
    model = create_classifier(settings, 2)
    embed = jax.jit(lambda variables, images: model.apply(variables, images, method="embed")[0])
    return np.asarray(embed(unflatten_dict(pretrained), parity.create_image(size)[:, None]))


@pytest.mark.parametrize("name", vit_parity.SMALL)
def test_each_architecture_matches_its_library_at_any_size(name):
    for size, reference in zip(vit_parity.SIZES, STORED[name], strict=True):
        assert (
            compute_relative_error(compute_embedding(vit_parity.DIRECTORY / name, size), reference)
            < 1e-4
        )


@pytest.mark.parametrize("name", vit_parity.REAL)
def test_real_weights_match_transformers(name):
    try:
        actual = compute_embedding(name, 224)
    except InputError as error:
        if "Cannot fetch" not in str(error):
            raise
        pytest.skip("Hugging Face is out of reach")
    assert compute_relative_error(actual, STORED[name.split("/")[1]]) < 1e-4


def test_earlier_blocks_join_the_embedding_and_change_nothing_else():
    both, first = (compute_embedding(DINO, 20, model__blocks=blocks) for blocks in ([1, 2], [1]))
    assert compute_relative_error(both[:16], STORED["dinov2"][0]) < 1e-4
    norm = safetensors.numpy.load_file(DINO / "model.safetensors")
    scaled = both[16:].reshape(2, 8) * norm["layernorm.weight"] + norm["layernorm.bias"]
    np.testing.assert_allclose(scaled.ravel(), first, atol=1e-5)
    np.testing.assert_allclose(standardize(both[16:24], 0), both[16:24], atol=1e-4)


def test_extremes_follow_the_class_token_and_the_mean():
    token, mean, maximum, minimum = compute_embedding(DINO, 20, model__tokens="extremes").reshape(
        4, 8
    )
    assert compute_relative_error(np.hstack([token, mean]), STORED["dinov2"][0]) < 1e-4
    assert (minimum < mean).all() and (mean < maximum).all()
    # With a single patch, all three are that patch.
    _, *statistics = compute_embedding(DINO, 4, model__tokens="extremes").reshape(4, 8)
    np.testing.assert_array_equal(statistics[1:], [statistics[0]] * 2)


@pytest.mark.parametrize(
    ("weights", "size", "overrides", "message"),
    [
        (DINO, 22, {}, "multiple of 4"),
        (DINO, 20, {"model__blocks": [3]}, "from 1 to 2"),
        (parity.REFERENCES / "zip.pth", 20, {}, "is not a ViT"),
    ],
)
def test_incompatible_weights_or_settings_are_reported(weights, size, overrides, message):
    with pytest.raises(InputError, match=message):
        compute_embedding(weights, size, **overrides)


def test_the_number_of_heads_is_never_guessed_for_an_unusual_width(tmp_path):
    (tmp_path / "w.safetensors").write_bytes((DINO / "model.safetensors").read_bytes())
    with pytest.raises(InputError, match="number of heads"):
        compute_embedding(tmp_path / "w.safetensors", 20)


def compute_bicubic_matrix(input_size, output_size, scale_factor):
    """torch's bicubic filter without antialiasing: Keys' kernel with a = -0.75, clamped edges."""
    matrix = np.zeros((output_size, input_size))
    for row in range(output_size):
        center = (row + 0.5) / scale_factor - 0.5
        for column in range(math.floor(center) - 1, math.floor(center) + 3):
            distance = abs(column - center)
            coefficients = [1.25, -2.25, 0, 1] if distance <= 1 else [-0.75, 3.75, -6, 3]
            matrix[row, np.clip(column, 0, input_size - 1)] += np.polyval(coefficients, distance)
    return matrix


def adapt_positions(tensors, size):
    config, scaling = {"num_attention_heads": 2}, IMAGENET_SCALING
    return adapt_vit_checkpoint(dict(tensors), config, size, "dinov2.pth", scaling)[1]["pos_embed"]


@pytest.mark.parametrize("grid_size", [3, 5, 7])
def test_dinov2s_own_checkpoints_are_resampled_as_by_its_own_code(grid_size):
    path = vit_parity.DIRECTORY / "timm_layer_scale/model.safetensors"
    timm_tensors = safetensors.numpy.load_file(path)
    tensors = timm_tensors | {"mask_token": np.zeros((1, 8), np.float32)}
    matrix = (
        np.eye(5) if grid_size == 5 else compute_bicubic_matrix(5, grid_size, (grid_size + 0.1) / 5)
    )
    grid = tensors["pos_embed"][0, 1:].reshape(5, 5, 8)
    expected = np.einsum("ij,kl,jlc->ikc", matrix, matrix, grid).reshape(-1, 8)
    assert compute_relative_error(adapt_positions(tensors, 4 * grid_size), expected) < 1e-5

    # With registers it antialiases and has no offset, as timm does.
    tensors["register_tokens"] = np.zeros((1, 4, 8), np.float32)
    expected = adapt_positions(timm_tensors, 4 * grid_size)
    np.testing.assert_array_equal(adapt_positions(tensors, 4 * grid_size), expected)
