"""Learning from one label for each slide, on bags in which a few planted tiles decide it."""

import json
import shutil

import h5py
import numpy as np
import pytest
from support import slides
from support.common import create_quick_config, read_csv, record_steps

import bach_jax
from bach_jax import InputError
from bach_jax.methods.bag_sampler import BagSampler, TrainingBag
from bach_jax.runs.run import Run

pytestmark = pytest.mark.usefixtures("without_page")

WIDTH, PLANTED = 24, 6
SMALL = {"split.folds": 2, "train.members": 2, "train.epochs": 30, "train.learning_rate": 0.005}


def write_bag(path, seed, is_tumor, width=WIDTH, encoder="some-encoder"):
    """A tumor's first tiles differ. Each slide has a tint of its own."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(rng.integers(70, 128), width)) + 0.3 * rng.normal(size=width)
    features[: PLANTED * is_tumor, :4] += 3
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_dataset("features", data=features, dtype="f4").attrs["encoder"] = encoder
        file["coords"] = 256 * np.column_stack(np.divmod(np.arange(len(features)), 10))
    return path


def write_cohort(directory, patients, first=0, slides_each=1):
    """CLAM's table. Of a patient's slides, only the first may hold tumor."""
    rows = ["case_id,slide_id,label"]
    for number in range(first, first + patients):
        for slide in range(slides_each):
            name, is_tumor = f"case{number}.{slide}", number % 2
            write_bag(directory / f"h5_files/{name}.h5", (number, slide), is_tumor and not slide)
            rows.append(f"person{number}x,{name},{('clear', 'tumor')[is_tumor]}")
    (directory / "table.csv").write_text("\n".join(rows))
    return directory / "table.csv"


def create_config(root, **changes):
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return bach_jax.load_config("mil", {**SMALL, "data.root": root, **changes})


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("bags"), 48)


@pytest.fixture(scope="module")
def result(table, tmp_path_factory):
    return bach_jax.train(create_config(table), tmp_path_factory.mktemp("mil") / "run")


def test_a_few_tiles_decide_and_are_the_evidence(result, tmp_path):
    assert result.metrics["per_class"]["tumor"]["auc"] > 0.95
    assert result.metrics["accuracy"] > 0.85
    choice = json.loads((result.path / "fold_0/aggregators.json").read_text())
    assert choice["chosen"] == "top_k_background0"
    assert set(choice["held_out"]) == {"linear", "top_k_background0"}
    assert choice["held_out"]["linear"]["loss"] > choice["held_out"][choice["chosen"]]["loss"]

    prediction = bach_jax.load(result.path).predict(write_bag(tmp_path / "a.h5", 999, True))
    assert prediction.label == "tumor"
    assert set(np.argsort(-prediction.evidence)[:3]) <= set(range(PLANTED))
    assert prediction.centres[1].tolist() == [128, 384]


def test_predict_and_evaluate_agree_and_know_the_training_files(result, table, tmp_path):
    new = write_cohort(tmp_path / "new", 6, first=100)
    shutil.copy(table.parent / "h5_files/case1.0.h5", tmp_path / "new/h5_files/renamed.h5")
    new.write_text(new.read_text() + "\nstranger,renamed,tumor")
    evaluated = bach_jax.evaluate(result.path, new, tmp_path / "evaluated").predictions
    predicted = bach_jax.predict(result.path, tmp_path / "new", tmp_path / "predicted")
    np.testing.assert_array_equal(evaluated.p_tumor, predicted.p_tumor)
    assert evaluated.seen.tolist() == [0] * 6 + [1]


def test_a_test_slide_is_scored_as_predict_would(result, table):
    run = Run.open(result.path)
    row = result.predictions[result.predictions.fold == 1].iloc[0]
    prediction = bach_jax.load(run.path).predict(table.parent / f"h5_files/{row.file}.h5")
    assert prediction.fold_scores[1].bag[1] == pytest.approx(row.p_tumor, abs=1e-5)


def test_an_interrupted_run_ends_with_the_same_weights(result, table, tmp_path, monkeypatch):
    config = create_config(table, train__checkpoint_seconds=0, split__fold=0, train__epochs=2)
    whole = bach_jax.train(config, tmp_path / "whole")

    def interrupt_once():
        if steps == list(range(6)):
            raise KeyboardInterrupt

    steps = record_steps(monkeypatch, interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        bach_jax.train(config, tmp_path / "broken")
    resumed = bach_jax.train(config, tmp_path / "broken")
    assert steps[6] == 5
    weights = [(item.path / "fold_0/model.safetensors").read_bytes() for item in (whole, resumed)]
    assert weights[0] == weights[1]


def test_a_patients_slides_can_make_one_bag(tmp_path):
    table = write_cohort(tmp_path / "data", 32, slides_each=2)
    config = create_config(table, data__bag="patient", model__aggregator="top_k", split__fold=0)
    result = bach_jax.train(config, tmp_path / "run")
    assert (result.predictions.groupby("patient").p_tumor.nunique() == 1).all()
    assert result.metrics["per_class"]["tumor"]["auc"] > 0.9

    new = write_cohort(tmp_path / "new", 4, first=100, slides_each=2)
    evaluated = bach_jax.evaluate(result.path, new, tmp_path / "evaluated").predictions
    alone = bach_jax.predict(result.path, new.parent, tmp_path / "out", patient=r"case\d+")
    pooled = read_csv(tmp_path / "out/patients.csv")
    assert [float(row["p_tumor"]) for row in pooled] == evaluated.p_tumor[::2].tolist()
    assert pooled[1]["file"].endswith("case101.0.h5")  # the slide that holds the evidence
    assert alone.p_tumor[3] < float(pooled[1]["p_tumor"])
    together = bach_jax.load(result.path).predict_bag(sorted(new.parent.glob("*/case101.*.h5")))
    expected = pytest.approx([float(pooled[1]["p_tumor"])] * 2, abs=1e-6)
    assert [item.probabilities[1] for item in together] == expected

    table.write_text(table.read_text().replace("case1.1,tumor", "case1.1,clear"))
    with pytest.raises(InputError, match="person1x: clear, tumor"):
        bach_jax.train(config, tmp_path / "other")


def test_attention_is_tried_and_learns_once_there_are_enough_bags(tmp_path):
    changes = {"split__fold": 0, "split__folds": 10, "train__members": 1, "train__epochs": 4}
    changes["train__candidates"] = "mean,top_k,gated_attention"  # these bags are small
    table = write_cohort(tmp_path, 200)
    table.write_text(table.read_text().replace("clear", "unremarkable"))
    result = bach_jax.train(create_config(table, **changes), tmp_path / "run")
    held_out = json.loads((result.path / "fold_0/aggregators.json").read_text())["held_out"]
    # No name says which class is the background, so the data does.
    assert held_out["top_k_background1"]["loss"] < held_out["top_k_background0"]["loss"]
    assert held_out["gated_attention"]["balanced_accuracy"] > 0.85
    assert held_out["gated_attention"]["loss"] < held_out["mean"]["loss"]


def test_unusable_files_are_all_named_before_training(table, tmp_path):
    files = shutil.copytree(table.parent, tmp_path / "data") / "h5_files"
    write_bag(files / "case0.0.h5", 0, False, width=WIDTH + 1)
    write_bag(files / "case1.0.h5", 0, False, encoder="another")
    (files / "case2.0.h5").write_bytes(b"")
    (files / "case3.0.h5").write_bytes((files / "case3.0.h5").read_bytes()[:3000])
    with pytest.raises(InputError) as error:
        bach_jax.train(create_config(tmp_path / "data/table.csv"), tmp_path / "run")
    for message in (
        "0.0.h5 has 25",
        "1.0.h5 is from the encoder another",
        "2.0.h5 is empty",
        "3.0.h5",
    ):
        assert f"case{message}" in str(error.value)
    assert not (tmp_path / "run").exists()


def test_a_run_takes_only_its_own_kind_of_input(result, run, tmp_path):
    predictor = bach_jax.load(result.path)
    with pytest.raises(InputError, match="is from the encoder another"):
        predictor.predict(write_bag(tmp_path / "a.h5", 0, False, encoder="another"))
    with pytest.raises(InputError, match="is not a feature file"):
        predictor.predict(slides.draw_tissue("nests_smooth"))
    with pytest.raises(InputError, match="only a run of --config mil"):
        bach_jax.load(run.path).predict(tmp_path / "a.h5")
    with pytest.raises(InputError, match="learned from bags"):
        bach_jax.export(result.path, tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mil", {"model.weights": "uni"}, "model.weights would have no effect"),
        ("mil", {"train.candidates": "linear,max"}, "train.candidates must be a list of"),
        ("mil", {"data.features": "nowhere"}, "nowhere is not a directory"),
        ("quick", {"model.aggregator": "top_k"}, "use --config mil"),
        ("quick", {"train.members": 3}, "it is for multiple-instance learning"),
    ],
)
def test_settings_that_cannot_apply_are_refused(table, tmp_path, name, changes, message):
    with pytest.raises(InputError, match=message):
        bach_jax.train(bach_jax.load_config(name, {"data.root": table, **changes}), tmp_path)


@pytest.fixture(scope="module")
def labeled_slides(tmp_path_factory):
    """Each has two pieces of tissue. A tumor's second is dark, which a random encoder sees."""
    directory = tmp_path_factory.mktemp("labeled")
    for number in range(24):
        label, second = (("clear", "cords_smooth"), ("tumor", "nests_speckled"))[number % 2]
        pixels = slides.draw_section(("cords_smooth", second), number)
        if label == "tumor":
            x, y, width, height = slides.TISSUE_BOXES[1]
            pixels[y : y + height, x : x + width] //= 2
        slides.write_svs(
            directory / label / f"{number}.svs", np.roll(pixels, 8 * (number // 2), axis=1)
        )
    return directory


def test_other_configs_refuse_slides_with_a_label_alone(labeled_slides, tmp_path):
    with pytest.raises(InputError, match=r"24 slides.*Use --config mil"):
        bach_jax.train(create_quick_config(labeled_slides, split__by="image"), tmp_path)


@pytest.mark.parametrize(("windows", "fusion"), [("dense", "z_concat"), ("separate", "z_mean")])
def test_slides_are_tested_as_they_are_predicted(labeled_slides, tmp_path, windows, fusion):
    tiles = {"crops.fields": (64, 128), "crops.stride": 64, "crops.window": 128, "crops.size": 64}
    tiny = {"model.backbone": "tiny", "model.weights": "none", "model.windows": windows, **tiles}
    split = {"split.by": "image", "split.folds": 4, "split.fold": 0}
    changes = {"model.aggregator": "top_k", "model.fusion": fusion, **split, **tiny}
    result = bach_jax.train(create_config(labeled_slides, **changes), tmp_path / "run")
    assert result.metrics["per_class"]["tumor"]["auc"] == 1
    scales = json.loads((result.path / "fold_0/scales.json").read_text())
    assert scales["names"] == ["32 µm", "64 µm"]
    assert min(scales["contributions"]) > 0  # both fields of view show the dark tissue

    row = result.predictions[result.predictions.label == "tumor"].iloc[0]
    prediction = bach_jax.load(result.path).predict(labeled_slides / row.file)
    assert prediction.probabilities[1] == pytest.approx(row.p_tumor, abs=1e-4)
    assert prediction.centres[prediction.evidence.argmax(), 0] > 800  # in the second piece


class IndexRows:
    def __init__(self, first, tile_count):
        self.first, self.tile_count = first, tile_count

    def read(self, rows=None):
        return (self.first + (np.arange(self.tile_count) if rows is None else rows))[
            :, None
        ].astype(np.float32)


def test_an_epoch_draws_each_bag_once_and_no_tile_twice():
    rng = np.random.default_rng(0)
    sizes = [rng.integers(1, 300, rng.integers(1, 4)) for _ in range(12)]
    bags = [
        TrainingBag([IndexRows(1000 * i, n) for i, n in enumerate(counts)], label, 1, [True])
        for label, counts in enumerate(sizes)
    ]
    batches = [BagSampler(bags, 4, 200, (0,)).sample_batch(step) for step in range(6)]
    labels = np.concatenate([batch.targets for batch in batches]).reshape(2, 12)
    assert (np.sort(labels) == np.arange(12)).all()
    assert (labels[0] != labels[1]).any()
    for batch in batches:
        assert batch.mask.shape[1] in (32, 64, 128, 200)
        for tiles, mask, label in zip(*batch[:3], strict=True):
            real = {1000 * i + row for i, n in enumerate(sizes[label]) for row in range(n)}
            assert len(set(tiles[mask, 0]) & real) == mask.sum() == min(200, len(real))
