"""Survival, regression and ordinal runs, through each method and command."""

import json

import h5py
import jax
import numpy as np
import pandas as pd
import pytest
from support import generated_images, vit_parity
from support.common import create_quick_config

import bach_jax
from bach_jax import InputError
from bach_jax.cohorts import synthetic
from bach_jax.inference.predictor import Predictor
from bach_jax.io.image_files import load_pixels
from bach_jax.runs.run import Run

pytestmark = pytest.mark.usefixtures("without_page")

SURVIVAL = {"task": "survival", "data.target": "months", "data.censored": "alive"}
REGRESSION = {"task": "regression", "data.target": "density"}
ORDINAL = {"task": "ordinal", "data.target": "grade"}
SINGLE_SCALE = {
    "stain.method": "none",
    "model.fusion": "none",
    "crops.fields": 64,
    "crops.window": 64,
}
DENSE_PROBE = SINGLE_SCALE | {
    "model.backbone": "vit",
    "model.weights": vit_parity.DIRECTORY / "dinov2",
    "model.frozen": "all",
    "model.windows": "dense",
    "model.vote": "learned",
    "model.calibration": "temperature",
}


def create_outcomes(severities, rng):
    """Return the columns of all three tasks. Each is worse for a higher severity."""
    event_times = rng.gamma(8, 1 / 8, len(severities)) * 30 * np.exp(-severities)
    grade_indices = np.digitize(severities, np.quantile(severities, [0.3, 0.7]))
    return {
        "months": np.minimum(event_times, 50).round(2),
        "alive": (event_times > 50).astype(int),
        "density": (1000 + 100 * severities).round(2),
        "grade": np.array(["low", "intermediate", "high"])[grade_indices],
    }


def write_bags(directory, name, count, seed):
    """Write a bag for each patient. The severity is the sum of a feature and of the age."""
    rng, names = np.random.default_rng(seed), [f"{name}{index}" for index in range(count)]
    signals, ages = rng.normal(size=(2, count))
    (directory / name).mkdir()
    for stem, signal in zip(names, signals, strict=True):
        with h5py.File(directory / name / f"{stem}.h5", "w") as file:
            file["features"] = np.float32(rng.normal(size=(12, 6)) + signal * np.eye(6)[0])
    table = {"path": [f"{name}/{stem}.h5" for stem in names], "patient": names}
    table |= {"age": (60 + 10 * ages).round(), **create_outcomes(signals + ages / 2, rng)}
    pd.DataFrame(table).to_csv(directory / f"{name}.csv", index=False)
    return directory / f"{name}.csv"


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    directory = tmp_path_factory.mktemp("outcomes")
    return write_bags(directory, "old", 100, seed=0), write_bags(directory, "new", 60, seed=1)


@pytest.fixture(scope="module")
def image_table(tmp_path_factory):
    """One image for each of 24 patients, which is less green for a higher severity."""
    directory, rng = tmp_path_factory.mktemp("image_outcomes"), np.random.default_rng(0)
    severities, names = rng.permutation(np.linspace(-1.5, 1.5, 24)), [f"p{i}" for i in range(24)]
    for name, severity in zip(names, severities, strict=True):
        pixels = synthetic.draw("nests_smooth", rng)[:128, :128] * [[[1, 0.7 - severity / 5, 1]]]
        generated_images.save_image(directory / f"{name}.png", pixels.astype(np.uint8))
    table = {"path": [f"{name}.png" for name in names], "patient": names}
    pd.DataFrame(table | create_outcomes(severities, rng)).to_csv(
        directory / "table.csv", index=False
    )
    return directory / "table.csv"


def train_on_bags(table, workdir, overrides):
    quick = {"data.root": table, "train.members": 1, "train.epochs": 2}
    if "split.predefined" not in overrides:
        quick["split.folds"] = 2
    return bach_jax.train(bach_jax.load_config("mil", quick | overrides), workdir)


def predict_fold(results, directory, fold_index):
    """Return the rows that a fold tested, and that fold's predictions of their files."""
    run, rows = Run.open(results.path), results.predictions.query(f"fold == {fold_index}")
    predictor = Predictor.from_run(run, run.folds[fold_index : fold_index + 1])
    return rows, predictor.predict([directory / file for file in rows.file])


def test_a_survival_pack_with_covariates_keeps_its_risks_and_cut(tables, tmp_path):
    old, new = tables
    results = train_on_bags(old, tmp_path / "run", SURVIVAL | {"data.covariates": "age"})
    assert results.metrics["c_index"] > 0.75
    assert results.metrics["hazard_ratio_interval"][0] > 1

    bach_jax.pack(results.path, pack := tmp_path / "pack")
    assert json.loads((pack / "fold_0/pooling.json").read_text())["cut"] is not None
    evaluated = bach_jax.evaluate(pack, new, tmp_path / "evaluated")
    assert evaluated.metrics["c_index"] > 0.75
    expected = evaluated.predictions
    assert (expected.risk_group == "high risk").tolist() == (expected.risk > 0).tolist()

    directory, output_directory = new.parent / "new", tmp_path / "predicted"
    with pytest.raises(InputError, match="--clinical"):
        bach_jax.predict(results.path, directory, output_directory)
    predicted = bach_jax.predict(results.path, directory, output_directory, clinical=new)
    np.testing.assert_allclose(predicted.risk, expected.risk, atol=1e-5)

    predictor, path = bach_jax.load(pack), directory / "new0.h5"
    age = pd.read_csv(new).age[0]
    actual, older = predictor.predict([path, path], covariates=[{"age": age}, {"age": age + 20}])
    assert older.risk > actual.risk == pytest.approx(expected.risk[0], abs=1e-5)
    assert actual.value is None
    with pytest.raises(InputError, match="lacks age"):
        predictor.predict(path)
    with pytest.raises(InputError, match="--labels is for classes"):
        bach_jax.evaluate(pack, new, tmp_path / "merged", labels="a=b")


def test_test_outcomes_change_neither_the_risks_nor_the_cut(tables, tmp_path):
    table = pd.read_csv(tables[0]).assign(part=["train"] * 50 + ["test"] * 50)
    risks = []
    for name, scale in {"original": 1, "changed": np.where(table.part == "test", 0.01, 1)}.items():
        path = tables[0].with_name(f"{name}.csv")
        table.assign(months=table.months * scale).to_csv(path, index=False)
        results = train_on_bags(path, tmp_path / name, SURVIVAL | {"split.predefined": "part"})
        risks.append(results.predictions.risk)
    np.testing.assert_array_equal(*risks)


def test_regression_on_bags_predicts_in_the_units_of_the_target(tables, tmp_path):
    results = train_on_bags(tables[0], tmp_path / "run", REGRESSION)
    assert results.metrics["pearson_r"] > 0.7
    assert results.metrics["r_squared"] > 0.5
    rows, predictions = predict_fold(results, tables[0].parent, 1)
    np.testing.assert_allclose([x.value for x in predictions], rows.value, rtol=1e-6)
    assert set(rows.review) <= {"", "unfamiliar"}

    other = train_on_bags(tables[0], tmp_path / "age", REGRESSION | {"data.covariates": "age"})
    table = bach_jax.compare([results.path, other.path], tmp_path / "compared")
    assert table.pearson_r.tolist() == pytest.approx(
        [x.metrics["pearson_r"] for x in (results, other)]
    )


def test_grades_on_bags_are_in_their_order(tables, tmp_path):
    results = train_on_bags(tables[0], tmp_path / "run", ORDINAL)
    assert results.metrics["classes"] == ["low", "intermediate", "high"]
    assert results.metrics["kappa"] > 0.5
    assert bach_jax.evaluate(results.path, tables[1], tmp_path / "new").metrics["kappa"] > 0.4


def test_a_dense_probe_of_survival_exports_its_risk(image_table, tmp_path):
    config = create_quick_config(image_table, **DENSE_PROBE, **SURVIVAL)
    results = bach_jax.train(config, tmp_path / "run")
    assert results.metrics["c_index"] > 0.7
    rows, predictions = predict_fold(results, image_table.parent, 0)
    np.testing.assert_allclose([x.risk for x in predictions], rows.risk, atol=1e-4)

    pixels = load_pixels(image_table.parent / rows.file.iloc[0])
    bach_jax.export(results.path, tmp_path / "model")
    exported = jax.export.deserialize(bytearray((tmp_path / "model").read_bytes()))
    expected = bach_jax.load(results.path).predict(pixels).risk
    np.testing.assert_allclose(exported.call(pixels[None]), [expected], atol=1e-3)


def test_fine_tuning_learns_a_value(image_table, tmp_path):
    config = create_quick_config(image_table, **SINGLE_SCALE, **REGRESSION, train__probe=32)
    results = bach_jax.train(config, tmp_path / "run")
    assert results.metrics["r_squared"] > 0.2
    rows, predictions = predict_fold(results, image_table.parent, 0)
    np.testing.assert_allclose([x.value for x in predictions], rows.value, rtol=1e-5)
