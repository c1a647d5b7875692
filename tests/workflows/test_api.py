import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from support import slides, vit_parity
from support.common import create_quick_config, get_probabilities, read_csv

import bach_jax


def test_train_returns_its_metrics_and_predictions(run, cohort, tmp_path, without_page):
    result = bach_jax.train(
        create_quick_config(cohort), shutil.copytree(run.path, tmp_path / "run")
    )
    rows = read_csv(run.path / "predictions.csv")
    assert result.metrics == json.loads((run.path / "metrics.json").read_text())
    assert result.predictions.review.tolist() == [row["review"] for row in rows]
    np.testing.assert_allclose(result.predictions.filter(regex="^p_"), get_probabilities(rows))


def test_evaluate_preserves_text_cells(run, new_cohort, tmp_path, without_page):
    patients = ["007", "=1+1", "'t Hart", ""]
    lines = [
        f"{new_cohort.parent / row['path']},{row['label']},{patient}"
        for row, patient in zip(read_csv(new_cohort), patients, strict=False)
    ]
    (tmp_path / "t.csv").write_text("\n".join(["path,label,patient", *lines]))
    result = bach_jax.evaluate(str(run.path), tmp_path / "t.csv", str(tmp_path / "out"), mpp=0.5)
    assert result.predictions.patient.tolist() == patients
    assert result.metrics["accuracy"] == result.predictions.eval("label == prediction").mean()


def test_overrides_may_be_python_values(tmp_path):
    config = bach_jax.load_config(
        "demo", {"data.root": tmp_path, "crops.fields": (8, 16), "seed": 3}
    )
    assert (config.data.root, config.crops.fields, config.seed) == (str(tmp_path), (8, 16), 3)
    with pytest.raises(bach_jax.InputError, match="whole number"):
        bach_jax.load_config("demo", {"seed": 0.5})


def test_batch_array_gives_one_prediction_per_image(run):
    predictor = bach_jax.load(run.path)
    batch = np.stack([slides.draw_tissue("nests_smooth"), slides.draw_tissue("cords_speckled")])
    np.testing.assert_allclose(
        [prediction.probabilities for prediction in predictor.predict(batch)],
        [predictor.predict(image).probabilities for image in batch],
        atol=1e-6,
    )


def test_predictor_exposes_its_module_and_variables(run):
    predictor, image = bach_jax.load(run.path), slides.draw_tissue("nests_smooth")
    for fold, variables in enumerate(predictor.variables):
        logits = jax.jit(predictor.model.apply)(
            variables, predictor.inputs(image, fold=fold)
        ).logits
        expected = predictor.predict(image).fold_scores[fold].windows
        np.testing.assert_allclose(jax.nn.softmax(logits), expected, atol=1e-5)


def test_initial_variables_match_the_checkpoint_and_the_model():
    weights = vit_parity.DIRECTORY / "timm"
    config = bach_jax.load_config("demo", {"model.backbone": "vit", "model.weights": weights})
    variables = bach_jax.initial_variables(config, classes=3)
    stored = safetensors.numpy.load_file(weights / "model.safetensors")["norm.weight"]
    np.testing.assert_array_equal(variables["params"]["encoder"]["norm"]["scale"], stored)
    model = bach_jax.create_model(config, classes=3)
    assert jax.jit(model.apply)(variables, np.zeros((2, 3, 32, 32, 3))).logits.shape == (2, 3)


def test_other_commands_are_available_as_functions(
    run, cohort, new_cohort, tmp_path, without_page, keep_compiled_functions
):
    image = next(new_cohort.parent.glob("*/*.png"))
    table = bach_jax.predict(run.path, [new_cohort.parent], tmp_path / "p", review_below=1.0)
    assert (len(table), set(table.review)) == (8, {"uncertain"})
    bach_jax.explain(run.path, image, tmp_path / "e")
    assert (tmp_path / f"e/{image.stem}.gradcam.png").exists()
    bach_jax.export(run.path, tmp_path / "model", size=(256, 256))
    assert jax.export.deserialize(bytearray((tmp_path / "model").read_bytes())).in_avals

    overrides = {"data.root": cohort, "split.folds": 2, "split.fold": 0, "train.checks": 0}
    swept = bach_jax.sweep(
        "demo", tmp_path / "s", overrides=overrides, vary={"train.steps": [1, 2]}
    )
    assert swept.name.tolist() == ["demo, train.steps=1", "demo, train.steps=2"]
    compared = bach_jax.compare(sorted((tmp_path / "s").glob("demo*")), tmp_path / "c")
    assert compared.equals(swept)
    assert compared.accuracy_difference.isna().tolist() == [True, False]
