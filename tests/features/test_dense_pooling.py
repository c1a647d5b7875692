"""The grid of dense tiles, and the pooling of their cells into windows."""

import dataclasses
import tracemalloc

import numpy as np
import pytest
from support.accelerator import create_small_model

from bach_jax.features.dense_pooling import Channels, TileGrid, compute_pooling_weights, pool_maps
from bach_jax.images.grid import TileAxis, group_by_block
from bach_jax.images.image import Roi
from bach_jax.images.prepared_image import PreparedImage

CHANNELS = Channels(slice(0, 2), slice(2, 3), slice(3, 6))


@pytest.fixture(scope="module")
def create_pipeline():
    _, pipeline, _ = create_small_model(model__windows="dense")

    def create(tile_size, window):
        lengths = {"fields_of_view": (tile_size,), "stride": window // 2, "window": window}
        return dataclasses.replace(pipeline, crops=dataclasses.replace(pipeline.crops, **lengths))

    return create


def create_image(image_size, downsample_factor, crops, on_slide=False):
    roi = Roi(np.broadcast_to(np.uint8(0), (*image_size[::-1], 3)), downsample_factor)
    centers = crops.compute_window_centers(image_size, downsample_factor, on_slide)
    return PreparedImage(roi, None, centers)


@pytest.mark.parametrize("seed", range(30))
def test_tiles_cover_an_image_once_and_stay_inside_it(seed):
    rng = np.random.default_rng(seed)
    axis = TileAxis(int(rng.integers(20, 5000)), rng.uniform(50, 600))
    tiles = range(len(axis.centers))
    overlaps = axis.compute_overlaps(np.array([axis.length / 2]), 2 * axis.length, tiles, 8)
    assert 0.98 <= 2 * overlaps.sum() <= 1 + 1e-6
    if axis.length >= axis.tile_size:
        assert axis.centers[0] - axis.tile_size / 2 >= -1e-9
        assert axis.centers[-1] + axis.tile_size / 2 <= axis.length + 1e-9
    assert len(tiles) < axis.length / axis.tile_size + 1


@pytest.mark.parametrize("seed", range(12))
def test_window_pools_the_cells_it_overlaps_in_any_tile_and_block(seed, create_pipeline):
    """Each cell's features are its own x and y, so a window's mean is its center."""
    rng = np.random.default_rng(seed)
    image_size, factor = tuple(rng.integers(300, 2500, 2).tolist()), rng.uniform(0.7, 1.5)
    pipeline = create_pipeline(int(rng.integers(100, 200)), int(rng.integers(100, 200)))
    crops, cell_count = pipeline.crops, 16
    image = create_image(image_size, factor, crops, on_slide=bool(seed % 2))
    tile_size, radius = crops.fields_of_view[0] * factor, crops.window * factor / 2
    offsets = ((np.arange(cell_count) + 0.5) / cell_count - 0.5) * tile_size

    for indices in group_by_block(image.centers, 8 * tile_size):
        centers = image.centers[indices[:: 1 if seed % 3 else 37]]  # sparse ones skip tiles
        grid = TileGrid.from_image(image._replace(centers=centers), crops)
        maps = np.zeros((grid.tile_mask.sum(), cell_count, cell_count, 6), np.float32)
        for tile_map, location in zip(maps, grid.list_locations(), strict=True):
            tile_map[..., 0] = location.x + offsets[None]
            tile_map[..., 1] = location.y + offsets[:, None]
            tile_map[..., 4] = 1
        means = pool_maps(pipeline, grid, maps, CHANNELS, ["tissue"])["tissue"].values[:, :2]
        expected = (np.maximum(centers - radius, 0) + np.minimum(centers + radius, image_size)) / 2
        np.testing.assert_allclose(means, expected, atol=tile_size / cell_count / 2)


def test_features_are_the_weighted_mean_and_deviation(create_pipeline):
    pipeline, width = create_pipeline(64, 64), 300
    channels = Channels(slice(0, width), slice(width, width + 1), slice(width + 1, width + 4))
    grid = TileGrid.from_image(create_image((64, 64), 1, pipeline.crops), pipeline.crops)
    maps = np.random.default_rng(0).random((1, 4, 4, width + 4), np.float32)
    (actual,) = pool_maps(pipeline, grid, maps, channels, ["tissue"])["tissue"].values
    features, weights = maps[..., :width].reshape(-1, width), maps[..., width + 2].ravel()
    deviations = np.sqrt(np.diag(np.cov(features.T, aweights=weights, ddof=0)))
    np.testing.assert_allclose(actual, [*np.average(features, 0, weights), *deviations], atol=1e-4)


def test_pooling_weights_reproduce_the_pooled_mean(create_pipeline):
    pipeline = create_pipeline(64, 80)
    grid = TileGrid.from_image(create_image((250, 150), 1, pipeline.crops), pipeline.crops)
    maps = np.random.default_rng(0).random((grid.tile_mask.sum(), 4, 4, 6), np.float32)
    weights = compute_pooling_weights(pipeline, grid, maps, CHANNELS, "nuclei")
    expected = pool_maps(pipeline, grid, maps, CHANNELS, ["nuclei"])["nuclei"].values[:, :2]
    np.testing.assert_allclose(np.tensordot(weights, maps[..., :2], 3), expected, atol=1e-5)


def test_pooling_allocates_less_than_one_float32_copy_of_the_maps(create_pipeline):
    pipeline, width = create_pipeline(64, 64), 2048
    channels = Channels(slice(0, width), slice(width, width + 8), slice(width + 8, width + 11))
    grid = TileGrid.from_image(create_image((256, 256), 1, pipeline.crops), pipeline.crops)
    maps = np.ones((16, 16, 16, width + 11), np.float16)
    tracemalloc.start()
    pool_maps(pipeline, grid, maps, channels, ["nuclei", "tissue"])
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < maps.nbytes


def test_cells_of_a_slide_map_are_small_and_reach_its_edges(create_pipeline):
    xs, _ = create_pipeline(1024, 1024).crops.compute_window_axes((5000, 3000), 0.9, is_slide=True)
    cell_size = 128 * 0.9
    np.testing.assert_allclose(np.diff(xs), cell_size)
    assert xs[0] - cell_size / 2 <= 0 and xs[-1] + cell_size / 2 >= 5000
