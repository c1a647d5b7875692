"""The tiles that a slide's page embeds."""

import base64
import io
import types

import numpy as np
from PIL import Image
from support import slides
from support.browser import PINK, PURPLE, create_stained_image

from bach_jax.images.tissue_mask import detect_tissue
from bach_jax.io.annotations import Annotations, LabeledPolygon
from bach_jax.reports.slide_tiles import render_slide_tiles


def test_tiles_of_a_core_are_read_at_its_own_location(tmp_path):
    path = slides.write_svs(tmp_path / "a.svs", create_stained_image((1024, 512, 128, 128)))
    ring = np.array(slides.get_corners(896, 384, 384, 384), float)
    tissue = detect_tissue(path, 0.5, 0.5, core=Annotations([LabeledPolygon("A", ring)], True))
    slide_map = types.SimpleNamespace(tissue=tissue, centers=np.array([[192.0, 192]]), stride=64)
    (_, tile), _ = render_slide_tiles(slide_map, slide_map.centers)
    assert tile["box"] == [0, 0, 384, 384]
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(tile["url"].partition(",")[2]))))
    np.testing.assert_allclose(pixels[[64, 192], [64, 192]], [PINK, PURPLE], atol=6)
