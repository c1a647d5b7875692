import functools

import numpy as np
import pytest

from bach_jax.images import chunked_roi
from bach_jax.images.chunked_roi import ChunkedRoi, split_into_chunks
from bach_jax.images.image import CropLocation, Roi


@pytest.mark.parametrize("seed", range(12))
def test_chunked_roi_gives_the_same_crops_as_an_roi(seed, monkeypatch):
    monkeypatch.setattr(chunked_roi, "_CHUNK_SIZE", 4)  # so that most crops end near a chunk's edge
    # Chunks that were not read are then black. Reused memory could contain the correct values.
    monkeypatch.setattr(np, "empty", np.zeros)
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 5 if seed < 2 else 120, 2)
    roi = Roi(rng.integers(150, 256, (*size[::-1], 3), np.uint8), rng.choice([1, 1.3]))
    # With `dict` as `get_buffers`, nothing is kept between reads.
    read_chunk = split_into_chunks(roi.pixels).__getitem__
    chunked = ChunkedRoi(read_chunk, dict, roi.image_size, roi.downsample_factor)

    for _ in range(60):
        angle = rng.choice([0, 90, rng.uniform(0, 360)])
        location = CropLocation(*rng.uniform(-0.5, 1.5, 2) * size, angle)
        spacing = rng.choice([0.4, 1, 1.1, 2.2, 3, 4.5])
        shape = tuple(rng.integers(1, 24, 2).tolist())
        for sharp in (False, True):
            arguments = location, spacing, shape, sharp
            np.testing.assert_array_equal(chunked.read_crop(*arguments), roi.read_crop(*arguments))
    np.testing.assert_array_equal(chunked.white_mask, roi.white_mask)
    np.testing.assert_array_equal(chunked.pixels, roi.pixels)


def test_multiscale_crops_read_a_fraction_of_the_image_once():
    pixels, read_sizes = np.zeros((1536, 2048, 3), np.uint8), []
    chunks = split_into_chunks(pixels)

    def read_chunk(index):
        read_sizes.append(chunks[index].size)
        return chunks[index]

    roi, totals = ChunkedRoi(read_chunk, functools.cache(dict), (2048, 1536)), []
    for _ in range(2):
        roi.read_crops([CropLocation(1000, 700, 30)], (256, 512, 1024), 224)
        totals.append(sum(read_sizes))
    assert totals[0] == totals[1] < pixels.size / 3


def test_full_size_crops_are_identical_too():
    """Wide rows use OpenCV's vectorized code, which differs between three and four channels."""
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(600, 800, 3), dtype=np.uint8)
    chunked = ChunkedRoi(split_into_chunks(pixels).__getitem__, functools.cache(dict), (800, 600))
    locations = [CropLocation(*row) for row in rng.uniform(0, (800, 600, 360), (20, 3))]
    arguments = locations, (256, 512, 1024), 224
    np.testing.assert_array_equal(
        chunked.read_crops(*arguments), Roi(pixels).read_crops(*arguments)
    )
