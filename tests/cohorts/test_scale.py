"""Resolving µm/px, fields of view in µm, and images that are smaller than a field of view."""

import json
import logging

import numpy as np
import pytest
import tifffile
from PIL import Image
from support import generated_images, slides
from support.common import create_quick_config, get_probabilities, read_csv

import bach_jax
from bach_jax.cohorts.cohort import read_cohort
from bach_jax.config.loading import get_explicit_keys, load_config, resolve_settings
from bach_jax.core.errors import InputError
from bach_jax.datasets.fields_of_view import fit_fields_of_view
from bach_jax.images.scale import ImageHeader, read_header, resolve_scale
from bach_jax.io.image_files import ImageFile
from bach_jax.workflows.evaluate import evaluate
from bach_jax.workflows.predict import predict
from bach_jax.workflows.train import train


def write_ome_tiff(path, pixels, mpp, unit="µm"):
    sizes = {f"PhysicalSize{a}{key}": v for a in "XY" for key, v in (("", mpp), ("Unit", unit))}
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, pixels, ome=True, photometric="rgb", metadata=sizes)
    return path


def create_tiff_writer(**options):
    return lambda path, pixels: tifffile.imwrite(path, pixels, photometric="rgb", **options)


def create_pillow_writer(dpi):
    return lambda path, pixels: generated_images.save_image(path, pixels, dpi=(dpi, dpi))


@pytest.mark.parametrize(
    ("name", "write", "expected"),
    [
        ("a.ome.tif", lambda path, pixels: write_ome_tiff(path, pixels, 0.25), 0.25),
        ("a.tif", lambda path, pixels: write_ome_tiff(path, pixels, 250, "nm"), 0.25),
        (
            "a.tif",
            create_tiff_writer(resolution=(40_000, 40_000), resolutionunit="CENTIMETER"),
            0.25,
        ),
        (
            "a.tif",
            create_tiff_writer(imagej=True, resolution=(4, 4), metadata={"unit": "micron"}),
            0.25,
        ),
        (
            "a.tif",
            create_tiff_writer(imagej=True, resolution=(4, 4), metadata={"unit": "\\u00B5m"}),
            0.25,
        ),
        (
            "a.tif",
            create_tiff_writer(imagej=True, resolution=(1, 1), metadata={"unit": "pixel"}),
            None,
        ),
        (
            "a.ome.tif",
            create_tiff_writer(resolution=(40_000, 40_000), resolutionunit="CENTIMETER"),
            0.25,
        ),
        ("a.ome.tif", create_tiff_writer(), None),
        ("a.tif", create_tiff_writer(), None),
        ("a.tif", lambda path, pixels: write_ome_tiff(path, pixels, 16), 16),
        ("a.tif", lambda path, pixels: write_ome_tiff(path, pixels, 25_400 / 72), None),
        ("a.png", create_pillow_writer(2880), None),
        ("a.png", create_pillow_writer(101_600), 0.25),
        ("a.jpg", create_pillow_writer(50_800), 0.5),
        *(
            (f"a.{end}", create_pillow_writer(dpi), None)
            for end in ("tif", "png", "jpg")
            for dpi in (96, 4800)
        ),
    ],
)
def test_microscope_resolution_is_read_and_print_resolution_is_ignored(
    tmp_path, name, write, expected
):
    write(tmp_path / name, generated_images.draw_image(0, 30, 40))
    assert read_header(ImageFile(tmp_path / name)) == ImageHeader((40, 30), pytest.approx(expected))


def test_scale_source_precedence():
    scaled, unscaled, bach_header = (
        ImageHeader(mpp=0.25),
        ImageHeader((512, 384)),
        ImageHeader((2048, 1536)),
    )
    assert resolve_scale("a", scaled, table_mpp=1, user_mpp=2) == (1, "table")
    assert resolve_scale("a", scaled, user_mpp=2, default_mpp=3) == (0.25, "file")
    assert resolve_scale("a", scaled, user_mpp=2, overrides_header=True) == (2, "given")
    assert resolve_scale("b001.tif", bach_header, default_mpp=3) == (0.42, "BACH")
    assert resolve_scale("b001.tif", unscaled) == (None, "unknown")  # a resized copy
    assert resolve_scale("a", unscaled, default_mpp=3) == (3, "assumed")
    with pytest.raises(InputError, match="does not state"):
        resolve_scale("a", ImageHeader(is_slide=True), default_mpp=3)


def test_every_command_reads_an_image_at_its_header_scale(run, tmp_path, without_page):
    pixels = slides.draw_tissue("nests_smooth")
    path = write_ome_tiff(
        tmp_path / "in/nests_smooth/a.ome.tif", pixels.repeat(2, 0).repeat(2, 1), 0.25
    )
    predictor = bach_jax.load(run.path)
    predict(run.path, [tmp_path / "in"], tmp_path / "p")
    evaluate(run.path, tmp_path / "in", tmp_path / "e")
    rows = read_csv(tmp_path / "p/predictions.csv") + read_csv(tmp_path / "e/predictions.csv")
    assert [(row["mpp"], row["mpp_source"]) for row in rows] == [("0.25", "file")] * 2
    for prediction in predictor.predict([path, Image.open(path)]):
        assert (prediction.scale, len(prediction.windows)) == ((0.25, "file"), 15)
        np.testing.assert_allclose(
            [prediction.probabilities] * 2, get_probabilities(rows), atol=1e-6
        )

    for command in (
        lambda: predict(run.path, [tmp_path / "in"], tmp_path / "p", mpp=1.0),
        lambda: read_cohort(tmp_path / "in", mpp=1.0),
    ):
        with pytest.raises(InputError, match="is for images that state none"):
            command()


def test_predict_logs_an_assumed_scale_and_evaluate_requires_mpp(
    run, cohort, new_cohort, tmp_path, caplog
):
    with caplog.at_level(logging.INFO, "bach_jax"):
        predict(run.path, [new_cohort.parent], tmp_path / "p")
    assert "0.5 µm/px for 8 images, assumed to be as in training" in caplog.text
    assert {row["mpp_source"] for row in read_csv(tmp_path / "p/predictions.csv")} == {"assumed"}

    with pytest.raises(InputError, match=r"not one of the run's own images.*--mpp"):
        evaluate(run.path, new_cohort, tmp_path / "e")
    evaluate(run.path, new_cohort, tmp_path / "e", mpp=0.6)
    assert "0.6 µm/px for 8 images, as given" in (tmp_path / "e/report.html").read_text()
    assert "as recorded in the run" in evaluate(run.path, cohort, tmp_path / "own")["scale"]


def test_image_that_is_mostly_padding_is_flagged(run):
    pixels, predictor = slides.draw_tissue("nests_smooth"), bach_jax.load(run.path)
    reviews = [
        prediction.review
        for prediction in predictor.predict([pixels[:96, :96], pixels[:100], pixels])
    ]
    assert reviews[:2] == ["too small"] * 2 and reviews[2] != "too small"
    assert predictor.predict(pixels, mpp=0.1).review == "too small"


def fit_crop_lengths(root, name, mpp=None, **overrides):
    config = load_config(name, {key.replace("__", "."): v for key, v in overrides.items()})
    settings = fit_fields_of_view(
        resolve_settings(config), read_cohort(root, mpp), get_explicit_keys(config)
    )
    return [settings.to_flat()[f"crops.{key}"] for key in ("fields", "stride", "window", "size")]


def test_fields_of_view_follow_image_scale_and_size(tmp_path):
    for directory, shape in (("bach", (1536, 2048)), ("lab", (460, 700)), ("tiles", (96, 96))):
        generated_images.save_image(
            tmp_path / f"{directory}/x/a.jpg", np.zeros((*shape, 3), np.uint8)
        )
    assert fit_crop_lengths(tmp_path / "bach", "best", 0.42) == [[1024], 512, 1024, 224]
    assert fit_crop_lengths(tmp_path / "lab", "best", 0.9) == [[478], 239, 478, 224]
    assert fit_crop_lengths(tmp_path / "lab", "best") == [[460], 230, 460, 224]
    assert fit_crop_lengths(tmp_path / "lab", "z_concat", 0.9) == [[115, 230, 460], 115, 460, 224]
    assert fit_crop_lengths(tmp_path / "tiles", "best", 0.5) == [[96], 48, 96, 112]
    # The user's own lengths stay as they are.
    overrides = {"crops__fields": "240,2000", "crops__stride": "99"}
    assert fit_crop_lengths(tmp_path / "lab", "best", 0.9, **overrides) == [
        [240, 2000],
        99,
        478,
        224,
    ]
    assert fit_crop_lengths(tmp_path / "lab", "best", 0.9, crops__fields_um="90,180.5")[0] == [
        100,
        201,
    ]
    with pytest.raises(InputError, match="needs the images' µm/px"):
        fit_crop_lengths(tmp_path / "lab", "best", crops__fields_um="90,180")


def test_small_image_is_tested_and_flagged_but_not_trained_on(tmp_path, without_page):
    root = generated_images.write_images(
        tmp_path / "data", [f"{'ab'[n % 2]}/{n}.png" for n in range(24)], size=200
    )
    generated_images.write_images(root, ["a/small.png"], size=60)
    run = train(create_quick_config(root, split__by="image", train__steps=1), tmp_path / "run")
    assert json.loads((run.path / "run.json").read_text())["settings"]["crops.fields"][-1] == 256
    assert all(run.samples[i].width == 200 for fold in run.folds for i in fold.train)
    rows = read_csv(run.path / "predictions.csv")
    assert [row["file"] for row in rows if row["review"] == "too small"] == ["a/small.png"]


def test_small_tiles_with_blank_ones_train_and_resume(tmp_path, without_page):
    root = generated_images.write_images(
        tmp_path / "data", [f"{'ab'[n % 2]}/{n}.png" for n in range(16)], size=96
    )
    for name in ("a/blank.png", "b/blank.png"):
        generated_images.save_image(root / name, np.full((96, 96, 3), 255, np.uint8))
    for _ in range(2):
        run = train(create_quick_config(root, split__by="image", train__steps=1), tmp_path / "run")
    assert run.settings.crops.fields == (12, 36, 96)
    reviews = {row["file"]: row["review"] for row in read_csv(run.path / "predictions.csv")}
    assert [file for file in reviews if reviews[file] == "blank"] == ["a/blank.png", "b/blank.png"]
    assert "too small" not in reviews.values()
