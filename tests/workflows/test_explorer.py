import io
import os
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image
from sklearn.neighbors import NearestNeighbors
from support import slides
from support.cohort_files import write_table
from support.common import read_csv
from support.embedding import run_embed
from support.explorer_cohort import (
    COORDS,
    TILE_SIZE,
    draw_slide,
    get_colors,
    write_cohort,
    write_features,
)

import bach_jax
from bach_jax import InputError
from bach_jax.core.cache.eviction import list_items
from bach_jax.core.cache.layout import get_cache_root
from bach_jax.features import neighbor_index, projection
from bach_jax.workflows.explore import create_routes
from bach_jax.workflows.explorer import Explorer
from bach_jax.workflows.local_server import create_app


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("explorer"))


@pytest.fixture(scope="module")
def explorer(inputs):
    return bach_jax.open_features(**inputs)


def check_recall(explorer, query_count=30):
    features = np.concatenate([file.read() for file in explorer.index.files])
    queries = np.random.default_rng(0).choice(len(features), query_count)
    search = NearestNeighbors(metric="cosine").fit(features.astype(float))
    recalls = []
    for query, distances, reference in zip(
        queries, *search.kneighbors(features[queries], 25), strict=True
    ):
        tile_ids, similarities = explorer.search(*explorer.index.locate_tiles(query), 24, "all")
        recalls.append(np.isin(tile_ids, reference[1:]).mean())
        np.testing.assert_allclose(similarities, 1 - distances[1:], atol=0.003)
    assert np.mean(recalls) > 0.98


@pytest.mark.parametrize("offset", [0, 50], ids=["isotropic", "nearly_parallel"])
def test_neighbors_match_an_exact_search(tmp_path, monkeypatch, offset):
    monkeypatch.setattr(neighbor_index, "_BLOCK_VALUES", 96 * 70)
    for seed, count in enumerate([1, 70, 141, 900]):
        features = np.random.default_rng(seed).standard_normal((count, 96)) + offset
        write_features(tmp_path / f"{seed}.h5", features * (seed + 1))
    check_recall(Explorer(tmp_path))


def test_tcga_separates_by_site_more_than_by_subtype(real_data):
    if not (real_data / "tcga").is_dir():
        pytest.skip("BACH_JAX_TEST_DATA has no tcga/")
    explorer = Explorer(real_data / "tcga/brca", real_data / "tcga/brca.csv")
    assert explorer.describe_separation().startswith("The slides separate more by site")
    check_recall(explorer, 10)


def test_the_scope_excludes_the_slide_or_the_patient(explorer):
    def list_slides(scope):
        return explorer.find_neighbors("s0", 1, 1000, scope)["slide"].value_counts()

    assert list_slides("all")["s0"] == len(COORDS) - 1
    assert set(explorer.names) - set(list_slides("other_slides").index) == {"s0"}
    assert set(explorer.names) - set(list_slides("other_patients").index) == {"s0", "s1"}
    neighbors = explorer.find_neighbors("s0", 1)
    assert set(neighbors["hospital"]) == {"A"} and neighbors["similarity"].is_monotonic_decreasing


def test_the_maps_and_the_scores_show_the_hospital(explorer):
    for table in (explorer.compute_slide_map(), explorer.compute_tile_map()):
        nearest = NearestNeighbors().fit(table[["map_x", "map_y"]]).kneighbors(n_neighbors=1)[1]
        assert list(table["hospital"][nearest[:, 0]]) == list(table["hospital"])
    np.testing.assert_array_equal(table[["x", "y"]], COORDS[table["tile"]])
    assert table["age"].isna().sum() == 2 * len(COORDS) and table["age"].max() == 41
    scores = explorer.compute_separation()["score"]
    assert scores["hospital"] == pytest.approx(1) and scores["label"] < 0.1
    assert "more by hospital (1.00) than by label" in explorer.describe_separation()


@pytest.mark.parametrize("seed", range(10))
def test_the_sample_is_seeded_and_even_across_slides(seed):
    rng = np.random.default_rng(seed)
    counts, size = rng.integers(1, 60, 20), int(rng.integers(1, 800))
    tile_ids = projection.sample_tiles(counts, size, seed)
    np.testing.assert_array_equal(tile_ids, projection.sample_tiles(counts, size, seed))
    assert len(set(tile_ids)) == len(tile_ids) == min(size, counts.sum())
    sampled = np.bincount(np.repeat(np.arange(20), counts)[tile_ids], minlength=20)
    assert (sampled >= np.minimum(counts, sampled.max() - 1)).all()


@pytest.mark.parametrize(
    "features", [np.ones((1, 4)), np.ones((40, 4)), np.eye(2), [[1], [-1]] * 20]
)
def test_degenerate_features_have_a_finite_map(tmp_path, features):
    write_features(tmp_path / "a.h5", features)
    explorer = Explorer(tmp_path)
    assert np.isfinite([*explorer.project_tiles(), *explorer.project_slides()]).all()
    assert explorer.find_neighbors("a", 0).empty


def test_unusable_files_are_named_and_the_others_open(tmp_path, inputs, caplog):
    directory = shutil.copytree(inputs["features"], tmp_path / "features")
    (directory / "s0.h5").write_bytes(b"truncated")
    write_features(directory / "s1.h5", np.full((6, 16), np.nan))
    write_features(directory / "s2.h5", np.ones((6, 5)))
    explorer = Explorer(directory, inputs["table"], inputs["slides"])
    assert explorer.names == [f"s{index}" for index in range(3, 24)]
    assert all(f"s{index}.h5" in caplog.text for index in range(3)) and len(explorer.errors) == 3
    assert explorer.compute_slide_map()["patient"][0] == "p1"
    assert (explorer.read_tile("s3", 4) == get_colors(3)[4]).all()


def test_the_cache_is_reused_and_follows_changes(tmp_path, monkeypatch):
    for seed in range(3):
        write_features(tmp_path / f"{seed}.h5", np.eye(4) + seed)
    first = Explorer(tmp_path)
    expected, paths = first.compute_tile_map(), list(first.index.cache.path.glob("*.index"))
    with monkeypatch.context() as patch:
        patch.setattr(neighbor_index, "check_bag", None)
        patch.setattr(projection, "project_vectors", None)
        assert Explorer(tmp_path).compute_tile_map().equals(expected)

    os.truncate(paths[0], 10)
    assert Explorer(tmp_path).find_neighbors("0", 0).equals(first.find_neighbors("0", 0))
    status = (tmp_path / "2.h5").stat()
    write_features(tmp_path / "2.h5", np.eye(4))
    os.utime(tmp_path / "2.h5", ns=(status.st_atime_ns, status.st_mtime_ns))
    changed = Explorer(tmp_path)
    assert changed.find_neighbors("0", 0)["similarity"][0] == pytest.approx(1, abs=0.01)
    assert not changed.compute_tile_map().equals(expected)
    (item,) = [x for x in list_items(get_cache_root()) if paths[0].parent.match(x.entry_name)]
    assert sum(file.path.endswith(".index") for file in item.files) == 3


def test_a_table_of_patients_is_joined(tmp_path):
    for name in ("TCGA-A2-0001-01Z-00-DX1.AB", "TCGA-A2-0001-01Z-00-DX2.CD", "TCGA-B1-0002-01Z"):
        write_features(tmp_path / f"features/{name}.h5", np.eye(2))
    rows = [["case_id", "stage", "x"], ["TCGA-A2-0001", "II", 1], ["TCGA-B1-0002", "[Unknown]", 2]]
    path = write_table(tmp_path / "patients.tsv", rows, "\t")
    for option in ("table", "clinical"):
        table = Explorer(tmp_path / "features", **{option: path}).compute_tile_map()[::2]
        assert list(table["stage"].fillna("")) == ["II", "II", ""]
        assert list(table["x (table)"]) == ["1", "1", "2"]


def test_rows_and_files_need_not_all_match(tmp_path, inputs, caplog):
    rows = [["path", "grade"], [inputs["slides"] / "s1.svs", "Low"], ["s2.svs", "LOW"], ["z", ""]]
    explorer = Explorer(inputs["features"], write_table(tmp_path / "t.csv", rows), target="Grade")
    assert list(explorer.compute_slide_map()["grade"].fillna("")[:4]) == ["", "Low", "Low", ""]
    assert "1 rows" in caplog.text and "22 feature files have no row" in caplog.text
    assert (explorer.read_tile("s1", 0) == get_colors(1)[0]).all()
    with pytest.raises(InputError, match="s2 has no slide"):
        explorer.read_tile("s2", 0)
    with pytest.raises(InputError, match="patient of some slides is unknown"):
        explorer.find_neighbors("s1", 0, scope="other_patients")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": "absent"}, "not a directory"),
        ({"features": "."}, "no usable .h5"),
        ({"table": "absent.csv"}, "--table"),
        ({"table": "other.csv"}, "No row of"),
        ({"table": "conflict.csv"}, "different labels or patients, in lines 2, 3"),
        ({"slides": "absent"}, "--slides"),
        ({"target": "grade"}, "Pass one of: label, hospital"),
        ({"sample": 0}, "--sample"),
        ({"seed": -1}, "--seed"),
    ],
)
def test_invalid_options(tmp_path, monkeypatch, inputs, options, message):
    monkeypatch.chdir(tmp_path)
    write_table(tmp_path / "other.csv", [["slide_id", "label"], ["z", "a"]])
    write_table(tmp_path / "conflict.csv", [["slide_id", "label"], ["s0", "a"], ["s0", "b"]])
    with pytest.raises(InputError, match=message):
        Explorer(**inputs | options)


def test_stamps_microns_and_an_roi_give_the_right_pixels(tmp_path):
    features, directory = np.eye(len(COORDS)), tmp_path / "features"
    write_features(directory / "a.h5", features, COORDS / 4, "feats", tile_size_um=TILE_SIZE / 4)
    slides.write_svs(tmp_path / "slides/a.svs", draw_slide(0), mpp="0.25")
    Image.new("RGB", (40, 30)).save(tmp_path / "slides/a.png")
    write_features(directory / "b.h5", features, COORDS)
    Image.fromarray(draw_slide(1)[:, :-28]).save(tmp_path / "slides/b.png")
    write_features(directory / "c.h5", features, COORDS * 10 + 5000)
    slides.write_svs(tmp_path / "slides/c.svs", draw_slide(2))
    explorer = Explorer(directory, slides=tmp_path / "slides")
    for row, color in enumerate(get_colors(0)):
        assert (explorer.read_tile("a", row) == np.full((TILE_SIZE, TILE_SIZE, 3), color)).all()
    pixels = explorer.read_tile("b", 5)
    assert (pixels[:, :100] == get_colors(1)[5]).all() and (pixels[:, 100:] == 255).all()
    with pytest.raises(InputError, match="has tiles outside"):
        explorer.read_tile("c", 0)


def test_files_of_embed_find_their_slides_and_refuse_another(tmp_path):
    pixels = slides.draw_section()
    path = slides.write_svs(tmp_path / "scans/tumor/a [1].svs", pixels)
    slides.write_svs(tmp_path / "other/tumor/a [1].svs", pixels[::-1])
    run_embed([tmp_path / "scans"], tmp_path / "features")
    path = (tmp_path / "scans").rename(tmp_path / "renamed") / path.relative_to(tmp_path / "scans")
    explorer = Explorer(tmp_path / "features")
    assert explorer.image_paths == [path]
    x, y = explorer.index.files[0].coords()[3]
    assert (explorer.read_tile("a [1]", 3) == pixels[y : y + 96, x : x + 96]).all()
    with pytest.raises(InputError, match="is not the image"):
        Explorer(tmp_path / "features", slides=tmp_path / "other").read_tile("a [1]", 3)
    with pytest.raises(InputError, match="bach-jax explore"):
        bach_jax.view(tmp_path / "features")


def test_export_writes_each_tile_and_replaces_nothing(tmp_path, monkeypatch, explorer):
    neighbors = explorer.find_neighbors("s0", 0, 5)
    explorer.export(neighbors, tmp_path / "out")
    rows = read_csv(tmp_path / "out/selection.csv")
    assert [row["slide"] for row in rows] == list(neighbors["slide"])
    for row in rows:
        pixels, tile = np.asarray(Image.open(tmp_path / "out" / row["image"])), int(row["tile"])
        assert (pixels == get_colors(int(row["slide"][1:]))[tile]).all()
        assert [int(row["x"]), int(row["y"])] == list(COORDS[tile])
        assert row["'=note"] == "'=1+1" and float(row["similarity"]) > 0.9
    with pytest.raises(InputError, match="not an empty directory"):
        explorer.export(neighbors, tmp_path / "out")
    monkeypatch.setattr("bach_jax.workflows.explorer.MAX_EXPORTED_IMAGES", 4)
    with pytest.raises(InputError, match="limit is 4"):
        explorer.export(neighbors, tmp_path / "large")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_export_without_coords_has_overviews_and_explains_missing_tiles(tmp_path):
    write_features(tmp_path / "features/=a b.h5", np.eye(2))
    slides.write_svs(tmp_path / "slides/=a b.svs", draw_slide(0))
    explorer = Explorer(tmp_path / "features", slides=tmp_path / "slides")
    explorer.export(explorer.compute_slide_map(), tmp_path / "slide")
    (row,) = read_csv(tmp_path / "slide/selection.csv")
    assert (row["slide"], row["image"]) == ("'=a b", "images/0001__a_b.png")
    assert (np.asarray(Image.open(tmp_path / "slide" / row["image"])) == draw_slide(0)).all()
    explorer.export(explorer.compute_tile_map(), tmp_path / "tiles")
    row = read_csv(tmp_path / "tiles/selection.csv")[0]
    assert "no coords" in row["image_error"] and row["x"] == ""


def test_the_server_validates_requests(explorer):
    client = create_app(create_routes(explorer), "token").test_client()
    for path in ("slides/24/0.jpg", "slides/0/6.jpg", "columns/99", ".pages/x/slide.json"):
        assert client.get(f"/token/{path}").status_code == 404
    assert client.get("/token/slides/0/0/neighbors/some").status_code == 409
    for body in ([], {"slides": 0}, {"slides": [0], "rows": []}, {"slides": ["a"]}):
        assert client.post("/token/export", json=body).status_code == 409
    assert client.post("/token/export", json={"slides": [-1]}).status_code == 404
    response = client.post("/token/export", json={"slides": [2], "rows": [3]})
    names = zipfile.ZipFile(io.BytesIO(response.data)).namelist()
    assert names == ["images/0001_s2_tile3.png", "selection.csv"]
