"""Frozen encoders, partial fine-tuning, augmentation, averaging and calibration."""

import json
import shutil

import jax
import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from support import parity, slides, training_steps, vit_parity
from support.common import create_quick_config, get_probabilities, read_csv

import bach_jax
from bach_jax.cohorts.cohort import read_cohort
from bach_jax.config.settings import Settings
from bach_jax.features.batching import BatchedProgram
from bach_jax.inference.calibration import fit_vote
from bach_jax.inference.export import export_predictor
from bach_jax.inference.predictor import Predictor
from bach_jax.inference.scores import Scores
from bach_jax.inference.voting import Vote, softmax
from bach_jax.methods.linear_heads import fit_discriminant_head
from bach_jax.runs.resume import start_or_resume
from bach_jax.runs.weights import load_variables
from bach_jax.stain import normalize
from bach_jax.stain.augment import augment_stain
from bach_jax.workflows.explain import explain
from bach_jax.workflows.train import train

FITTED = {"model.vote": "learned", "model.calibration": "temperature"}


@pytest.fixture(scope="module")
def large_cohort(tmp_path_factory):
    """Enough patients for folds inside the folds."""
    return read_cohort("builtin:synthetic").root


def apply_head(head, embeddings):
    layer = head["params"]["head"]["logits"]
    return softmax(embeddings @ layer["kernel"] + layer["bias"])


def create_probe_config(root, weights=vit_parity.DIRECTORY / "dinov2_registers", **changes):
    model = {
        "backbone": "vit",
        "weights": weights,
        "frozen": "all",
        "blocks": "1,2",
        "tokens": "extremes",
        "orientations": 8,
    }
    changes = {**{f"model__{k}": v for k, v in model.items()}, **FITTED, **changes}
    return create_quick_config(root, stain__method="none", crops__stride=128, **changes)


@pytest.fixture(scope="module")
def frozen(large_cohort, tmp_path_factory):
    directory = tmp_path_factory.mktemp("frozen")
    weights = shutil.copytree(vit_parity.DIRECTORY / "dinov2_registers", directory / "weights")
    run = train(create_probe_config(large_cohort, weights), directory / "run")
    shutil.rmtree(weights)  # the run must not need them again
    return run


def test_a_frozen_run_predicts_as_it_reported_with_one_encoder_for_all_folds(frozen, large_cohort):
    rows = [row for row in read_csv(frozen.path / "predictions.csv") if row["fold"] == "1"][::5]
    image_paths = [large_cohort.parent / row["file"] for row in rows]
    alone = Predictor.from_run(frozen, frozen.folds[1:]).predict(image_paths)
    np.testing.assert_allclose([p.probabilities for p in alone], get_probabilities(rows), atol=1e-5)
    assert [p.review for p in alone] == [row["review"] for row in rows]
    assert set(load_variables(frozen.get_weights_path(frozen.folds[0]))["params"]) == {"head"}
    assert bach_jax.load(frozen.path).predict(image_paths[0]).embedding.shape == (3 * 2 * 4 * 8,)


def test_a_frozen_run_exports_and_explains(frozen, large_cohort, tmp_path):
    predictor, pixels = bach_jax.load(frozen.path), slides.draw_tissue("nests_smooth")
    exported = jax.export.deserialize(export_predictor(predictor, (512, 384), 1))
    np.testing.assert_allclose(
        exported.call(pixels[None])[0], predictor.predict(pixels).probabilities, atol=1e-3
    )
    explain(frozen.path, [next(large_cohort.parent.glob("*/*.png"))], tmp_path)
    assert np.load(next(tmp_path.glob("*.npy"))).max() > 0


def test_eight_orientations_make_rotating_a_image_change_nothing(frozen):
    predictor, pixels = bach_jax.load(frozen.path), slides.draw_tissue("cords_smooth")
    plain, turned = predictor.predict([pixels, np.rot90(pixels)])
    np.testing.assert_allclose(plain.probabilities, turned.probabilities, atol=2e-3)


def test_features_are_cached_and_test_labels_choose_nothing(
    frozen, large_cohort, tmp_path, monkeypatch, without_page
):
    monkeypatch.delattr(BatchedProgram, "run")
    stored = json.loads((frozen.path / "run.json").read_text())

    def corrupt_test_labels(run):
        run = start_or_resume(run)
        for index in run.folds[0].test:
            object.__setattr__(run.samples[index], "label", stored["classes"][index % 4])
        return run

    monkeypatch.setattr("bach_jax.workflows.train.start_or_resume", corrupt_test_labels)
    again = train(create_probe_config(large_cohort, split__fold=0), tmp_path)
    for name in ("pooling", "scores"):
        assert again.read_record(again.folds[0], name) == frozen.read_record(frozen.folds[0], name)


def test_a_report_does_not_claim_a_calibration_that_could_not_be_fitted(frozen, cohort, tmp_path):
    assert "calibrated by a temperature" in (frozen.path / "report.html").read_text()
    run = train(create_probe_config(cohort, split__fold=0), tmp_path)
    page = (run.path / "report.html").read_text()
    assert "probabilities are not calibrated" in page
    assert "calibrated by a temperature" not in page


def test_the_discriminant_is_scikit_learns():
    rng = np.random.default_rng(0)
    labels = np.arange(150) % 3
    windows = (rng.normal(size=(150, 4, 6)) + np.eye(3, 6)[labels, None]) @ rng.normal(size=(6, 6))
    head = fit_discriminant_head(
        windows.__getitem__, lambda _: np.ones(4), dict(enumerate(labels)), penalty=0
    )
    rows = windows.reshape(-1, 6)
    reference = LinearDiscriminantAnalysis(solver="lsqr").fit(rows, labels.repeat(4))
    np.testing.assert_allclose(apply_head(head, rows), reference.predict_proba(rows), atol=1e-4)


def test_the_discriminant_is_the_same_when_features_outnumber_the_windows():
    windows, labels = np.random.default_rng(0).normal(size=(6, 4, 40)), dict(enumerate([0, 1] * 3))
    few, repeated = (
        apply_head(
            fit_discriminant_head(
                rows.__getitem__, lambda _, n=rows.shape[1]: np.ones(n), labels, 30
            ),
            windows[0],
        )
        for rows in (windows, windows.repeat(2, axis=1))
    )
    assert 0.5 < few[:, 0].mean() < 0.99
    np.testing.assert_allclose(few, repeated, atol=1e-5)


def test_partial_fine_tuning_calibrates_on_patients_held_out(large_cohort, tmp_path, without_page):
    run = train(
        create_quick_config(
            large_cohort, model__frozen="conv2", train__steps=5, train__average=0.5, **FITTED
        ),
        tmp_path,
    )
    assert set(load_variables(run.frozen_path)["params"]["encoder"]) == {
        "conv1",
        "bn1",
        "conv2",
        "bn2",
    }
    for fold in run.folds:
        trained = load_variables(run.get_weights_path(fold))["params"]
        assert set(trained["encoder"]) == {"conv3", "bn3", "conv4", "bn4"}
        patients = [
            {run.samples[i].patient for i in part}
            for part in (fold.train, fold.validation, fold.test)
        ]
        assert sum(map(len, patients)) == len(set.union(*patients)) == 32
        assert all(patients)
        assert run.read_record(fold, "pooling")["temperature"] != 1
    row = next(row for row in read_csv(run.path / "predictions.csv") if row["fold"] == "0")
    prediction = Predictor.from_run(run, run.folds[:1]).predict(large_cohort.parent / row["file"])
    np.testing.assert_allclose(prediction.probabilities, get_probabilities([row])[0], atol=1e-6)


def test_the_last_blocks_of_a_transformer_fine_tune():
    overrides = {
        "model.backbone": "vit",
        "model.weights": str(vit_parity.DIRECTORY / "timm"),
        "model.frozen": "block1",
        "train.batch_size": "8",
    }
    rate = {"train.learning_rate": "0.02", "train.schedule": "constant"}
    state, history = training_steps.FixedBatchTrainer("demo", overrides | rate, steps=40).fit()
    assert set(state.params["encoder"]) == {"blocks.1", "norm"}
    assert history.metrics["loss"][-1] < history.metrics["loss"][0] / 2


def test_the_average_is_the_mean_of_the_last_steps():
    trainer = training_steps.FixedBatchTrainer(
        "demo", {"train.average": "0.6", "train.batch_size": "4"}, steps=5
    )
    state, seen = trainer.create_state(), []
    for _ in range(5):
        state, _ = trainer.fit(1, state)
        seen.append(jax.tree.map(np.array, state.trainable))
    jax.tree.map(
        lambda a, *each: np.testing.assert_allclose(a, np.mean(each, 0), atol=1e-6),
        state.average,
        *seen[2:],
    )


def test_calibration_recovers_a_known_temperature():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(3000, 1, 4))
    labels = [rng.choice(4, p=p[0]) for p in softmax(logits)]
    fitted = fit_vote(
        Settings.from_flat(FITTED | {"model.vote": "mean"}),
        "abcd",
        list(map(Scores, softmax(2.5 * logits))),
        labels,
    )
    assert fitted.temperature == pytest.approx(2.5, rel=0.06)


def test_learned_pooling_finds_a_lesion_that_fills_one_window():
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 2
    logits = rng.normal(size=(400, 12, 2)) / 2 + [1, 0]
    logits[:, 0, 1] += 6 * labels
    windows = softmax(logits)
    images = list(map(Scores, windows[:200]))
    learned = fit_vote(Settings.from_flat(FITTED), "ab", images, labels[:200])
    assert np.mean(Vote("mean")(windows[200:]).argmax(1) == labels[200:]) < 0.6
    assert np.mean(learned(windows[200:]).argmax(1) == labels[200:]) > 0.95


@pytest.mark.parametrize("method", ["macenko", "reinhard"])
def test_augmentation_changes_the_stain_and_keeps_the_glass(method):
    pixels, rng = slides.draw_section()[100:200, 100:200], np.random.default_rng(0)
    color_map = normalize.compute_color_map(
        normalize.fit_stain(method, pixels),
        normalize.fit_stain(method, slides.draw_tissue("nests_smooth")),
    )
    plain = normalize.apply_color_map(method, pixels, color_map)
    np.testing.assert_allclose(augment_stain(method, color_map, 0, rng), color_map, atol=1e-3)
    changed = np.array(
        [
            normalize.apply_color_map(method, pixels, augment_stain(method, color_map, 1, rng))
            for _ in range(20)
        ]
    )
    assert 5 < np.abs(changed - plain)[:, 28:, 28:].mean() < 30
    np.testing.assert_allclose(changed[:, :28], 255, atol=0.5)


def test_the_ensemble_is_the_mean_of_its_folds_as_each_was_calibrated(frozen):
    pixels = slides.draw_tissue("nests_smooth")
    each = [Predictor.from_run(frozen, [fold]).predict(pixels) for fold in frozen.folds]
    assert all(frozen.read_record(fold, "pooling")["temperature"] != 1 for fold in frozen.folds)
    np.testing.assert_allclose(
        bach_jax.load(frozen.path).predict(pixels).probabilities,
        np.mean([item.probabilities for item in each], axis=0),
        atol=1e-6,
    )


def test_another_vote_needs_no_training_and_gives_what_training_with_it_gives(
    frozen, large_cohort, tmp_path, monkeypatch, without_page
):
    changes = {"model.vote": "mean", "model.review_below": 0.9}
    fresh = train(create_probe_config(large_cohort, **changes), tmp_path / "fresh")
    monkeypatch.setattr("bach_jax.methods.probe.fit_discriminant_head", None)
    copy = train(
        create_probe_config(large_cohort), shutil.copytree(fresh.path, tmp_path / "copy")
    ).path
    assert read_csv(copy / "predictions.csv") == read_csv(frozen.path / "predictions.csv")

    pixels = slides.draw_tissue("nests_smooth")
    expected = bach_jax.load(fresh.path).predict(pixels)
    prediction = bach_jax.load(frozen.path, vote="mean", review_below=0.9).predict(pixels)
    np.testing.assert_allclose(prediction.probabilities, expected.probabilities, atol=1e-6)
    assert prediction.review == expected.review
    changed = bach_jax.load(copy).predict(pixels).probabilities
    np.testing.assert_allclose(changed, bach_jax.load(frozen.path).predict(pixels).probabilities)
    assert np.abs(changed - expected.probabilities).max() > 1e-4


def test_a_vote_that_cannot_be_fitted_is_refused(run):
    for path, vote in ((run.path, "learned"), (parity.REFERENCES / "run_format_3", "mean")):
        with pytest.raises(bach_jax.InputError, match="no held-out scores"):
            bach_jax.load(path, vote=vote)
    with pytest.raises(bach_jax.InputError, match="from 0 to 1"):
        bach_jax.load(run.path, review_below=60)
