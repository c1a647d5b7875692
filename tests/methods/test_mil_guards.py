"""What `mil` must not learn, miss, reveal or hold in memory."""

import tracemalloc

import h5py
import numpy as np
import pytest
from support import parity
from support.common import read_csv

import bach_jax
from bach_jax.inference import bag_reduction
from bach_jax.methods.bag_size import choose_subset_sizes, draw_subsets, fit_size_bias
from bach_jax.models.mil import interpolate_size_bias
from bach_jax.runs.weights import load_variables

pytestmark = pytest.mark.usefixtures("without_page")

WIDTH = 24
RELEASED_RUN = parity.REFERENCES / "mil_format_4"  # written by 0.4.0
RELEASED_PROBABILITIES = [0.4038712, 0.4866583]  # what 0.4.0 predicts for the bags of its test


def write_features(path, features):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["features"] = features.astype(np.float32)
    return path


def draw_bag(rng, tile_count, lesion_count=0):
    features = rng.normal(size=(tile_count, WIDTH)) + np.linspace(-2, 2, WIDTH)
    features[:lesion_count, :4] += 3
    return features


def train_on_bags(directory, bags, **overrides):
    """Every second bag is a tumor."""
    rows = ["case_id,slide_id,label"]
    for index, features in enumerate(bags):
        write_features(directory / f"s{index}.h5", features)
        rows.append(f"person{index}x,s{index},{('normal', 'tumor')[index % 2]}")
    (directory / "labels.csv").write_text("\n".join(rows))
    settings = {"data.root": directory / "labels.csv", "split.folds": 2, "train.bag_size": 512}
    settings |= {"train.learning_rate": 0.005, "train.epochs": 10, **overrides}
    return bach_jax.train(bach_jax.load_config("mil", settings), directory / "run")


@pytest.fixture(scope="module")
def lesion_run(tmp_path_factory):
    rng = np.random.default_rng(0)
    bags = [draw_bag(rng, rng.integers(260, 512), 6 * (index % 2)) for index in range(80)]
    return train_on_bags(tmp_path_factory.mktemp("lesions"), bags)


def test_the_tile_count_does_not_classify_noise(tmp_path):
    rng = np.random.default_rng(1)
    result = train_on_bags(tmp_path, [draw_bag(rng, (80, 500)[i % 2]) for i in range(80)])
    assert 0.3 < result.metrics["auc"] < 0.7
    assert result.metrics["balanced_accuracy"] < 0.7


def test_small_lesions_are_found_in_bags_of_any_size(lesion_run):
    assert lesion_run.metrics["auc"] > 0.97
    assert lesion_run.metrics["review"]["reasons"].get("unfamiliar", 0) <= 2


@pytest.mark.parametrize("distribution", ["normal", "laplace"])
def test_the_size_bias_is_the_growth_of_a_maximum(distribution):
    rng = np.random.default_rng(0)
    draw, bag_sizes = getattr(rng, distribution), rng.integers(50, 2000, 200)
    sizes, logits = choose_subset_sizes(bag_sizes), []
    for size in bag_sizes:
        scores = np.where(draw_subsets(size, sizes, 200, rng), draw(size=size), -np.inf)
        logits.append(np.outer(scores.max(axis=2).mean(axis=1), [0, 1]))
    size_bias = fit_size_bias(np.array(logits), bag_sizes, np.zeros(200, int), 2000)
    actual = np.diff(interpolate_size_bias(np.array([100, 1000]), size_bias), axis=1)[:, 0]
    expected = [draw(size=(4000, size)).max(axis=1).mean() for size in (100, 1000)]
    assert np.diff(actual) == pytest.approx(np.diff(expected), rel=0.15)


def test_features_of_another_encoder_are_unfamiliar(lesion_run, tmp_path):
    rng, predictor = np.random.default_rng(2), bach_jax.load(lesion_run.path)
    rotation = np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0]
    features = draw_bag(rng, 300, 6)
    variants = [features, features @ rotation, features / 10, features * 3]
    paths = [write_features(tmp_path / f"{i}.h5", item) for i, item in enumerate(variants)]
    assert [item.review for item in predictor.predict(paths)] == ["", *["unfamiliar"] * 3]


def test_a_non_finite_output_fails_its_input_by_name(lesion_run, tmp_path, monkeypatch):
    summarize = bag_reduction._summarize_chunk

    def summarize_with_overflow(ensemble, with_tangents, variables, tiles, mask):
        scale = np.nan if mask.sum() == 301 else 1
        return summarize(ensemble, with_tangents, variables, tiles * np.float32(scale), mask)

    monkeypatch.setattr(bag_reduction, "_summarize_chunk", summarize_with_overflow)
    rng, rows = np.random.default_rng(0), ["case_id,slide_id,label"]
    for size in (300, 301, 302):
        write_features(tmp_path / f"new/n{size}.h5", draw_bag(rng, size))
        rows.append(f"other{size}y,n{size},normal")
    (tmp_path / "new/labels.csv").write_text("\n".join(rows))

    with pytest.raises(bach_jax.InputError, match=r"n301\.h5 has no prediction"):
        bach_jax.load(lesion_run.path).predict(tmp_path / "new/n301.h5")
    for command, data in ((bach_jax.predict, "new"), (bach_jax.evaluate, "new/labels.csv")):
        output_directory = tmp_path / command.__name__
        with pytest.raises(bach_jax.InputError, match=r"n301\S* has no prediction"):
            command(lesion_run.path, tmp_path / data, output_directory)
        written = read_csv(output_directory / "predictions.csv")
        files = [row["file"].removesuffix(".h5")[-3:] for row in written if row["prediction"]]
        assert files == ["300", "302"]


def test_a_feature_file_has_no_crops(lesion_run):
    with pytest.raises(bach_jax.InputError, match="holds tile features"):
        bach_jax.load(lesion_run.path).inputs(lesion_run.path.parent / "s0.h5")


def test_a_second_predict_keeps_the_earlier_patients(lesion_run, tmp_path):
    rng, output_directory = np.random.default_rng(0), tmp_path / "out"
    first, second, further = (
        write_features(tmp_path / f"{name}.h5", draw_bag(rng, 300))
        for name in ("P1a", "P2a", "P1b")
    )
    for path in (first, second):
        bach_jax.predict(lesion_run.path, path, output_directory, patient=r"P\d")
    assert [row["patient"] for row in read_csv(output_directory / "patients.csv")] == ["P1", "P2"]
    assert (output_directory / "P1a.tiles.csv").exists()
    with pytest.raises(bach_jax.InputError, match="patient P1 from other files"):
        bach_jax.predict(lesion_run.path, further, output_directory, patient=r"P\d")


def test_a_bag_is_scored_in_chunks_as_the_module_scores_it_whole(lesion_run, tmp_path):
    features = draw_bag(np.random.default_rng(3), 5000, 30).astype(np.float32)
    predictor = bach_jax.load(lesion_run.path)
    prediction = predictor.predict(write_features(tmp_path / "a.h5", features))
    outputs = predictor.model.apply(predictor.variables[0], features[None], method="classify")
    log_odds = np.diff(np.log(prediction.fold_scores[0].bag))
    assert log_odds == pytest.approx(np.diff(outputs.logits[0]), abs=1e-3)
    assert set(np.argsort(-prediction.evidence)[:10]) <= set(range(30))


def test_a_large_bag_is_never_in_memory_whole(tmp_path):
    rng, width = np.random.default_rng(0), 512
    bags = [rng.normal(size=(20, width)) for _ in range(16)]
    overrides = {"model.aggregator": "mean", "train.members": 1, "train.epochs": 1, "split.fold": 0}
    predictor = bach_jax.load(train_on_bags(tmp_path, bags, **overrides).path)
    path = write_features(tmp_path / "large.h5", rng.standard_normal((60_000, width), np.float32))
    tracemalloc.start()
    try:
        predictor.predict(path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < path.stat().st_size / 2


def load_whitening(model):
    variables = load_variables(model / "fold_0/model.safetensors")
    return variables["constants"]["aggregator"]["whitening"]


def test_no_pack_holds_the_statistics_of_the_training_tiles(lesion_run, tmp_path):
    rng, paths = np.random.default_rng(0), []
    for index in range(2):
        features = rng.normal(size=(100, WIDTH))
        features[: 6 * index, :4] += 3
        paths.append(write_features(tmp_path / f"{index}.h5", features))
    bach_jax.pack(RELEASED_RUN, tmp_path / "released")
    for model in (RELEASED_RUN, tmp_path / "released"):
        actual = [item.probabilities[1] for item in bach_jax.load(model).predict(paths)]
        assert actual == pytest.approx(RELEASED_PROBABILITIES, abs=1e-5)

    assert load_whitening(RELEASED_RUN)["basis"].any()
    bach_jax.pack(lesion_run.path, tmp_path / "new")
    for model in (tmp_path / "released", tmp_path / "new"):
        whitening = load_whitening(model)
        assert not whitening["basis"].any()
        steps = 2 * whitening["mean"] / whitening["spread"]
        np.testing.assert_allclose(steps, steps.round(), atol=1e-5)
        assert "whether it was among them" in (model / "README.md").read_text()
