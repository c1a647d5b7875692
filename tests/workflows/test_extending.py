"""A user's own encoder, fusion, aggregator, head, loss, augmentation and optimizer."""

import json
import shutil
import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import pytest
from support import slides
from support.common import create_quick_config, get_probabilities, read_csv

import bach_jax
from bach_jax.cohorts import synthetic
from bach_jax.config import registry
from bach_jax.core.errors import InputError
from bach_jax.core.files import run_python_file
from bach_jax.inference.export import export_predictor
from bach_jax.io.image_files import load_pixels
from bach_jax.models.fusions import MapFusion

PARTS = """
import flax.linen as nn
import optax

import bach_jax
from neighbor import WIDTH

@bach_jax.register("encoder", "net")
class Net(nn.Module):
    @nn.compact
    def __call__(self, x, *, train):
        x = nn.BatchNorm(not train, momentum=0.5)(nn.Conv(WIDTH, (3, 3), 4)(x))
        return nn.Dropout(0.1, deterministic=not train)(nn.relu(x))

@bach_jax.register("fusion", "mixed")
class Mixed(nn.Module):
    width: int
    @nn.compact
    def __call__(self, z, *, train):
        return nn.Dense(self.width)(z.reshape(len(z), -1))

@bach_jax.register("aggregator", "attention")
class Attention(nn.Module):
    @nn.compact
    def __call__(self, windows, mask, *, train):
        weights = nn.softmax(5 * nn.Dense(1)(windows), axis=1, where=mask[:, :, None])
        return (weights * windows).sum(axis=1)

@bach_jax.register("head", "mlp")
class Mlp(nn.Module):
    classes: int
    @nn.compact
    def __call__(self, x, *, train):
        x = nn.BatchNorm(not train, momentum=0.5)(nn.Dense(8)(x))
        return nn.Dense(self.classes)(nn.relu(x))

@bach_jax.register("loss", "scaled")
def scale_loss(logits, labels, factor=1.0):
    return factor * optax.softmax_cross_entropy_with_integer_labels(logits, labels)

@bach_jax.register("augmentation", "dark")
def darken(crops, rng, divisor=1):
    return crops // divisor

bach_jax.register("optimizer", "lion")(optax.lion)
"""


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    directory = tmp_path_factory.mktemp("code")
    (directory / "neighbor.py").write_text("WIDTH = 8\n")
    (directory / "parts.py").write_text(PARTS)
    return directory / "parts.py"


@pytest.fixture(autouse=True)
def registered(parts, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    run_python_file(parts)


def create_custom_config(root):
    model = {"backbone": "net", "fusion": "mixed", "aggregator": "attention", "head": "mlp"}
    train = {"loss": "scaled", "augmentation": "dark", "optimizer": "lion", "bag_size": 3}
    config = create_quick_config(
        root,
        **{f"model.{key}": value for key, value in model.items()},
        **{f"train.{key}": value for key, value in train.items()},
        model__calibration="temperature",
        split__fold=0,
        train__batch_size=8,
    )
    config.mixed = {"width": 12}
    config.scaled = {"factor": 100.0}
    return config


@pytest.fixture(scope="module")
def custom_run(parts, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_registered", {})
        run_python_file(parts)
        return bach_jax.train(
            create_custom_config("builtin:synthetic"), tmp_path_factory.mktemp("own")
        )


def get_image_path(result):
    return synthetic.cached_cohort().parent / result.predictions.file[0]


def test_every_part_and_option_is_used(custom_run):
    predictor = bach_jax.load(custom_run.path)
    (variables,) = predictor.variables
    assert variables["params"]["fusion"]["Dense_0"]["kernel"].shape == (3 * 8, 12)
    assert set(variables["params"]["encoder"]) == {"Conv_0", "BatchNorm_0"}
    assert all(
        variables["batch_stats"][p]["BatchNorm_0"]["mean"].any() for p in ("encoder", "head")
    )
    history = (custom_run.path / "fold_0/history.json").read_text()
    assert json.loads(history)["loss"][0] > 50
    page = (custom_run.path / "report.html").read_text()
    for words in ("the aggregator attention", "The loss is scaled", "bags of 3", "optimizer lion"):
        assert words in page


def test_the_aggregator_gives_one_prediction_in_training_prediction_export_and_flax(custom_run):
    predictor, image_path = bach_jax.load(custom_run.path), get_image_path(custom_run)
    prediction = predictor.predict(image_path)
    reported = custom_run.predictions.filter(regex="^p_").iloc[0]
    np.testing.assert_allclose(prediction.probabilities, reported, atol=1e-6)

    # All the windows as one bag, with no padding.
    logits = predictor.model.apply(
        predictor.variables[0], predictor.inputs(image_path)[None]
    ).logits
    temperature = predictor.folds[0].vote.temperature
    assert temperature != 1
    np.testing.assert_allclose(jax.nn.softmax(logits[0] / temperature), reported, atol=1e-5)
    assert np.abs(prediction.fold_scores[0].bag - prediction.windows.mean(axis=0)).max() > 1e-3

    exported = jax.export.deserialize(export_predictor(predictor, (512, 384), 1))
    np.testing.assert_allclose(exported.call(load_pixels(image_path)[None])[0], reported, atol=1e-3)


def test_a_slide_is_one_bag_whether_or_not_it_is_resumed(custom_run, tmp_path):
    slide = slides.write_svs(tmp_path / "a.svs", slides.draw_section())
    expected = bach_jax.load(custom_run.path).predict(slide)
    for _ in range(2):
        table = bach_jax.predict(custom_run.path, slide, tmp_path / "out")
        np.testing.assert_allclose(
            table.filter(regex="^p_").iloc[0], expected.probabilities, atol=1e-6
        )
        (tmp_path / "out/a.html").unlink()


def test_a_run_opens_once_its_module_is_imported_and_never_imports_it(custom_run, parts, tmp_path):
    run = shutil.copytree(custom_run.path, tmp_path / "run")
    (run / "net.py").write_text("raise SystemExit('ran')")
    command = [sys.executable, "-m", "bach_jax", "predict", run, get_image_path(custom_run)]
    command += ["--out", tmp_path / "out"]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode == 1
    assert "not 'net'. If that encoder is your own, first import the module" in refused.stderr

    process = subprocess.run(
        [*command, "--import", parts], capture_output=True, text=True, check=True
    )
    assert "has changed" not in process.stderr
    np.testing.assert_allclose(
        get_probabilities(read_csv(tmp_path / "out/predictions.csv"))[0],
        custom_run.predictions.filter(regex="^p_").iloc[0],
        atol=1e-6,
    )


def test_an_edit_to_a_file_that_a_part_imports_is_noticed(custom_run, parts, tmp_path, caplog):
    copy = shutil.copytree(parts.parent, tmp_path / "code")
    (copy / "neighbor.py").write_text("WIDTH = 8\nEDITED = True\n")
    run_python_file(copy / "parts.py")
    bach_jax.load(custom_run.path)
    assert "The file that defines the encoder net has changed" in caplog.text

    unfinished = shutil.copytree(custom_run.path, tmp_path / "run")
    (unfinished / "fold_0/scores.json").unlink()
    with pytest.raises(InputError, match=r"begun by other code.*encoder net"):
        bach_jax.train(create_custom_config("builtin:synthetic"), unfinished)


def test_an_augmentation_receives_its_options(cohort, tmp_path, without_page):
    results = []
    for divisor in (1, 3):
        config = create_quick_config(
            cohort, train__augmentation="dark", split__fold=0, train__steps=3
        )
        config.dark = {"divisor": divisor}
        results.append(
            bach_jax.train(config, tmp_path / str(divisor)).predictions.filter(regex="^p_")
        )
    assert np.abs(results[0] - results[1]).max(axis=None) > 1e-3


def test_a_fusion_of_maps_names_its_stage():
    @bach_jax.register("fusion", "strongest")
    class Strongest(MapFusion):
        def __call__(self, maps, next_stage, *, train):
            return maps.max(axis=1)

    config = bach_jax.load_config("demo", {"model.fusion": "strongest"})
    config.strongest = {"after": "conv2"}
    model, images = bach_jax.create_model(config, 5), np.zeros((2, 3, 32, 32, 3))
    outputs, _ = jax.eval_shape(model.init_with_output, jax.random.key(0), images)
    assert (outputs.logits.shape, outputs.embedding.shape) == ((2, 5), (2, 48))
    config.strongest.after = "conv9"
    with pytest.raises(InputError, match="no map called conv9"):
        bach_jax.create_model(config, 5)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        (
            {},
            {"scaled": {"factor": 2.0}},
            r"scaled\.\* would have no effect. Set train.loss=scaled",
        ),
        ({"train.loss": "scaled"}, {"scaled": {"factr": 2.0}}, "do not fit that loss.*factr"),
        ({"train.loss": "scaled", "train.label_smoothing": 0.1}, {}, "no effect"),
        ({"train.loss": "focal"}, {}, "one of cross_entropy, scaled, not 'focal'"),
        ({"model.fusion": "mixed"}, {}, r"needs the option mixed\.width"),
        ({"model.frozen": "all", "model.head": "mlp"}, {}, "model.frozen=encoder"),
        (
            {"model.frozen": "all", "model.fusion": "mixed"},
            {"mixed": {"width": 2}},
            "a layer to train",
        ),
        ({}, {"adamw": {"b1": 0.5}}, "takes no options"),
    ],
)
def test_a_config_error_is_named_before_any_work(cohort, tmp_path, changes, options, message):
    config = create_quick_config(cohort, **changes)
    config.update(options)
    with pytest.raises(InputError, match=message):
        bach_jax.train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_built_in_name_cannot_be_taken():
    bach_jax.register("fusion", "z_concat")(nn.Dense)
    with pytest.raises(InputError, match="is built in"):
        bach_jax.create_model(bach_jax.load_config("demo"), 4)
