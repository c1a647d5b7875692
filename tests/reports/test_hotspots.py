"""The review priority of the index, a slide's hotspots, and the grids of heat maps."""

import dataclasses
import json

import numpy as np
import pytest
from support import slides
from support.browser import PURPLE, create_stained_image
from support.detector import create_darkness_detector

from bach_jax.config.settings import Settings
from bach_jax.images.crops import CropGeometry
from bach_jax.images.scale import Scale
from bach_jax.inference.review import REVIEW_FLAGS
from bach_jax.inference.scores import Scores
from bach_jax.inference.slides import SlideMap, map_slide
from bach_jax.io import bach
from bach_jax.reports import hotspots
from bach_jax.reports.colors import get_class_colors
from bach_jax.reports.previews import _create_image_grid, _create_tile_grid
from bach_jax.reports.priority import FLAG_DESCRIPTIONS, ReviewPriority
from bach_jax.reports.slide_tables import write_regions
from bach_jax.tasks import create_task


def map_test_slide(path, pixels):
    slide = slides.write_svs(path / "a.svs", pixels, "1")
    return map_slide(create_darkness_detector(bach.CLASSES), slide, Scale(1, "file"))


def replace_windows(slide_map, windows, centers=None):
    centers = slide_map.centers if centers is None else centers
    prediction = dataclasses.replace(
        slide_map.prediction, fold_scores=[Scores(windows)], centres=centers
    )
    return dataclasses.replace(slide_map, centers=centers, windows=windows, prediction=prediction)


def test_hotspots_exclude_background_blood_and_ink(tmp_path):
    """They are excluded even where the model gives them the highest probability."""
    pixels = create_stained_image((0, 0, 384, 512), size=(1536, 512))
    pixels[:, 512:832] = (205, 50, 100)  # blood
    pixels[np.arange(512) % 48 < 16, 512:832] = (225, 110, 150)
    pixels[:, 832:1152] = PURPLE
    pixels[np.arange(512) % 64 < 12, 832:1152] = (20, 90, 40)  # lines of ink
    pixels[:, 1152:] = slides.GLASS
    pixels[np.arange(512) % 32 < 8, 1152:] = PURPLE  # sparse tissue
    slide_map = map_test_slide(tmp_path, pixels)
    xs = slide_map.centers[:, 0]
    assert np.histogram(xs, (512, 832, 1152, 1536))[0].all()

    invasive = np.where(xs < 384, 0.6, 0.99)
    windows = np.column_stack([1 - invasive, 0 * xs, 0 * xs, invasive])
    _, selected = hotspots.select_hotspots(replace_windows(slide_map, windows))
    assert selected and all(xs[hotspot.window] < 512 for hotspot in selected)
    assert (
        hotspots.select_hotspots(replace_windows(slide_map, np.eye(4)[(0 * xs).astype(int)]))[1]
        == []
    )


def test_hotspots_include_a_second_focus_beside_a_large_lesion(tmp_path):
    slide_map = map_test_slide(
        tmp_path, create_stained_image((0, 0, 1024, 1024), (1280, 384, 160, 160))
    )
    _, selected = hotspots.select_hotspots(slide_map)
    assert {bool(slide_map.centers[hotspot.window, 0] > 1200) for hotspot in selected} == {
        False,
        True,
    }


def test_writing_regions_is_linear_in_their_number(tmp_path, monkeypatch):
    """Properties that scan every window are read equally often for any number of regions."""
    slide_map = map_test_slide(tmp_path, create_stained_image(size=(1024, 1024)))
    get_origin, reads = SlideMap.grid_origin.fget, []
    counting_property = property(lambda self: reads.append(1) or get_origin(self))
    monkeypatch.setattr(SlideMap, "grid_origin", counting_property)
    counts = []
    for grid_size in (4, 24):
        cells = np.argwhere(np.ones((grid_size, grid_size)))
        checkerboard = replace_windows(
            slide_map, np.eye(4)[cells.sum(axis=1) % 2], (cells + 1) * slide_map.stride
        )
        reads.clear()
        write_regions(tmp_path / "a.geojson", checkerboard)
        counts.append(len(reads))
        assert len(json.loads((tmp_path / "a.geojson").read_text())["features"]) == grid_size**2
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("classes", "rows"),
    [
        (
            bach.CLASSES,
            [
                ([0.2, 0.2, 0.2, 0.4], "uncertain"),
                ([0, 0, 0.99, 0.01], ""),
                ([0, 0, 0, 1], "blank"),
                ([1, 0, 0, 0], "mixed"),
                ([0.1, 0.6, 0.3, 0], ""),
                ([0.9, 0, 0, 0.1], ""),
            ],
        ),
        (("benign", "Malignant"), [([0.1, 0.9], ""), ([0.9, 0.1], "blurred"), ([0.7, 0.3], "")]),
        (("ductal", "lobular"), [([1, 0], "blurred"), ([0.3, 0.7], ""), ([0.9, 0.1], "")]),
    ],
)
def test_review_priority_order(classes, rows):
    task = create_task(Settings.from_flat({}), classes)
    rows = [{**task.format_prediction(np.array(p), None), "review": flag} for p, flag in rows]
    reversed_rows = rows[::-1]
    assert sorted(reversed_rows, key=ReviewPriority(classes), reverse=True) == rows


def test_every_review_flag_has_a_description():
    assert tuple(FLAG_DESCRIPTIONS) == REVIEW_FLAGS


def test_class_colors_are_fixed_for_bach_and_distinct():
    assert get_class_colors(["invasive", "Normal"]) == get_class_colors(bach.CLASSES)[::-3]
    assert len(set(map(tuple, get_class_colors([str(n) for n in range(30)])))) == 30


@pytest.mark.parametrize("seed", range(10))
def test_tile_grid_keeps_the_highest_evidence_in_each_cell(seed):
    rng = np.random.default_rng(seed)
    centers = rng.integers(0, 10 ** rng.integers(2, 6), (rng.integers(2, 3000), 2))
    evidence = rng.random(len(centers))
    window_indices, origin, (cell_size, _) = _create_tile_grid(centers, evidence)
    assert max(window_indices.shape) <= 202
    columns, rows = np.floor((centers - origin) / cell_size + 1e-9).astype(int).T
    assert (window_indices[rows, columns] >= 0).all()
    assert (evidence[window_indices[rows, columns]] >= evidence).all()


@pytest.mark.parametrize("seed", range(10))
def test_image_grid_assigns_each_pixel_to_the_nearest_window(seed):
    rng = np.random.default_rng(seed)
    image_size = (1026, 1500) if seed == 0 else tuple(rng.integers(1600, 4000, 2).tolist())
    centers = CropGeometry(
        (1024,), 224, "", 512, 1024, 1, is_dense=seed % 2 == 0
    ).compute_window_centers(image_size, 1)
    window_indices, origin, cell_size = _create_image_grid(centers, image_size)
    assert window_indices.size <= 9 * len(centers)
    points = rng.random((200, 2)) * image_size
    columns, rows = ((points - origin) // cell_size).astype(int).T
    nearest = np.linalg.norm(points[:, None] - centers, axis=2).argmin(axis=1)
    np.testing.assert_array_equal(window_indices[rows, columns], nearest)
