"""Runs on dense feature maps, with a small encoder and synthetic tissue."""

import json
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from support import generated_images, slides, vit_parity
from support.classification import create_classification
from support.common import create_quick_config, read_csv

import bach_jax
from bach_jax.cohorts import synthetic
from bach_jax.config.loading import resolve_settings
from bach_jax.core.errors import InputError
from bach_jax.features.batching import BatchedProgram
from bach_jax.inference.export import export_predictor
from bach_jax.inference.predictor import Predictor
from bach_jax.inference.window_rule import WindowRule
from bach_jax.io.image_files import load_pixels
from bach_jax.methods.dense_probe import DenseProbe
from bach_jax.runs.resume import start_or_resume
from bach_jax.runs.run import Run


def create_dense_config(root="builtin:synthetic", **changes):
    model = {"backbone": "vit", "weights": vit_parity.DIRECTORY / "dinov2", "frozen": "all"}
    model |= {"windows": "dense", "vote": "learned", "calibration": "temperature"}
    settings = {f"model.{key}": value for key, value in model.items()}
    settings |= {"stain.method": "none", "crops.fields": "64,128", "crops.window": 128}
    return create_quick_config(root, **settings | changes)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:  # no test here reads the page
        patch.setattr("bach_jax.reports.run_report._write_page", lambda *_, **__: None)
        return bach_jax.train(create_dense_config(), tmp_path_factory.mktemp("dense"))


def get_image_path(row):
    return synthetic.cached_cohort().parent / row.file


def test_the_run_predicts_as_it_reported(dense):
    run, rows = Run.open(dense.path), dense.predictions.query("fold == 1").iloc[::5]
    prediction = Predictor.from_run(run, run.folds[1:]).predict(
        list(map(get_image_path, rows.itertuples()))
    )
    np.testing.assert_allclose(
        [p.probabilities for p in prediction], rows.filter(regex="^p_"), atol=1e-5
    )
    assert [p.review for p in prediction] == rows.review.tolist()


def test_the_run_exports_and_explains(dense, tmp_path):
    predictor, image_path = bach_jax.load(dense.path), get_image_path(dense.predictions.iloc[0])
    pixels = load_pixels(image_path)[:300, :421]
    exported = jax.export.deserialize(export_predictor(predictor, (421, 300), 1))
    expected = predictor.predict(pixels).probabilities
    np.testing.assert_allclose(exported.call(pixels[None])[0], expected, atol=1e-3)
    bach_jax.explain(dense.path, image_path, tmp_path)
    assert np.load(next(tmp_path.glob("*.npy"))).max() > 0


def test_nothing_is_encoded_twice_and_test_labels_choose_nothing(
    dense, tmp_path, monkeypatch, without_page
):
    monkeypatch.delattr(BatchedProgram, "run")

    def corrupt_test_labels(run):
        run = start_or_resume(run)
        for index in run.folds[0].test:
            object.__setattr__(run.samples[index], "label", run.classes[index % 4])
        return run

    monkeypatch.setattr("bach_jax.workflows.train.start_or_resume", corrupt_test_labels)
    again = bach_jax.train(create_dense_config(**{"split.fold": 0}), tmp_path)
    for name in ("maps.json", "pooling.json", "scores.json", "model.safetensors"):
        assert (again.path / "fold_0" / name).read_bytes() == (
            dense.path / "fold_0" / name
        ).read_bytes()


def test_a_predicted_slide_is_annotated_and_trained_on_without_encoding_it_again(
    dense, tmp_path, monkeypatch, without_page
):
    slide = slides.write_svs(tmp_path / "a.svs", slides.draw_section())
    bach_jax.predict(dense.path, slide, tmp_path / "before")

    monkeypatch.delattr(BatchedProgram, "run")
    moved = shutil.move(slide, tmp_path / "moved.svs")
    slides.write_qupath(moved, [("nests_smooth", slides.get_corners(*slides.TISSUE_BOXES[0]), [])])
    cohort = synthetic.cached_cohort()
    rows = [f"{cohort.parent / r['path']},{r['label']},{r['patient']}" for r in read_csv(cohort)]
    (tmp_path / "t.csv").write_text("\n".join(["path,label,patient", *rows, "moved.svs,,new"]))
    retrained = bach_jax.train(create_dense_config(tmp_path / "t.csv"), tmp_path / "run")

    def measure_fraction(run):
        (fold,) = [f for f in run.folds if all(not run.samples[i].on_slide for i in f.test)][:1]
        prediction = Predictor.from_run(run, [fold]).predict(moved)
        predicted = prediction.windows[prediction.centres[:, 0] < 700].argmax(axis=1)
        return np.mean(predicted == run.classes.index("nests_smooth"))

    assert measure_fraction(Run.open(retrained.path)) > measure_fraction(Run.open(dense.path)) + 0.2


def test_a_slides_map_does_not_depend_on_its_blocks_or_on_the_cache(dense, tmp_path, monkeypatch):
    slide = slides.write_svs(tmp_path / "a.svs", slides.draw_section(seed=3))
    first = bach_jax.load(dense.path).predict(slide)
    monkeypatch.setattr("bach_jax.features.encoder._DENSE_BLOCK_TILES", 3)
    cached = bach_jax.load(dense.path).predict(slide)
    (tmp_path / "file").touch()
    monkeypatch.setenv("BACH_JAX_CACHE", str(tmp_path / "file"))  # which cannot be written to
    for other in (cached, bach_jax.load(dense.path).predict(slide)):
        np.testing.assert_allclose(other.windows, first.windows, atol=1e-4)


def test_a_slide_with_one_label_gets_one_prediction(dense, tmp_path, without_page):
    slide = slides.write_svs(tmp_path / "data/cords_smooth/a.svs", slides.draw_section(seed=4))
    evaluated = bach_jax.evaluate(dense.path, tmp_path / "data", tmp_path / "out").predictions
    expected = bach_jax.load(dense.path).predict(slide).probabilities
    np.testing.assert_allclose(evaluated.filter(regex="^p_").iloc[0], expected, atol=1e-5)


def test_the_exposed_module_gives_the_windows_of_predict(dense):
    predictor = bach_jax.load(dense.path)
    pixels = load_pixels(get_image_path(dense.predictions.iloc[0]))[
        :300, :421
    ]  # so that tiles overlap
    prediction = predictor.predict(pixels)
    logits = predictor.model.apply(predictor.variables[1], predictor.inputs(pixels, fold=1)).logits
    np.testing.assert_allclose(jax.nn.softmax(logits), prediction.fold_scores[1].windows, atol=2e-3)


@pytest.mark.parametrize(
    ("classes", "acellular_fractions", "expected"),
    [
        (["Normal", "Benign", "InSitu"], [0.45, 0.32, 0.38], 0),
        (["Normal", "Benign", "InSitu"], [0.40, 0.42, 0.20], 0),
        (["Normal", "Benign", "InSitu"], [0.20, 0.50, 0.20], 1),
        (["ductal", "lobular"], [0.45, 0.40], None),
    ],
)
def test_tissue_without_nuclei_gets_the_class_that_has_it(classes, acellular_fractions, expected):
    probe = SimpleNamespace(
        task=create_classification(classes),
        strata=np.arange(len(classes)),
        run=SimpleNamespace(classes=classes),
        _measure_acellular_fraction=acellular_fractions.__getitem__,
    )
    assert DenseProbe._select_background_class(probe, range(len(classes))) == expected


def test_the_nuclei_are_not_used_where_the_classes_lie_elsewhere(
    tmp_path, monkeypatch, without_page
):
    """Only a band of stroma differs between the classes, and the cellular part is noise."""
    rng, (y, x) = np.random.default_rng(0), np.indices((128, 128))
    for number in range(48):
        pixels = synthetic.draw(rng.choice(synthetic.CLASSES), rng)[:128, :128].copy()
        stripes = np.sin((x if number % 2 else y) / 3)[:48, :, None]
        pixels[:48] = (230, 160, 205) + stripes * (8, 25, 12) + rng.normal(0, 3, (48, 128, 3))
        generated_images.save_image(tmp_path / f"data/{'ab'[number % 2]}/{number}.png", pixels)
    config = create_dense_config(tmp_path / "data", **{"split.by": "image", "split.folds": 4})
    result = bach_jax.train(config, tmp_path / "run")
    rule = json.loads((result.path / "fold_0/maps.json").read_text())
    assert (rule["weighting"], rule["background"]) == ("tissue", None)

    monkeypatch.setattr(DenseProbe, "select_window_rule", lambda *_: WindowRule("nuclei"))
    forced = bach_jax.train(config, tmp_path / "forced")
    assert result.metrics["balanced_accuracy"] > forced.metrics["balanced_accuracy"] + 0.1


def test_a_convolutional_encoder_gives_maps_of_several_stages_in_any_orientation(
    cohort, tmp_path, without_page
):
    changes = {"model.backbone": "tiny", "model.weights": "none", "model.blocks": "1,2"}
    changes |= {"model.fusion": "z_mean", "model.orientations": 8, "stain.method": "macenko"}
    predictor = bach_jax.load(bach_jax.train(create_dense_config(cohort, **changes), tmp_path).path)
    pixels = slides.draw_tissue("cords_smooth")
    plain, turned = predictor.predict([pixels, np.rot90(pixels)])
    assert plain.embedding.shape == (2 * (24 + 32),)
    np.testing.assert_allclose(plain.embedding, turned.embedding, atol=0.05)


def test_a_recipe_falls_back_for_a_setting_that_dense_maps_cannot_serve():
    def resolve_windows(overrides):
        return resolve_settings(bach_jax.load_config("quick", overrides)).model.windows

    assert resolve_windows({}) == "dense"
    for overrides in ({"model.tokens": "extremes"}, {"model.frozen": "block9"}):
        assert resolve_windows(overrides) == "separate"
        with pytest.raises(InputError, match="windows=dense needs"):
            resolve_windows(overrides | {"model.windows": "dense"})
