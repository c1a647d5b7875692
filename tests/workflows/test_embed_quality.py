"""`embed` scores each tile, leaves out the unusable ones, and follows the user's masks."""

import logging
import re

import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image
from support import artifacts, slides
from support.embedding import load_tiny_config, run_embed

import bach_jax
from bach_jax.core.errors import InputError
from bach_jax.features.bag_dataset import create_feature_input
from bach_jax.features.bag_files import open_bag
from bach_jax.features.usable_tiles import select_usable_tiles
from bach_jax.workflows.embed import EmbedOptions

OPTIONS = EmbedOptions(tile_mpp=0.5, tile_size=224)


def write_slide(path, blurred_from=None):
    """It has 6 columns of 3 tiles, from x = 224."""
    pixels = artifacts.draw_slide(["cells"] * 2)
    return slides.write_svs(
        path, pixels if blurred_from is None else artifacts.blur_columns(pixels, blurred_from, 6)
    )


def test_unusable_tiles_are_counted_and_the_worst_slides_come_first(tmp_path, caplog):
    caplog.set_level(logging.INFO, "bach_jax")
    for name, start in {"a <b>": None, "half": 896, "whole": 0, "edge": 1344}.items():
        write_slide(tmp_path / f"slides/{name}.svs", start)
    slides.write_svs(tmp_path / "slides/glass.svs", np.full((512, 512, 3), 242, np.uint8))
    with pytest.raises(
        InputError, match=r"whole\.svs has no usable tile: 18 blurred.*exclude_tiles"
    ):
        run_embed([tmp_path / "slides"], tmp_path / "out", OPTIONS)
    levels = {record.message: record.levelname for record in caplog.records}
    assert [level for text, level in levels.items() if "Left out" in text] == ["INFO", "WARNING"]
    assert re.search(r"Left out 9 of 18 tiles of .*half\.svs: 9 blurred", caplog.text)

    with h5py.File(tmp_path / "out/half.h5") as file:
        assert file["coords"][:, 0].max() == 672
        scores = {name: values[:].round().tolist() for name, values in file["quality"].items()}
    assert scores == {"tissue": [1] * 9, "blur": [0] * 9, "pen": [0] * 9, "fold": [0] * 9}
    names = re.findall("<figcaption><b>(.*?)</b>", (tmp_path / "out/quality.html").read_text())
    assert names == ["glass", "whole", "half", "edge", "a &lt;b&gt;"]


def test_kept_tiles_are_left_out_when_the_file_is_read(tmp_path):
    path = write_slide(tmp_path / "a.svs", 896)
    (output,) = run_embed([path], tmp_path / "out", OPTIONS)
    expected = open_bag(output).read()
    run_embed([path], tmp_path / "out", OPTIONS, data__exclude_tiles="none")
    file = open_bag(output)
    assert file.tile_count == 18
    model_input = create_feature_input(file, "")._replace(rows=file)
    assert len(select_usable_tiles(model_input, file, ["pen"], True).centers) == 18
    selected = select_usable_tiles(model_input, file, ["blur"], True)
    np.testing.assert_allclose(selected.rows.read(), expected, atol=1e-5)
    assert selected.blurred_fraction == pytest.approx(0.5, abs=0.02)


def test_mask_selects_the_tiles_and_an_edited_one_is_applied(tmp_path):
    write_slide(tmp_path / "slides/a.svs")
    for column in (2, 5):
        mask = np.zeros((5, 8), bool)
        mask[:2, column] = True  # one tile is glass
        Image.fromarray(mask).resize((80, 50)).save(tmp_path / "slides/a_mask.png")
        (output,) = run_embed(
            [tmp_path / "slides"], tmp_path / "out", OPTIONS, data__masks=tmp_path / "slides"
        )
        assert (open_bag(output).coords() / 224).tolist() == [[column, 0], [column, 1]]


def test_damaged_tiles_are_left_out(tmp_path, caplog):
    caplog.set_level(logging.INFO, "bach_jax")
    path = write_slide(tmp_path / "a.svs")
    with tifffile.TiffFile(path) as tiff:
        start = tiff.pages[0].dataoffsets[9]  # from 240 to 480 on both axes
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(50))
    bag = bach_jax.embed(path, load_tiny_config(crops__size=120), tile_mpp=0.5, tile_size=224)
    assert len(bag.features) == len(bag.coords) == len(bag.quality.blur) == 14
    assert "4 damaged" in caplog.text


def test_another_page_is_not_replaced(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/quality.html").write_text("notes")
    with pytest.raises(InputError, match=r"quality\.html would be lost"):
        run_embed([write_slide(tmp_path / "a.svs")], tmp_path / "out", OPTIONS)
    assert (tmp_path / "out/quality.html").read_text() == "notes"
