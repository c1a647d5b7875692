import collections

import numpy as np
import pytest
from support.datasets import create_sampler

from bach_jax.images.crops import CropGeometry
from bach_jax.images.image import Roi

ROIS = [Roi(np.random.default_rng(0).integers(0, 200, (96, 128, 3), np.uint8))] * 5
RANDOM, GRID = (CropGeometry((32,), 16, sampling, 48, 32, 0.3) for sampling in ("random", "grid"))


@pytest.mark.parametrize("crops", [RANDOM, GRID])
def test_bag_holds_different_windows_of_one_image_and_is_augmented(crops):
    single = create_sampler(ROIS, crops).create_batch(range(6))
    sampler = create_sampler(ROIS, crops, bag_size=4, augmentation=lambda pixels, rng: ~pixels)
    bags = sampler.create_batch(range(6))
    assert bags.crops.shape == (6, 4, 1, 16, 16, 3)
    np.testing.assert_array_equal(~bags.crops[:, 0], single.crops)
    np.testing.assert_array_equal(bags.labels, single.labels)
    assert (bags.crops[:, 0] != bags.crops[:, 1]).any()


def test_example_depends_only_on_its_index():
    ranges = range(8, 16), range(8, 12), range(12, 16)
    batches = [create_sampler(ROIS, RANDOM).create_batch(indices) for indices in ranges]
    for expected, *halves in zip(*batches, strict=True):
        np.testing.assert_array_equal(np.concatenate(halves), expected)


def test_epoch_has_each_image_or_each_oriented_window_once():
    epochs = create_sampler(ROIS, RANDOM).create_batch(range(15)).labels.reshape(3, 5)
    assert (np.sort(epochs) == np.arange(5)).all()
    assert len({tuple(epoch) for epoch in epochs}) > 1

    examples = map(create_sampler(ROIS, GRID).create_example, range(2 * 5 * 6 * 6))
    counts = collections.Counter((x.sample_index, *x.candidates[0, 0]) for x in examples)
    assert (len(counts), set(counts.values())) == (5 * 6 * 6, {2})


def test_targets_replace_the_labels_of_the_same_examples():
    targets = np.random.default_rng(0).random((5, 2), np.float32)
    plain = create_sampler(ROIS, RANDOM).create_batch(range(7))
    batch = create_sampler(ROIS, RANDOM, targets=targets).create_batch(range(7))
    np.testing.assert_array_equal(batch.crops, plain.crops)
    np.testing.assert_array_equal(batch.labels, targets[plain.labels], strict=True)


def test_an_example_keeps_the_random_stream_that_stored_runs_resume_with():
    example_index = 2**31 + 5
    expected = np.random.default_rng([0, 0, 1, example_index]).random((50, 3)) * (128, 96, 360)
    (actual,) = create_sampler(ROIS, RANDOM).create_example(example_index).candidates
    np.testing.assert_array_equal(actual[:, :3], expected)
