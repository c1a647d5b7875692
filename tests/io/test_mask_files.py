"""The user's own tissue masks, and named polygons."""

import json

import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image
from support import slides

from bach_jax.core.errors import InputError
from bach_jax.io.annotation_files import find_annotations
from bach_jax.io.annotations import LabeledPolygon, read_named_polygons
from bach_jax.io.mask_files import MaskFiles, exclude_masks, rasterize_polygons, read_mask

SIZE, SHAPE = (512, 256), (128, 64)
RING, HOLE = slides.get_corners(64, 32, 256, 192), slides.get_corners(128, 96, 64, 64)
EXPECTED = np.zeros(SHAPE[::-1], bool)
EXPECTED[8:56, 16:80], EXPECTED[24:40, 32:48] = True, False


@pytest.fixture
def slide(tmp_path):
    return slides.write_svs(tmp_path / "slides/a.svs", np.full((256, 512, 3), 200, np.uint8))


def write_features(path, *features):
    items = [
        {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": rings}, "properties": p}
        for rings, p in features
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"type": "FeatureCollection", "features": items}))
    return path


WRITERS = {
    "contours_geojson/a.geojson": lambda path: write_features(
        path, ([RING, HOLE], {"tissue_id": 0})
    ),
    "a.geojson": lambda path: write_features(
        path,
        ([RING], {"classification": {"name": "Region*"}}),
        ([HOLE], {"classification": {"name": "Ignore*"}}),
    ),
    "a.xml": lambda path: slides.write_asap(path, [("Tissue", RING, [HOLE])]),
    "a.png": lambda path: Image.fromarray(EXPECTED).save(path),
    "A_mask.png": lambda path: Image.fromarray(EXPECTED.view(np.uint8)).resize(SIZE, 0).save(path),
    "a.svs_mask_use.png": lambda path: Image.fromarray(EXPECTED).convert("RGBA").save(path),
    "a.jpg": lambda path: Image.fromarray(EXPECTED).convert("RGB").save(path),
    "a_mask.tif": lambda path: tifffile.imwrite(path, EXPECTED * np.uint16(2), tile=(32, 32)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_mask(tmp_path, slide, name):
    (tmp_path / "masks/thumbnails").mkdir(parents=True)
    if "contours" in name:
        Image.new("RGB", SHAPE).save(tmp_path / "masks/thumbnails/a.jpg")
    WRITERS[name](tmp_path / "masks" / name)
    path = MaskFiles(tmp_path / "masks").find_mask(slide)
    np.testing.assert_array_equal(read_mask(path, slide, (0, 0), SIZE, SHAPE), EXPECTED)
    part = read_mask(path, slide, (128, 64), (256, 128), (64, 32))
    np.testing.assert_array_equal(part, EXPECTED[16:48, 32:96])
    assert exclude_masks([path, slide], tmp_path / "masks") == [slide]


@pytest.mark.parametrize("seed", range(5))
def test_rasterized_polygon_agrees_with_shapely(seed):
    rng = np.random.default_rng(seed)
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    ring = rng.uniform(80, 300, (12, 1)) * np.column_stack([np.cos(angles), np.sin(angles)]) + 200
    offset, scale = rng.uniform(-50, 50, 2), rng.uniform(0.2, 0.5)
    actual = rasterize_polygons([LabeledPolygon("", ring)], offset, scale, SHAPE)
    points = (np.indices(SHAPE).T + 0.5) / scale + offset[None, None]
    np.testing.assert_array_equal(
        actual, shapely.contains_xy(shapely.Polygon(ring), points[..., 0], points[..., 1])
    )


def test_unusable_masks_are_refused(tmp_path, slide):
    with pytest.raises(InputError, match="does not exist"):
        MaskFiles(tmp_path / "missing")
    with pytest.raises(InputError, match=r"no mask for .*a\.svs"):
        MaskFiles(tmp_path).find_mask(slide)
    Image.new("L", (64, 64), 1).save(tmp_path / "a.png")
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 128), dtype="u1")).save(
        tmp_path / "a.bmp"
    )
    (tmp_path / "a.tif").write_text("text")
    for name, message in {
        "png": "not the shape",
        "bmp": "not a mask",
        "tif": "cannot be read",
    }.items():
        with pytest.raises(InputError, match=message):
            read_mask(tmp_path / f"a.{name}", slide, (0, 0), SIZE, SHAPE)
    with pytest.raises(InputError, match="two masks"):
        MaskFiles(tmp_path).find_mask(slide)
    with pytest.raises(InputError, match="mask of both"):
        MaskFiles(tmp_path / "a.png").check_slides([slide, tmp_path / "b.svs"])


def test_slides_of_one_name_get_the_masks_in_their_own_directories(tmp_path):
    masks = [write_features(tmp_path / f"masks/{name}/1.geojson") for name in ("tumor", "normal")]
    paths = [tmp_path / f"slides/{name}/1.svs" for name in ("tumor", "normal")]
    assert list(map(MaskFiles(tmp_path / "masks").find_mask, paths)) == masks


def test_masks_are_not_annotations(tmp_path, slide, caplog):
    contours = write_features(
        tmp_path / "job/contours_geojson/a.geojson", ([RING], {"tissue_id": 0})
    )
    assert find_annotations([slide], [contours], {}) == ({}, [])
    assert "contours_geojson holds TRIDENT's tissue contours" in caplog.text
    sibling = contours.copy(slide.with_suffix(".geojson"))
    assert find_annotations([slide], [sibling], {}) == ({}, [])
    slides.write_qupath(slide, [("Tumor", RING, [])])
    assert find_annotations([slide], [sibling], {}) == ({slide: sibling}, [])
    assert find_annotations([slide], [sibling], {}, slide.parent) == ({}, [])


def test_named_polygons_have_their_names_as_labels(tmp_path):
    path = write_features(
        tmp_path / "a.geojson",
        ([RING], {"objectType": "tmaCore", "name": "A-1"}),
        ([RING], {"objectType": "tmaCore", "name": "A-2", "isMissing": True}),
        ([RING], {"name": "7", "classification": {"name": "Tumor"}}),
        ([RING], {"classification": {"name": "Tumor"}}),
    )
    assert [polygon.label for polygon in read_named_polygons(path).polygons] == ["A-1", "7"]
