import dataclasses
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from PIL import Image
from support.common import (
    compute_relative_error,
    copy_run_with_changes,
    get_probabilities,
    read_csv,
)

import bach_jax
from bach_jax.core.errors import InputError
from bach_jax.features.encoder import FeatureEncoder
from bach_jax.inference.export import export_predictor
from bach_jax.inference.fold_model import FoldModel
from bach_jax.inference.predictor import Predictor
from bach_jax.inference.voting import Vote
from bach_jax.io import bach
from bach_jax.stain import normalize
from bach_jax.stain.normalize import IDENTITY_COLOR_MAP
from bach_jax.workflows.evaluate import evaluate
from bach_jax.workflows.export import export
from bach_jax.workflows.predict import predict


@pytest.fixture(scope="module")
def image_paths(new_cohort):
    return sorted(new_cohort.parent.glob("*/*.png"))


def test_a_fold_predicts_its_test_images_as_training_reported(run, cohort):
    rows = [row for row in read_csv(run.path / "predictions.csv") if row["fold"] == "1"]
    predictions = Predictor.from_run(run, run.folds[1:]).predict(
        [cohort.parent / row["file"] for row in rows]
    )
    np.testing.assert_allclose(
        [p.probabilities for p in predictions], get_probabilities(rows), atol=1e-6
    )


def test_evaluate_predict_and_python_agree(run, new_cohort, image_paths, tmp_path):
    moved = shutil.copytree(run.path, tmp_path / "moved")
    metrics = evaluate(moved, new_cohort, tmp_path / "evaluated", mpp=0.5)
    predict(moved, [new_cohort.parent], tmp_path / "predicted", embeddings=True)
    expected = get_probabilities(read_csv(tmp_path / "evaluated/predictions.csv"))
    assert (metrics["photos"], metrics["seen_in_training"]["photos"]) == (8, 0)
    np.testing.assert_allclose(
        get_probabilities(read_csv(tmp_path / "predicted/predictions.csv")), expected, atol=1e-6
    )

    predictor, embeddings = bach_jax.load(moved), np.load(tmp_path / "predicted/embeddings.npy")
    assert embeddings.shape == (8, 2 * 3 * 48)
    for image in (
        image_paths[3],
        str(image_paths[3]),
        Image.open(image_paths[3]),
        np.asarray(Image.open(image_paths[3])),
    ):
        prediction = predictor.predict(image)
        np.testing.assert_allclose(prediction.probabilities, expected[3], atol=1e-6)
        np.testing.assert_allclose(prediction.embedding, embeddings[3], atol=1e-6)
        assert prediction.label == run.classes[expected[3].argmax()]


def test_the_ensemble_is_the_mean_of_its_folds(run, image_paths):
    by_fold = [
        Predictor.from_run(run, [fold]).predict(image_paths[0]).probabilities for fold in run.folds
    ]
    assert np.abs(by_fold[0] - by_fold[1]).max() > 1e-3
    np.testing.assert_allclose(
        bach_jax.load(run.path).predict(image_paths[0]).probabilities,
        np.mean(by_fold, axis=0),
        atol=1e-6,
    )


def test_images_of_another_scale_or_size(run, image_paths):
    predictor, pixels = bach_jax.load(run.path), np.asarray(Image.open(image_paths[0]))
    doubled = pixels.repeat(2, axis=0).repeat(2, axis=1)
    as_is, rescaled = predictor.predict(pixels), predictor.predict(doubled, mpp=0.25)
    np.testing.assert_array_equal(rescaled.centres, 2 * as_is.centres)
    np.testing.assert_allclose(rescaled.probabilities, as_is.probabilities, atol=0.01)

    mixed = predictor.predict([pixels[:1, :1], doubled, pixels[:100, :320], pixels])
    assert [len(p.windows) for p in mixed] == [1, 13 * 9, 2, 15]
    assert all(np.isfinite(p.probabilities).all() for p in mixed)
    np.testing.assert_allclose(mixed[-1].windows, as_is.windows, atol=1e-6)


def test_a_run_in_pixels_cannot_rescale(run, image_paths, tmp_path):
    with pytest.raises(InputError, match="trained without a µm/px"):
        bach_jax.load(copy_run_with_changes(run, tmp_path / "run", mpp=None)).predict(
            image_paths[0], mpp=0.5
        )


def test_the_majority_wins_and_a_tie_goes_to_the_larger_sum():
    pool = Vote("majority")
    for seed in range(200):
        rng = np.random.default_rng(seed)
        windows = rng.dirichlet([0.4] * 3, rng.integers(1, 7))
        votes, sums = np.bincount(windows.argmax(axis=1), minlength=3), windows.sum(axis=0)
        assert pool(windows).argmax() == max(range(3), key=lambda i: (votes[i], sums[i]))
        assert pool(windows).sum() == pytest.approx(1)


def test_evaluate_matches_classes_by_name_and_separates_training_samples(
    run, cohort, image_paths, tmp_path
):
    trained = read_csv(cohort)[0]
    Image.open(cohort.parent / trained["path"]).save(tmp_path / "renamed.jpg", quality=80)
    (tmp_path / "t.csv").write_text(
        "path,label,patient\n"
        f"renamed.jpg,{trained['label']},\n"
        f"{image_paths[0]},cords_smooth,{trained['patient']}\n"
        f"{image_paths[6]},Nests Speckled,new\n"
        f"{image_paths[7]},Nests Speckled,new\n"
    )
    metrics = evaluate(run.path, tmp_path / "t.csv", tmp_path / "out", mpp=0.5)
    seen = {row["file"]: row["seen"] for row in read_csv(tmp_path / "out/predictions.csv")}
    assert seen == {
        "renamed.jpg": "1",
        str(image_paths[0]): "1",
        str(image_paths[6]): "0",
        str(image_paths[7]): "0",
    }
    assert (metrics["photos"], metrics["seen_in_training"]["photos"]) == (2, 2)
    assert np.sum(metrics["confusion"], axis=1).tolist() == [0, 0, 0, 2]
    assert "part of this run's training" in (tmp_path / "out/report.html").read_text()


def test_large_crops_are_embedded_as_the_network_embeds_them(run):
    """A CPU takes them singly, with folded weights."""
    loaded = bach_jax.load(run.path)
    pipeline, weights = loaded.pipeline, loaded.folds[0].weights
    pipeline = dataclasses.replace(pipeline, crops=dataclasses.replace(pipeline.crops, size=448))
    crops = np.random.default_rng(0).integers(0, 256, (2, 3, 448, 448, 3), np.uint8)
    color_maps = np.stack([IDENTITY_COLOR_MAP] * 2)
    plain = jax.jit(pipeline.embed)(weights.variables, crops, color_maps)
    actual = list(
        FeatureEncoder(pipeline, [weights]).encode_crops(zip(crops, color_maps, strict=True))
    )
    assert compute_relative_error(actual, np.asarray(plain)) < 1e-5


def test_evaluating_on_the_training_images_gives_no_headline(run, cohort, tmp_path):
    metrics = evaluate(run.path, cohort, tmp_path)
    assert (metrics["accuracy"], metrics["seen_in_training"]["photos"]) == (None, 16)


def test_evaluate_refuses_unknown_classes_and_the_runs_own_directory(run, new_cohort, tmp_path):
    (tmp_path / "t.csv").write_text("path,label\na.png,lobular\n")
    with pytest.raises(InputError, match="does not know: lobular"):
        evaluate(run.path, tmp_path / "t.csv", tmp_path / "out")
    with pytest.raises(InputError, match="is a run directory"):
        evaluate(run.path, new_cohort, run.path, mpp=0.5)


def test_bad_inputs_are_named_and_the_good_ones_written(run, image_paths, tmp_path):
    (tmp_path / "bad.png").write_bytes(b"junk")
    with pytest.raises(InputError, match=r"(?s)bad\.png is damaged.*absent\.png does not exist"):
        predict(
            run.path,
            [tmp_path / "bad.png", image_paths[0], tmp_path / "absent.png", image_paths[5]],
            tmp_path / "out",
        )
    rows = read_csv(tmp_path / "out/predictions.csv")
    assert [row["file"] for row in rows] == [str(image_paths[0]), str(image_paths[5])]
    np.testing.assert_allclose(
        get_probabilities(rows)[1],
        bach_jax.load(run.path).predict(image_paths[5]).probabilities,
        atol=1e-6,
    )


def test_the_challenge_file_uses_the_challenges_numbers(run, image_paths, tmp_path):
    names = dict(zip(run.classes, sorted(bach.CLASSES), strict=True))
    samples = [dataclasses.asdict(x) | {"label": names[x.label]} for x in run.samples]
    renamed = copy_run_with_changes(
        run, tmp_path / "run", classes=[*names.values()], samples=samples
    )
    (tmp_path / "in").mkdir()
    for case, image_path in zip((10, 2, 0, 1), image_paths[::2], strict=True):
        shutil.copy(image_path, tmp_path / f"in/test{case}.png")
    predict(renamed, [tmp_path / "in"], tmp_path, challenge=True)
    numbers = {"Normal": "0", "Benign": "1", "InSitu": "2", "Invasive": "3"}
    predicted = [numbers[row["prediction"]] for row in read_csv(tmp_path / "predictions.csv")]
    assert read_csv(tmp_path / "challenge.csv") == [
        {"case": c, "class": n} for c, n in zip(("0", "1", "2", "10"), predicted, strict=True)
    ]
    with pytest.raises(InputError, match="needs BACH's classes"):
        predict(run.path, [tmp_path / "in"], tmp_path, challenge=True)


STANDALONE = """
import sys, jax, numpy as np
sys.modules["bach_jax"] = sys.modules["flax"] = None
model = jax.export.deserialize(bytearray(open("model.stablehlo", "rb").read()))
image_paths = np.load("photos.npy")
np.save("out.npy", np.concatenate([model.call(image_paths[:1]), model.call(image_paths[1:])]))
"""


def test_the_export_runs_without_the_package_at_any_batch_size(run, image_paths, tmp_path):
    export(run.path, tmp_path / "model.stablehlo")
    arrays = [
        *(np.asarray(Image.open(image_path)) for image_path in image_paths[::3]),
        np.full((384, 512, 3), 255, np.uint8),
    ]
    np.save(tmp_path / "photos.npy", arrays)
    subprocess.run([sys.executable, "-c", STANDALONE], cwd=tmp_path, check=True)
    expected = [p.probabilities for p in bach_jax.load(run.path).predict(arrays)]
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-3)


def test_the_export_of_a_voting_reinhard_run_at_another_scale(run, image_paths):
    reference, pixels = (
        np.asarray(Image.open(image_path))[:301, :433] for image_path in image_paths[:2]
    )
    body = Predictor.from_run(run).folds[0].weights
    member = FoldModel(
        body._replace(reference=normalize.fit_stain("reinhard", reference)), Vote("majority"), None
    )
    predictor = Predictor(
        run.settings.replace({"stain.method": "reinhard"}), [member], run.classes, run.mpp
    )
    exported = jax.export.deserialize(
        export_predictor(predictor, (433, 301), predictor.get_downsample_factor(0.6))
    )
    np.testing.assert_allclose(
        exported.call(pixels[None])[0], predictor.predict(pixels, 0.6).probabilities, atol=1e-3
    )
