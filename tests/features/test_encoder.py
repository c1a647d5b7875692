"""Tiles are the pixels at their coords, and features follow the order of the centers."""

import dataclasses

import numpy as np
import openslide
import pytest
from PIL import Image
from support import slides
from support.accelerator import create_images, create_small_model, record_micro_batches

from bach_jax.core.errors import InputError
from bach_jax.features.encoder import FeatureEncoder
from bach_jax.features.types import FeatureInput, Features, FoldWeights
from bach_jax.images.image import Roi
from bach_jax.images.prepared_image import PreparedImage
from bach_jax.images.tiles import compute_tile_corners, read_tiles
from bach_jax.images.tissue_mask import detect_tissue
from bach_jax.stain.normalize import fit_stain
from bach_jax.stain.nuclei import fit_nuclei

NOISE = np.random.default_rng(0).integers(256, size=(300, 420, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def create_bag_geometry():
    crops = create_small_model()[1].crops
    return lambda size, **changes: dataclasses.replace(
        crops, fields_of_view=(size,), stride=size, window=size, is_bag=True, **changes
    )


@pytest.mark.parametrize("seed", range(30))
def test_bag_tiles_are_adjacent_and_inside_the_image(seed, create_bag_geometry):
    rng = np.random.default_rng(seed)
    field_of_view, factor = int(rng.integers(16, 300)), rng.uniform(0.4, 3)
    image_size = tuple(rng.integers(900, 5000, 2).tolist())
    crops = create_bag_geometry(field_of_view, is_dense=bool(seed % 2))
    assert crops.slide_stride == field_of_view
    centers = crops.compute_window_centers(image_size, factor, is_slide=bool(seed % 3))
    corners, tile_size = compute_tile_corners(centers, field_of_view * factor)
    np.testing.assert_array_equal(corners + tile_size / 2, centers)
    # A slide that is reduced while it is decoded has its tiles at whole reduced pixels.
    pixel_spacing, alignment = field_of_view * factor / crops.size, 1
    while seed % 3 and pixel_spacing > alignment * 2**0.5 and tile_size % (2 * alignment) == 0:
        alignment *= 2
    for axis, length in zip(corners.T, image_size, strict=True):
        starts = np.unique(axis)
        assert len(starts) == length // tile_size
        assert set(np.diff(starts)) <= {tile_size}
        assert starts[0] == (length % tile_size) // 2 // alignment * alignment


@pytest.mark.parametrize(("factor", "level"), [(1, 0), (1.93, 0), (2, 0), (0.7, 0), (4, 1)])
def test_tile_is_openslide_region_resized_by_pillow(tmp_path, factor, level, create_bag_geometry):
    path = slides.write_svs(tmp_path / "a.svs", slides.draw_section())
    mask = detect_tissue(path, 0.5, 0.5 * factor)
    centers = mask.compute_window_centers(create_bag_geometry(64))
    corners, size = compute_tile_corners(centers, 64 * factor)
    with openslide.OpenSlide(path) as slide:
        regions = [slide.read_region(xy, level, (size // 4**level,) * 2) for xy in corners.tolist()]
    expected = [region.convert("RGB").resize((56, 56)) for region in regions]
    errors = np.abs(np.array(read_tiles(mask.slide, centers, 64, 56), int) - expected)
    assert errors.max() <= 2  # each pass may round a value that ends in .5 the other way
    assert errors.mean() < 0.002


def test_reduced_tiles_start_at_whole_pixels_of_their_level(tmp_path, create_bag_geometry):
    pixels = slides.draw_section()[:, :1410]  # the centered grid would start at an odd pixel
    mask = detect_tissue(slides.write_svs(tmp_path / "a.svs", pixels), 0.25, 0.5)
    crops = dataclasses.replace(create_bag_geometry(64), has_exact_tiles=False)
    centers = mask.compute_window_centers(crops)
    corners, size = compute_tile_corners(centers, 128)
    expected = [Image.fromarray(pixels[y : y + size, x : x + size]).reduce(2) for x, y in corners]
    np.testing.assert_array_equal(read_tiles(mask.slide, centers, 64, 64, False), expected)


def test_tile_is_padded_by_reflection():
    (tile,) = read_tiles(Roi(NOISE), np.array([[10.0, 290.0]]), 64, 64)
    padded = np.pad(NOISE, [(32, 32), (32, 32), (0, 0)], "symmetric")
    np.testing.assert_array_equal(tile, padded[290:354, 10:74])


@pytest.mark.parametrize(
    ("windows", "bags"), [("separate", False), ("separate", True), ("dense", True)]
)
def test_features_follow_the_centers_whatever_shares_their_batch(windows, bags, monkeypatch):
    monkeypatch.setattr("bach_jax.features.encoder._BAG_BLOCK_SIZE", 100)
    _, pipeline, weights = create_small_model(model__windows=windows)
    pipeline = dataclasses.replace(pipeline, crops=dataclasses.replace(pipeline.crops, is_bag=bags))
    encoder = FeatureEncoder(pipeline, [FoldWeights(weights.variables, None)], is_frozen=True)

    pixels = slides.draw_tissue("cords_smooth")
    grid = np.stack(np.meshgrid(np.arange(16), np.arange(12)), axis=-1).reshape(-1, 2) * 32 + 16.0
    order = np.random.default_rng(0).permutation(len(grid))
    image = PreparedImage(Roi(pixels), None, grid, nuclei=fit_nuclei(pixels, pipeline.nuclei))
    images = [image._replace(centers=grid[rows]) for rows in (order[:3], slice(None), order)]
    (subset,), (ordered,), (shuffled,) = encoder.encode(images)
    np.testing.assert_array_equal(shuffled.locations, grid[order])
    np.testing.assert_allclose(shuffled.values, ordered.values[order], atol=1e-5)
    np.testing.assert_allclose(subset.values, ordered.values[order[:3]], atol=1e-5)
    assert len(np.unique(ordered.values, axis=0)) == len(grid)
    if windows == "separate":
        tiles = [Image.fromarray(pixels).crop((*(xy - 16), *(xy + 16))) for xy in grid[:5]]
        expected = pipeline.model.apply(
            weights.variables, np.float32(tiles)[:, None], method="embed"
        )
        np.testing.assert_allclose(ordered.values[:5], expected, atol=1e-5)


def test_frozen_folds_share_an_encoding_unless_their_references_differ():
    _, pipeline, weights = create_small_model(model__windows="dense", stain__method="reinhard")
    (image,) = create_images(pipeline.crops, 1)
    first, second = (fit_stain("reinhard", x) for x in (image.image.pixels, NOISE))
    image = image._replace(stain=first)
    choices = [(first, "nuclei"), (second, "nuclei"), (first, "tissue")]
    folds = [FoldWeights(weights.variables, *choice) for choice in choices]
    encoder = FeatureEncoder(pipeline, folds, is_frozen=True)
    assert encoder.distinct_indices == [0, 1, 0]
    (together,) = encoder.encode([image])
    assert len(np.unique([features.values for features in together], axis=0)) == 3
    for fold, actual in zip(folds, together, strict=True):
        ((expected,),) = FeatureEncoder(pipeline, [fold], is_frozen=True).encode([image])
        np.testing.assert_allclose(actual.values, expected.values, atol=1e-5)


def test_precomputed_features_keep_their_position_and_need_no_encoding(monkeypatch):
    _, pipeline, weights = create_small_model()
    encoder = FeatureEncoder(pipeline, [FoldWeights(weights.variables, None)])
    rows, batches = Features(np.ones((5, 7)), np.zeros((5, 2))), record_micro_batches(monkeypatch)
    first, last = create_images(pipeline.crops, 2)
    encoded = encoder.encode([first, FeatureInput(rows, rows.locations), last])
    assert [features.read().shape for (features,) in encoded] == [(6, 48), (5, 7), (6, 48)]
    assert sum(count for count, _ in batches) == 12


def test_unreadable_image_raises_after_the_earlier_ones_are_yielded(monkeypatch):
    def raise_error(*_, **__):
        raise InputError("unreadable")

    _, pipeline, weights = create_small_model()
    images = create_images(pipeline.crops, 3)
    monkeypatch.setattr(images[2].image, "read_crops", raise_error)
    encoded = FeatureEncoder(pipeline, [FoldWeights(weights.variables, None)]).encode(images)
    assert [next(encoded)[0].tile_count for _ in range(2)] == [6, 6]
    with pytest.raises(InputError, match="unreadable"):
        next(encoded)
