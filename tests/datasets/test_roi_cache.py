import os

import numpy as np
import psutil
import pytest
from PIL import Image
from support.generated_images import draw_image, save_image

from bach_jax.config.nuclei import NucleiThresholds
from bach_jax.core.errors import InputError
from bach_jax.datasets import roi_cache
from bach_jax.images.hashing import compute_digest
from bach_jax.io.image_files import ImageFile

EXPECTED_HASHES = ["4dd44a6a", "8e3118e7", "bc695926", "390d9c67", "a8415e3a"]
EXPECTED_VALUES = {
    "vahadane": [249.724, 249.327, 249.802, 0.571, 0.75, 0.334, 0.182, 0.921, 0.344, 1.02, 1.101],
    "macenko": [249.724, 249.327, 249.802, 0.604, 0.726, 0.329, 0.129, 0.931, 0.341, 0.965, 1.003],
    "reinhard": [249.724, 249.327, 249.802, 63.895, 33.288, -21.67, 12.244, 15.531, 5.59],
    "quality": [0.783, 1.0, 0.19],
    "nuclei": [249.0, 248.0, 249.0, 0.168, 0.451],
}


@pytest.fixture(autouse=True)
def cache_root(tmp_path_factory, monkeypatch):
    path = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("BACH_JAX_CACHE", str(path))
    return path


@pytest.fixture
def decoded(monkeypatch):
    """The paths of the images that have been decoded."""
    paths, read_image = [], roi_cache.read_image
    monkeypatch.setattr(roi_cache, "read_image", lambda x: paths.append(x.path) or read_image(x))
    return paths


def write_images(directory, count):
    return [save_image(directory / f"{i}.png", draw_image(i, 12, 16)) for i in range(count)]


def open_cache(paths, **thresholds):
    sources = list(map(ImageFile, paths))
    return roi_cache.RoiCache(sources, paths[0].parent, NucleiThresholds(**thresholds))


def assert_pixels_match(cache, paths):
    for index, path in enumerate(paths):
        np.testing.assert_array_equal(cache.open_roi(index, 1, None).pixels, Image.open(path))


def test_cached_values_match_those_of_the_cache_version(tmp_path):
    """If a change is intended, increment CACHE_VERSION and then update the expected values."""
    y, x = np.indices((300, 340))
    stripes = np.dstack([1 + np.sin(x / 3) * np.cos(y / 4), 1 + np.cos(x / 17 + y / 11)]) ** 2 / 4
    pixels = np.rint(250 * np.exp(-stripes @ [[0.6, 0.73, 0.33], [0.13, 0.93, 0.34]]))
    cache = open_cache([save_image(tmp_path / "a.png", pixels.astype(np.uint8))])
    cached, roi = cache.rois[0], cache.open_roi(0, 1, None)
    levels = [roi.get_level(2), roi.get_level(4), roi.white_mask]
    hashes = [cached.fingerprint.digest, cached.fingerprint.perceptual_hashes[0]]
    hashes += map(compute_digest, levels)
    values = {name: np.concatenate(fit, axis=None) for name, fit in cached.stains.items()}
    values |= {"quality": cached.quality, "nuclei": cached.nuclei}
    assert roi_cache.CACHE_VERSION == 1
    assert [value[:8] for value in hashes] == EXPECTED_HASHES
    assert values.keys() == EXPECTED_VALUES.keys()
    for name, expected in EXPECTED_VALUES.items():
        np.testing.assert_allclose(values[name], expected, rtol=1e-4, atol=1e-3, err_msg=name)


def test_only_new_or_changed_images_are_decoded(tmp_path, decoded, monkeypatch):
    monkeypatch.setattr(roi_cache, "_IMAGES_PER_SHARD", 4)
    paths = write_images(tmp_path, 10)
    assert_pixels_match(open_cache(paths[:9]), paths[:9])
    decoded.clear()
    save_image(paths[5], draw_image(99, 12, 16))
    assert_pixels_match(open_cache(paths[::-1]), paths[::-1])
    assert sorted(decoded) == [paths[5], paths[9]]


def test_other_version_or_thresholds_are_cached_separately(tmp_path, decoded, monkeypatch):
    paths = write_images(tmp_path, 1)
    assert open_cache(paths).rois[0].nuclei[-1] < 1
    assert open_cache(paths, min_peak_hematoxylin=2).rois[0].nuclei[-1] == 2
    monkeypatch.setattr(roi_cache, "CACHE_VERSION", -1)
    open_cache(paths)
    assert len(decoded) == 3


def test_interruption_keeps_the_finished_shards(tmp_path, decoded, monkeypatch):
    monkeypatch.setattr(roi_cache, "_IMAGES_PER_SHARD", 2)
    paths, read_image = write_images(tmp_path, 4), roi_cache.read_image

    def read_or_interrupt(source):
        if source.path == paths[3]:
            raise KeyboardInterrupt
        return read_image(source)

    with monkeypatch.context() as patch:
        patch.setattr(roi_cache, "read_image", read_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            open_cache(paths)
    decoded.clear()
    assert_pixels_match(open_cache(paths), paths)
    assert sorted(decoded) == paths[2:]


@pytest.mark.parametrize("size", [None, 0, 9, 70_000])
def test_missing_or_truncated_shard_is_prepared_again(tmp_path, cache_root, size):
    paths = write_images(tmp_path, 1)
    shard = open_cache(paths).rois[0].shard
    if size is None:
        shard.unlink()
    else:
        os.truncate(shard, size)
    assert_pixels_match(open_cache(paths), paths)
    assert len(list(cache_root.rglob("*.array_record"))) == 1


def test_corrupted_chunk_is_reported_and_then_prepared_again(tmp_path):
    paths = write_images(tmp_path, 1)
    shard, row = open_cache(paths).rois[0].shard, draw_image(0, 12, 16)[0].tobytes()
    shard.write_bytes(shard.read_bytes().replace(row, bytes(len(row))))
    with pytest.raises(InputError, match=r"damaged.*Repeat the command"):
        assert_pixels_match(open_cache(paths), paths)
    assert_pixels_match(open_cache(paths), paths)


def test_large_cohort_keeps_few_files_open(tmp_path, cache_root, monkeypatch):
    monkeypatch.setattr(roi_cache, "_IMAGES_PER_SHARD", 2)
    monkeypatch.setattr(roi_cache, "_MAX_OPEN_SHARDS", 3)
    paths = write_images(tmp_path, 15)
    cache = open_cache(paths)
    assert_pixels_match(cache, paths)
    open_paths = {file.path for file in psutil.Process().open_files()}
    assert len(open_paths & set(map(str, cache_root.rglob("*.array_record")))) == 3


def test_all_missing_and_damaged_images_are_reported_together(tmp_path):
    paths = write_images(tmp_path, 5)
    paths[0].write_bytes(b"junk")
    paths[4].unlink()
    with pytest.raises(InputError, match=r"(?s)2 of .*0\.png is damaged.*4\.png does not exist"):
        open_cache(paths)
