"""Which tiles of a slide are tissue, and which are left out for pen, folds or blur."""

import cv2
import numpy as np
import openslide
import pytest
from support import artifacts, slides

from bach_jax.core.errors import InputError
from bach_jax.images.crops import CropGeometry
from bach_jax.images.tiles import read_tiles
from bach_jax.images.tissue_mask import detect_tissue
from bach_jax.images.tissue_options import TissueOptions
from bach_jax.io.annotations import Annotations, LabeledPolygon

CROPS = CropGeometry((224,), 224, "random", 224, 224, 1, is_bag=True)


def score_slide(directory, pixels, exclude_tiles=("pen", "fold", "blur"), mpp=0.5):
    path = slides.write_svs(
        directory / "a.svs", pixels, str(mpp), compression=None, compressionargs=None
    )
    return detect_tissue(path, mpp, 0.5, TissueOptions.parse(None, exclude_tiles)).score_grid(CROPS)


def list_cells(tiles, selection):
    return {(column, row) for column, row in (tiles.centers[selection] // 224).tolist()}


def list_block(columns, rows=range(1, 4)):
    return {(column, row) for column in columns for row in rows}


@pytest.mark.parametrize(
    "glass", [(242, 242, 242), (244, 238, 245), (236, 222, 238), (255, 249, 255), (205, 200, 190)]
)
def test_glass_of_any_tint_is_not_tissue(tmp_path, glass):
    pixels = artifacts.draw_slide(["cells"], glass=glass)
    pixels[:112] = 255  # not scanned
    tiles = score_slide(tmp_path, pixels)
    assert list_cells(tiles, slice(None)) == list_block(range(1, 4))
    assert tiles.is_kept.all()


@pytest.mark.parametrize("kinds", [("stroma", "fat"), ("counterstain", "dab"), ("stroma", "cells")])
def test_sharp_tissue_of_any_texture_or_stain_is_kept(tmp_path, kinds):
    tiles = score_slide(tmp_path, artifacts.draw_slide(kinds))
    assert list_cells(tiles, tiles.is_kept) == list_block(range(1, 7))
    assert tiles.scores.compute_blurred_fraction() == 0


@pytest.mark.parametrize("is_opaque", [True, False])
@pytest.mark.parametrize(
    "color", [(20, 20, 22), (30, 130, 70), (40, 80, 180), (25, 25, 112), (200, 30, 70)]
)
def test_tiles_under_pen_are_left_out(tmp_path, color, is_opaque):
    pixels = artifacts.draw_stroke(artifacts.draw_slide(["cells"] * 2), 448, color, is_opaque)
    tiles = score_slide(tmp_path, pixels)
    assert list_cells(tiles, tiles.exclusions == "pen") == list_block([2], range(5))
    assert list_cells(tiles, tiles.is_kept) == list_block([1, 3, 4, 5, 6])


@pytest.mark.parametrize("color", [(65, 65, 150), (230, 50, 70)])
def test_translucent_curve_that_never_crosses_glass_is_pen(tmp_path, color):
    pixels = artifacts.draw_slide(["cells"], (1344, 1568))
    is_pen = cv2.circle(np.zeros(pixels.shape[:2], np.uint8), (896, 1008), 480, (1,), 200).view(
        bool
    )
    pixels[is_pen] = pixels[is_pen] * (np.array([color]) / 255)
    tiles = score_slide(tmp_path, pixels)
    expected = cv2.resize(is_pen.astype(np.float32), (8, 9), interpolation=cv2.INTER_AREA)[
        1:-1, 1:-1
    ]
    np.testing.assert_allclose(tiles.scores.pen, expected.ravel(), atol=0.25)


def test_slide_of_pen_alone_has_no_tissue(tmp_path):
    pixels = artifacts.draw_stroke(np.full((672, 672, 3), 242, np.uint8), 224, (25, 25, 112), True)
    with pytest.raises(InputError, match=r"No H&E tissue.*pen or ink"):
        score_slide(tmp_path, pixels)
    assert score_slide(tmp_path, pixels, ["none"]).is_kept.sum() == 3


@pytest.mark.parametrize(
    ("kind", "sigma"), [("cells", 4), ("cells", 16), ("stroma", 6), ("fat", 5)]
)
def test_blurred_tiles_are_left_out_unless_the_setting_keeps_them(tmp_path, kind, sigma):
    pixels = artifacts.blur_columns(artifacts.draw_slide([kind] * 2), 896, sigma)
    tiles = score_slide(tmp_path, pixels)
    assert list_cells(tiles, tiles.is_kept) == list_block(range(1, 4))
    assert list_cells(tiles, tiles.exclusions == "blur") == list_block(range(4, 7))
    assert score_slide(tmp_path, pixels, ["pen", "fold"]).is_kept.all()


def test_fold_is_left_out_and_a_band_of_nuclei_is_not(tmp_path):
    pixels = artifacts.draw_slide(["cells"], (1344, 1568))
    pixels[448:672] = pixels[448:672] * (pixels[672:896] / 242)
    pixels[1120:1344, 224:-224] = pixels[1120:1344, 224:-224] * np.exp(
        -artifacts.HEMATOXYLIN[None, None]
    )
    tiles = score_slide(tmp_path, pixels)
    assert list_cells(tiles, ~tiles.is_kept) == list_block(range(1, 7), [2])
    assert set(tiles.exclusions) == {"", "fold"}


def test_dense_nest_and_lining_of_a_lumen_are_not_folds(tmp_path):
    pixels = artifacts.draw_slide(["cells"], (1792, 1568))
    for part in (np.s_[448:1120, 672:1344], np.s_[1568:1792]):
        pixels[part] = pixels[part] * (pixels[part] / 242)
    assert score_slide(tmp_path, pixels).is_kept.all()


def test_unknown_artifact_name_is_refused():
    with pytest.raises(InputError, match=r"data\.exclude_tiles .* 'blurry'.*pen,fold,blur"):
        TissueOptions.parse(None, ["blurry"])


def test_core_is_a_slide_of_its_own_without_its_neighbors(tmp_path):
    pixels = artifacts.draw_slide(["cells", "stroma"], (336, 336))
    path = slides.write_svs(tmp_path / "a.svs", pixels)

    def detect_core(left):
        ring = np.array([(left, 224), (left + 336, 224), (left, 560)], float)
        return detect_tissue(path, 0.5, 0.5, core=Annotations([LabeledPolygon("A", ring)], True))

    first, second = detect_core(224), detect_core(560)
    assert (second.slide.origin, second.slide.image_size) == ((560, 224), (336, 336))
    assert first.digest != second.digest
    assert len(second.compute_window_centers(CROPS)) == 1
    assert second.tissue.mean() == pytest.approx(0.5, abs=0.03)
    (tile,) = read_tiles(second.slide, np.array([[112.0, 112.0]]), 448, 448)
    np.testing.assert_array_equal(tile[112:250, 112:250], pixels[224:362, 560:698])
    assert tile[:, :110].min() > 240  # the first core's tissue
    with pytest.raises(InputError, match="has a core outside"):
        detect_core(5000)


def test_small_cores_survive_on_a_large_slide(tmp_path, monkeypatch):
    monkeypatch.setattr("bach_jax.images.tissue_mask._OVERVIEW_SIZE", 50)  # 22 µm/px
    pixels, is_core = artifacts.draw_slide(["cells"] * 3), np.zeros((1120, 2464), np.uint8)
    centers = np.array([(500, 500), (1210, 610), (1900, 420)])
    for center in centers.tolist():
        cv2.circle(is_core, center, 190, (1,), cv2.FILLED)  # 0.19 mm across
    tiles = score_slide(tmp_path, np.where(is_core[..., None], pixels, 242).astype(np.uint8))
    assert tiles.is_kept.all()
    assert (np.linalg.norm(tiles.centers[None] - centers[:, None], axis=2).min(axis=1) < 160).all()


@pytest.mark.parametrize("name", ["regions/A03_region3.svs", "slides/cmu-1-small-region.svs"])
def test_real_tissue_is_kept_at_any_brightness_and_left_out_if_blurred(real_data, tmp_path, name):
    with openslide.OpenSlide(real_data / name) as slide:
        pixels = np.asarray(slide.read_region((0, 0), 0, (2200, 2200)).convert("RGB"))
    tiles = score_slide(tmp_path, pixels)
    assert tiles.is_kept.mean() > 0.97
    brighter = score_slide(tmp_path, cv2.convertScaleAbs(pixels, alpha=1.08))
    assert brighter.is_kept.sum() == pytest.approx(tiles.is_kept.sum(), rel=0.05)
    assert score_slide(tmp_path, cv2.GaussianBlur(pixels, (0, 0), 5)).is_kept.mean() < 0.05
