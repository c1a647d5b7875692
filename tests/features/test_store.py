"""Stored features are reused exactly when nothing that determines them has changed."""

import dataclasses
import os
import shutil

import jax
import numpy as np
import pytest
from support import slides
from support.accelerator import create_images, create_small_model, record_micro_batches

from bach_jax.core.errors import InputError
from bach_jax.features.encoder import FeatureEncoder
from bach_jax.features.store import STAGE_VERSIONS
from bach_jax.features.types import FoldWeights
from bach_jax.images.image import CropLocation
from bach_jax.images.tissue_mask import detect_tissue
from bach_jax.models.classifier import Classifier


@pytest.fixture(autouse=True)
def cache_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("BACH_JAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def create_encoder(windows="separate"):
    _, pipeline, weights = create_small_model(model__windows=windows)
    return FeatureEncoder(pipeline, [FoldWeights(weights.variables, None)], is_frozen=True)


def create_keyed_images(encoder, count):
    images = create_images(encoder.pipeline.crops, count)
    return [image._replace(key=f"image {index}") for index, image in enumerate(images)]


@pytest.mark.parametrize("windows", ["separate", "dense"])
def test_only_missing_images_are_encoded(windows, monkeypatch):
    encoder = create_encoder(windows)
    images = create_keyed_images(encoder, 3)
    expected = [f[0].values for f in encoder.encode(image._replace(key="") for image in images)]
    encoder.encode_stored(images[:2])
    batches = record_micro_batches(monkeypatch)
    stored = create_encoder(windows).encode_stored(images)
    assert sum(count for count, _ in batches) == 6
    np.testing.assert_allclose([features.read() for features in stored], expected, atol=1e-5)
    np.testing.assert_array_equal(stored[0].read(np.array([4, 1])), stored[0].read()[[4, 1]])


@pytest.mark.parametrize("change", ["nothing", "version", "weights", "model", "centers", "scale"])
def test_key_covers_what_determines_the_features(change, monkeypatch):
    encoder = create_encoder()
    (image,), (weights,) = create_keyed_images(encoder, 1), encoder.weights
    encoder.encode_stored([image])
    if change == "version":
        monkeypatch.setitem(STAGE_VERSIONS, "crops", 0)
    elif change == "weights":
        weights = weights._replace(variables=jax.tree.map(np.abs, weights.variables))
    elif change == "model":  # an edit to a built-in module
        monkeypatch.setattr(Classifier, "standardize_pixels", lambda _, images: images / 255)
    elif change == "centers":
        image = image._replace(centers=image.centers + 1)
    elif change == "scale":
        image.image.downsample_factor = 0.9
    batches = record_micro_batches(monkeypatch)
    try:
        FeatureEncoder(encoder.pipeline, [weights], is_frozen=True).encode_stored([image])
    finally:
        if change == "model":
            jax.clear_caches()
    assert bool(batches) == (change != "nothing")


def test_nuclei_thresholds_are_in_the_key_of_dense_features():
    encoder = create_encoder("dense")
    images = create_keyed_images(encoder, 1)
    nuclei = dataclasses.replace(encoder.pipeline.nuclei, half_weight_fraction=0.9)
    pipeline = dataclasses.replace(encoder.pipeline, nuclei=nuclei)
    (original,) = encoder.encode_stored(images)
    (changed,) = FeatureEncoder(pipeline, encoder.weights, is_frozen=True).encode_stored(images)
    assert np.abs(original.read() - changed.read()).max() > 1e-3


@pytest.mark.parametrize("windows", ["separate", "dense"])
def test_modified_slide_is_encoded_again(windows, monkeypatch, tmp_path):
    encoder, path = create_encoder(windows), tmp_path / "a.svs"
    mask = detect_tissue(slides.write_svs(path, slides.draw_section()), 0.5, 0.5)
    centers = mask.compute_window_centers(encoder.pipeline.crops)[:2]
    image = mask.create_prepared_image(None, centers, encoder.pipeline.nuclei)
    encoder.encode_stored([image])
    batches = record_micro_batches(monkeypatch)
    encoder.encode_stored([image])
    assert not batches
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))
    encoder.encode_stored([image])
    assert batches


def test_repeated_tile_is_encoded_once_and_a_truncated_one_again(cache_directory, monkeypatch):
    encoder, batches = create_encoder("dense"), record_micro_batches(monkeypatch)
    (image,) = create_keyed_images(encoder, 1)
    locations = [CropLocation(x, 16) for x in (16, 48, 16, 80, 48)]
    maps = encoder.encode_tiles(image, locations)
    np.testing.assert_array_equal([maps[2], maps[4]], maps[:2])
    assert len(np.unique(maps, axis=0)) == 3

    os.truncate(next(cache_directory.rglob("*.npy")), 200)
    np.testing.assert_array_equal(encoder.encode_tiles(image, locations), maps)
    assert [count for count, _ in batches] == [3, 1]


def test_unwritable_cache_stops_only_training(cache_directory):
    cache_directory.touch()
    encoder = create_encoder("dense")
    images = create_keyed_images(encoder, 1)
    ((features,),) = encoder.encode(images)
    assert np.isfinite(features.values).all()
    with pytest.raises(InputError, match="BACH_JAX_CACHE"):
        encoder.encode_stored(images)


def test_insufficient_disk_space_is_reported_before_writing(cache_directory, monkeypatch):
    encoder = create_encoder()
    usage = shutil.disk_usage(cache_directory.parent)._replace(free=2000)  # enough for one image
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="larger disk"):
        encoder.encode_stored(create_keyed_images(encoder, 3))
    assert not list(cache_directory.rglob("*.npy"))
