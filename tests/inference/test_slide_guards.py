"""A slide's areas count tissue only, and every method flags what it cannot judge."""

import numpy as np
import pytest
from support import artifacts, slides
from support.common import create_quick_config

import bach_jax


def write_cores(path, diameter, is_cropped):
    """Six discs of tissue at 0.5 µm/px. Returns their area in mm²."""
    spacing = diameter + (0 if is_cropped else 170)
    rows, columns = np.indices((2 * spacing, 3 * spacing)) % spacing - (spacing - 1) / 2
    is_tissue = np.hypot(rows, columns) < diameter / 2
    texture = np.tile(slides.draw_tissue("nests_smooth"), (6, 6, 1))[: 2 * spacing, : 3 * spacing]
    stained = np.minimum(texture, (225, 175, 210))  # with no lumen
    slides.write_svs(path, np.where(is_tissue[..., None], stained, 243).astype(np.uint8))
    return is_tissue.sum() * 0.0005**2


@pytest.mark.parametrize(("diameter", "is_cropped"), [(700, False), (600, True)])
def test_class_areas_add_up_to_the_tissue(run, tmp_path, diameter, is_cropped):
    expected = write_cores(tmp_path / "cores.svs", diameter, is_cropped)
    table = bach_jax.predict(run.path, tmp_path / "cores.svs", tmp_path / "out")
    assert table.filter(regex="^area_mm2_").sum(axis=1)[0] == pytest.approx(expected, rel=0.03)


def test_areas_and_fractions_follow_the_mask_and_omit_blurred_tissue(run, tmp_path):
    path = slides.write_svs(
        tmp_path / "a.svs", artifacts.blur_columns(artifacts.draw_slide(["cells"] * 2), 896, 6)
    )
    block_mm2 = (672 * 0.0005) ** 2
    row = bach_jax.predict(run.path, path, tmp_path / "out").iloc[0]
    assert [row.tissue_mm2, row.blurred_mm2] == pytest.approx([block_mm2] * 2, rel=0.1)
    assert row.review == "blurred"
    assert "Flagged areas" in (tmp_path / "out/a.html").read_text()
    areas, fractions = (row.filter(regex=f"^{name}_").tolist() for name in ("area", "fraction"))
    assert fractions == pytest.approx(np.array(areas) / sum(areas), abs=1e-4)

    mask = slides.write_qupath(path, [("Tissue", slides.get_corners(224, 224, 336, 672), [])])
    (tmp_path / "masks").mkdir()
    mask.move_into(tmp_path / "masks")
    row = bach_jax.predict(run.path, path, tmp_path / "out", masks=tmp_path / "masks").iloc[0]
    assert [row.tissue_mm2, row.blurred_mm2] == pytest.approx([block_mm2 / 2, 0], rel=0.03)


@pytest.mark.parametrize("frozen", ["none", "all"])
def test_separate_windows_flag_an_unfamiliar_image(frozen, tmp_path, without_page):
    changes = {"model__frozen": frozen, "stain__method": "none", "split__fold": 0}
    config = create_quick_config("builtin:synthetic", crops__stride=128, **changes)
    predictor = bach_jax.load(bach_jax.train(config, tmp_path).path)
    pixels = slides.draw_tissue("nests_smooth")
    other_stain = (255 * (pixels / 255) ** np.array([[[2.5, 1.6, 1.2]]])).astype(np.uint8)
    predictions = predictor.predict([pixels, other_stain])
    assert ["unfamiliar" in item.review_flags for item in predictions] == [False, True]
