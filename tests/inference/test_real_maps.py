"""`quick`, trained on a quarter of the real ROIs, on real slides and on copies with artifacts."""

import json

import cv2
import numpy as np
import openslide
import pytest
from support import slides

import bach_jax
from bach_jax.cohorts.cohort import read_cohort
from bach_jax.cohorts.slide_labels import get_point_labels

MPP = "0.4667"


@pytest.fixture(scope="module")
def run(real_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("real")
    paths = sorted((real_data / "bach").glob("*/*.jpg"))[::4]
    rows = [f"{path},{path.parent.name}\n" for path in paths]
    (directory / "t.csv").write_text("".join(["path,label\n", *rows]))
    settings = {
        "data.root": directory / "t.csv",
        "split.by": "image",
        "split.folds": 8,
        "split.fold": 0,
    }
    try:
        with pytest.MonkeyPatch.context() as patch:  # no test here reads the page
            patch.setattr("bach_jax.reports.run_report._write_page", lambda *_, **__: None)
            return bach_jax.train(bach_jax.load_config("quick", settings), directory / "run").path
    except bach_jax.InputError as error:
        if "Cannot fetch" not in str(error):
            raise
        pytest.skip("Hugging Face is out of reach")


def read_region_pixels(real_data, region, box):
    with openslide.OpenSlide(real_data / f"regions/A03_region{region}.svs") as slide:
        return np.array(slide.read_region(box[:2], 0, box[2:]).convert("RGB"))


def test_the_map_follows_the_lesion_and_names_it(run, real_data, tmp_path):
    labels = read_cohort(real_data / "regions").samples[0].slide_labels
    prediction = bach_jax.load(run).predict(labels.path)
    labels_at_centers, is_normal = (
        get_point_labels(prediction.centres, labels),
        prediction.windows.argmax(axis=1) == 0,
    )
    assert np.diff(np.unique(prediction.centres[:, 0])).min() * float(MPP) <= 60
    assert is_normal[labels_at_centers == "Normal"].mean() > 0.95
    assert is_normal[labels_at_centers == "InSitu"].mean() < 0.4

    (row,) = bach_jax.predict(run, labels.path, tmp_path).itertuples()
    features = json.loads(next(tmp_path.glob("*.geojson")).read_text())["features"]
    deciding = [
        f["properties"] for f in features if f["properties"]["measurements"]["Deciding region"]
    ]
    assert [item["name"] for item in deciding] == [row.deciding_region]
    assert row.deciding_region in (tmp_path / f"{labels.path.stem}.html").read_text()


def test_the_rim_of_a_tumor_is_not_benign(run, real_data):
    path = real_data / "regions/A03_region8.svs"
    counts = np.bincount(bach_jax.load(run).predict(path).windows.argmax(axis=1))
    assert counts[1] < 0.15 * counts[3]


def test_sharp_stroma_and_fat_are_not_flagged_as_blurred(run, real_data, tmp_path):
    pixels = read_region_pixels(real_data, 2, (0, 0, 3000, 1000))
    prediction = bach_jax.load(run).predict(slides.write_svs(tmp_path / "a.svs", pixels, MPP))
    assert "blurred" not in prediction.review_flags


@pytest.mark.parametrize("artifact", ["clean", "inked", "folded"])
def test_a_slide_with_no_epithelium_has_no_lesion(run, real_data, tmp_path, artifact):
    stroma = read_region_pixels(real_data, 3, (1400, 3650, 3000, 900))
    pixels = np.vstack([stroma, stroma[::-1], stroma])
    if artifact == "inked":
        specks = cv2.GaussianBlur(np.random.default_rng(0).normal(size=(500, 3000)), (0, 0), 4)
        pixels[:500][specks > 0.04] = (35, 40, 30)
    if artifact == "folded":
        layers = [stroma[:300, ::-1], stroma[150:450]]
        pixels[100:400] = pixels[100:400] * np.prod(np.array(layers) / 255, axis=0)
    prediction = bach_jax.load(run).predict(slides.write_svs(tmp_path / "a.svs", pixels, MPP))
    assert prediction.label == "Normal"
    assert np.mean(prediction.windows.argmax(axis=1) > 0) < 0.03


def test_a_blurred_tumor_is_left_out_and_is_flagged(run, real_data, tmp_path):
    pixels = read_region_pixels(real_data, 8, (2000, 0, 3000, 2500))
    pixels[:, :2000] = cv2.GaussianBlur(pixels[:, :2000], (0, 0), 10)
    prediction = bach_jax.load(run).predict(slides.write_svs(tmp_path / "a.svs", pixels, MPP))
    assert np.mean(prediction.centres[:, 0] < 1850) < 0.02
    assert prediction.review == "blurred"


def test_blurred_tissue_belongs_to_no_class(run, real_data, tmp_path):
    pixels = read_region_pixels(real_data, 8, (2000, 0, 3000, 2500))
    slides.write_svs(tmp_path / "in/sharp.svs", pixels, MPP)
    slides.write_svs(tmp_path / "in/blurred.svs", cv2.GaussianBlur(pixels, (0, 0), 10), MPP)
    table = bach_jax.predict(run, tmp_path / "in", tmp_path / "out")
    blurred, sharp = table.filter(regex="^area_mm2_").sum(axis=1)
    assert table.blurred_mm2[1] < 0.03 * sharp
    assert table.blurred_mm2[0] > blurred


@pytest.mark.parametrize("name", ["mil", "demo"])
def test_every_method_flags_a_blurred_slide(real_data, cohort, tmp_path, name, without_page):
    settings = {"data.root": cohort, "data.mpp": 0.5, "train.steps": 2}
    settings |= {"split.by": "image", "split.fold": 0}
    if name == "mil":
        settings |= {"model.backbone": "tiny", "model.weights": "none", "train.members": 1}
        settings |= {"crops.fields": 256, "crops.stride": 256, "crops.window": 256}
        settings |= {"crops.size": 32, "model.aggregator": "mean"}
    run = bach_jax.train(bach_jax.load_config(name, settings), tmp_path / "run").path
    pixels = read_region_pixels(real_data, 8, (2000, 0, 3000, 2500))
    paths = [
        slides.write_svs(tmp_path / f"{index}.svs", item, MPP)
        for index, item in enumerate((pixels, cv2.GaussianBlur(pixels, (0, 0), 10)))
    ]
    assert [item.review == "blurred" for item in bach_jax.load(run).predict(paths)] == [False, True]


def test_in_fat_a_small_nest_is_the_only_voter(run, real_data, tmp_path):
    fat = read_region_pixels(real_data, 3, (3600, 0, 1400, 1000))
    pixels = np.ascontiguousarray(np.tile(fat, (2, 2, 1)))
    inside = np.hypot(*(np.indices((300, 300)) - 150)) < 150  # 140 µm across
    pixels[800:1100, 1200:1500][inside] = read_region_pixels(real_data, 8, (2000, 3000, 300, 300))[
        inside
    ]
    prediction = bach_jax.load(run).predict(slides.write_svs(tmp_path / "a.svs", pixels, MPP))
    voting_centers = prediction.centres[prediction.fold_scores[0].weights > 0.5]
    assert len(voting_centers)
    assert np.abs(voting_centers - (1350, 950)).max() < 250


def test_another_labs_images_are_unfamiliar_and_this_labs_are_not(run, real_data):
    predictor = bach_jax.load(run)
    reference = predictor.predict(sorted((real_data / "breakhis").glob("*/*.jpg"))[::20], mpp=0.9)
    actual = predictor.predict(sorted((real_data / "bach").glob("*/*.jpg"))[1::12])
    assert np.mean([bool(item.review) for item in reference]) > 0.8
    assert np.mean([item.review == "unfamiliar" for item in actual]) < 0.15
